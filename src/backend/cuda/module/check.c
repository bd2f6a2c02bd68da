/* What the kernels cannot run, and in which form each result is read. */
#include "backend/cuda/module/state.h"

void find_readers(const program *prog, step *s) {
    readers found = readers_of(prog, s->source);
    s->read_as_values = found.of_values;
    s->read_as_operand = found.of_operand;
}

static bool fail_layers(error *err) {
    return fail(err, "the GPU kernels cannot run this model's layers; use --device cpu");
}

static bool is_plain(const norm *n) {
    return !n->centered && !n->bias;
}

static bool check_attention(const program *prog, const op *o, error *err) {
    const attention_op *a = &o->attention;
    if (a->head_size > MAX_HEAD_SIZE || a->head_size % 2)
        return fail(err, "the GPU kernels take even head sizes up to %d, not %d; use --device cpu",
                    MAX_HEAD_SIZE, a->head_size);
    const norm *norms[] = {&a->query_norm, &a->key_norm, &a->value_norm};
    for (size_t i = 0; i < COUNT_OF(norms); i++)
        if (norms[i]->weight && !is_plain(norms[i]))
            return fail_layers(err);
    return !(a->window && prog->bidirectional) || fail_layers(err);
}

static bool check_op(const program *prog, const op *o, error *err) {
    if (writes_operand(o) && (readers_of(prog, o).of_values || o->out != SLOT_MIXED))
        return fail_layers(err);
    int width = o->kind != OP_NORM ? prog->width : o->norm.group ? o->norm.group : o->in_width;
    if (width % 4)
        return fail(err, "the GPU kernels take widths that are multiples of 4, not %d; use --device cpu",
                    width);
    if (o->kind == OP_DELTA && o->delta.head_size > DELTA_SIZE)
        return fail(err, "the GPU kernels take recurrent heads up to %d, not %d; use --device cpu",
                    DELTA_SIZE, o->delta.head_size);
    if (o->kind == OP_DELTA && (!is_plain(&o->delta.out_norm) || o->delta.taps > DELTA_KEPT_ROWS))
        return fail_layers(err);
    if (o->kind == OP_EXPERTS && o->experts.routing.groups > MAX_EXPERT_GROUPS)
        return fail(err, "the GPU kernels take up to %d groups of experts, not %d; use --device cpu",
                    MAX_EXPERT_GROUPS, o->experts.routing.groups);
    return o->kind != OP_ATTENTION || check_attention(prog, o, err);
}

bool check_program(const program *prog, error *err) {
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++)
        if (!check_op(prog, o, err))
            return false;
    return true;
}
