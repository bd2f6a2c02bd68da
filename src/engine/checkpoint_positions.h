/* The positions at which a later prompt is likely to diverge from this one, so that a snapshot there will be
 * reused. Each costs a step, because a state can be copied only between two steps. */
#pragma once

#include "base/arena.h"
#include "tokenizer/tokenizer.h"

enum {
    CHECKPOINT_SPACING = 32, /* fewer tokens than this are cheaper to compute again than to stop for */
};

typedef struct checkpoint_positions {
    int *positions; /* descending */
    int count;
} checkpoint_positions;

bool checkpoint_positions_find(checkpoint_positions *out, const tokenizer *tok, const int32_t *prompt,
                               int size, arena *mem);
/* The first one at or after `from` that is worth a snapshot, or INT_MAX. */
int checkpoint_positions_next(const checkpoint_positions *marks, int from, int last_snapshot);
