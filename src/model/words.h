/* The space-separated lists in a family's description. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum {
    WORD_SIZE = 64,
};

/* Copies the next word and moves *list past it. A NULL list is empty. */
static inline bool next_word(const char **list, char word[WORD_SIZE]) {
    if (!*list || !**list)
        return false;
    size_t length = strcspn(*list, " ");
    snprintf(word, WORD_SIZE, "%.*s", (int)length, *list);
    *list += length + strspn(*list + length, " ");
    return true;
}

static inline bool has_word(const char *list, const char *wanted) {
    for (char word[WORD_SIZE]; next_word(&list, word);)
        if (strcmp(word, wanted) == 0)
            return true;
    return false;
}
