/* Which later ops read what an op leaves. On a GPU a slot has two forms: f32 values, and an f16 "operand" for
 * products. */
#pragma once

#include "backend/program.h"

/* Whether the op multiplies its input, and whether its result exists only as an operand. */
static inline bool reads_operand(const op *o) {
    return o->kind == OP_MATMUL || o->kind == OP_FFN || o->kind == OP_EXPERTS;
}

static inline bool writes_operand(const op *o) {
    return o->kind == OP_ATTENTION || o->kind == OP_DELTA;
}

typedef struct readers {
    bool of_values, of_operand;
} readers;

readers readers_of(const program *prog, const op *o);
/* Whether a later op shares the KV cache that this one reads. */
bool kv_is_shared_later(const program *prog, const op *o);
