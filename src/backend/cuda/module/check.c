/* What the kernels cannot run. */
#include "backend/cuda/module/state.h"

_Static_assert((int)PAGE_KEYS == PAGE_TOKENS && (int)PRODUCT_MAX_PARTS == MATMUL_MAX_PARTS &&
                   (int)MAX_EXPERTS == EXPERTS_MAX && (int)MAX_USED_EXPERTS == EXPERTS_MAX_USED,
               "kernels.h is out of date");

/* Norms and attention write f16 operands, which only matmuls read; all other slots hold f32. */
static bool slots_fit(const op *o, const op *previous) {
    bool reads_operand = o->in == SLOT_NORMED || o->in == SLOT_MIXED;
    switch (o->kind) {
    case OP_EMBED:
    case OP_PICK:
        return o->out == SLOT_STREAM;
    case OP_NORM:
        return o->in == SLOT_STREAM && o->out == SLOT_NORMED;
    case OP_ATTENTION:
        return o->in == SLOT_QKV && o->out == SLOT_MIXED;
    case OP_EXPERTS:
        return previous && previous->kind == OP_NORM && o->in == SLOT_NORMED && o->out == SLOT_STREAM;
    case OP_MATMUL:
    case OP_FFN:
        return reads_operand && o->out != SLOT_NORMED && o->out != SLOT_MIXED;
    }
    return false;
}

static bool check_attention(const attention_op *a, const attention_op *first, error *err) {
    if (a->head_size > MAX_HEAD_SIZE || a->head_size % 2)
        return fail(err, "the GPU kernels take even head sizes up to %d, not %d; use --device cpu",
                    MAX_HEAD_SIZE, a->head_size);
    return (a->heads == first->heads && a->kv_heads == first->kv_heads && a->head_size == first->head_size) ||
           fail(err, "the GPU kernels need the same attention heads in every layer; use --device cpu");
}

bool check_program(const program *prog, error *err) {
    if (prog->bidirectional)
        return fail(err, "the GPU kernels cannot run an encoder; use --device cpu");
    const attention_op *first = NULL;
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        int width = o->kind == OP_FFN ? (int)o->ffn.up.weight->dims[1] : prog->width;
        if (!slots_fit(o, o > prog->ops ? o - 1 : NULL) ||
            (o->kind == OP_FFN && o->ffn.function == ACTIVATION_GELU_ERF))
            return fail(err, "the GPU kernels cannot run this model's layers; use --device cpu");
        if (width % 8)
            return fail(err, "the GPU kernels take widths that are multiples of 8, not %d; use --device cpu",
                        width);
        if (o->kind != OP_ATTENTION)
            continue;
        first = first ? first : &o->attention;
        if (!check_attention(&o->attention, first, err))
            return false;
    }
    return true;
}
