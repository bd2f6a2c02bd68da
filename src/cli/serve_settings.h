/* What the keys of `serve --config` mean. Most are options, and become the words of a command line. */
#pragma once

#include "cli/serve_options.h"

/* One line of the file. */
typedef struct option_words {
    const option *row;
    const char *words[2]; /* a switch that is off has none */
    struct option_words *next;
} option_words;

typedef struct model_section {
    const char *name;
    int line;
    const char *source; /* its `model`, or NULL */
    int source_line;
    name_list aliases;
    bool loads_at_start;
    option_words *options;
    struct model_section *next;
} model_section;

/* Returns [*], which the models' sections follow. Every line is checked, and a fault starts with "PATH:LINE:
 * ". Everything lives in `mem`. */
model_section *serve_settings_read(const char *path, arena *mem, error *err);
/* Parses the options of [*], then those of `own`, then the command line. Either section may be NULL. */
bool serve_settings_merge(serve_arguments *out, const model_section *shared, const model_section *own,
                          word_list typed, arena *mem, error *err);

/* Replaces a leading ~/, since no shell has read the file. NULL if memory runs out. */
const char *serve_settings_expand_home(const char *value, arena *mem);
