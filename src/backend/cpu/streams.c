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

void pass_gate_streams(const pass *p) {
    static row_visit *const visits[] = {
        [GATE_LOW_RANK] = activate_low_rank, [GATE_READ] = read_streams, [GATE_WRITE] = write_streams};
    pass_each_row(p, visits[p->op->gate.form]);
}
