/* Text to calibrate or evaluate on: a plain file, or JSON Lines of texts and chats. */
#pragma once

#include "tokenizer/tokenizer.h"

/* A zeroed one is empty. */
typedef struct corpus {
    token_list tokens;    /* of all documents, one after another */
    ARRAY(size_t) starts; /* where each document begins. A plain file is one; in JSON Lines each line is. */
} corpus;

/* Appends a file's documents; "-" is standard input. A text gets BOS if the model asks for one, and its
 * control tokens stay text unless `parse_special`. A chat is rendered by the template in `meta`. Free `out`
 * whether this succeeds or not. */
bool corpus_read(corpus *out, const char *path, const tokenizer *tok, const metadata *meta,
                 bool parse_special, error *err);
void corpus_free(corpus *text);
