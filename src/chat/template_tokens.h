/* The special tokens that transformers passes to a chat template, such as pad_token. */
#pragma once

#include "format/metadata.h"

typedef struct template_token {
    const char *name, *text; /* an empty text means that the variable is undefined */
} template_token;

typedef struct template_tokens {
    template_token *items;
    size_t count;
} template_tokens;

/* Copies them into `mem`. bos_token and eos_token are listed only if they are not the tokenizer's own. */
bool template_tokens_read(template_tokens *out, const metadata *meta, arena *mem, error *err);
/* NULL if there is none of that name. */
const template_token *template_tokens_find(const template_tokens *tokens, const char *name);
