/* The ops of forward.h that are FFNs: dense, shared and routed. */
#include <math.h>

#include "calibrate/forward.h"

void forward_linear(tape *t, variable out, variable in, linear part, size_t matrix) {
    tape_linear(t, out, in, part.weight, matrix);
    tape_add_bias(t, out, part.bias && !t->halted ? part.bias + matrix * out.value.columns : NULL);
}

static variable project(tape *t, variable in, linear part, size_t matrix) {
    variable out = tape_new(t, in.value.rows, part.weight->dims[1]);
    forward_linear(t, out, in, part, matrix);
    return out;
}

variable forward_gates(tape *t, variable in, linear part) {
    bool was_precise = t->precise;
    t->precise = true;
    variable out = project(t, in, part, 0);
    t->precise = was_precise;
    return out;
}

variable forward_activation(tape *t, activation function, variable gates, variable ups) {
    switch (function) {
    case ACTIVATION_SILU:
        return tape_activate(t, POINTWISE_SILU, gates, ups);
    case ACTIVATION_GELU_TANH:
        return tape_activate(t, POINTWISE_GELU_TANH, gates, ups);
    case ACTIVATION_GELU_ERF:
        return tape_activate(t, POINTWISE_GELU_ERF, gates, ups);
    case ACTIVATION_CLAMPED_SILU:
        return tape_activate(t, POINTWISE_LIMITED_GATE, gates,
                             tape_activate(t, POINTWISE_LIMITED_UP, ups, NO_VARIABLE));
    default:
        return tape_activate(t, POINTWISE_CLAMPED_GATE, gates,
                             tape_activate(t, POINTWISE_CLAMPED_UP, ups, NO_VARIABLE));
    }
}

static variable hidden_of(tape *t, const ffn_op *spec, size_t matrix, variable in) {
    variable gates = project(t, in, spec->gate.weight ? spec->gate : spec->up, matrix), ups = NO_VARIABLE;
    size_t width = spec->down.weight->dims[0];
    if (spec->gate.weight)
        ups = spec->gate.weight == spec->up.weight ? slice(gates, width, width)
                                                   : project(t, in, spec->up, matrix);
    return t->halted ? gates : forward_activation(t, spec->function, slice(gates, 0, width), ups);
}

variable forward_ffn(tape *t, const ffn_op *spec, variable in) {
    variable out = project(t, hidden_of(t, spec, 0, in), spec->down, 0);
    if (!spec->share || t->halted)
        return out;
    tensor share = {.type = TYPE_F32, .dims = {in.value.columns, 1, 1, 1}, .data = spec->share};
    tensor *kept = HOST_NEW(&t->mem, tensor, 1);
    if (!kept)
        return out;
    *kept = share;
    return tape_times(
        t, 1, out, tape_activate(t, POINTWISE_SIGMOID, project(t, in, (linear){kept, NULL}, 0), NO_VARIABLE));
}

static ffn_op expert_ffn(const experts_op *spec) {
    return (ffn_op){{spec->gate, spec->gate_bias},
                    {spec->up, spec->up_bias},
                    {spec->down, spec->down_bias},
                    spec->function,
                    NULL};
}

variable forward_expert_hidden(tape *t, const experts_op *spec, size_t expert, variable in) {
    ffn_op ffn = expert_ffn(spec);
    return hidden_of(t, &ffn, expert, in);
}

/* [row][expert], and 0 for those that were not chosen. One that was chosen twice counts twice. */
static variable weigh_routes(tape *t, const experts_op *spec, variable scores, const int32_t *chosen) {
    size_t rows = scores.value.rows, count = scores.value.columns, used = (size_t)spec->used;
    float *times = HOST_NEW(&t->mem, float, (rows * count));
    for (size_t i = 0; times && i < rows * used; i++)
        times[i / used * count + (size_t)chosen[i]]++;
    variable weights;
    if (spec->routing.sqrt_softplus) {
        weights = tape_activate(t, POINTWISE_SIGNED_ROOT,
                                tape_activate(t, POINTWISE_SOFTPLUS, scores, NO_VARIABLE), NO_VARIABLE);
    } else if (spec->routing.sigmoid) {
        weights = tape_activate(t, POINTWISE_SIGMOID, scores, NO_VARIABLE);
    } else {
        weights = tape_times(t, 1, scores, NO_VARIABLE);
        tape_softmax(t, weights, (softmax_job){.sink = -INFINITY});
    }
    weights = tape_times(t, 1, weights, constant(matrix_upload(&t->mem, times, rows, count)));
    return spec->among_used ? tape_shares(t, weights, count, 1e-20f) : weights;
}

/* Fills `routed` but for its output, and returns the routing weights. */
static variable route(forward_pass *p, const experts_op *spec, variable in) {
    tape *t = &p->tape;
    compute *c = t->mem.on;
    variable read = spec->router_norm.weight
                        ? tape_norm(t, p->slots[SLOT_RESIDUAL], &spec->router_norm, in.value.columns)
                        : in;
    variable scores = forward_gates(t, read, (linear){spec->router, spec->router_bias});
    const float *values = matrix_read(&t->mem, scores.value);
    int32_t *chosen = HOST_NEW(&t->mem, int32_t, (p->rows * (size_t)spec->used));
    if (c->failed ||
        !compute_note(c, arrays_choose_experts(spec, values, p->tokens, p->rows, chosen, c->workers), NULL))
        return NO_VARIABLE;
    variable weights = weigh_routes(t, spec, scores, chosen);
    if (spec->scales)
        weights = tape_times(t, 1, weights,
                             constant(matrix_upload_row(&t->mem, spec->scales, scores.value.columns)));
    p->routed = (routes){.input = in, .weights = weights.value, .experts = chosen};
    return weights;
}

variable forward_experts(forward_pass *p, const experts_op *spec, variable in) {
    tape *t = &p->tape;
    size_t count = spec->router->dims[1], used = (size_t)spec->used;
    variable weights = route(p, spec, in), out = tape_new(t, p->rows, spec->down->dims[1]);
    size_t *ends = HOST_NEW(&t->mem, size_t, count + 1);
    int32_t *sorted = HOST_NEW(&t->mem, int32_t, (p->rows * used));
    t->halted |= p->until_routes;
    if (t->mem.on->failed || t->halted)
        return out;
    /* A counting sort by expert, after which each place that was a start is an end. */
    for (size_t i = 0; i < p->rows * used; i++)
        ends[p->routed.experts[i] + 1] += !routes_repeat(p->routed.experts, i, used);
    for (size_t expert = 1; expert < count; expert++)
        ends[expert] += ends[expert - 1];
    for (size_t i = 0; i < p->rows * used; i++)
        if (!routes_repeat(p->routed.experts, i, used))
            sorted[ends[p->routed.experts[i]]++] = (int32_t)(i / used);
    const int32_t *rows = device_upload(&t->mem, sorted, p->rows * used * sizeof *sorted);
    const ffn_op ffn = expert_ffn(spec);
    algebra_set(t->mem.on, out.value, 0, NO_MATRIX, NO_MATRIX);
    for (size_t expert = 0, first = 0, mark = tape_mark(t); rows && expert < count; first = ends[expert++]) {
        size_t taken = ends[expert] - first;
        if (!taken)
            continue;
        variable result =
            project(t, hidden_of(t, &ffn, expert, tape_gather(t, in, rows + first, taken)), ffn.down, expert);
        result = tape_times(t, 1, result, tape_gather(t, slice(weights, expert, 1), rows + first, taken));
        tape_scatter(t, out, result, rows + first);
        tape_rewind(t, mark);
    }
    p->routed.output = out;
    return out;
}
