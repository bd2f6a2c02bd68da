/* Loading a tokenizer from metadata, and questions about its vocabulary. */
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tokenizer/algorithm.h"

static const algorithm *const algorithms[] = {&byte_level_algorithm, &sentencepiece_algorithm,
                                              &ranked_pieces_algorithm, &wordpiece_algorithm,
                                              &unigram_algorithm};

/* Many files list only one EOS token, so the tokens that end a turn are recognised by name. */
static const char *const end_names[] = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
    "<|tool_response>",
};

typedef struct loader {
    tokenizer *tok;
    const metadata *meta;
    const meta_string *spellings;
    const void *matching; /* or NULL */
    token_index by_spelling;
    arena mem; /* for what the tokenizer does not keep */
    buffer text;
} loader;

static bool choose_algorithm(loader *load, error *err) {
    const char *name = meta_get_string(load->meta, KEY_MODEL);
    if (!name)
        return fail(err, "there is no tokenizer (" KEY_MODEL " is missing); convert the model again");
    /* llama.cpp stores Gemma's vocabulary under this name in the models of other families. */
    const char *pre = meta_get_string(load->meta, KEY_PRE);
    if (pre && strcmp(name, MODEL_BYTE_LEVEL) == 0 &&
        (strcmp(pre, "gemma4") == 0 || strcmp(pre, "granite-embed-multi-311m") == 0))
        name = MODEL_RANKED_PIECES;
    for (size_t i = 0; i < COUNT_OF(algorithms); i++)
        if (strcmp(algorithms[i]->name, name) == 0)
            load->tok->algorithm = algorithms[i];
    return load->tok->algorithm ||
           fail(err,
                "the tokenizer model \"%.64s\" is not supported; docs/tokenizers.md lists those that are",
                name);
}

/* An optional array with a value for each token. */
static bool per_token_array(const loader *load, const char *key, meta_type type, const void **values,
                            error *err) {
    const meta_entry *entry = meta_find_array(load->meta, key, type);
    *values = entry ? entry->values : NULL;
    return !meta_find(load->meta, key) || (entry && entry->count == load->tok->size) ||
           fail(err, "%s must hold one integer for each of the %zu tokens; convert the model again", key,
                load->tok->size);
}

/* Moves load->text into the tokenizer's memory. */
static bool keep_text(loader *load, meta_string *out, error *err) {
    *out = (meta_string){arena_copy(&load->tok->mem, load->text.data, load->text.size), load->text.size};
    buffer_truncate(&load->text, 0);
    return (out->data && !load->text.failed) || fail_memory(err);
}

static void append_token_bytes(loader *load, token_kind kind, meta_string spelling) {
    if (kind == TOKEN_BYTE && spelling.size == 6 && memcmp(spelling.data, "<0x", 3) == 0)
        buffer_putc(&load->text, (char)strtol(spelling.data + 3, NULL, 16));
    else if (kind == TOKEN_NORMAL || kind == TOKEN_BYTE)
        load->tok->algorithm->unspell(&load->text, spelling);
    else if (kind != TOKEN_UNUSED)
        buffer_append(&load->text, spelling.data, spelling.size);
}

static uint8_t matching_of(const loader *load, size_t id) {
    return load->matching ? ((const uint8_t *)load->matching)[id] : 0;
}

static bool load_vocabulary(loader *load, error *err) {
    tokenizer *tok = load->tok;
    const meta_entry *tokens = meta_find_array(load->meta, KEY_TOKENS, META_STRING);
    if (!tokens || !tokens->count || tokens->count > VOCABULARY_LIMIT)
        return fail(err, KEY_TOKENS " must hold 1 to %d strings; convert the model again", VOCABULARY_LIMIT);
    load->spellings = tokens->values;
    tok->size = tokens->count;
    tok->bytes = ARENA_NEW(&tok->mem, meta_string, tok->size);
    tok->kinds = ARENA_NEW(&tok->mem, uint8_t, tok->size);
    tok->ends = ARENA_NEW(&tok->mem, bool, tok->size);
    if (!tok->bytes || !tok->kinds || !tok->ends)
        return fail_memory(err);
    const void *kinds;
    if (!per_token_array(load, KEY_KINDS, META_I32, &kinds, err) ||
        !per_token_array(load, KEY_MATCHING, META_U8, &load->matching, err))
        return false;
    for (size_t id = 0; id < tok->size; id++) {
        int32_t kind = kinds ? ((const int32_t *)kinds)[id] : TOKEN_NORMAL;
        if (kind < TOKEN_NORMAL || kind > TOKEN_BYTE)
            return fail(err, "token %zu has the unknown type %d; convert the model again", id, kind);
        if (load->spellings[id].size > TOKEN_SIZE_LIMIT)
            return fail(err, "token %zu is longer than the limit of %d bytes; check where the file came from",
                        id, TOKEN_SIZE_LIMIT);
        if (kind == TOKEN_USER_DEFINED && matching_of(load, id) & MATCH_CONTROL)
            kind = TOKEN_CONTROL;
        tok->kinds[id] = (uint8_t)kind;
        append_token_bytes(load, (token_kind)kind, load->spellings[id]);
        if (!keep_text(load, &tok->bytes[id], err))
            return false;
    }
    return true;
}

static bool index_vocabulary(loader *load, error *err) {
    tokenizer *tok = load->tok;
    if (!index_create(&tok->by_bytes, tok->bytes, tok->size, &tok->mem, err) ||
        !index_create(&load->by_spelling, load->spellings, tok->size, &load->mem, err))
        return false;
    for (int32_t id = 0; id < (int32_t)tok->size; id++)
        index_add(&load->by_spelling, id);
    /* In the order of the kinds, so that "A" finds the normal token and not <0x41>. */
    for (int kind = TOKEN_NORMAL; kind <= TOKEN_BYTE; kind++)
        for (int32_t id = 0; id < (int32_t)tok->size; id++)
            if (tok->kinds[id] == kind)
                index_add(&tok->by_bytes, id);
    return true;
}

static bool is_id(const tokenizer *tok, int64_t id) {
    return id >= 0 && id < (int64_t)tok->size;
}

/* Files in use hold ids such as -1 for "none", so one outside the vocabulary is no error. */
static int32_t read_id(const loader *load, const char *key, int32_t fallback) {
    int64_t id = fallback;
    meta_get_int(load->meta, key, &id);
    return is_id(load->tok, id) ? (int32_t)id : TOKEN_NONE;
}

static void load_roles(const loader *load) {
    tokenizer *tok = load->tok;
    tok->bos = read_id(load, KEY_BOS, tok->bos);
    tok->eos = read_id(load, KEY_EOS, tok->eos);
    tok->unknown = read_id(load, KEY_UNKNOWN, tok->unknown);
    meta_get_bool(load->meta, KEY_ADD_BOS, &tok->add_bos);
    /* In a file that does not name EOS as the end of a text, the separator is that end and no second one. */
    if (meta_get_bool(load->meta, KEY_ADD_EOS, &tok->add_eos))
        meta_get_bool(load->meta, KEY_ADD_SEPARATOR, &tok->add_separator);
    /* Early GGUFs with this tokenizer model say not to add BOS, although their models need it. */
    tok->add_bos = tok->add_bos || tok->algorithm == &ranked_pieces_algorithm;
    tok->add_bos = tok->add_bos && tok->bos != TOKEN_NONE;
}

static void mark_end(tokenizer *tok, int32_t id) {
    if (is_id(tok, id))
        tok->ends[id] = true;
}

static void load_ends(const loader *load) {
    tokenizer *tok = load->tok;
    const meta_entry *listed = meta_find_array(load->meta, KEY_ENDS, META_I32);
    /* In a vocabulary with <|return|>, <|end|> closes one message of a reply that goes on. */
    bool has_return = tokenizer_find(tok, "<|return|>", strlen("<|return|>")) != TOKEN_NONE;
    for (size_t i = 0; i < COUNT_OF(end_names); i++) {
        int32_t id = index_find(&load->by_spelling, end_names[i], strlen(end_names[i]));
        if (id == TOKEN_NONE || (has_return && strcmp(end_names[i], "<|end|>") == 0))
            continue;
        /* Other converters have often given these the wrong type. */
        if (!listed && tok->kinds[id] != TOKEN_UNUSED)
            tok->kinds[id] = TOKEN_CONTROL;
        tok->ends[id] = tok->kinds[id] == TOKEN_CONTROL;
    }
    for (size_t i = 0; listed && i < listed->count; i++)
        mark_end(tok, ((const int32_t *)listed->values)[i]);
    mark_end(tok, tok->eos);
    mark_end(tok, read_id(load, KEY_EOT, TOKEN_NONE));
    mark_end(tok, read_id(load, KEY_EOM, TOKEN_NONE));
}

static bool add_token(loader *load, added_token token, error *err) {
    tokenizer *tok = load->tok;
    added_set *set = &tok->raw_added;
    /* Control tokens are found in the raw text only, where it is known which bytes are literal. */
    if (token.matching & MATCH_NORMALIZED && !token.is_control) {
        set = &tok->normalized_added;
        tokenizer_normalize(tok, token.text, &load->text);
        if (!keep_text(load, &token.text, err))
            return false;
    }
    return !token.text.size || array_push(&set->tokens, token) || fail_memory(err);
}

static bool has_spelling(const loader *load, const char *spelling) {
    return index_find(&load->by_spelling, spelling, strlen(spelling)) != TOKEN_NONE;
}

/* This SentencePiece vocabulary's chat tokens have `rstrip`, so they swallow the line break that follows
 * them. Other converters have no key for that, so it is recognised by its tokens. */
static bool marks_strip_right(const loader *load) {
    const tokenizer *tok = load->tok;
    return tok->algorithm == &sentencepiece_algorithm && !meta_find(load->meta, KEY_ENDS) &&
           has_spelling(load, "<|assistant|>") && has_spelling(load, "<|end|>") &&
           has_spelling(load, "<|endoftext|>");
}

static bool is_chat_mark(meta_string text) {
    return strncmp(text.data, "<|", 2) == 0 && strcmp(text.data, "<|endoftext|>") != 0;
}

static bool load_added(loader *load, error *err) {
    tokenizer *tok = load->tok;
    bool strips = marks_strip_right(load);
    for (int32_t id = 0; id < (int32_t)tok->size; id++) {
        bool is_control = tok->kinds[id] == TOKEN_CONTROL || tok->kinds[id] == TOKEN_UNKNOWN;
        added_token token = {tok->bytes[id], id, matching_of(load, (size_t)id), is_control};
        if (strips && is_chat_mark(token.text))
            token.matching |= MATCH_STRIP_RIGHT;
        if ((is_control || tok->kinds[id] == TOKEN_USER_DEFINED) && token.text.size &&
            !add_token(load, token, err))
            return false;
    }
    added_prepare(&tok->raw_added);
    added_prepare(&tok->normalized_added);
    return true;
}

static bool load_all(loader *load, error *err) {
    tokenizer *tok = load->tok;
    tok->bos = tok->eos = tok->unknown = TOKEN_NONE;
    if (!choose_algorithm(load, err) || !load_vocabulary(load, err) || !index_vocabulary(load, err) ||
        !tok->algorithm->load(tok, load->meta, &load->by_spelling, err))
        return false;
    meta_get_bool(load->meta, KEY_LOWERCASE_FIRST, &tok->lowercase_first);
    load_roles(load);
    load_ends(load);
    return load_added(load, err);
}

tokenizer *tokenizer_load(const metadata *meta, error *err) {
    loader load = {.tok = calloc(1, sizeof(tokenizer)), .meta = meta};
    bool ok = load.tok ? load_all(&load, err) : fail_memory(err);
    arena_free(&load.mem);
    buffer_free(&load.text);
    if (ok)
        return load.tok;
    tokenizer_free(load.tok);
    return NULL;
}

void tokenizer_free(tokenizer *tok) {
    if (!tok)
        return;
    splitter_free(tok->split);
    free(tok->raw_added.tokens.items);
    free(tok->normalized_added.tokens.items);
    arena_free(&tok->mem);
    free(tok);
}

size_t tokenizer_size(const tokenizer *tok) {
    return tok->size;
}

token_kind tokenizer_kind(const tokenizer *tok, int32_t id) {
    return is_id(tok, id) ? (token_kind)tok->kinds[id] : TOKEN_UNUSED;
}

meta_string tokenizer_bytes(const tokenizer *tok, int32_t id) {
    return is_id(tok, id) ? tok->bytes[id] : (meta_string){"", 0};
}

bool tokenizer_is_end(const tokenizer *tok, int32_t id) {
    return is_id(tok, id) && tok->ends[id];
}

int32_t tokenizer_bos(const tokenizer *tok) {
    return tok->bos;
}

int32_t tokenizer_eos(const tokenizer *tok) {
    return tok->eos;
}

bool tokenizer_adds_bos(const tokenizer *tok) {
    return tok->add_bos;
}

bool tokenizer_adds_eos(const tokenizer *tok) {
    return tok->add_eos && tok->eos != TOKEN_NONE;
}

bool tokenizer_adds_separator(const tokenizer *tok) {
    return tok->add_separator && tokenizer_adds_eos(tok);
}

int32_t tokenizer_find(const tokenizer *tok, const char *text, size_t size) {
    return index_find(&tok->by_bytes, text, size);
}
