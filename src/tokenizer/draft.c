#include "tokenizer/draft.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

draft_token *draft_set(draft *d, int64_t id, meta_string text, token_kind kind, error *err) {
    if (id < 0 || id >= VOCABULARY_LIMIT || !text.data || text.size > TOKEN_SIZE_LIMIT) {
        fail(err,
             "token %" PRId64
             " needs an id from 0 to %d and a text of at most %d bytes; download the file again",
             id, VOCABULARY_LIMIT - 1, TOKEN_SIZE_LIMIT);
        return NULL;
    }
    text.data = arena_copy(&d->mem, text.data, text.size);
    if (!text.data || !array_reserve(&d->tokens, (size_t)id + 1)) {
        fail_memory(err);
        return NULL;
    }
    while (d->tokens.count <= (size_t)id)
        d->tokens.items[d->tokens.count++] = (draft_token){.kind = TOKEN_UNUSED};
    d->tokens.items[id] = (draft_token){.text = text, .kind = kind};
    return &d->tokens.items[id];
}

bool draft_index(draft *d, error *err) {
    meta_string *texts = ARENA_NEW(&d->mem, meta_string, d->tokens.count);
    if (!texts)
        return fail_memory(err);
    if (!index_create(&d->index, texts, d->tokens.count, &d->mem, err))
        return false;
    for (size_t id = 0; id < d->tokens.count; id++) {
        texts[id] = d->tokens.items[id].text;
        if (texts[id].size)
            index_add(&d->index, (int32_t)id);
    }
    return true;
}

int32_t draft_find(const draft *d, meta_string text) {
    return index_find(&d->index, text.data, text.size);
}

bool draft_set_vocabulary(draft *d, json_t *vocabulary, error *err) {
    if (!json_object_size(vocabulary))
        return fail(err, "there is no vocabulary in it; download the file again");
    const char *text;
    size_t size;
    json_t *id;
    json_object_keylen_foreach (vocabulary, text, size, id) {
        if (!json_is_integer(id))
            return fail(err, "the id of token \"%.64s\" is not an integer; download the file again", text);
        if (!draft_set(d, json_integer_value(id), (meta_string){text, size}, TOKEN_NORMAL, err))
            return false;
    }
    return draft_index(d, err);
}

bool draft_declare(draft *d, int64_t id, const json_t *added, error *err) {
    static const struct {
        const char *key;
        uint8_t bit;
    } flags[] = {{"lstrip", MATCH_STRIP_LEFT},
                 {"rstrip", MATCH_STRIP_RIGHT},
                 {"single_word", MATCH_WHOLE_WORD},
                 {"normalized", MATCH_NORMALIZED}};
    bool special = json_is_true(json_object_get(added, "special"));
    draft_token *token = draft_set(d, id, json_meta_string(json_object_get(added, "content")),
                                   special ? TOKEN_CONTROL : TOKEN_USER_DEFINED, err);
    if (!token)
        return false;
    token->declared = true;
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (json_is_true(json_object_get(added, flags[i].key)))
            token->matching |= flags[i].bit;
    return true;
}

bool draft_add_merge(draft *d, meta_string left, meta_string right, error *err) {
    char joined[2 * TOKEN_SIZE_LIMIT];
    int32_t result = TOKEN_NONE;
    if (left.size && right.size && draft_find(d, left) != TOKEN_NONE && draft_find(d, right) != TOKEN_NONE) {
        memcpy(joined, left.data, left.size);
        memcpy(joined + left.size, right.data, right.size);
        result = draft_find(d, (meta_string){joined, left.size + right.size});
    }
    if (result == TOKEN_NONE)
        return fail(
            err, "merge %zu does not join two tokens of the vocabulary into a third; download the file again",
            d->merges.count + 1);
    /* Spaces are replaced before merging, so a merge that holds one never applies. */
    if (memchr(joined, ' ', left.size + right.size))
        return true;
    char *line = ARENA_NEW(&d->mem, char, left.size + right.size + 2);
    if (!line || !array_push(&d->merges, (meta_string){line, left.size + right.size + 1}))
        return fail_memory(err);
    memcpy(line, left.data, left.size);
    line[left.size] = ' ';
    memcpy(line + left.size + 1, right.data, right.size);
    /* With this score, a program that ignores the merges, such as llama.cpp, merges in nearly the same order.
     */
    if (d->tokens.items[result].score == 0)
        d->tokens.items[result].score = -(float)d->merges.count;
    return true;
}

bool draft_add_merge_line(draft *d, meta_string line, error *err) {
    const char *gap = line.size ? memchr(line.data, ' ', line.size) : NULL;
    if (!gap)
        return fail(err, "merge %zu is not a pair of tokens; download the file again", d->merges.count + 1);
    size_t left = (size_t)(gap - line.data);
    return draft_add_merge(d, (meta_string){line.data, left}, (meta_string){gap + 1, line.size - left - 1},
                           err);
}

void draft_use_byte_level(draft *d, const pre_tokenizer *pre, bool ignore_merges, bool nfc) {
    d->model = MODEL_BYTE_LEVEL;
    meta_set_string(d->meta, KEY_PRE, pre->name);
    if (ignore_merges != pre->ignore_merges)
        meta_set_bool(d->meta, KEY_IGNORE_MERGES, ignore_merges);
    if (nfc)
        meta_set_bool(d->meta, KEY_NFC, true);
}

void draft_use_wordpiece(draft *d, bool lowercase, bool strip_accents, bool split_ideographs) {
    d->model = MODEL_WORDPIECE;
    meta_set_bool(d->meta, KEY_LOWERCASE, lowercase);
    meta_set_bool(d->meta, KEY_STRIP_ACCENTS, strip_accents);
    if (split_ideographs)
        meta_remove(d->meta, KEY_SPLIT_IDEOGRAPHS);
    else
        meta_set_bool(d->meta, KEY_SPLIT_IDEOGRAPHS, false);
}

void draft_use_bert_settings(draft *d, const folder_settings *settings) {
    const json_t *config = settings->tokenizer_config, *strip = json_member(config, "strip_accents");
    bool lowercase = !json_is_false(json_member(config, "do_lower_case"));
    draft_use_wordpiece(d, lowercase, strip ? json_is_true(strip) : lowercase,
                        !json_is_false(json_member(config, "tokenize_chinese_chars")));
}

void draft_use_xlm_roberta_settings(draft *d, const folder_settings *settings) {
    meta_set_bool(d->meta, KEY_ADD_SPACE,
                  !json_is_false(json_member(settings->tokenizer_config, "add_prefix_space")));
    meta_set_bool(d->meta, KEY_SQUEEZE_SPACES, true);
    meta_set_bool(d->meta, KEY_SPLIT_AT_SPACES, true);
    meta_remove(d->meta, KEY_PREPEND_SCHEME);
    meta_remove(d->meta, KEY_SPLIT_WORDS);
    meta_remove(d->meta, KEY_STRIP_RIGHT);
}

bool draft_decode_base64(buffer *out, meta_string text) {
    if (!text.size || text.size % 4 || text.size > JSON_FILE_LIMIT)
        return false;
    size_t size = text.size / 4 * 3;
    uint8_t *bytes = buffer_extend(out, size);
    if (!bytes || EVP_DecodeBlock(bytes, (const uint8_t *)text.data, (int)text.size) != (int)size)
        return false;
    /* libcrypto decodes the padding to zeros. */
    buffer_truncate(out, out->size - (text.data[text.size - 1] == '=') - (text.data[text.size - 2] == '='));
    return true;
}

void draft_free(draft *d) {
    free(d->tokens.items);
    free(d->merges.items);
    arena_free(&d->mem);
}
