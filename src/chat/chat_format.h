/* How one model thinks and calls tools, found by reading and probing its chat template. */
#pragma once

#include <pthread.h>

#include "chat/chat_template.h"
#include "chat/syntax.h"
#include "chat/traits.h"

/* Any number of threads may share one. */
typedef struct chat_format {
    const tokenizer *tok;
    symbol_table symbols;
    const thinking_syntax *spelled_thinking; /* as a prompt's text has it; NULL if the model doesn't think */
    bool thinking_guessed;                   /* only from the vocabulary, so the model may never think */
    thinking_syntax thinking;                /* this and `calls` have symbols for control tokens */
    call_syntax calls;                       /* zeroed if the template knows no tools */
    const call_syntax *spelled_calls;        /* as a prompt's text has it, or NULL */
    bool lists_tools;          /* if not, but the template writes calls, a system message lists them */
    template_traits traits[2]; /* without tools, and with them */
    const char *efforts[EFFORT_COUNT]; /* by rank: what the template is given for an effort */
    bool takes_effort;                 /* the template reads reasoning_effort */
    arena mem;
    pthread_mutex_t lock;
    struct token_trie *trie; /* under the lock */
} chat_format;

/* `chat` may be NULL. `tok` must outlast the format, and the format its plans. */
chat_format *chat_format_create(const tokenizer *tok, const chat_template *chat, error *err);
void chat_format_free(chat_format *format);
/* Built for the first constrained request, so that others never pay for it. */
const struct token_trie *chat_format_trie(chat_format *format, error *err);
