/* T5's relative position bias (Raffel et al., 2020): each head adds to a score what it has learned for the
 * bucket that the key's distance from the query falls in. */
#pragma once

#include "model/builder.h"

enum {
    RELATIVE_BUCKETS = 32,
};

/* Gives the attention that this layer has emitted the bias in the model's tensor {heads, buckets}. */
void add_relative_bias(builder *b, const char *name);
