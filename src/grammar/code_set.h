/* Sets of Unicode code points, as ranges. */
#pragma once

#include "grammar/budget.h"

enum {
    CODE_LAST = 0x10ffff,
    SURROGATE_FIRST = 0xd800,
    SURROGATE_LOW = 0xdc00,
    SURROGATE_LAST = 0xdfff,
};

typedef struct code_range {
    int32_t first, last;
} code_range;

/* Release with free(set.items). */
typedef ARRAY(code_range) code_set;

/* Plain characters stand for themselves in a JSON string, match `.` in a regex, and are not the `:`, `<` and
 * `>` that end the keys and strings of tool calls. Most tokens are made of nothing else, which is what makes
 * masks within strings and keys cheap. */
bool range_has_plain(int32_t first, int32_t last);

void code_set_add(code_set *set, int32_t first, int32_t last, budget *cost);
void code_set_sort(code_set *set);
/* Sorts and merges the ranges. */
void code_set_tidy(code_set *set);
/* Leaves, tidy, what the set lacked from 0 to `last`. */
void code_set_invert(code_set *set, int32_t last, budget *cost);
