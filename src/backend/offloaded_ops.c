#include "backend/offloaded_ops.h"

#include "backend/op_weights.h"
#include "base/util.h"

static bool is_mixer(const op *o) {
    return o->kind == OP_ATTENTION || o->kind == OP_DELTA;
}

static offload_kind kind_of(const op *o) {
    if (o->kind == OP_EXPERTS)
        return OFFLOAD_EXPERTS;
    if (o->kind == OP_FFN && !o->ffn.share)
        return OFFLOAD_FFN;
    bool is_plain = o->kind == OP_MATMUL && !o->matmul.groups; /* the host has no grouped product */
    return is_plain && o->out != SLOT_LOGITS ? OFFLOAD_PROJECTIONS : OFFLOAD_KINDS;
}

static uint64_t weight_bytes(op o) {
    weight_site sites[MATMUL_MAX_PARTS];
    uint64_t bytes = 0;
    for (int i = 0, count = sites_of(&o, sites); i < count; i++)
        bytes += i && *sites[i].weight == *sites[i - 1].weight ? 0 : (*sites[i].weight)->size;
    return bytes;
}

offload_totals offload_select(const program *prog, offload_counts counts, bool *offloaded) {
    int layers = 0, mixers = 0, last_found[OFFLOAD_KINDS] = {0};
    for (int i = 0; i < prog->op_count; i++)
        layers += is_mixer(&prog->ops[i]);
    offload_totals totals = {0};
    for (int i = 0; i < prog->op_count; i++) {
        const op *o = &prog->ops[i];
        offload_kind kind = kind_of(o);
        mixers += is_mixer(o);
        /* Each layer has one mixer, which only its input's projection comes before. They count from 1. */
        int layer = mixers + (o->out == SLOT_QKV),
            count = kind < OFFLOAD_KINDS ? MIN(counts.layers[kind], layers) : 0;
        offloaded[i] = layers && layer && layer * count / layers > (layer - 1) * count / layers;
        if (!offloaded[i])
            continue;
        totals.bytes += weight_bytes(*o);
        totals.found.layers[kind] += last_found[kind] != layer;
        last_found[kind] = layer;
    }
    return totals;
}
