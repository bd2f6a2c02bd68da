/* The gates through which a sublayer reads and writes the residual streams. See gate_form. */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/cpu/scalar.h"

static void activate_low_rank(const pass *p, size_t row) {
    const op *o = p->op;
    const float *in = p->self->slots[o->in] + row * o->in_width;
    float *out = p->self->slots[o->out] + row * o->out_width;
    memcpy(out, in, o->out_width * sizeof *out);
    sigmoid_values(p->self->cpu.tier, out, o->out_width);
    multiply_values(out, in, (size_t)o->out_width);
}

static void read_streams(const pass *p, size_t row) {
    const op *o = p->op;
    float *gated = p->self->slots[SLOT_MIXED] + row * o->in_width,
          *out = p->self->slots[o->out] + row * o->out_width;
    sigmoid_values(p->self->cpu.tier, gated, o->in_width);
    multiply_values(gated, p->self->slots[o->in] + row * o->in_width, (size_t)o->in_width);
    memcpy(out, gated, o->out_width * sizeof *out);
    for (int at = o->out_width; at < o->in_width; at += o->out_width)
        add_scaled(out, gated + at, (size_t)o->out_width, 1);
}

static void write_streams(const pass *p, size_t row) {
    const op *o = p->op;
    const float *gates =
        p->self->slots[SLOT_GATES] + row * (o->gate.column + o->gate.streams) + o->gate.column;
    for (int s = 0; s < o->gate.streams; s++)
        add_scaled(p->self->slots[o->out] + row * o->out_width + s * o->in_width,
                   p->self->slots[o->in] + row * o->in_width, (size_t)o->in_width, 2 * sigmoid(gates[s]));
}

/* Divides each of n lines of an n by n matrix by its sum. A line's values are so far `apart`. */
static void balance(float *comb, int n, int apart, float epsilon) {
    for (int line = 0; line < n; line++) {
        float *values = comb + line * (apart == 1 ? n : 1), sum = 0;
        for (int i = 0; i < n; i++)
            sum += values[i * apart];
        for (int i = 0; i < n; i++)
            values[i * apart] /= sum + epsilon;
    }
}

static void make_doubly_stochastic(float *comb, int n, const stream_mix *mix) {
    for (float *row = comb; row < comb + n * n; row += n) {
        float top = row[0];
        for (int i = 1; i < n; i++)
            top = MAX(top, row[i]);
        for (int i = 0; i < n; i++)
            row[i] = expf(row[i] - top);
    }
    balance(comb, n, 1, 0);
    for (int i = 0; i < n * n; i++)
        comb[i] += mix->epsilon;
    for (int i = 0; i < mix->iterations; i++) {
        if (i > 0)
            balance(comb, n, 1, mix->epsilon);
        balance(comb, n, n, mix->epsilon);
    }
}

static void read_mixed(const pass *p, size_t row) {
    const op *o = p->op;
    const stream_mix *mix = &o->gate.mix;
    const int n = o->gate.streams;
    const size_t width = (size_t)o->out_width;
    const int count = (int)mix->weight->dims[1];
    float *gates = p->self->slots[SLOT_GATES] + row * count, *out = p->self->slots[o->out] + row * width;
    for (int i = 0; i < count; i++) {
        float value = gates[i] * mix->scales[MIN(i / n, 2)] + mix->bias[i];
        gates[i] = i < n ? sigmoid(value) + mix->epsilon : i < 2 * n ? 2 * sigmoid(value) : value;
    }
    if (count > n)
        make_doubly_stochastic(gates + 2 * n, n, mix);
    memset(out, 0, width * sizeof *out);
    for (int s = 0; s < n; s++)
        add_scaled(out, p->self->slots[o->in] + (row * n + s) * width, width, gates[s]);
}

static void write_mixed(const pass *p, size_t row) {
    const op *o = p->op;
    const int n = o->gate.streams;
    const size_t width = (size_t)o->in_width;
    const float *post = p->self->slots[SLOT_GATES] + row * n * (2 + n) + n, *comb = post + n;
    float *streams = p->self->slots[o->out] + row * o->out_width,
          *before = p->self->spare + row * o->out_width;
    memcpy(before, streams, o->out_width * sizeof *before);
    memset(streams, 0, o->out_width * sizeof *streams);
    for (int t = 0; t < n; t++) {
        add_scaled(streams + t * width, p->self->slots[o->in] + row * width, width, post[t]);
        for (int s = 0; s < n; s++)
            add_scaled(streams + t * width, before + s * width, width, comb[s * n + t]);
    }
}

void pass_gate_streams(const pass *p) {
    static row_visit *const visits[] = {[GATE_LOW_RANK] = activate_low_rank,
                                        [GATE_READ] = read_streams,
                                        [GATE_WRITE] = write_streams,
                                        [GATE_MIX_READ] = read_mixed,
                                        [GATE_MIX_WRITE] = write_mixed};
    if (p->op->gate.form == GATE_MIX_READ)
        pass_multiply_untapped(p, p->rows, p->self->slots[p->op->in], &p->op->gate.mix.input_norm,
                               p->self->slots[SLOT_GATES], false);
    pass_each_row(p, visits[p->op->gate.form]);
}
