/* Fill in the middle (FIM): the prompt that asks a model for the text between a prefix and a suffix. */
#pragma once

#include "session/session.h"

/* Any but the first two may be TOKEN_NONE. Without `middle`, the suffix comes before the prefix. */
typedef struct infill_tokens {
    int32_t prefix, suffix, middle;
    int32_t repository, separator; /* for other files */
    int32_t padding, end;
} infill_tokens;

/* Takes them from the file's keys, or else by their usual spellings. False if the model has none. */
bool infill_find_tokens(infill_tokens *out, const tokenizer *tok, const metadata *meta);

typedef struct infill_file {
    meta_string name, text;
} infill_file;

typedef struct infill_input {
    infill_tokens tokens;
    meta_string prefix, suffix;
    const infill_file *files; /* further context, which goes first */
    size_t file_count;
} infill_input;

/* Appends the prompt's tokens. Control tokens that the texts spell stay text. */
bool infill_encode(const tokenizer *tok, const infill_input *input, token_list *out, error *err);
/* Makes the reply end where the model would go on to another file or another gap. */
void infill_add_stop_tokens(const infill_tokens *tokens, sampling *how);
