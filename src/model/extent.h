/* The lengths of a tensor's axes, as functions of the model's shape. A family or a mixer may define its own.
 */
#pragma once

#include "model/shape.h"

/* A permutation of an axis. From `first` on, each `span` of indices is made of runs of `unit`. The source
 * keeps them in `ways` groups, and GGUF takes a run from each group in turn. A zeroed one changes nothing. */
typedef struct reordering {
    size_t first, span, unit, ways;
    /* Or else a selection, from a source of `ways` spans: the first part of every span, then the second... */
    struct {
        size_t first, length;
    } parts[3];
} reordering;

static inline bool reordering_selects(const reordering *order) {
    return order->parts[0].length != 0;
}

static inline size_t selected(const reordering *order, size_t index) {
    size_t part = 0;
    while (index >= order->parts[part].length * order->ways)
        index -= order->parts[part++].length * order->ways;
    size_t length = order->parts[part].length;
    return index / length * order->span + order->parts[part].first + index % length;
}

/* The source's index for GGUF's. */
static inline size_t reordered(const reordering *order, size_t index) {
    if (reordering_selects(order))
        return selected(order, index);
    if (!order->span || index < order->first)
        return index;
    size_t within = (index - order->first) % order->span, run = within / order->unit;
    return index - within + run % order->ways * (order->span / order->ways) +
           run / order->ways * order->unit + within % order->unit;
}

typedef struct tensor_axis {
    int size; /* 0 if this model does not have the tensor */
    reordering order;
} tensor_axis;

static inline tensor_axis axis_of(int size) {
    return (tensor_axis){.size = size};
}

typedef struct extent_site {
    const model_shape *shape;
    const layer_spec *layer; /* NULL outside the layers */
} extent_site;

typedef tensor_axis extent(extent_site at);

extent extent_one, extent_width, extent_two_widths, extent_vocabulary, extent_context, extent_token_types;
/* These are a layer's. */
extent extent_head, extent_queries, extent_keys, extent_qkv, extent_ffn, extent_experts, extent_expert_ffn;
