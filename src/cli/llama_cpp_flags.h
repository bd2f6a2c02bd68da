/* What becomes of the flags of llama.cpp that a command does not have. docs/llama-cpp.md says the same. */
#pragma once

#include <stdbool.h>

/* A flag as it was typed. */
typedef struct llama_cpp_use {
    const char *command, *name;
    const char *value; /* after '=', or NULL */
    const char *next;  /* the following word, or NULL */
} llama_cpp_use;

/* Whether it asks only for what ingot does anyway. *takes_next then says if the next word was its value. */
bool llama_cpp_names_default(const llama_cpp_use *use, bool *takes_next);
/* What to do instead, or NULL if llama.cpp has no such flag. One that may be a typo of ours must be known by
 * its whole name, and not only as one of a family such as --spec-*. */
const char *llama_cpp_advice(const llama_cpp_use *use, bool may_be_typo);

/* For a flag that both programs have: our word for llama.cpp's value, which is mostly the value itself. NULL
 * if it means the default. */
const char *llama_cpp_translate(const char *name, const char *value);
