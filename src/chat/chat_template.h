/* A model's chat template: a conversation in, the prompt that transformers would render out. */
#pragma once

#include "base/json.h"
#include "format/metadata.h"

#define CHAT_TEMPLATE_KEY "tokenizer.chat_template"

enum {
    CHAT_TEMPLATE_SIZE_LIMIT = 1 << 20, /* bytes of source */
};

/* Compiled once and never changed, so any number of threads may render it at once. */
typedef struct chat_template chat_template;

/* What a template is given. The JSON is only read, and nothing is kept. */
typedef struct chat_input {
    const json_t *messages; /* an array of objects; a call's "arguments" should be an object, not JSON text */
    const json_t *tools;    /* an array, or NULL; an empty one is not the same as NULL to some templates */
    const json_t *variables; /* an object of further template variables (chat_template_kwargs), or NULL */
    bool add_generation_prompt;
    bool continue_final_message;       /* the prompt ends inside the last message, for the model to go on */
    const char *bos_token, *eos_token; /* their text; NULL if the model has none */
} chat_input;

/* A zeroed one is empty. */
typedef struct chat_prompt {
    buffer text;
    buffer mask; /* one byte for each of the text's: 1 if it came from the request, and so must stay text */
} chat_prompt;

/* Sets tokenizer.chat_template[.NAME] from a Hugging Face folder. A folder without a template is no error. */
bool chat_template_import(metadata *meta, const char *folder, error *err);

/* The default template and, if there is one, the one for tool use. ERROR_NOT_FOUND if the model has none. */
chat_template *chat_template_load(const metadata *meta, error *err);
/* `name` says in messages what the source is. */
chat_template *chat_template_compile(const char *source, size_t size, const char *name, error *err);
/* Gives a compiled template a model's pad_token and so on, before it is shared. A loaded one has them. */
bool chat_template_use_tokens(chat_template *chat, const metadata *meta, error *err);
void chat_template_free(chat_template *chat);

/* The source that renders a request with or without tools. */
const char *chat_template_source(const chat_template *chat, bool with_tools);

/* Replaces the contents of *out. Whatever the template refuses or trips over, raise_exception() included, is
 * ERROR_USAGE. strftime_now() reads SOURCE_DATE_EPOCH, as UTC, in place of the clock if that is set. */
bool chat_template_render(const chat_template *chat, const chat_input *input, chat_prompt *out, error *err);
void chat_prompt_free(chat_prompt *prompt);
