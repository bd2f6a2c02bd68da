/* Text to tokens: cut out added tokens, normalize what is between, cut again, and run the algorithm. */
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/unicode.h"

enum {
    SCRATCH_PER_BYTE = 48, /* for a text that is one long word, which is the worst */
    TEXT_LIMIT = 1 << 30,  /* so that offsets fit in 32 bits even after normalizing */
};

typedef void stretch_encoder(encoder *enc, meta_string text, bool first);

static void encode_around(encoder *enc, const added_set *added, meta_string text, encode_options options,
                          bool first, stretch_encoder *encode_between) {
    for (size_t at = 0; at < text.size && !enc->failed;) {
        added_match match = added_find(added, text, at, options);
        if (match.start > at)
            encode_between(enc, (meta_string){text.data + at, match.start - at}, first && at == 0);
        encoder_emit(enc, match.id);
        at = match.end;
    }
}

void tokenizer_normalize(const tokenizer *tok, meta_string text, buffer *out) {
    buffer lower = {0};
    for (size_t at = 0, length; tok->lowercase_first && at < text.size; at += length) {
        int32_t code;
        length = utf8_decode(text.data + at, text.size - at, &code);
        if (code < 0)
            buffer_append(&lower, text.data + at, length);
        else
            unicode_append_lower(&lower, code);
    }
    tok->algorithm->normalize(tok, lower.size ? (meta_string){lower.data, lower.size} : text, out);
    out->failed = out->failed || lower.failed;
    buffer_free(&lower);
}

static void normalize_and_encode(encoder *enc, meta_string text, bool first) {
    const tokenizer *tok = enc->tok;
    buffer_truncate(&enc->normalized, 0);
    tokenizer_normalize(tok, text, &enc->normalized);
    meta_string normalized = {enc->normalized.data, enc->normalized.size};
    encode_around(enc, &tok->normalized_added, normalized, (encode_options){0}, first,
                  tok->algorithm->encode);
}

/* A chat template often spells BOS itself, and two of them harm the model's answers. */
static void drop_second_bos(token_list *out, size_t start) {
    if (out->count - start < 2 || out->items[start] != out->items[start + 1])
        return;
    out->count--;
    memmove(out->items + start, out->items + start + 1, (out->count - start) * sizeof *out->items);
}

bool tokenizer_encode(const tokenizer *tok, const char *text, size_t size, encode_options options,
                      token_list *out, error *err) {
    if (size > TEXT_LIMIT)
        return fail_as(err, ERROR_USAGE, "the text has more than %d bytes; tokenize it in parts", TEXT_LIMIT);
    uint64_t mark = account_mark();
    if (!account_charge((uint64_t)size * SCRATCH_PER_BYTE, err))
        return false;
    encoder enc = {.tok = tok, .out = out};
    size_t start = out->count;
    bool add_bos = options.add_special && tok->add_bos;
    if (add_bos)
        encoder_emit(&enc, tok->bos);
    encode_around(&enc, &tok->raw_added, (meta_string){text, size}, options, true, normalize_and_encode);
    if (add_bos)
        drop_second_bos(out, start);
    if (options.add_special && tok->add_eos)
        encoder_emit(&enc, tok->eos);

    bool failed = enc.failed || enc.normalized.failed || enc.scratch.failed;
    buffer_free(&enc.normalized);
    buffer_free(&enc.scratch);
    free(enc.symbols.items);
    free(enc.tournament.items);
    free(enc.last_pieces.items);
    account_refund_to(mark);
    if (failed)
        out->count = start;
    return !failed || fail_memory(err);
}
