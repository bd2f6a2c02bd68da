#include "model/mixers/relative_bias.h"

#include <stdlib.h>

#include "model/builder_state.h"

enum {
    SIDE_BUCKETS = RELATIVE_BUCKETS / 2, /* the first half is for earlier keys, the second for later ones */
    EXACT_BUCKETS = SIDE_BUCKETS / 2,
    MAX_DISTANCE = 128,
};

/* Past the exact buckets, each is sqrt(2) times as wide as the one before. Squares keep that in integers. */
static int bucket_of(int offset) {
    int bucket = abs(offset);
    if (bucket > EXACT_BUCKETS) {
        bucket = EXACT_BUCKETS;
        for (int edge = 2 * EXACT_BUCKETS * EXACT_BUCKETS;
             offset * offset >= edge && bucket < SIDE_BUCKETS - 1; edge *= 2)
            bucket++;
    }
    return bucket + (offset > 0 ? SIDE_BUCKETS : 0);
}

void add_relative_bias(builder *b, const char *name) {
    builder outside = {.model = b->model, .shape = b->shape, .layer = -1};
    const float *learned = builder_values(&outside, name, ".weight");
    int heads = builder_layer(b)->heads, columns = b->shape->heads;
    float *table = builder_allocate(b, (size_t)heads, (2 * MAX_DISTANCE + 1) * sizeof *table), *next = table;
    b->failed = b->failed || !learned;
    if (b->failed)
        return;
    /* A file may give a layer more heads than the first has, which set the tensor's width. */
    for (int head = 0; head < heads; head++)
        for (int offset = -MAX_DISTANCE; offset <= MAX_DISTANCE; offset++)
            *next++ = learned[bucket_of(offset) * columns + head % columns];
    attention_op *spec = &b->ops.items[b->attention_at[b->layer]].attention;
    spec->relative_bias = table;
    spec->bias_reach = MAX_DISTANCE;
}
