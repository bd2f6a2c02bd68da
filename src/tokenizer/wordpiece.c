/* WordPiece behind BERT's normalizer: each word is cut into the longest known pieces, from the left. A piece
 * that begins a word is stored with a space in front, and the others without their "##". */
#include <utf8proc.h>

#include "base/util.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/unicode.h"

static bool load(tokenizer *tok, const metadata *meta, const token_index *by_spelling, error *err) {
    tok->bos = index_find(by_spelling, "[CLS]", 5);
    tok->eos = index_find(by_spelling, "[SEP]", 5);
    tok->unknown = index_find(by_spelling, "[UNK]", 5);
    tok->add_bos = tok->add_eos = tok->lowercase = tok->split_ideographs = true;
    tok->prefix = PREFIX_EACH;
    meta_get_bool(meta, KEY_LOWERCASE, &tok->lowercase);
    tok->strip_accents = tok->lowercase;
    meta_get_bool(meta, KEY_STRIP_ACCENTS, &tok->strip_accents);
    meta_get_bool(meta, KEY_SPLIT_IDEOGRAPHS, &tok->split_ideographs);
    return tok->unknown != TOKEN_NONE || meta_find(meta, KEY_UNKNOWN) ||
           fail(err, "the WordPiece vocabulary has no token for unknown words; convert the model again");
}

static bool is_ideograph(int32_t code) {
    static const int32_t blocks[][2] = {
        {0x3400, 0x4dbf},   {0x4e00, 0x9fff},   {0xf900, 0xfaff},   {0x20000, 0x2a6df},
        {0x2a700, 0x2b81f}, {0x2b920, 0x2ceaf}, {0x2f800, 0x2fa1f},
    };
    for (size_t i = 0; i < COUNT_OF(blocks) && code >= blocks[i][0]; i++)
        if (code <= blocks[i][1])
            return true;
    return false;
}

static bool is_dropped(int32_t code) {
    if (code == '\t' || code == '\n' || code == '\r')
        return false;
    return code < 0 || code == UTF8_REPLACEMENT || utf8proc_category(code) >= UTF8PROC_CATEGORY_CC;
}

/* Drops control characters, turns all white space into spaces, and puts spaces around CJK ideographs. */
static void clean(const tokenizer *tok, buffer *out, meta_string text) {
    for (size_t at = 0, length; at < text.size; at += length) {
        int32_t code;
        length = utf8_decode(text.data + at, text.size - at, &code);
        if (tok->split_ideographs && is_ideograph(code))
            buffer_printf(out, " %.*s ", (int)length, text.data + at);
        else if (!is_dropped(code))
            utf8_append(out, unicode_is_space(code) ? ' ' : code);
    }
}

static void fold(const tokenizer *tok, buffer *out, const buffer *text) {
    for (size_t at = 0; at < text->size;) {
        int32_t code;
        at += utf8_decode(text->data + at, text->size - at, &code);
        if (tok->strip_accents && utf8proc_category(code) == UTF8PROC_CATEGORY_MN)
            continue;
        if (tok->lowercase)
            unicode_append_lower(out, code);
        else
            utf8_append(out, code);
    }
}

static void normalize(const tokenizer *tok, meta_string text, buffer *out) {
    buffer cleaned = {0}, decomposed = {0};
    clean(tok, &cleaned, text);
    if (tok->strip_accents)
        unicode_normalize(&decomposed, cleaned.data, cleaned.size, FORM_NFD);
    fold(tok, out, tok->strip_accents ? &decomposed : &cleaned);
    out->failed = out->failed || cleaned.failed || decomposed.failed;
    buffer_free(&cleaned);
    buffer_free(&decomposed);
}

/* False if some part of the word has no piece. */
static bool emit_pieces(encoder *enc, const char *word, size_t size) {
    for (size_t at = 0, end; at < size; at = end) {
        int32_t id = TOKEN_NONE;
        for (end = size; end > at; end--) {
            id = index_find(&enc->tok->by_bytes, word + at, end - at);
            if (tokenizer_kind(enc->tok, id) == TOKEN_NORMAL)
                break;
        }
        if (end == at)
            return false;
        encoder_emit(enc, id);
    }
    return true;
}

static void encode_word(encoder *enc, const char *word, size_t size, size_t characters) {
    if (!size)
        return;
    size_t before = enc->out->count;
    buffer_truncate(&enc->scratch, 0);
    buffer_putc(&enc->scratch, ' ');
    buffer_append(&enc->scratch, word, size);
    if (characters > WORDPIECE_LONGEST_WORD || !emit_pieces(enc, enc->scratch.data, enc->scratch.size)) {
        enc->out->count = before;
        encoder_emit(enc, enc->tok->unknown);
    }
}

static void encode(encoder *enc, meta_string text, bool first) {
    (void)first;
    size_t start = 0, characters = 0;
    for (size_t at = 0, length; at < text.size; at += length) {
        int32_t code;
        length = utf8_decode(text.data + at, text.size - at, &code);
        if (code != ' ' && !unicode_is_punctuation(code)) {
            characters++;
            continue;
        }
        encode_word(enc, text.data + start, at - start, characters);
        if (code != ' ')
            encode_word(enc, text.data + at, length, 1);
        start = at + length;
        characters = 0;
    }
    encode_word(enc, text.data + start, text.size - start, characters);
}

const algorithm wordpiece_algorithm = {MODEL_WORDPIECE, unmark_spaces, load, normalize, encode};
