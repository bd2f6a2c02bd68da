/* SentencePiece-style BPE: merging starts from characters, and one that the vocabulary lacks falls back to
 * its bytes. */
#include <stdio.h>
#include <string.h>

#include "tokenizer/algorithm.h"

void unmark_spaces(buffer *out, meta_string text) {
    const char *rest = text.data, *end = text.data + text.size;
    for (const char *mark; (mark = memmem(rest, (size_t)(end - rest), SPACE_MARK, strlen(SPACE_MARK)));) {
        buffer_append(out, rest, (size_t)(mark - rest));
        buffer_putc(out, ' ');
        rest = mark + strlen(SPACE_MARK);
    }
    buffer_append(out, rest, (size_t)(end - rest));
}

bool pieces_load_prefix(tokenizer *tok, const metadata *meta, space_prefix usual, error *err) {
    bool add_space = true;
    meta_get_bool(meta, KEY_ADD_SPACE, &add_space);
    const char *scheme = meta_get_string(meta, KEY_PREPEND_SCHEME);
    if (!add_space)
        tok->prefix = PREFIX_NONE;
    else if (!scheme)
        tok->prefix = usual;
    else if (strcmp(scheme, "always") == 0)
        tok->prefix = PREFIX_MISSING;
    else if (strcmp(scheme, "first") == 0)
        tok->prefix = PREFIX_FIRST;
    else
        return fail(err, KEY_PREPEND_SCHEME " must be \"always\" or \"first\"; convert the model again");
    return true;
}

bool pieces_load_scores(tokenizer *tok, const metadata *meta, error *err) {
    const meta_entry *scores = meta_find_array(meta, KEY_SCORES, META_F32);
    if (!scores || scores->count != tok->size)
        return fail(err, KEY_SCORES " must hold one f32 for each of the %zu tokens; convert the model again",
                    tok->size);
    tok->scores = (const float *)arena_copy(&tok->mem, scores->values, tok->size * sizeof(float));
    return tok->scores || fail_memory(err);
}

static bool find_joined_bytes(tokenizer *tok, error *err) {
    uint8_t *joined = ARENA_NEW(&tok->mem, uint8_t, 256 * 256);
    if (!joined)
        return fail_memory(err);
    for (size_t id = 0; id < tok->size; id++) {
        const uint8_t *bytes = (const uint8_t *)tok->bytes[id].data;
        for (size_t i = 1; tok->kinds[id] != TOKEN_CONTROL && i < tok->bytes[id].size; i++)
            joined[bytes[i - 1] * 256 + bytes[i]] = true;
    }
    for (size_t byte = 0; tok->split_at_spaces && byte < 256; byte++)
        joined[byte * 256 + ' '] = false;
    tok->joined = joined;
    return true;
}

static bool load_pieces(tokenizer *tok, const metadata *meta, const char *merges_key,
                        const token_index *by_spelling, error *err) {
    tok->add_bos = true;
    tok->bpe.by_character = true;
    for (int byte = 0; byte < 256; byte++) {
        char spelling[8];
        int size = snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        tok->bpe.byte_tokens[byte] = index_find(by_spelling, spelling, (size_t)size);
    }
    meta_get_bool(meta, KEY_SPLIT_AT_SPACES, &tok->split_at_spaces);
    return find_joined_bytes(tok, err) && bpe_load(tok, meta, merges_key, by_spelling, err);
}

static bool load(tokenizer *tok, const metadata *meta, const token_index *by_spelling, error *err) {
    /* SentencePiece's default ids, which early GGUF files do not store. */
    tok->unknown = 0;
    tok->bos = 1;
    tok->eos = 2;
    const char *merges_key = meta_find(meta, KEY_PIECE_MERGES) ? KEY_PIECE_MERGES : NULL;
    return pieces_load_prefix(tok, meta, PREFIX_EACH, err) &&
           load_pieces(tok, meta, merges_key, by_spelling, err);
}

static bool load_ranked(tokenizer *tok, const metadata *meta, const token_index *by_spelling, error *err) {
    return load_pieces(tok, meta, KEY_MERGES, by_spelling, err);
}

static void normalize(const tokenizer *tok, meta_string text, buffer *out) {
    if (tok->prefix == PREFIX_EACH)
        buffer_putc(out, ' ');
    unmark_spaces(out, text);
}

/* There is no pre-tokenizer, but no merge can cross between two bytes that no token holds side by side.
 * Cutting there gives short words and the same result. */
static void encode_words(encoder *enc, const char *text, size_t size) {
    const uint8_t *bytes = (const uint8_t *)text;
    size_t start = 0;
    for (size_t at = 1; at < size; at++) {
        if (!enc->tok->joined[bytes[at - 1] * 256 + bytes[at]] && (bytes[at] & 0xc0) != 0x80) {
            bpe_encode_word(enc, text + start, at - start);
            start = at;
        }
    }
    bpe_encode_word(enc, text + start, size - start);
}

static void encode(encoder *enc, meta_string text, bool first) {
    if (text.data[0] == ' ' || !pieces_want_prefix(enc->tok, first)) {
        encode_words(enc, text.data, text.size);
        return;
    }
    buffer_truncate(&enc->scratch, 0);
    buffer_putc(&enc->scratch, ' ');
    buffer_append(&enc->scratch, text.data, text.size);
    if (!enc->scratch.failed)
        encode_words(enc, enc->scratch.data, enc->scratch.size);
}

const algorithm sentencepiece_algorithm = {MODEL_SENTENCEPIECE, unmark_spaces, load, normalize, encode};
const algorithm ranked_pieces_algorithm = {MODEL_RANKED_PIECES, unmark_spaces, load_ranked, normalize,
                                           encode};
