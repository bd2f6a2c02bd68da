/* An INI file as sections of keys and values, each with its line. What they mean is the caller's business. */
#pragma once

#include "base/arena.h"

typedef struct setting {
    const char *key, *value;
    int line;
    struct setting *next;
} setting;

typedef struct settings_section {
    const char *name;
    int line;
    setting *settings; /* in the file's order */
    struct settings_section *next;
} settings_section;

/* Returns the first section, which is always [*] and also holds what comes before any heading. Everything
 * lives in `mem`. A fault is an ERROR_USAGE that starts with "PATH:LINE: ". */
settings_section *settings_file_read(const char *path, arena *mem, error *err);
