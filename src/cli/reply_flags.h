/* The flags that say what a reply must look like, and how long the model may think. */
#pragma once

#include "chat/options.h"
#include "cli/command.h"

typedef struct reply_flags {
    const char *schema, *schema_file, *grammar, *grammar_file, *regex;
    const char *effort, *variables;
    thinking_switch thinking;
    int thinking_budget; /* start it at -1, for no limit */
} reply_flags;

/* Both fill a reply_flags. The second has only the thinking and the template's variables. */
extern const option reply_flag_group[], thinking_flag_group[];

/* A zeroed one is empty. */
typedef struct reply_config {
    reply_options options;
    json_t *variables; /* for the chat template, or NULL */
    json_t *schema;
    buffer source;
} reply_config;

/* Reads the files that the flags name. Free *out whatever the result. */
bool reply_flags_read(const reply_flags *flags, reply_config *out, error *err);
void reply_config_free(reply_config *config);
