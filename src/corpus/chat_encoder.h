/* A whole conversation as the tokens that a model was trained on: from its messages, or from the text that
 * its template made of them. The two give the same tokens. */
#pragma once

#include "chat/chat_template.h"
#include "tokenizer/tokenizer.h"

/* What the template writes around messages, as learnt by rendering a few. */
typedef struct chat_framing {
    buffer samples;     /* all that it wrote */
    buffer openings[2]; /* after any BOS: before a user's first message, and before a system prompt */
    bool opens_with_control[2];
    bool has_bos;
    buffer separator;   /* what only the start of a chat has; may be empty */
    const char *closer; /* the last control token of a chat, or NULL */
    buffer after_closer;
} chat_framing;

typedef struct chat_encoder {
    const tokenizer *tok;
    chat_template *chat; /* NULL if the model has no usable one */
    error no_chat;       /* then why */
    chat_framing framing;
} chat_encoder;

void chat_encoder_open(chat_encoder *e, const tokenizer *tok, const metadata *meta);
void chat_encoder_close(chat_encoder *e);

/* Appends a conversation's tokens. Control tokens spelled inside a message stay text. */
bool chat_encode_messages(const tokenizer *tok, const chat_template *chat, chat_input input, token_list *out,
                          error *err);

/* Whether a text starts as this model's chats do. */
bool chat_is_rendered(const chat_encoder *e, const char *text, size_t size);
/* The size of the first of several rendered chats that follow one another. */
size_t chat_rendered_size(const chat_encoder *e, const char *text, size_t size);
/* Appends a rendered chat's tokens. Unless `all_control` is set, only the control tokens that the template
 * can write are read as such, since any other came from a message. */
bool chat_encode_rendered(const chat_encoder *e, const char *text, size_t size, bool all_control,
                          token_list *out, error *err);
