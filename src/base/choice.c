#include "base/choice.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/spelling.h"

int choice_find(const char *choices, const char *word, error *err) {
    char words[256], *rest;
    int size = (int)strcspn(choices, " "), index = 0;
    snprintf(words, sizeof words, "%.*s", size, choices);
    suggestion state = {.typed = word};
    for (const char *at = strtok_r(words, "|", &rest); at; at = strtok_r(NULL, "|", &rest), index++) {
        if (strcasecmp(at, word) == 0)
            return index;
        suggestion_offer(&state, at);
    }
    if (state.best)
        fail_as(err, ERROR_USAGE, "'%s' is not one of %.*s; did you mean %s?", word, size, choices,
                state.best);
    else
        fail_as(err, ERROR_USAGE, "'%s' is not one of %.*s", word, size, choices);
    return -1;
}
