/* Tokens to text, in whole characters. */
#include <string.h>

#include "base/utf8.h"
#include "tokenizer/algorithm.h"

static void append_whole_characters(token_decoder *decoder, meta_string bytes, buffer *out) {
    char joined[sizeof decoder->held + TOKEN_SIZE_LIMIT];
    size_t size = decoder->held_size + bytes.size;
    memcpy(joined, decoder->held, decoder->held_size);
    memcpy(joined + decoder->held_size, bytes.data, bytes.size);
    size_t used = utf8_append_repaired(out, joined, size, false);
    decoder->held_size = (uint8_t)(size - used);
    memcpy(decoder->held, joined + used, decoder->held_size);
}

void token_decoder_push(token_decoder *decoder, int32_t id, buffer *out) {
    token_kind kind = tokenizer_kind(decoder->tok, id);
    meta_string bytes = tokenizer_bytes(decoder->tok, id);
    if (!bytes.size || (!decoder->show_control && (kind == TOKEN_CONTROL || kind == TOKEN_UNKNOWN)))
        return;
    if (decoder->at_start && decoder->tok->prefix != PREFIX_NONE && bytes.data[0] == ' ')
        bytes = (meta_string){bytes.data + 1, bytes.size - 1};
    decoder->at_start = false;
    append_whole_characters(decoder, bytes, out);
}

void token_decoder_finish(token_decoder *decoder, buffer *out) {
    if (decoder->held_size)
        utf8_append(out, UTF8_REPLACEMENT);
    decoder->held_size = 0;
}

void tokenizer_decode(const tokenizer *tok, const int32_t *ids, size_t count, bool show_control,
                      buffer *out) {
    token_decoder decoder = {.tok = tok, .show_control = show_control, .at_start = true};
    for (size_t i = 0; i < count; i++)
        token_decoder_push(&decoder, ids[i], out);
    token_decoder_finish(&decoder, out);
}
