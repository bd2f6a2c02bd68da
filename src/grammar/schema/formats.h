/* The values of `format` that JSON Schema defines. */
#pragma once

#include <stdint.h>

typedef struct string_format {
    const char *name;
    const char *pattern; /* for the whole string; NULL if the format can't be enforced */
    uint32_t max_length; /* 0 if there is none */
} string_format;

/* NULL for any other name, which is a mere annotation. */
const string_format *format_find(const char *name);
