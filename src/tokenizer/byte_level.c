/* Byte-level BPE: a pre-tokenizer cuts words, and merging starts from their bytes. */
#include "base/util.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/unicode.h"

/* Stored tokens spell each byte as a visible character. Those of Latin-1 stand for themselves, and the other
 * bytes take the characters from U+0100 on, in order. */
static const struct {
    int32_t first_code;
    int first_byte, count;
} alphabet[] = {
    {0x21, 0x21, 94}, {0xa1, 0xa1, 12}, {0xae, 0xae, 82}, {0x100, 0, 33}, {0x121, 0x7f, 34}, {0x143, 0xad, 1},
};

/* -1 for a character outside the alphabet. */
static int byte_of_code(int32_t code) {
    for (size_t i = 0; i < COUNT_OF(alphabet); i++)
        if (code >= alphabet[i].first_code && code < alphabet[i].first_code + alphabet[i].count)
            return alphabet[i].first_byte + code - alphabet[i].first_code;
    return -1;
}

static void unspell(buffer *out, meta_string spelling) {
    for (size_t at = 0, length; at < spelling.size; at += length) {
        int32_t code;
        length = utf8_decode(spelling.data + at, spelling.size - at, &code);
        int byte = byte_of_code(code);
        if (byte >= 0)
            buffer_putc(out, (char)byte);
        else
            buffer_append(out, spelling.data + at, length);
    }
}

void byte_level_spell(buffer *out, meta_string bytes) {
    for (size_t at = 0; at < bytes.size; at++) {
        for (size_t i = 0; i < COUNT_OF(alphabet); i++) {
            int offset = (uint8_t)bytes.data[at] - alphabet[i].first_byte;
            if (offset >= 0 && offset < alphabet[i].count)
                utf8_append(out, alphabet[i].first_code + offset);
        }
    }
}

static bool find_byte_tokens(tokenizer *tok, const token_index *by_spelling, error *err) {
    buffer spelling = {0};
    for (int byte = 0; byte < 256; byte++) {
        buffer_truncate(&spelling, 0);
        byte_level_spell(&spelling, (meta_string){&(char){(char)byte}, 1});
        tok->bpe.byte_tokens[byte] = index_find(by_spelling, spelling.data, spelling.size);
    }
    bool ok = buffer_ok(&spelling, err);
    buffer_free(&spelling);
    return ok;
}

static bool load(tokenizer *tok, const metadata *meta, const token_index *by_spelling, error *err) {
    const char *name = meta_get_string(meta, KEY_PRE);
    if (!name)
        return fail(err, KEY_PRE " is missing, so the pre-tokenizer is unknown; convert the model again");
    const pre_tokenizer *pre = pre_tokenizer_named(name);
    if (!pre)
        return fail(err,
                    "the pre-tokenizer \"%.64s\" is not supported; docs/tokenizers.md lists those that are",
                    name);
    tok->add_bos = pre->add_bos;
    tok->add_separator = pre->add_separator;
    tok->bpe.ignore_merges = pre->ignore_merges;
    meta_get_bool(meta, KEY_IGNORE_MERGES, &tok->bpe.ignore_merges);
    meta_get_bool(meta, KEY_NFC, &tok->nfc);
    tok->split = splitter_create(pre, err);
    return tok->split && find_byte_tokens(tok, by_spelling, err) &&
           bpe_load(tok, meta, KEY_MERGES, by_spelling, err);
}

static void normalize(const tokenizer *tok, meta_string text, buffer *out) {
    if (tok->nfc)
        unicode_normalize(out, text.data, text.size, FORM_NFC);
    else
        buffer_append(out, text.data, text.size);
}

static void encode_word(void *enc, const char *word, size_t size) {
    bpe_encode_word(enc, word, size);
}

/* Some vocabularies lack the bytes that UTF-8 never uses. Such a byte is encoded as U+FFFD. */
static void encode_bad_byte(encoder *enc, uint8_t byte) {
    if (enc->tok->bpe.byte_tokens[byte] != TOKEN_NONE)
        encoder_emit(enc, enc->tok->bpe.byte_tokens[byte]);
    else
        bpe_encode_word(enc, "\xef\xbf\xbd", 3);
}

static void encode(encoder *enc, meta_string text, bool first) {
    (void)first;
    for (size_t at = 0; at < text.size; at++) {
        size_t valid = utf8_valid_prefix(text.data + at, text.size - at);
        if (valid && !splitter_run(enc->tok->split, text.data + at, valid, encode_word, enc))
            enc->failed = true;
        at += valid;
        if (at < text.size)
            encode_bad_byte(enc, (uint8_t)text.data[at]);
    }
}

const algorithm byte_level_algorithm = {MODEL_BYTE_LEVEL, unspell, load, normalize, encode};
