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

static bool check_limit(const char *what, int value, int most, error *err) {
    return value <= most ||
           fail(err, "the GPU kernels take %s up to %d, not %d; use --device cpu", what, most, value);
}

static bool check_multiple(const char *what, int value, int unit, error *err) {
    return value % unit == 0 ||
           fail(err, "the GPU kernels take %s that are multiples of %d, not %d; use --device cpu", what, unit,
                value);
}

static bool check_latent(const attention_op *a, error *err) {
    return check_limit("latents", a->latent.rank, MQA_MAX_VALUE_SIZE, err) &&
           check_limit("latent keys", a->head_size, MAX_VECTOR_SIZE, err) &&
           check_limit("queries", (int)a->latent.key_up->dims[0], MAX_HEAD_INPUTS, err) &&
           check_multiple("value heads", (int)a->latent.value_up->dims[1], 4, err);
}

static bool check_multi_query(const program *prog, const attention_op *a, error *err) {
    const indexer_spec *indexer = &a->indexer;
    int ratio = a->compressed.ratio;
    if (prog->bidirectional || a->shared_kv || a->gates_last || a->growth != 0 || a->norms_span_heads ||
        a->relative_bias || !a->rope || (a->window && !a->compressed.enabled) || (ratio & (ratio - 1)) ||
        (a->rope->halves && a->compressed.enabled) || (a->rope->long_frequencies && (ratio || indexer->pool)))
        return fail_layers(err);
    if (!check_limit("indexer heads", indexer->head_size, MAX_INDEXER_SIZE, err) ||
        !check_limit("indexer queries", indexer_row_values(indexer->heads, indexer->head_size),
                     MAX_INDEXER_VALUES, err))
        return false;
    if (a->latent.rank)
        return check_latent(a, err);
    return check_limit("sparse attention's heads", a->head_size,
                       a->compressed.enabled ? MQA_MAX_VALUE_SIZE : MQA_MAX_PAIRED_SIZE, err) &&
           check_multiple("sparse attention's heads", a->head_size, 8, err);
}

static bool check_gate(const program *prog, const op *o, error *err) {
    bool mixes = o->gate.form == GATE_MIX_READ || o->gate.form == GATE_MIX_WRITE;
    return o->gate.form == GATE_BY_SIDE || o->gate.form == GATE_LOW_RANK ||
           (check_multiple("widths", prog->width / o->gate.streams, 4, err) &&
            (!mixes || check_limit("mixed residual streams", o->gate.streams, MOST_MIXED_STREAMS, err)));
}

static bool check_attention(const program *prog, const op *o, error *err) {
    const attention_op *a = &o->attention;
    if (is_multi_query(o))
        return check_multi_query(prog, a, err);
    if (a->head_size > MAX_HEAD_SIZE || a->head_size % 2)
        return fail(err, "the GPU kernels take even head sizes up to %d, not %d; use --device cpu",
                    MAX_HEAD_SIZE, a->head_size);
    const norm *norms[] = {&a->query_norm, &a->key_norm, &a->value_norm};
    for (size_t i = 0; i < COUNT_OF(norms); i++)
        if (norms[i]->weight && !is_plain(norms[i]))
            return fail_layers(err);
    return true;
}

static bool check_op(const program *prog, const op *o, error *err) {
    if (writes_operand(o) && (readers_of(prog, o).of_values || o->out != SLOT_MIXED))
        return fail_layers(err);
    int width = o->kind != OP_NORM ? prog->width : o->norm.group ? o->norm.group : o->in_width;
    if (!check_multiple("widths", width, 4, err) || (o->kind == OP_GATE && !check_gate(prog, o, err)) ||
        (o->kind == OP_DELTA && !check_limit("recurrent heads", o->delta.head_size, DELTA_SIZE, err)))
        return false;
    if (o->kind == OP_MATMUL && !check_multiple("widths", o->matmul.column, 4, err))
        return false;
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
