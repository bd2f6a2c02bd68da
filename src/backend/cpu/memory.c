/* The CPU's KV cache pages and per-sequence states. Both take memory only once touched. */
#include "backend/cpu/state.h"

#include <string.h>

#include "base/spelling.h"
#include "base/system.h"

enum {
    MOST_PAGES = 1 << 16, /* by default: four million tokens */
    DEFAULT_STATES = 8,
    COPY_BYTES = 1 << 20, /* bytes that one task copies */
};

void memory_plan(cpu_backend *self) {
    backend *base = &self->base;
    cache_layout *layout = &self->layout;
    *layout =
        cache_layout_start(cache_format_on_host(self->cache_type), base->context, self->prog->bidirectional);
    for (int i = 0; i < self->prog->op_count; i++) {
        const op *o = &self->prog->ops[i];
        step *s = &self->steps[i];
        op_place place = cache_layout_add(layout, o);
        s->offset = place.offset;
        s->state_bytes = place.state_bytes;
        if (o->kind != OP_ATTENTION)
            continue;
        self->steps[i - o->attention.shared_kv].last_reader = i;
        s->cache.layout = head_layout_for(self->cache_type, o->attention.head_size);
        if (o->attention.compressed.enabled) {
            s->compressed = compressed_layout_of(&o->attention, self->cache_type);
            s->page_offset = place.page_offset;
        } else {
            s->cache.ring_pages = place.ring_pages;
            s->cache.layout.key_run = o->attention.indexer.pool;
        }
    }
    base->page_bytes = layout->page_bytes;
    base->state_bytes = layout->state_bytes;
    base->state_rewind = layout->state_rewind;
    /* If pages lay a large power of two apart, all of a head's would map to the same CPU cache sets. */
    self->page_stride = base->page_bytes + (base->page_bytes % (1 << 18) ? 0 : base->page_bytes / 128);
}

/* By default the pool may grow into half of the memory that the weights leave, or up to nine tenths of it if
 * one whole context needs that. States may take three quarters of the rest. */
static bool count_pages_and_states(cpu_backend *self, const backend_options *options, error *err) {
    backend *base = &self->base;
    uint64_t available = system_available_memory();
    uint64_t fixed = self->packed_bytes + self->scratch_bytes + base->state_bytes;
    uint64_t page = MAX(self->page_stride, 1), left = available > fixed ? available - fixed : 0;
    uint64_t one_context = CEIL_DIV((uint64_t)base->context, PAGE_TOKENS) + 1;
    uint64_t pages = MAX(MIN(left / 2 / page, MOST_PAGES), MIN(left / 10 * 9 / page, one_context));
    if (options->cache_tokens)
        pages = CEIL_DIV((uint64_t)options->cache_tokens, PAGE_TOKENS);
    if (pages == 0 || pages > left / page || pages > INT32_MAX) {
        char sizes[3][16];
        return fail_as(
            err, ERROR_MEMORY,
            "the model needs %s and its cache %s, but %s of memory is free; choose a smaller quant or cache",
            format_size(fixed, sizes[0]), format_size(MAX(pages, 1) * page, sizes[1]),
            format_size(available, sizes[2]));
    }
    base->page_count = (int)pages;
    base->context = (int)MIN((uint64_t)base->context, pages * PAGE_TOKENS);
    uint64_t wanted = options->states ? (uint64_t)options->states : DEFAULT_STATES;
    if (base->state_bytes)
        base->state_count = (int)MIN(wanted, 1 + (left - pages * page) / 4 * 3 / base->state_bytes);
    return true;
}

bool memory_map(cpu_backend *self, const backend_options *options, error *err) {
    if (!count_pages_and_states(self, options, err))
        return false;
    self->pages = system_alloc_pages(self->base.page_count * self->page_stride, true);
    self->states = system_alloc_pages(self->base.state_count * self->base.state_bytes, true);
    if (!self->pages || !self->states)
        return fail_memory(err);
    for (step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        s->cache.first = (s->state_bytes ? self->states : self->pages) + s->offset;
        s->cache.stride = s->state_bytes ? self->base.state_bytes : self->page_stride;
    }
    return true;
}

void memory_unmap(cpu_backend *self) {
    system_free_pages(self->pages, self->base.page_count * self->page_stride);
    system_free_pages(self->states, self->base.state_count * self->base.state_bytes);
}

typedef struct copying {
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} copying;

static void copy_piece(void *context, size_t task, int worker) {
    (void)worker;
    const copying *job = context;
    size_t at = task * COPY_BYTES;
    memcpy(job->to + at, job->from + at, MIN(COPY_BYTES, job->size - at));
}

/* A state can be a hundred megabytes, and every sequence waits while it is copied. */
static bool copy(backend *base, void *to, const void *from, size_t size, error *err) {
    (void)err;
    if (to != from)
        pool_run(((cpu_backend *)base)->cpu.workers, CEIL_DIV(size, COPY_BYTES), copy_piece,
                 &(copying){to, from, size});
    return true;
}

static uint8_t *page_at(backend *base, int page) {
    return ((cpu_backend *)base)->pages + page * ((cpu_backend *)base)->page_stride;
}

static uint8_t *state_at(backend *base, int state) {
    return ((cpu_backend *)base)->states + state * base->state_bytes;
}

bool cpu_copy_page(backend *base, int to, int from, error *err) {
    return copy(base, page_at(base, to), page_at(base, from), base->page_bytes, err);
}

bool cpu_read_page(backend *base, int page, int filled, void *bytes, error *err) {
    const cpu_backend *self = (cpu_backend *)base;
    bool ok = copy(base, bytes, page_at(base, page), base->page_bytes, err);
    cache_clear_page(&self->layout, self->prog, bytes, filled);
    return ok;
}

bool cpu_write_page(backend *base, int page, const void *bytes, error *err) {
    return copy(base, page_at(base, page), bytes, base->page_bytes, err);
}

bool cpu_copy_state(backend *base, int to, int from, error *err) {
    return copy(base, state_at(base, to), state_at(base, from), base->state_bytes, err);
}

bool cpu_read_state(backend *base, int state, int position, void *bytes, error *err) {
    const cpu_backend *self = (cpu_backend *)base;
    bool ok = copy(base, bytes, state_at(base, state), base->state_bytes, err);
    cache_clear_state(&self->layout, self->prog, bytes, position);
    return ok;
}

bool cpu_write_state(backend *base, int state, const void *bytes, error *err) {
    return copy(base, state_at(base, state), bytes, base->state_bytes, err);
}
