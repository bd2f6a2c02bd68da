/* Character classes and normal forms, as the `tokenizers` library defines them. */
#pragma once

#include "base/utf8.h"

/* All are false for the negative codes that utf8_decode() gives to bad bytes. */
bool unicode_is_space(int32_t code);
bool unicode_is_word(int32_t code);
bool unicode_is_punctuation(int32_t code);

/* Decodes the last character of a non-empty text and returns its length. */
size_t unicode_decode_last(const char *text, size_t size, int32_t *code);

/* Appends a character's lower case, whatever its neighbours. */
void unicode_append_lower(buffer *out, int32_t code);

typedef enum normal_form {
    FORM_NFC,
    FORM_NFD,
} normal_form;

/* Appends the text in a normal form. Bytes that are not UTF-8 pass through. */
void unicode_normalize(buffer *out, const char *text, size_t size, normal_form form);
