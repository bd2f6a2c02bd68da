/* The places in a prompt where a later prompt is likely to part from it, and so where a snapshot pays. Each
 * costs a step, because a state can be copied only between two. */
#pragma once

#include "base/arena.h"
#include "tokenizer/tokenizer.h"

enum {
    LANDMARK_SPACING = 32, /* fewer tokens than this are cheaper to compute again than to stop for */
};

typedef struct landmarks {
    int *positions; /* descending */
    int count;
} landmarks;

bool landmarks_find(landmarks *out, const tokenizer *tok, const int32_t *prompt, int size, arena *mem);
/* The first one at or after `from` that is worth a snapshot, or INT_MAX. */
int landmarks_next(const landmarks *marks, int from, int last_snapshot);
