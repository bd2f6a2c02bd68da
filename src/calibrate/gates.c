/* The gates of forward.h: see gate_form. */
#include <math.h>

#include "calibrate/forward.h"

static variable sum_runs(tape *t, variable in, size_t size) {
    variable out = tape_times(t, 1, slice(in, 0, size), NO_VARIABLE);
    for (size_t at = size; at < in.value.columns; at += size)
        tape_add(t, out, 1, slice(in, at, size), NO_VARIABLE);
    return out;
}

/* A copy of `value` for each stream, times that stream's gate. */
static variable spread(tape *t, float factor, variable value, variable gates) {
    size_t size = value.value.columns;
    variable out = tape_new(t, value.value.rows, size * gates.value.columns);
    gates = tape_activate(t, POINTWISE_SIGMOID, gates, NO_VARIABLE);
    for (size_t s = 0; s < gates.value.columns; s++)
        tape_set(t, slice(out, s * size, size), factor, value, slice(gates, s, 1));
    return out;
}

static variable gate_ngrams(forward_pass *p, const op *o) {
    tape *t = &p->tape;
    ngram_gate spec = o->gate.ngrams;
    spec.key_norm.weight_spans_groups = spec.value_norm.weight_spans_groups = true;
    size_t width = (size_t)o->out_width, size = width / (size_t)o->gate.streams;
    variable in = p->slots[o->in], keys = tape_norm(t, slice(in, 0, width), &spec.key_norm, size);
    variable matches = tape_dot(t, 1 / sqrtf((float)size), keys, p->slots[SLOT_MIXED], size);
    variable x =
        spread(t, 1, slice(in, width, size), tape_activate(t, POINTWISE_SIGNED_ROOT, matches, NO_VARIABLE));
    variable sums = forward_convolution(p, tape_norm(t, x, &spec.value_norm, size), spec.filter, spec.taps,
                                        spec.dilation, width, 1);
    variable out = tape_activate(t, POINTWISE_SILU, sums, NO_VARIABLE);
    tape_add(t, out, 1, x, NO_VARIABLE);
    return out;
}

/* Sinkhorn's step for the columns of each row's n by n matrix. */
static variable share_columns(tape *t, variable comb, size_t n, float epsilon) {
    variable inverses = tape_reciprocal(t, sum_runs(t, comb, n), epsilon),
             out = tape_new(t, comb.value.rows, n * n);
    for (size_t s = 0; s < n; s++)
        tape_set(t, slice(out, s * n, n), 1, slice(comb, s * n, n), inverses);
    return out;
}

static variable plus(tape *t, variable in, float epsilon) {
    variable out = tape_times(t, 1, in, NO_VARIABLE);
    algebra_add(t->mem.on, out.value, epsilon, NO_MATRIX, NO_MATRIX);
    return out;
}

/* Leaves `post` and `comb` in SLOT_GATES, the first still before its sigmoid. */
static variable mix_read(forward_pass *p, const op *o) {
    tape *t = &p->tape;
    const stream_mix *spec = &o->gate.mix;
    size_t n = (size_t)o->gate.streams, count = spec->weight->dims[1];
    variable in = p->slots[o->in], gates = tape_new(t, p->rows, count);
    variable raw =
        forward_gates(t, tape_norm(t, in, &spec->input_norm, in.value.columns), (linear){spec->weight, NULL});
    for (size_t part = 0; part < 3 && part * n < count; part++)
        tape_set(t, slice(gates, part * n, part < 2 ? n : n * n), spec->scales[part],
                 slice(raw, part * n, part < 2 ? n : n * n), NO_VARIABLE);
    tape_add_bias(t, gates, spec->bias);
    if (count > n) {
        variable comb = tape_times(t, 1, slice(gates, 2 * n, n * n), NO_VARIABLE),
                 kept = tape_new(t, p->rows, n + n * n);
        tape_softmax(t, (variable){dense(comb.value.values, p->rows * n, n), comb.gradient},
                     (softmax_job){.sink = -INFINITY});
        comb = share_columns(t, plus(t, comb, spec->epsilon), n, spec->epsilon);
        for (int i = 1; i < spec->iterations; i++)
            comb = share_columns(t, tape_shares(t, comb, n, spec->epsilon), n, spec->epsilon);
        tape_set(t, slice(kept, 0, n), 1, slice(gates, n, n), NO_VARIABLE);
        tape_set(t, slice(kept, n, n * n), 1, comb, NO_VARIABLE);
        p->slots[SLOT_GATES] = kept;
    }
    variable pre =
        plus(t, tape_activate(t, POINTWISE_SIGMOID, slice(gates, 0, n), NO_VARIABLE), spec->epsilon);
    return sum_runs(t, tape_times(t, 1, in, pre), (size_t)o->out_width);
}

static variable mix_write(forward_pass *p, const op *o) {
    size_t n = (size_t)o->gate.streams, size = (size_t)o->in_width;
    variable gates = p->slots[SLOT_GATES], out = spread(&p->tape, 2, p->slots[o->in], slice(gates, 0, n));
    for (size_t i = 0; i < n * n; i++)
        tape_add(&p->tape, slice(out, i % n * size, size), 1, slice(p->slots[o->out], i / n * size, size),
                 slice(gates, n + i, 1));
    return out;
}

variable forward_gate(forward_pass *p, const op *o) {
    const gate_op *spec = &o->gate;
    variable in = p->slots[o->in];
    size_t column = (size_t)spec->column, width = (size_t)o->out_width;
    switch (spec->form) {
    case GATE_BY_SIDE:
        return forward_activation(&p->tape, spec->function, in, slice(p->slots[SLOT_SIDE], column, width));
    case GATE_LOW_RANK:
        return tape_activate(&p->tape, POINTWISE_SILU, slice(in, 0, width), NO_VARIABLE);
    case GATE_READ:
        return sum_runs(&p->tape, tape_activate(&p->tape, POINTWISE_SIGMOID, p->slots[SLOT_MIXED], in),
                        width);
    case GATE_WRITE:
        return spread(&p->tape, 2, in, slice(p->slots[SLOT_GATES], column, (size_t)spec->streams));
    case GATE_NGRAMS:
        return gate_ngrams(p, o);
    case GATE_MIX_READ:
        return mix_read(p, o);
    case GATE_MIX_WRITE:
        return mix_write(p, o);
    }
    return in;
}
