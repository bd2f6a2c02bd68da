#include "base/spelling.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

bool parse_size(const char *text, uint64_t *bytes, error *err) {
    static const char prefixes[] = "kmgt";
    char *unit;
    double value = strtod(text, &unit);
    bool has_digits = unit != text && (size_t)(unit - text) == strspn(text, "0123456789.");
    const char *prefix = *unit ? strchr(prefixes, tolower((unsigned char)*unit)) : NULL;
    if (prefix) {
        bool binary = tolower((unsigned char)unit[1]) == 'i';
        unit += 1 + binary;
        for (const char *at = prefixes; at <= prefix; at++)
            value *= binary ? 1024 : 1000;
    }
    unit += tolower((unsigned char)*unit) == 'b';
    if (!has_digits || *unit || value >= 0x1p62)
        return fail_as(err, ERROR_USAGE, "'%s' is not a size; write it like 500M, 1.5G or 2Gi", text);
    *bytes = (uint64_t)(value + 0.5);
    return true;
}

char *format_size(uint64_t bytes, char out[16]) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 999.95; unit++)
        value /= 1000;
    snprintf(out, 16, "%.*f %s", unit > 0, value, units[unit]);
    return out;
}

enum {
    LONGEST_NAME = 63,
};

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* Edits that turn one word into the other; a swap of neighbours is one edit, and case is ignored. */
static int edit_distance(const char *a, int a_size, const char *b, int b_size) {
    int cost[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}};
    for (int i = 0; i <= a_size; i++) {
        for (int j = 0; j <= b_size; j++) {
            if (!i || !j) {
                cost[i][j] = i + j;
                continue;
            }
            int differs = !same_letter(a[i - 1], b[j - 1]);
            int best = MIN(MIN(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + differs);
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1]))
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_size][b_size];
}

void suggestion_offer(suggestion *state, const char *name) {
    size_t typed_size = strlen(state->typed), name_size = strlen(name);
    if (typed_size > LONGEST_NAME || name_size > LONGEST_NAME)
        return;
    int distance = edit_distance(state->typed, (int)typed_size, name, (int)name_size);
    if (distance <= (typed_size >= 4 ? 2 : typed_size == 3) && (!state->best || distance < state->distance)) {
        state->best = name;
        state->distance = distance;
    }
}
