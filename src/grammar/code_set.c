#include "grammar/code_set.h"

#include <stdlib.h>

#include "base/util.h"

static const code_range plain_ranges[] = {{' ', '!'}, {'#', '9'}, {';', ';'},     {'=', '='},
                                          {'?', '['}, {']', '~'}, {0x80, 0x2027}, {0x202a, CODE_LAST}};

bool range_has_plain(int32_t first, int32_t last) {
    for (size_t i = 0; i < COUNT_OF(plain_ranges); i++)
        if (first <= plain_ranges[i].last && last >= plain_ranges[i].first)
            return true;
    return false;
}

void code_set_add(code_set *set, int32_t first, int32_t last, budget *cost) {
    if (first <= last && budget_spend(cost, 1))
        budget_got(cost, array_push(set, (code_range){first, last}));
}

static int compare_ranges(const void *a, const void *b) {
    return ((const code_range *)a)->first - ((const code_range *)b)->first;
}

void code_set_sort(code_set *set) {
    if (set->count > 1)
        qsort(set->items, set->count, sizeof *set->items, compare_ranges);
}

void code_set_tidy(code_set *set) {
    if (set->count < 2)
        return;
    code_set_sort(set);
    code_range *kept = set->items;
    for (size_t i = 1; i < set->count; i++) {
        if (set->items[i].first - 1 <= kept->last)
            kept->last = MAX(kept->last, set->items[i].last);
        else
            *++kept = set->items[i];
    }
    set->count = (size_t)(kept - set->items) + 1;
}

void code_set_invert(code_set *set, int32_t last, budget *cost) {
    code_set_tidy(set);
    code_set gaps = {0};
    int32_t next = 0;
    for (size_t i = 0; i < set->count; i++) {
        code_set_add(&gaps, next, set->items[i].first - 1, cost);
        next = set->items[i].last + 1;
    }
    code_set_add(&gaps, next, last, cost);
    free(set->items);
    *set = gaps;
}
