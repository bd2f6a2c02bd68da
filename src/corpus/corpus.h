/* Text to calibrate or evaluate on: a plain file, or records of texts and chats as JSON or JSON Lines. */
#pragma once

#include "tokenizer/tokenizer.h"

/* A zeroed one is empty. */
typedef struct corpus {
    token_list tokens; /* of all documents, one after another */
    ARRAY(size_t)
    starts; /* where each document begins. A plain file is one, and so is each record or chat. */
} corpus;

/* Appends the documents of these files; "-" is standard input. A text gets BOS if the model asks for one, and
 * its control tokens stay text unless `parse_special`. A chat is rendered by the template in `meta`, and a
 * text that this template rendered counts as a chat. Free `out` whether this succeeds or not. */
bool corpus_read(corpus *out, const char *const *paths, size_t count, const tokenizer *tok,
                 const metadata *meta, bool parse_special, error *err);
void corpus_free(corpus *text);

static inline size_t corpus_document_end(const corpus *text, size_t document) {
    return document + 1 < text->starts.count ? text->starts.items[document + 1] : text->tokens.count;
}
