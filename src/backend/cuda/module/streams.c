/* The steps that read and write a residual of several streams. */
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/module/pass.h"

static const float *load_mix_weights(cuda_backend *self, const tensor *t, size_t streams) {
    size_t size = t->dims[0] / streams, count = size * MOST_MIXED_STREAMS * MIX_GATES;
    float *padded = calloc(count, sizeof *padded);
    note(self, padded ? cudaSuccess : cudaErrorMemoryAllocation);
    for (size_t gate = 0; padded && !self->counting && gate < t->dims[1]; gate++)
        memcpy(padded + gate * MOST_MIXED_STREAMS * size, (const float *)t->data + gate * t->dims[0],
               t->dims[0] * sizeof *padded);
    const float *loaded = load_floats(self, padded, (int)count);
    free(padded); /* a copy from pageable memory has read it by now */
    return loaded;
}

void load_gate(cuda_backend *self, step *s) {
    const gate_op *spec = &s->source->gate;
    if (spec->form == GATE_NGRAMS)
        load_ngram_gate(self, s);
    if (spec->form != GATE_MIX_READ)
        return;
    const stream_mix *mix = &spec->mix;
    int gates = (int)mix->weight->dims[1];
    s->mix = (mix_reading){.scored.weights = load_mix_weights(self, mix->weight, (size_t)spec->streams),
                           .scored.epsilon = mix->input_norm.epsilon,
                           .gate_count = gates,
                           .scales = load_floats(self, mix->scales, gates > spec->streams ? 3 : 1),
                           .bias = load_floats(self, mix->bias, gates),
                           .iterations = mix->iterations,
                           .epsilon = mix->epsilon};
}

static stream_rows streams_in(const pass *p, const op *o, slot which, int width) {
    return (stream_rows){p->values[which], p->rows, o->gate.streams, width / o->gate.streams};
}

/* Takes the norm that follows, if any, for the caller's kernel to run. */
static norm_job take_norm_job(pass *p, slot in, int group) {
    const step *s = take_norm(p, in, group);
    if (!s)
        return (norm_job){0};
    norm_job job = norm_job_of(p, s);
    p->has_operand[s->source->out] = job.operand != NULL;
    return job;
}

static void write_streams(pass *p, const op *o) {
    stream_rows at = streams_in(p, o, o->out, o->out_width);
    stream_write write = {p->values[o->in], p->values[SLOT_GATES] + o->gate.column,
                          o->gate.column + at.streams};
    norm_job job = take_norm_job(p, o->out, at.size);
    launch_write_streams(&p->self->device, &at, &write, &job);
}

/* The scoring's kernel first does `write`, if that has a branch. */
static void read_mixed(pass *p, const step *s, stream_write write) {
    const op *o = s->source;
    stream_rows at = streams_in(p, o, o->in, o->in_width);
    mix_reading work = s->mix;
    work.scored.partials = p->self->mix_partials;
    work.gates = p->values[SLOT_GATES];
    work.out = p->values[o->out];
    p->has_operand[o->out] = false;
    norm_job job = take_norm_job(p, o->out, 0);
    launch_mix_write(&p->self->device, &at, &write, &work.scored);
    launch_mix_read(&p->self->device, &at, &work, &job);
}

static void write_mixed(pass *p, const op *o) {
    stream_rows at = streams_in(p, o, o->out, o->out_width);
    stream_write write = {p->values[o->in], p->values[SLOT_GATES], (2 + at.streams) * at.streams};
    const op *next = p->next < p->end ? p->next->source : NULL;
    if (next && next->kind == OP_GATE && next->gate.form == GATE_MIX_READ && next->in == o->out)
        read_mixed(p, p->next++, write);
    else
        launch_mix_write(&p->self->device, &at, &write, &(mix_scoring){0});
}

void run_streams(pass *p, const step *s) {
    const gpu *on = &p->self->device;
    const op *o = s->source;
    half_bits *operand = s->read_as_operand ? p->self->operands[o->out] : NULL;
    p->has_operand[o->out] = operand && (o->gate.form == GATE_LOW_RANK || o->gate.form == GATE_READ);
    switch (o->gate.form) {
    case GATE_LOW_RANK:
        launch_low_rank(on, p->values[o->in], o->in_width, p->rows, o->out_width, p->values[o->out], operand);
        break;
    case GATE_READ: {
        stream_rows at = streams_in(p, o, o->in, o->in_width);
        launch_read_streams(on, &at, p->values[SLOT_MIXED], p->values[o->out], operand);
        break;
    }
    case GATE_WRITE:
        write_streams(p, o);
        break;
    case GATE_NGRAMS:
        run_ngram_gate(p, s, streams_in(p, o, o->out, o->out_width));
        break;
    case GATE_MIX_READ:
        read_mixed(p, s, (stream_write){0});
        break;
    case GATE_MIX_WRITE:
        write_mixed(p, o);
        break;
    case GATE_BY_SIDE:
        break;
    }
}
