#include "hub/names.h"

#include <ctype.h>
#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

bool name_is_hex(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}

bool name_is_inside(const char *path, size_t size) {
    if (size > LONGEST_FILE_NAME)
        return false;
    for (size_t start = 0, at = 0; at <= size; at++) {
        if (at < size && iscntrl((unsigned char)path[at]))
            return false;
        if (at < size && path[at] != '/')
            continue;
        if (at - start <= 2 && memcmp(path + start, "..", at - start) == 0) /* "", "." and ".." */
            return false;
        start = at + 1;
    }
    return true;
}

static bool is_repo_part(const char *part, size_t size) {
    return size >= 1 && size <= 96 && strspn(part, NAME_CHARACTERS) == size && !strchr("-.", part[0]) &&
           !strchr("-.", part[size - 1]);
}

bool name_is_repo(const char *text) {
    size_t first = strcspn(text, "/");
    /* The cache spells the slash as "--", so that would make two names share a folder. */
    return !strstr(text, "--") && !strstr(text, "..") && is_repo_part(text, first) &&
           (!text[first] || is_repo_part(text + first + 1, strlen(text + first + 1)));
}

const char *name_find_quant(const char *text) {
    const char *colon = strrchr(text, ':');
    return colon && colon[1] && !colon[1 + strspn(colon + 1, NAME_CHARACTERS)] ? colon : NULL;
}

void name_to_lower(char *text) {
    for (; *text; text++)
        *text = (char)tolower((unsigned char)*text);
}
