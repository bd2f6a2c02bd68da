/* Checks on names that come from users and servers, before they become parts of paths and URLs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum {
    COMMIT_DIGITS = 40,
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
    LONGEST_FILE_NAME = 1024,
};

/* Exactly `digits` lower-case hex digits. NULL is not. */
bool name_is_hex(const char *text, size_t digits);
/* A relative path that stays inside its folder, without control characters. */
bool name_is_inside(const char *path, size_t size);
/* `name` or `org/name`, by the hub's rules. */
bool name_is_repo(const char *text);
/* The colon of a final `:quant`, or NULL. */
const char *name_find_quant(const char *text);
void name_to_lower(char *text);
