/* tokenizer.json, the pipeline of the `tokenizers` library. Each step must be one that we reproduce exactly.
 */
#include <math.h>
#include <string.h>

#include "tokenizer/charsmap.h"
#include "tokenizer/draft.h"

/* The steps of one stage: none, one, or the members of a Sequence. */
typedef struct step_list {
    const json_t *value;
    size_t count;
} step_list;

typedef struct pipeline {
    const json_t *model;
    step_list normalizer, pre_tokenizer, post_processor;
} pipeline;

static bool member_is(const json_t *object, const char *key, const char *value) {
    const char *text = json_member_string(object, key);
    return text && strcmp(text, value) == 0;
}

static bool is_type(const json_t *step, const char *type) {
    return member_is(step, "type", type);
}

static bool flag(const json_t *object, const char *key, bool fallback) {
    const json_t *value = json_member(object, key);
    return value ? json_is_true(value) : fallback;
}

static step_list steps_of(const json_t *root, const char *key, const char *list_key) {
    const json_t *value = json_member(root, key), *list = json_object_get(value, list_key);
    if (is_type(value, "Sequence") && json_is_array(list))
        return (step_list){list, json_array_size(list)};
    return (step_list){value, value != NULL};
}

/* NULL past the end. */
static const json_t *step_at(step_list steps, size_t index) {
    if (index >= steps.count)
        return NULL;
    return json_is_array(steps.value) ? json_array_get(steps.value, index) : steps.value;
}

static bool unsupported(const char *what, const json_t *value, error *err) {
    buffer text = {0};
    json_write(&text, value ? value : json_null(), 0);
    fail(err, "this %s is not supported (docs/tokenizers.md lists those that are): %.600s", what,
         buffer_text(&text));
    buffer_free(&text);
    return false;
}

/* The pattern by which a step cuts words, or NULL. `on_bytes` says that it follows the ByteLevel step. */
static const char *pattern_of(const json_t *step, bool alone, bool on_bytes) {
    if (is_type(step, "Digits") && flag(step, "individual_digits", false))
        return PATTERN_DIGIT;
    if (is_type(step, "Digits"))
        return on_bytes ? PATTERN_DIGIT_BYTES : NULL;
    if (is_type(step, "Punctuation"))
        return member_is(step, "behavior", "Contiguous") ? PATTERN_PUNCTUATION : NULL;
    /* Keeping only the matches is the same as cutting at them, for a pattern that matches everything. */
    bool cuts = flag(step, "invert", false) ? alone && member_is(step, "behavior", "Removed")
                                            : member_is(step, "behavior", "Isolated");
    return is_type(step, "Split") && cuts ? json_member_string(json_object_get(step, "pattern"), "Regex")
                                          : NULL;
}

/* `mapping` is the index of the ByteLevel step. */
static const pre_tokenizer *recognize(step_list steps, size_t mapping, bool ignore_merges) {
    bool own_pattern = flag(step_at(steps, mapping), "use_regex", true);
    size_t count = steps.count - !own_pattern;
    if (flag(step_at(steps, mapping), "add_prefix_space", true) || count > SPLIT_STAGES)
        return NULL;
    pre_tokenizer found = {.ignore_merges = ignore_merges, .byte_stages = (int)(steps.count - 1 - mapping)};
    for (size_t stage = 0; stage < count; stage++) {
        size_t i = stage + (stage >= mapping && !own_pattern);
        found.patterns[stage] =
            i == mapping ? PATTERN_BYTE_LEVEL : pattern_of(step_at(steps, i), count == 1, i > mapping);
        if (!found.patterns[stage])
            return NULL;
    }
    return pre_tokenizer_matching(&found);
}

static bool read_byte_level(draft *d, const pipeline *p, size_t mapping, error *err) {
    bool ignore_merges = flag(p->model, "ignore_merges", false);
    const pre_tokenizer *pre = recognize(p->pre_tokenizer, mapping, ignore_merges);
    if (!pre)
        return unsupported("pre-tokenizer", p->pre_tokenizer.value, err);
    bool nfc = is_type(step_at(p->normalizer, 0), "NFC");
    if (p->normalizer.count > nfc)
        return unsupported("normalizer", p->normalizer.value, err);
    draft_use_byte_level(d, pre, ignore_merges, nfc);
    return true;
}

static bool is_about_spaces(const json_t *step, const char *type) {
    return is_type(step, type) && member_is(json_object_get(step, "pattern"), "String", " ");
}

/* In older files the normalizer replaces spaces with U+2581, so a later Split at spaces has no effect. */
static bool read_marking_normalizer(draft *d, const pipeline *p, error *err) {
    const json_t *first = step_at(p->normalizer, 0);
    bool prepends = is_type(first, "Prepend") && member_is(first, "prepend", SPACE_MARK);
    const json_t *replace = step_at(p->normalizer, prepends);
    if (p->normalizer.count != 1u + prepends || !is_about_spaces(replace, "Replace") ||
        !member_is(replace, "content", SPACE_MARK))
        return unsupported("normalizer", p->normalizer.value, err);
    const json_t *split = step_at(p->pre_tokenizer, 0);
    if (p->pre_tokenizer.count > (is_about_spaces(split, "Split") && !flag(split, "invert", false)))
        return unsupported("pre-tokenizer", p->pre_tokenizer.value, err);
    meta_set_bool(d->meta, KEY_ADD_SPACE, prepends);
    return true;
}

/* It must be the last step, and have this index. */
static bool read_metaspace(draft *d, const pipeline *p, size_t index, error *err) {
    const json_t *step = step_at(p->pre_tokenizer, index);
    const char *scheme = json_member_string(step, "prepend_scheme");
    if (!flag(step, "add_prefix_space", true))
        scheme = "never";
    else if (!scheme)
        scheme = "always";
    bool prepends = strcmp(scheme, "always") == 0 || (index == 0 && strcmp(scheme, "first") == 0);
    if (p->pre_tokenizer.count != index + 1 || !is_type(step, "Metaspace") ||
        !member_is(step, "replacement", SPACE_MARK) || (!prepends && strcmp(scheme, "never") != 0))
        return unsupported("pre-tokenizer", p->pre_tokenizer.value, err);
    meta_set_bool(d->meta, KEY_ADD_SPACE, prepends);
    if (prepends)
        meta_set_string(d->meta, KEY_PREPEND_SCHEME, scheme);
    if (flag(step, "split", true))
        meta_set_bool(d->meta, KEY_SPLIT_AT_SPACES, true);
    return true;
}

static bool read_sentencepiece(draft *d, const pipeline *p, error *err) {
    if (!flag(p->model, "byte_fallback", false) || flag(p->model, "ignore_merges", false))
        return fail(err,
                    "BPE over characters is supported only with byte_fallback and without ignore_merges; "
                    "see docs/tokenizers.md");
    d->model = MODEL_SENTENCEPIECE;
    for (size_t id = 0; id < d->tokens.count; id++) {
        draft_token *token = &d->tokens.items[id];
        if (token->text.size == 6 && memcmp(token->text.data, "<0x", 3) == 0 && token->text.data[5] == '>' &&
            strspn(token->text.data + 3, "0123456789ABCDEF") == 2)
            token->kind = TOKEN_BYTE;
    }
    return p->normalizer.count ? read_marking_normalizer(d, p, err) : read_metaspace(d, p, 0, err);
}

static bool read_merges(draft *d, const json_t *merges, error *err) {
    if (!json_is_array(merges))
        return fail(err, "model.merges is missing; download the file again");
    for (size_t i = 0; i < json_array_size(merges); i++) {
        const json_t *merge = json_array_get(merges, i);
        if (!(json_array_size(merge) == 2 ? draft_add_merge(d, json_meta_string(json_array_get(merge, 0)),
                                                            json_meta_string(json_array_get(merge, 1)), err)
                                          : draft_add_merge_line(d, json_meta_string(merge), err)))
            return false;
    }
    return true;
}

static bool read_bpe(draft *d, const pipeline *p, error *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < 2; i++)
        if (json_string_length(json_object_get(p->model, affixes[i])))
            return fail(err, "BPE with %s is not supported; see docs/tokenizers.md", affixes[i]);
    size_t mapping = 0;
    while (mapping < p->pre_tokenizer.count && !is_type(step_at(p->pre_tokenizer, mapping), "ByteLevel"))
        mapping++;
    return (mapping < p->pre_tokenizer.count ? read_byte_level(d, p, mapping, err)
                                             : read_sentencepiece(d, p, err)) &&
           read_merges(d, json_object_get(p->model, "merges"), err);
}

static bool read_wordpiece(draft *d, const pipeline *p, error *err) {
    const json_t *normalizer = step_at(p->normalizer, 0);
    if (p->normalizer.count != 1 || !is_type(normalizer, "BertNormalizer") ||
        !flag(normalizer, "clean_text", true))
        return unsupported("normalizer", p->normalizer.value, err);
    if (p->pre_tokenizer.count != 1 || !is_type(step_at(p->pre_tokenizer, 0), "BertPreTokenizer"))
        return unsupported("pre-tokenizer", p->pre_tokenizer.value, err);
    if (!member_is(p->model, "continuing_subword_prefix", "##") ||
        json_integer_value(json_object_get(p->model, "max_input_chars_per_word")) != WORDPIECE_LONGEST_WORD)
        return fail(err, "WordPiece is supported only with the prefix ## and words of up to %d characters",
                    WORDPIECE_LONGEST_WORD);
    bool lowercase = flag(normalizer, "lowercase", true);
    draft_use_wordpiece(d, lowercase, flag(normalizer, "strip_accents", lowercase),
                        flag(normalizer, "handle_chinese_chars", true));
    return true;
}

static bool read_charsmap(draft *d, const json_t *step, error *err) {
    meta_string text = json_meta_string(json_object_get(step, "precompiled_charsmap"));
    if (!text.size)
        return true;
    buffer bytes = {0};
    bool ok = draft_decode_base64(&bytes, text)
                  ? charsmap_load(&(charsmap){0}, (meta_string){bytes.data, bytes.size}, &d->mem, err)
                  : buffer_ok(&bytes, err) &&
                        fail(err, "precompiled_charsmap is not base64; download the file again");
    if (ok)
        meta_set_array(d->meta, KEY_CHARSMAP, META_U8, bytes.data, bytes.size);
    buffer_free(&bytes);
    return ok;
}

/* These are the steps, each optional, that transformers has made of SentencePiece's settings. */
static bool read_unigram_steps(draft *d, const pipeline *p, error *err) {
    bool splits = is_type(step_at(p->pre_tokenizer, 0), "WhitespaceSplit");
    const json_t *map = step_at(p->normalizer, 0);
    bool maps = is_type(map, "Precompiled");
    const json_t *strip = step_at(p->normalizer, maps);
    bool strips =
        is_type(strip, "Strip") && !flag(strip, "strip_left", true) && flag(strip, "strip_right", true);
    const json_t *replace = step_at(p->normalizer, (size_t)maps + strips);
    bool squeezes =
        is_type(replace, "Replace") && member_is(json_object_get(replace, "pattern"), "Regex", " {2,}") &&
        (member_is(replace, "content", " ") || (!splits && member_is(replace, "content", SPACE_MARK)));
    if (p->normalizer.count != (size_t)maps + strips + squeezes)
        return unsupported("normalizer", p->normalizer.value, err);
    meta_set_bool(d->meta, KEY_SQUEEZE_SPACES, squeezes || splits);
    if (squeezes && !splits)
        meta_set_bool(d->meta, KEY_SPLIT_WORDS, false);
    if (strips)
        meta_set_bool(d->meta, KEY_STRIP_RIGHT, true);
    return (!maps || read_charsmap(d, map, err)) && read_metaspace(d, p, splits, err);
}

static bool read_unigram(draft *d, const pipeline *p, error *err) {
    const json_t *pieces = json_object_get(p->model, "vocab"), *unknown = json_object_get(p->model, "unk_id");
    if (!json_is_integer(unknown) || (size_t)json_integer_value(unknown) >= json_array_size(pieces) ||
        flag(p->model, "byte_fallback", false))
        return fail(err,
                    "Unigram is supported only with an unk_id in its vocabulary, and without byte_fallback");
    for (size_t id = 0; id < json_array_size(pieces); id++) {
        const json_t *piece = json_array_get(pieces, id), *score = json_array_get(piece, 1);
        draft_token *token =
            draft_set(d, (int64_t)id, json_meta_string(json_array_get(piece, 0)), TOKEN_NORMAL, err);
        if (!token)
            return false;
        if (!json_is_number(score) || fabs(json_number_value(score)) > 1e30 ||
            token->text.size > UNIGRAM_LONGEST_PIECE)
            return fail(err,
                        "piece %zu needs a score, and a text of at most %d bytes; download the file again",
                        id, UNIGRAM_LONGEST_PIECE);
        token->score = (float)json_number_value(score);
    }
    d->model = MODEL_UNIGRAM;
    d->unknown = (int32_t)json_integer_value(unknown);
    d->tokens.items[d->unknown].kind = TOKEN_UNKNOWN;
    return draft_index(d, err) && read_unigram_steps(d, p, err);
}

static bool read_model(draft *d, const pipeline *p, error *err) {
    /* The oldest files name no type. */
    const json_t *type = json_member(p->model, "type");
    if (type ? is_type(p->model, "Unigram") : json_is_array(json_object_get(p->model, "vocab")))
        return read_unigram(d, p, err);
    bool is_bpe = type ? is_type(p->model, "BPE") : json_member(p->model, "merges") != NULL;
    bool is_wordpiece =
        type ? is_type(p->model, "WordPiece") : json_member(p->model, "max_input_chars_per_word") != NULL;
    if (!is_bpe && !is_wordpiece)
        return unsupported("tokenizer model", type, err);
    if (!draft_set_vocabulary(d, json_object_get(p->model, "vocab"), err))
        return false;
    d->unknown = draft_find(d, json_meta_string(json_object_get(p->model, "unk_token")));
    return is_bpe ? read_bpe(d, p, err) : read_wordpiece(d, p, err);
}

static bool read_added_tokens(draft *d, const json_t *list, error *err) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *added = json_array_get(list, i), *given = json_object_get(added, "id");
        meta_string text = json_meta_string(json_object_get(added, "content"));
        int64_t id = draft_find(d, text);
        /* Gemma lists runs of U+2581 as added tokens, but BPE's merges are what produce them from spaces. */
        if (id != TOKEN_NONE && !flag(added, "special", false) &&
            strcmp(d->model, MODEL_SENTENCEPIECE) == 0 && strstr(text.data, SPACE_MARK))
            continue;
        if (id == TOKEN_NONE && json_is_integer(given))
            id = json_integer_value(given);
        if (!draft_declare(d, id, added, err))
            return false;
    }
    return draft_index(d, err);
}

/* The id behind {"SpecialToken": {"id": NAME}} in a template. */
static int32_t template_token(const draft *d, const json_t *step, const json_t *piece) {
    const char *name = json_member_string(json_object_get(piece, "SpecialToken"), "id");
    const json_t *special = name ? json_object_get(json_object_get(step, "special_tokens"), name) : NULL;
    const json_t *ids = json_object_get(special, "ids");
    json_int_t id = json_array_size(ids) == 1 ? json_integer_value(json_array_get(ids, 0)) : TOKEN_NONE;
    return id >= 0 && id < (json_int_t)d->tokens.count ? (int32_t)id : TOKEN_NONE;
}

static bool read_template(draft *d, const json_t *step) {
    const json_t *pieces = json_object_get(step, "single");
    d->bos = template_token(d, step, json_array_get(pieces, 0));
    size_t at = d->bos != TOKEN_NONE;
    d->eos = template_token(d, step, json_array_get(pieces, at + 1));
    const json_t *pair = json_object_get(step, "pair");
    d->add_separator =
        d->eos != TOKEN_NONE && template_token(d, step, json_array_get(pair, at + 2)) == d->eos;
    return json_member(json_array_get(pieces, at), "Sequence") &&
           json_array_size(pieces) == at + 1 + (d->eos != TOKEN_NONE);
}

static bool read_framing(draft *d, const json_t *step) {
    if (is_type(step, "TemplateProcessing"))
        return read_template(d, step);
    d->bos = draft_find(d, json_meta_string(json_array_get(json_object_get(step, "cls"), 0)));
    d->eos = draft_find(d, json_meta_string(json_array_get(json_object_get(step, "sep"), 0)));
    d->add_separator = is_type(step, "RobertaProcessing");
    return (is_type(step, "BertProcessing") || is_type(step, "RobertaProcessing")) && d->bos != TOKEN_NONE &&
           d->eos != TOKEN_NONE;
}

static bool read_post_processor(draft *d, step_list steps, error *err) {
    for (size_t i = 0; i < steps.count; i++) {
        if (is_type(step_at(steps, i), "ByteLevel")) /* changes offsets only */
            continue;
        if (d->framing_known || !read_framing(d, step_at(steps, i)))
            return unsupported("post-processor", steps.value, err);
        d->framing_known = true;
        d->add_bos = d->bos != TOKEN_NONE;
        d->add_eos = d->eos != TOKEN_NONE;
    }
    return true;
}

bool read_tokenizer_json(draft *d, const char *path, error *err) {
    json_t *root = json_read_object(path, err);
    if (!root)
        return false;
    pipeline p = {
        .model = json_object_get(root, "model"),
        .normalizer = steps_of(root, "normalizer", "normalizers"),
        .pre_tokenizer = steps_of(root, "pre_tokenizer", "pretokenizers"),
        .post_processor = steps_of(root, "post_processor", "processors"),
    };
    bool ok = read_model(d, &p, err) && read_added_tokens(d, json_object_get(root, "added_tokens"), err) &&
              read_post_processor(d, p.post_processor, err);
    json_decref(root);
    return ok || fail_in(err, "%s", path);
}
