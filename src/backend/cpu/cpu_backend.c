/* Setting the CPU backend up: weights, scratch space and the cache's memory. */
#include "backend/cpu/cpu_backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/pack.h"
#include "backend/cpu/state.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"

enum {
    DEFAULT_ROWS = 256, /* more gain nothing: a tile takes STRIP rows whatever the batch */
    DEFAULT_OUTPUTS = 64,
    MOST_PAGES = 1 << 16, /* by default: four million tokens */
};

/* The matrices that an op multiplies by, in the order of a step's parts. */
static int list_linears(const op *o, linear out[4]) {
    int count = 0;
    for (; o->kind == OP_MATMUL && count < o->matmul.part_count; count++)
        out[count] = o->matmul.parts[count];
    if (o->kind == OP_FFN) {
        if (o->ffn.gate.weight)
            out[count++] = o->ffn.gate;
        out[count++] = o->ffn.up;
        out[count++] = o->ffn.down;
    } else if (o->kind == OP_EXPERTS) {
        const tensor *weights[] = {o->experts.router, o->experts.gate, o->experts.up, o->experts.down};
        for (; count < 4; count++)
            out[count] = (linear){weights[count], NULL};
    }
    return count;
}

static projection add_projection(cpu_backend *self, const linear *part) {
    const tensor *whole = part->weight;
    projection added = {&self->matrices[self->matrix_count], part->bias};
    for (size_t expert = 0, size = whole->size / whole->dims[2]; expert < whole->dims[2]; expert++) {
        tensor *view = &self->views[self->matrix_count];
        *view = *whole;
        view->dims[2] = 1;
        view->size = size;
        view->data = (const uint8_t *)whole->data + expert * size;
        view->offset += expert * size;
        self->packed_bytes += matrix_plan(&self->matrices[self->matrix_count++],
                                          whole->dims[2] > 1 ? view : whole, self->cpu.tier);
    }
    self->base.weight_bytes += whole->size;
    return added;
}

static bool plan_steps(cpu_backend *self, error *err) {
    const program *prog = self->prog;
    linear linears[4];
    size_t matrices = 1;
    for (int i = 0; i < prog->op_count; i++)
        for (int part = list_linears(&prog->ops[i], linears); part-- > 0;)
            matrices += linears[part].weight->dims[2];
    self->steps = calloc((size_t)prog->op_count + 1, sizeof *self->steps);
    self->matrices = calloc(matrices, sizeof *self->matrices);
    self->views = calloc(matrices, sizeof *self->views);
    if (!self->steps || !self->matrices || !self->views)
        return fail_memory(err);
    for (int i = 0; i < prog->op_count; i++) {
        const op *o = &prog->ops[i];
        step *s = &self->steps[i];
        s->part_count = list_linears(o, linears);
        for (int part = 0; part < s->part_count; part++)
            s->parts[part] = add_projection(self, &linears[part]);
        if (o->kind == OP_ATTENTION) {
            /* No later batch reads an encoder's keys and values, so its layers share one place. */
            s->cache_offset = prog->bidirectional ? 0 : self->base.page_bytes;
            size_t size = 2 * (size_t)o->attention.kv_heads *
                          cache_layout_for(self->cache_type, o->attention.head_size).array_bytes;
            self->base.page_bytes = MAX(self->base.page_bytes, s->cache_offset + size);
        }
    }
    return true;
}

/* Hands out the scratch region; before it exists, only counts. */
static void *take(cpu_backend *self, size_t count, size_t size) {
    size_t at = self->scratch_bytes;
    self->scratch_bytes += ROUND_UP(count * size, 64);
    return self->scratch ? self->scratch + at : NULL;
}

static void lay_out_scratch(cpu_backend *self) {
    const program *prog = self->prog;
    size_t rows = (size_t)self->base.max_rows, outputs = (size_t)self->base.max_outputs;
    size_t threads = (size_t)pool_size(self->cpu.workers), blocks = 0, pairs = 0, attention = 0, routes = 0;
    for (size_t i = 0; i < self->matrix_count; i++)
        blocks = MAX(blocks, (size_t)self->matrices[i].blocks);
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        if (o->kind == OP_ATTENTION) {
            pairs = MAX(pairs, o->attention.turn ? (size_t)o->attention.turn->pairs : 0);
            attention = MAX(attention, attention_scratch(&o->attention));
        } else if (o->kind == OP_EXPERTS) {
            routes = MAX(routes, rows * o->experts.used);
        }
    }
    size_t operand_blocks = MAX(rows, routes) * blocks;
    self->scratch_bytes = 0;
    for (int i = 0; i < SLOT_COUNT; i++)
        self->slots[i] =
            take(self, (i == SLOT_LOGITS ? outputs : rows) * MAX(prog->slot_widths[i], prog->width),
                 sizeof(float));
    self->input.int8s = take(self, operand_blocks, sizeof(int8_block));
    self->hidden.int8s = take(self, operand_blocks, sizeof(int8_block));
    self->dense.strips = take(self, rows, sizeof(strip));
    self->routes.plan.strips = take(self, routes, sizeof(strip));
    self->routes.choices = take(self, routes, sizeof(route));
    self->routes.sources = take(self, routes, sizeof(int32_t));
    self->expert_outputs = take(self, routes * MAX(prog->width, EXPERTS_MAX), sizeof(float));
    self->positions = take(self, rows, sizeof(int32_t));
    self->turns = take(self, rows * 2 * pairs, sizeof(float));
    self->blocks = take(self, rows, sizeof(query_block));
    self->attention_scratch = take(self, threads * attention, sizeof(float));
    self->stored_row = take(self, (size_t)prog->width, sizeof(float));
    self->draw_scratch = take(self, threads * prog->vocabulary, sizeof(float));
    self->drawn = take(self, outputs, sizeof(int32_t));
    self->input.floats = take(self, operand_blocks, sizeof(float_block));
    self->hidden.floats = take(self, operand_blocks, sizeof(float_block));
    self->hidden_copy = take(self, operand_blocks, sizeof(float_block));
}

/* By default the cache may grow into half of the memory that the weights leave, or up to nine tenths of it if
 * one whole context needs that. */
static bool size_cache(cpu_backend *self, const backend_options *options, error *err) {
    uint64_t available = system_available_memory(), fixed = self->packed_bytes + self->scratch_bytes;
    uint64_t page = MAX(self->base.page_bytes, 1), left = available > fixed ? available - fixed : 0;
    uint64_t one_context = CEIL_DIV((uint64_t)self->base.context, PAGE_TOKENS) + 1;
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
    self->base.page_count = (int)pages;
    self->base.context = (int)MIN((uint64_t)self->base.context, pages * PAGE_TOKENS);
    return true;
}

static size_t cache_bytes(const cpu_backend *self) {
    return (size_t)self->base.page_count * self->base.page_bytes;
}

static bool load(cpu_backend *self, const backend_options *options, error *err) {
    lay_out_scratch(self);
    if (!size_cache(self, options, err))
        return false;
    self->weights = system_alloc_pages(self->packed_bytes, true);
    self->scratch = system_alloc_pages(self->scratch_bytes, true);
    self->cache = system_alloc_pages(cache_bytes(self), true);
    if (!self->weights || !self->scratch || !self->cache)
        return fail_memory(err);
    lay_out_scratch(self);
    uint8_t *next = self->weights;
    for (matrix *m = self->matrices; m < self->matrices + self->matrix_count; m++) {
        size_t size = matrix_plan(m, m->source, self->cpu.tier);
        m->packed = size ? next : NULL;
        next += size;
    }
    return matrices_pack(self->matrices, self->matrix_count, self->cpu.workers, err);
}

static uint8_t *page_at(backend *base, int page) {
    return ((cpu_backend *)base)->cache + (size_t)page * base->page_bytes;
}

static bool read_page(backend *base, int page, void *bytes, error *err) {
    (void)err;
    memcpy(bytes, page_at(base, page), base->page_bytes);
    return true;
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    (void)err;
    memcpy(page_at(base, page), bytes, base->page_bytes);
    return true;
}

static bool copy_page(backend *base, int to, int from, error *err) {
    return write_page(base, to, page_at(base, from), err);
}

static void destroy(backend *base) {
    cpu_backend *self = (cpu_backend *)base;
    pool_destroy(self->cpu.workers);
    system_free_pages(self->weights, self->packed_bytes);
    system_free_pages(self->scratch, self->scratch_bytes);
    system_free_pages(self->cache, cache_bytes(self));
    free(self->steps);
    free(self->matrices);
    free(self->views);
    free(self);
}

backend *cpu_backend_create(const program *prog, const backend_options *options, error *err) {
    static const backend_calls calls = {.run = cpu_run,
                                        .copy_page = copy_page,
                                        .read_page = read_page,
                                        .write_page = write_page,
                                        .measure_ceilings = cpu_measure_ceilings,
                                        .destroy = destroy};
    cpu_backend *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    backend *base = &self->base;
    *base = (backend){.calls = &calls, .context = options->context, .same_bits = true};
    base->max_rows = options->max_rows ? options->max_rows : MAX(DEFAULT_ROWS, options->max_outputs);
    if (prog->bidirectional)
        base->max_rows = MAX(base->max_rows, base->context);
    base->max_outputs = MIN(options->max_outputs ? options->max_outputs : DEFAULT_OUTPUTS, base->max_rows);
    self->prog = prog;
    self->cache_type = options->cache;
    self->cpu = (cpu_context){kernels_for(isa_active()), pool_create(options->threads, err)};
    if (!self->cpu.workers || !plan_steps(self, err) || !load(self, options, err)) {
        destroy(base);
        return NULL;
    }
    char name[64];
    cpu_name(name);
    int threads = pool_size(self->cpu.workers);
    snprintf(base->description, sizeof base->description, "%s, %s, %d thread%s", name, isa_name(isa_active()),
             threads, threads == 1 ? "" : "s");
    snprintf(base->profile, sizeof base->profile, "cpu %s kernels=%d cache=%d", isa_name(isa_active()),
             KERNEL_VERSION, options->cache);
    return base;
}
