#include "chat/options.h"

#include <limits.h>
#include <string.h>

#include "base/util.h"

static const struct {
    const char *word;
    int tokens;
} efforts[] = {{"none", 0},       {"minimal", 128},   {"low", 1024},   {"medium", 8192},
               {"high", INT_MAX}, {"xhigh", INT_MAX}, {"max", INT_MAX}};

int reply_effort_tokens(const char *effort) {
    for (size_t i = 0; i < COUNT_OF(efforts); i++)
        if (strcmp(effort, efforts[i].word) == 0)
            return efforts[i].tokens;
    return -1;
}

const json_t *tools_find(const json_t *tools, const char *name) {
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (strcmp(function_name(json_array_get(tools, i)), name) == 0)
            return json_array_get(tools, i);
    return NULL;
}
