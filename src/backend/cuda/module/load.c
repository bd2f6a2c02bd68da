/* Turns a program's ops into steps, and lays out a page and a state. */
#include <string.h>

#include "backend/cuda/module/state.h"

const float *load_floats(cuda_backend *self, const float *values, int count) {
    return upload_bytes(self, values, (size_t)count * sizeof *values);
}

norm_weights load_norm(cuda_backend *self, const norm *n, int width) {
    const float *weight = load_floats(self, n->weight, width);
    return (norm_weights){weight, load_floats(self, n->bias, width), n->epsilon, n->centered};
}

static stored_matrix load_stored(cuda_backend *self, const tensor *t) {
    if (!t)
        return (stored_matrix){0};
    return (stored_matrix){upload_bytes(self, t->data, t->size), t->type,
                           type_row_bytes(t->type, t->dims[0])};
}

/* A token needs one row of its table, which a kernel can read over the bus. */
static stored_matrix pin_stored(cuda_backend *self, const tensor *t) {
    uint8_t *pinned = host_buffer(self, t->size);
    if (pinned)
        memcpy(pinned, t->data, t->size);
    return (stored_matrix){pinned, t->type, type_row_bytes(t->type, t->dims[0])};
}

uint8_t *address_of(const cuda_backend *self, op_place place) {
    return self->counting ? NULL : (place.state_bytes ? self->states : self->pages) + place.offset;
}

/* The parts may fill only some columns of the result, or each run of it. */
static void place_matmul(step *s) {
    const op *o = s->source;
    projection *p = &s->projections[PROJECT_IN];
    p->work.out_stride = o->out_width / MAX(o->matmul.groups, 1);
    p->work.gathers = o->matmul.parts[0].weight->dims[2] > 1;
    p->may_unpack = p->may_unpack && !p->work.gathers;
}

static void load_step(cuda_backend *self, step *s, uint8_t *staging) {
    const op *o = s->source;
    switch (o->kind) {
    case OP_EMBED:
        if (o->embed.ngrams) {
            load_ngram_lookup(self, s);
            break;
        }
        s->embed.tokens = (self->offload ? pin_stored : load_stored)(self, o->embed.tokens);
        s->embed.positions = load_stored(self, o->embed.positions);
        s->embed.types = load_stored(self, o->embed.types);
        s->embed.scale = o->embed.scale ? o->embed.scale : 1;
        break;
    case OP_NORM:
        s->norm = load_norm(self, &o->norm,
                            o->norm.group && !o->norm.weight_spans_groups ? o->norm.group : o->in_width);
        break;
    case OP_MATMUL:
        load_matmul(self, s, staging);
        place_matmul(s);
        break;
    case OP_FFN:
        load_ffn(self, s, &o->ffn, staging);
        break;
    case OP_EXPERTS:
        load_experts(self, s, staging);
        break;
    case OP_ATTENTION:
        (is_multi_query(o) ? load_mqa : load_attention)(self, s);
        break;
    case OP_DELTA:
        load_delta(self, s);
        break;
    case OP_GATE:
        load_gate(self, s);
        break;
    case OP_SCALE:
    case OP_INJECT:
    case OP_PICK:
        break;
    }
    for (int i = 0; !s->offloaded && i < STEP_PROJECTIONS; i++)
        self->unpacked_bytes += unpacked_size(&s->projections[i]);
}

void load_steps(cuda_backend *self) {
    backend *base = &self->base;
    base->weight_bytes = self->unpacked_bytes = 0;
    cache_format format = {.type = self->cache,
                           .padded_head_size = padded_head_size,
                           .line_bytes = CACHE_LINE_BYTES,
                           .delta_size = DELTA_SIZE,
                           .conv_ring_rows = DELTA_KEPT_ROWS};
    self->layout = cache_layout_start(format, base->context, self->prog->bidirectional);
    self->rope_count = 0;
    self->spill_areas = 1;
    self->attends_in_tiles = true;
    load_mqa_buffers(self);
    void *staging = NULL;
    if (!self->counting && !note(self, cudaMalloc(&staging, STAGING_BYTES)))
        return;
    for (int i = 0; i < self->prog->op_count; i++) {
        const op *o = &self->prog->ops[i];
        self->steps[i] = (step){.source = o, .offloaded = self->steps[i].offloaded};
        self->loading = &self->steps[i];
        find_readers(self->prog, &self->steps[i]);
        load_step(self, &self->steps[i], staging);
    }
    base->page_bytes = self->layout.page_bytes;
    base->state_bytes = self->layout.state_bytes;
    base->state_rewind = self->layout.state_rewind;
    link_recurrences(self);
    if (staging) {
        note(self, cudaStreamSynchronize(self->device.stream));
        cudaFree(staging);
    }
}
