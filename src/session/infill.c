#include "session/infill.h"

#include <string.h>

#include "base/util.h"

#define KEY(name) "tokenizer.ggml." name "_token_id"

/* The prefix, the suffix and the middle, as each family spells them. */
static const char *const spellings[][3] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},    /* Qwen, Granite 4, CodeGemma */
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},          /* StarCoder, Granite 3 */
    {"<fim-prefix>", "<fim-suffix>", "<fim-middle>"},          /* SantaCoder */
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},    /* DeepSeek */
    {"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"}, /* GLM */
    {" <PRE>", " <SUF>", " <MID>"},                            /* Code Llama */
    {"[PREFIX]", "[SUFFIX]", NULL},                            /* Codestral */
};

static int32_t spelled(const tokenizer *tok, const char *text) {
    return text ? tokenizer_find(tok, text, strlen(text)) : TOKEN_NONE;
}

static int32_t stored(const tokenizer *tok, const metadata *meta, const char *key) {
    int64_t id;
    return meta_get_int(meta, key, &id) && id >= 0 && (uint64_t)id < tokenizer_size(tok) ? (int32_t)id
                                                                                         : TOKEN_NONE;
}

static int32_t stored_or_spelled(const tokenizer *tok, const metadata *meta, const char *key,
                                 const char *first, const char *second) {
    int32_t id = stored(tok, meta, key);
    id = id != TOKEN_NONE ? id : spelled(tok, first);
    return id != TOKEN_NONE ? id : spelled(tok, second);
}

bool infill_find_tokens(infill_tokens *out, const tokenizer *tok, const metadata *meta) {
    *out = (infill_tokens){
        .prefix = stored(tok, meta, KEY("fim_pre")),
        .suffix = stored(tok, meta, KEY("fim_suf")),
        .middle = stored(tok, meta, KEY("fim_mid")),
        .repository = stored_or_spelled(tok, meta, KEY("fim_rep"), "<|repo_name|>", "<repo_name>"),
        .separator = stored_or_spelled(tok, meta, KEY("fim_sep"), "<|file_sep|>", "<file_sep>"),
        .padding = stored_or_spelled(tok, meta, KEY("fim_pad"), "<|fim_pad|>", "<fim_pad>"),
        .end = stored_or_spelled(tok, meta, KEY("eot"), "<|file_separator|>", " <EOT>"),
    };
    bool found = out->prefix != TOKEN_NONE && out->suffix != TOKEN_NONE && out->middle != TOKEN_NONE;
    for (size_t i = 0; !found && i < COUNT_OF(spellings); i++) {
        out->prefix = spelled(tok, spellings[i][0]);
        out->suffix = spelled(tok, spellings[i][1]);
        out->middle = spelled(tok, spellings[i][2]);
        found = out->prefix != TOKEN_NONE && out->suffix != TOKEN_NONE &&
                (out->middle != TOKEN_NONE || !spellings[i][2]);
    }
    return found;
}

/* Appends a marker, unless it is TOKEN_NONE, and then a text. */
static bool add_part(const tokenizer *tok, int32_t marker, meta_string text, token_list *out, error *err) {
    return (marker == TOKEN_NONE || array_push(out, marker) || fail_memory(err)) &&
           (!text.size || tokenizer_encode(tok, text.data, text.size, (encode_options){0}, out, err));
}

static meta_string words(const char *text) {
    return (meta_string){text, strlen(text)};
}

/* This is the layout of a repository in Qwen2.5-Coder's and StarCoder2's training. A model without a
 * separator gets only the texts. */
static bool add_files(const tokenizer *tok, const infill_input *input, token_list *out, error *err) {
    const infill_tokens *marks = &input->tokens;
    bool named = marks->separator != TOKEN_NONE;
    bool ok = !named || marks->repository == TOKEN_NONE ||
              add_part(tok, marks->repository, words("project\n"), out, err);
    for (const infill_file *file = input->files; ok && file < input->files + input->file_count; file++)
        ok = (!named || (add_part(tok, marks->separator, file->name, out, err) &&
                         add_part(tok, TOKEN_NONE, words("\n"), out, err))) &&
             add_part(tok, TOKEN_NONE, file->text, out, err) &&
             (named || add_part(tok, TOKEN_NONE, words("\n\n"), out, err));
    return ok && (!named || add_part(tok, marks->separator, words("file\n"), out, err));
}

bool infill_encode(const tokenizer *tok, const infill_input *input, token_list *out, error *err) {
    const infill_tokens *marks = &input->tokens;
    if (!add_part(tok, tokenizer_adds_bos(tok) ? tokenizer_bos(tok) : TOKEN_NONE, words(""), out, err) ||
        (input->file_count && !add_files(tok, input, out, err)))
        return false;
    if (marks->middle == TOKEN_NONE)
        return add_part(tok, marks->suffix, input->suffix, out, err) &&
               add_part(tok, marks->prefix, input->prefix, out, err);
    return add_part(tok, marks->prefix, input->prefix, out, err) &&
           add_part(tok, marks->suffix, input->suffix, out, err) &&
           add_part(tok, marks->middle, words(""), out, err);
}

void infill_add_stop_tokens(const infill_tokens *tokens, sampling *how) {
    const int32_t all[] = {tokens->end,    tokens->separator, tokens->padding, tokens->repository,
                           tokens->prefix, tokens->suffix,    tokens->middle};
    for (size_t i = 0; i < COUNT_OF(all) && how->stop_token_count < REQUEST_MAX_STOP_TOKENS; i++)
        if (all[i] != TOKEN_NONE)
            how->stop_tokens[how->stop_token_count++] = all[i];
}
