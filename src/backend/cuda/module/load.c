/* Turns a program's ops into steps, and lays out a page and a state. */
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/module/state.h"

static const float *load_floats(cuda_backend *self, const float *values, int count) {
    return upload_bytes(self, values, (size_t)count * sizeof *values);
}

static norm_weights load_norm(cuda_backend *self, const norm *n, int width) {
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

static void add_part(projection *p, const tensor *source, packed_matrix matrix) {
    matrix.column = p->outputs;
    p->sources[p->work.part_count] = source;
    p->work.parts[p->work.part_count++] = matrix;
    p->outputs += matrix.outputs;
    p->work.out_stride = p->outputs;
}

static projection load_projection(cuda_backend *self, const linear *parts, int count, uint8_t *staging) {
    projection p = {.work = {.scale = 1, .end = END_STORE}, .may_unpack = !self->exact};
    for (int i = 0; i < count; i++) {
        bool repeats = i && parts[i].weight == parts[i - 1].weight && parts[i].bias == parts[i - 1].bias;
        add_part(&p, parts[i].weight,
                 repeats ? p.work.parts[i - 1] : upload_matrix(self, &parts[i], 0, 1, staging));
    }
    return p;
}

static void load_matmul(cuda_backend *self, step *s, uint8_t *staging) {
    const op *o = s->source;
    projection *p = &s->projections[PROJECT_IN];
    *p = load_projection(self, o->matmul.parts, o->matmul.part_count, staging);
    p->work.end = o->add ? END_ADD : END_STORE;
    /* The output matrix is much the largest, and sees few rows. */
    p->may_unpack = p->may_unpack && o->out != SLOT_LOGITS;
}

static void load_ffn(cuda_backend *self, step *s, const ffn_op *ffn, uint8_t *staging) {
    projection *in = &s->projections[PROJECT_IN], *out = &s->projections[PROJECT_OUT];
    const linear parts[] = {ffn->gate, ffn->up};
    int pieces = ffn->gate.weight == ffn->up.weight ? 2 : 1;
    *in = (projection){.work = {.scale = 1, .end = END_ACTIVATE, .function = ffn->function}};
    for (int i = ffn->gate.weight ? 0 : 1; i < 2; i++)
        add_part(in, parts[i].weight, upload_matrix(self, &parts[i], i % pieces, pieces, staging));
    in->work.out_stride = operand_stride(in->work.parts[0].outputs);
    in->may_unpack = !self->exact && in->work.parts[0].outputs % 8 == 0;
    *out = load_projection(self, &ffn->down, 1, staging);
    out->work.scale = HIDDEN_SCALE;
    out->work.end = s->source->add && !ffn->share ? END_ADD : END_STORE;
    if (!ffn->share)
        return;
    size_t width = (size_t)s->source->in_width;
    tensor share = {.type = TYPE_F32, .dims = {width, 1, 1, 1}, .data = ffn->share};
    s->projections[PROJECT_SCORES] = (projection){.work = {.scale = 1, .end = END_STORE}};
    add_part(&s->projections[PROJECT_SCORES], NULL,
             upload_matrix(self, &(linear){&share, NULL}, 0, 1, staging));
}

static void load_experts(cuda_backend *self, step *s, uint8_t *staging) {
    const experts_op *e = &s->source->experts;
    projection *in = &s->projections[PROJECT_IN], *out = &s->projections[PROJECT_OUT];
    load_ffn(self, s, &(ffn_op){{e->gate, NULL}, {e->up, NULL}, {e->down, NULL}, e->function, NULL}, staging);
    in->may_unpack = out->may_unpack = false;
    in->work.gathers = true;
    out->work.end = END_STORE;
    s->projections[PROJECT_SCORES] = load_projection(self, &(linear){e->router, NULL}, 1, staging);
    s->norm = load_norm(self, &e->router_norm, self->prog->width);
    s->scales = load_floats(self, e->scales, (int)e->router->dims[1]);
}

/* Returns where each batch's RoPE cosines and sines will be. */
static const float *load_rope(cuda_backend *self, const rope_spec *rope) {
    for (int i = 0; i < self->rope_count; i++)
        if (self->ropes[i].source == rope)
            return self->ropes[i].rope_table;
    if (self->rope_count == MAX_ROPES) {
        note(self, cudaErrorNotSupported);
        return NULL;
    }
    device_rope *added = &self->ropes[self->rope_count++];
    *added = (device_rope){
        rope, {.pairs = rope->pairs, .scale = rope->scale, .short_context = rope->short_context}, NULL};
    added->rule.frequencies = load_floats(self, rope->frequencies, rope->pairs);
    added->rule.long_frequencies = load_floats(self, rope->long_frequencies, rope->pairs);
    added->rule.axes = upload_bytes(self, rope->axes, (size_t)rope->pairs);
    added->rope_table = device_buffer(self, (size_t)self->base.max_rows * rope->pairs * 2 * sizeof(float));
    return added->rope_table;
}

/* Where an op's part of page 0 or state 0 is. */
static uint8_t *address_of(const cuda_backend *self, op_place place) {
    return self->counting ? NULL : (place.state_bytes ? self->states : self->pages) + place.offset;
}

/* Whether a later op shares the KV cache that this one reads. */
static bool kv_is_shared_later(const program *prog, const op *o) {
    for (const op *later = o + 1; later < prog->ops + prog->op_count; later++)
        if (later->kind == OP_ATTENTION && later - later->attention.shared_kv == o - o->attention.shared_kv)
            return true;
    return false;
}

static void load_attention(cuda_backend *self, step *s) {
    const attention_op *spec = &s->source->attention;
    op_place place = cache_layout_add(&self->layout, s->source);
    attention *a = &s->attend;
    *a = (attention){
        .heads = spec->heads,
        .kv_heads = spec->kv_heads,
        .head_size = spec->head_size,
        .scale = spec->scale,
        .window = spec->window,
        .bidirectional = self->prog->bidirectional,
        .gated = spec->gated,
        .shared_kv = spec->shared_kv != 0,
        .cache_bits = self->cache == CACHE_Q4_0   ? 4
                      : self->cache == CACHE_Q8_0 ? 8
                                                  : 16,
        .ring_pages = place.ring_pages,
        .qkv_stride = s->source->in_width,
    };
    const norm *norms[] = {&spec->query_norm, &spec->key_norm, &spec->value_norm};
    for (size_t i = 0; i < COUNT_OF(norms); i++)
        a->norms[i] = load_norm(self, norms[i], spec->head_size);
    const step *owner = s - spec->shared_kv;
    a->cache = spec->shared_kv ? owner->attend.cache : address_of(self, place);
    s->reads_last = !kv_is_shared_later(self->prog, s->source);
    s->spill_area =
        a->ring_pages && !spec->shared_kv && !s->reads_last ? self->spill_areas++ : owner->spill_area;
    self->has_rings = self->has_rings || a->ring_pages;
    self->attends_in_tiles = self->attends_in_tiles && attention_tiles_fit(&self->device, a->head_size);
    if (spec->rope && spec->rope->pairs) {
        a->rope_pairs = spec->rope->pairs;
        a->rope_halves = spec->rope->halves;
        a->rope_table = load_rope(self, spec->rope);
    }
}

static const float *load_transposed(cuda_backend *self, const float *values, int rows, int columns) {
    float *turned = malloc((size_t)rows * columns * sizeof *turned);
    note(self, turned ? cudaSuccess : cudaErrorMemoryAllocation);
    for (int i = 0; turned && !self->counting && i < rows * columns; i++)
        turned[i] = values[i % rows * columns + i / rows];
    const float *loaded = load_floats(self, turned, rows * columns);
    free(turned); /* a copy from pageable memory has read it by now */
    return loaded;
}

static void load_delta(cuda_backend *self, step *s) {
    const delta_op *spec = &s->source->delta;
    delta_rule *rule = &s->recur.rule;
    *rule = (delta_rule){.key_heads = spec->key_heads,
                         .value_heads = spec->value_heads,
                         .head_size = spec->head_size,
                         .taps = spec->taps};
    rule->filter = load_transposed(self, spec->filter, delta_heads(rule) * spec->head_size, spec->taps);
    rule->decay = load_floats(self, spec->decay, spec->value_heads);
    rule->decay_bias = load_floats(self, spec->decay_bias, spec->value_heads);
    rule->out_norm = load_norm(self, &spec->out_norm, spec->head_size);
    s->recur.in_stride = s->source->in_width;
    s->recur.states = address_of(self, cache_layout_add(&self->layout, s->source));
}

static void load_step(cuda_backend *self, step *s, uint8_t *staging) {
    const op *o = s->source;
    switch (o->kind) {
    case OP_EMBED:
        s->embed.tokens = (self->offload ? pin_stored : load_stored)(self, o->embed.tokens);
        s->embed.positions = load_stored(self, o->embed.positions);
        s->embed.types = load_stored(self, o->embed.types);
        s->embed.scale = o->embed.scale ? o->embed.scale : 1;
        break;
    case OP_NORM:
        s->norm = load_norm(self, &o->norm, o->norm.group ? o->norm.group : o->in_width);
        break;
    case OP_MATMUL:
        load_matmul(self, s, staging);
        break;
    case OP_FFN:
        load_ffn(self, s, &o->ffn, staging);
        break;
    case OP_EXPERTS:
        load_experts(self, s, staging);
        break;
    case OP_ATTENTION:
        load_attention(self, s);
        break;
    case OP_DELTA:
        load_delta(self, s);
        break;
    case OP_GATE:
    case OP_SCALE:
    case OP_INJECT:
    case OP_PICK:
        break;
    }
    for (int i = 0; !s->offloaded && i < STEP_PROJECTIONS; i++)
        self->unpacked_bytes += unpacked_size(&s->projections[i]);
}

/* The last recurrent layer is followed by the next batch's first. */
static void link_recurrences(cuda_backend *self) {
    const recurrence *next = NULL;
    for (int i = 2 * self->prog->op_count - 1; i >= 0; i--) {
        step *s = &self->steps[i % self->prog->op_count];
        if (s->source->kind != OP_DELTA)
            continue;
        if (next && delta_state_bytes(&next->rule) == delta_state_bytes(&s->recur.rule)) {
            s->recur.next_states = next->states;
            s->recur.next_filter = next->rule.filter;
        }
        next = &s->recur;
    }
}

void load_steps(cuda_backend *self) {
    backend *base = &self->base;
    base->weight_bytes = self->unpacked_bytes = 0;
    cache_format format = {.type = self->cache,
                           .padded_head_size = padded_head_size,
                           .delta_size = DELTA_SIZE,
                           .conv_ring_rows = DELTA_KEPT_ROWS};
    self->layout = cache_layout_start(format, base->context, self->prog->bidirectional);
    self->rope_count = 0;
    self->spill_areas = 1;
    /* A tile's bits depend on where its segment starts, which in an encoder is always the same. */
    self->attends_in_tiles = !self->exact || self->prog->bidirectional;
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
