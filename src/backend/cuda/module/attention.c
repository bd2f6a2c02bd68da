/* The steps of attention. */
#include "backend/cuda/module/pass.h"

const float *load_rope(cuda_backend *self, const rope_spec *rope) {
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

void load_attention(cuda_backend *self, step *s) {
    const attention_op *spec = &s->source->attention;
    op_place place = cache_layout_add(&self->layout, s->source);
    attention *a = &s->attend;
    *a = (attention){
        .heads = spec->heads,
        .kv_heads = spec->kv_heads,
        .head_size = spec->head_size,
        .group = spec->heads / spec->kv_heads,
        .group_inverse = INT32_MAX / (uint32_t)(spec->heads / spec->kv_heads) + 1,
        .scale = spec->scale,
        .window = spec->window,
        .bidirectional = self->prog->bidirectional,
        .gated = spec->gated,
        .gates_last = spec->gates_last,
        .norms_span_heads = spec->norms_span_heads,
        .growth = spec->growth,
        .growth_step = spec->growth_step,
        .bias_reach = spec->bias_reach,
        .shared_kv = spec->shared_kv != 0,
        .cache_bits = self->cache == CACHE_Q4_0   ? 4
                      : self->cache == CACHE_Q8_0 ? 8
                                                  : 16,
        .ring_pages = place.ring_pages,
        .qkv_stride = s->source->in_width,
    };
    const norm *norms[] = {&spec->query_norm, &spec->key_norm, &spec->value_norm};
    const int spanned[] = {spec->heads, spec->kv_heads, 1};
    for (size_t i = 0; i < COUNT_OF(norms); i++)
        a->norms[i] = load_norm(self, norms[i], spec->head_size * (spec->norms_span_heads ? spanned[i] : 1));
    a->relative_bias = load_floats(self, spec->relative_bias, spec->heads * (2 * spec->bias_reach + 1));
    a->sinks = load_floats(self, spec->sinks, spec->heads);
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

void load_attention_buffers(cuda_backend *self) {
    size_t rows = (size_t)self->base.max_rows;
    int heads = 0, queries = 0, partials = 0, spilled = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        const attention *a = &s->attend;
        if (s->source->kind != OP_ATTENTION)
            continue;
        heads = MAX(heads, a->heads);
        queries = MAX(queries, a->heads * padded_head_size(a->head_size));
        partials = MAX(partials, a->heads * partial_size(a->head_size));
        spilled =
            MAX(spilled, a->ring_pages ? a->kv_heads * cached_head_bytes(a->head_size, a->cache_bits) : 0);
    }
    int divided = self->prog->bidirectional ? 0 : MIN(self->base.max_rows, MOST_DIVIDED_ROWS);
    self->queries = device_buffer(self, rows * queries * sizeof(half_bits));
    self->partials = values_buffer(self, divided * MOST_SPANS, (size_t)partials);
    self->arrivals = zeroed_buffer(self, (size_t)divided * heads * sizeof(int32_t));
    self->spill_bytes = rows / PAGE_TOKENS * spilled;
    self->spilled = device_buffer(self, self->spill_areas * self->spill_bytes);
}

void run_attention(pass *p, const step *s) {
    cuda_backend *self = p->self;
    attention work = s->attend;
    work.cache_stride = work.ring_pages ? self->base.state_bytes : self->base.page_bytes;
    work.spilled = work.ring_pages ? self->spilled + s->spill_area * self->spill_bytes : NULL;
    work.qkv = p->values[s->source->in];
    work.queries = self->queries;
    work.partials = self->partials;
    work.arrivals = self->arrivals;
    work.operand = self->operands[s->source->out];
    work.rows = p->tables.rows;
    work.pages = p->tables.pages;
    work.lone_rows = p->tables.lone_rows;
    work.tiles = p->tables.tiles;
    work.row_count = p->rows;
    work.lone_count = p->shape.lone_rows;
    work.tile_count = p->shape.tiles;
    work.segment_count = p->shape.segments;
    launch_attention(&self->device, &work);
    if (work.ring_pages && s->reads_last && p->shape.spills)
        launch_unspill(&self->device, &work, p->tables.spill_rows, p->shape.spills);
}
