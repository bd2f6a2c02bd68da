/* Which tokens of a text occur elsewhere. A model predicts a repeated system prompt far more easily than the
 * rest, and calibration fits its own text best, so neither may count in a measurement.
 *
 * Texts are compared by the hashes of their windows: every run of WINDOW_TOKENS tokens, and each shorter
 * opening of at least half as many. */
#pragma once

#include "convert/text_record.h"
#include "engine/passes.h"

enum {
    WINDOW_TOKENS = 16,
    LEAK_TOKENS = 2 * WINDOW_TOKENS, /* a shared run this long is no stock phrase */
};

/* Appends the windows of one text. */
bool windows_add(window_list *list, const int32_t *tokens, size_t count, error *err);
void windows_sort(window_list *list);
/* Sets marks[i] for each token in a window that the list holds at least `times` times. */
void windows_mark(const window_list *sorted, size_t times, const int32_t *tokens, size_t count, bool *marks);

/* How the points of some passages divide. A point is a token past its passage's prompt. */
typedef struct overlap {
    bool *counts;      /* for each point of each passage, in order: whether it is measured */
    size_t counted;    /* the points that are */
    size_t repeated;   /* those that occur elsewhere in the passages */
    size_t calibrated; /* of the others, those that are in the calibration text */
    /* For each passage, its calibrated points that show the two texts to share a source: those in a run of
     * LEAK_TOKENS, or all if they make up two thirds of the points that do not repeat. */
    size_t *leaked;
} overlap;

/* `calibration` is sorted. If every point repeats, the first occurrence of each text counts. */
bool overlap_find(overlap *out, const passage *list, size_t count, const window_list *calibration, arena *mem,
                  error *err);
