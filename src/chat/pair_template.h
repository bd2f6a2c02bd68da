/* The prompt in which a decoder that reranks sees a query and a document. It is stored as llama.cpp stores
 * it: a text with the slots {query} and {document}. */
#pragma once

#include "chat/chat_template.h"

#define PAIR_TEMPLATE_KEY CHAT_TEMPLATE_KEY ".rerank"
/* The same with the slot {instruction} too, for a request that brings its own. */
#define INSTRUCTED_PAIR_TEMPLATE_KEY "ingot.embedding.instructed_template"

typedef struct pair_texts {
    meta_string query, document;
    meta_string instruction; /* `data` is NULL if there is none */
} pair_texts;

/* Sets the keys from the chat template in `meta`, which gets the roles "query" and "document" as it does from
 * sentence-transformers. `instruction` is NULL or the default one, which is the system message.
 * ERROR_NOT_FOUND if there is no template, or if it does not show both texts. */
bool pair_template_import(metadata *meta, const char *instruction, bool add_generation_prompt, error *err);

/* Replaces the contents of *out. The texts are masked, and no slot is looked for in them. */
void pair_template_fill(const char *slotted, const pair_texts *texts, chat_prompt *out);
