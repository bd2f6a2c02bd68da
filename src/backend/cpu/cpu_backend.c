/* Setting the CPU backend up: weights and scratch space. */
#include "backend/cpu/cpu_backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/pack.h"
#include "backend/cpu/pass.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"

enum {
    DEFAULT_ROWS = 256, /* more gain nothing: a tile takes STRIP rows whatever the batch */
    DEFAULT_OUTPUTS = 64,
};

/* The matrices that an op multiplies by, in the order of a step's parts. */
static int list_linears(const op *o, linear out[STEP_PARTS]) {
    int count = 0;
    for (; o->kind == OP_MATMUL && count < o->matmul.part_count; count++)
        out[count] = o->matmul.parts[count];
    if (o->kind == OP_FFN) {
        if (o->ffn.gate.weight)
            out[count++] = o->ffn.gate;
        out[count++] = o->ffn.up;
        out[count++] = o->ffn.down;
    } else if (o->kind == OP_EXPERTS) {
        const experts_op *e = &o->experts;
        out[count++] = (linear){e->router, e->router_bias};
        out[count++] = (linear){e->gate, e->gate_bias};
        out[count++] = (linear){e->up, e->up_bias};
        out[count++] = (linear){e->down, e->down_bias};
    } else if (o->kind == OP_ATTENTION && o->attention.latent.rank) {
        out[count++] = (linear){o->attention.latent.key_up, NULL};
        out[count++] = (linear){o->attention.latent.value_up, NULL};
    } else if (o->kind == OP_GATE && o->gate.form == GATE_MIX_READ) {
        out[count++] = (linear){o->gate.mix.weight, NULL};
    }
    return count;
}

/* Cuts the rows of each matrix in the tensor into `slices` equal parts, and adds part `index`. */
static projection add_projection(cpu_backend *self, const op *o, const linear *part, size_t index,
                                 size_t slices) {
    const tensor *whole = part->weight;
    size_t rows = whole->dims[1] / slices, size = whole->size / whole->dims[2] / slices;
    projection added = {&self->matrices[self->matrix_count], part->bias ? part->bias + index * rows : NULL,
                        NULL};
    for (size_t expert = 0; expert < whole->dims[2]; expert++) {
        tensor *view = &self->views[self->matrix_count];
        *view = *whole;
        view->dims[1] = rows;
        view->dims[2] = 1;
        view->size = size;
        view->data = (const uint8_t *)whole->data + (expert * slices + index) * size;
        view->offset += (expert * slices + index) * size;
        view->scales = whole->scales ? whole->scales + expert : NULL;
        matrix_plan(&self->matrices[self->matrix_count], view, self->cpu.tier);
        self->matrices[self->matrix_count++].is_expert = o->kind == OP_EXPERTS && whole->dims[2] > 1;
        self->base.weight_bytes += size;
    }
    return added;
}

/* A tensor that is both gate and up is cut in two; one that a matmul names twice is packed once. */
static void add_parts(cpu_backend *self, const op *o, step *s) {
    linear linears[STEP_PARTS];
    s->part_count = list_linears(o, linears);
    const int up = s->part_count - 2;
    bool fused = o->kind != OP_MATMUL && up > 0 && linears[up - 1].weight == linears[up].weight;
    for (int i = 0; i < s->part_count; i++) {
        s->stored[i] = linears[i].weight;
        int same = 0;
        while (s->stored[same] != s->stored[i])
            same++;
        if (fused && (i == up - 1 || i == up))
            s->parts[i] = add_projection(self, o, &linears[i], i == up, 2);
        else if (same < i)
            s->parts[i] = (projection){s->parts[same].weights, linears[i].bias, NULL};
        else
            s->parts[i] = add_projection(self, o, &linears[i], 0, 1);
    }
}

/* Adapters are kept as f16, unless the weights or the cache ask for exact results. */
static bool attach_adapters(cpu_backend *self, const op *o, step *s) {
    int column = 0;
    for (int i = 0; (o->kind == OP_MATMUL || o->kind == OP_FFN) && i < s->part_count; i++) {
        bool is_second_half = o->kind == OP_FFN && i > 0 && s->stored[i] == s->stored[i - 1];
        bool exact = s->stored[i]->type == TYPE_F32 || self->cache_type == CACHE_F32;
        if (!lora_attach(&s->parts[i], s->stored[i], is_second_half ? (size_t)s->parts[i].weights->rows : 0,
                         self->prog, exact, &self->lora, &column, &self->lora_mem))
            return false;
    }
    self->lora.width = MAX(self->lora.width, column);
    return true;
}

static bool plan_steps(cpu_backend *self, error *err) {
    const program *prog = self->prog;
    linear linears[STEP_PARTS];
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
        add_parts(self, &prog->ops[i], &self->steps[i]);
        if (!attach_adapters(self, &prog->ops[i], &self->steps[i]))
            return fail_memory(err);
    }
    memory_plan(self);
    return true;
}

/* Hands out the scratch region; before it exists, only counts. */
static void *take(cpu_backend *self, size_t count, size_t size) {
    size_t at = self->scratch_bytes;
    self->scratch_bytes += ROUND_UP(count * size, 64);
    return self->scratch ? self->scratch + at : NULL;
}

/* Layers share one spill buffer, except those whose KV cache a later layer reads. */
static void lay_out_sequence_ops(cpu_backend *self) {
    const program *prog = self->prog;
    const size_t rows = (size_t)self->base.max_rows, threads = (size_t)pool_size(self->cpu.workers);
    attention_space *space = &self->attention;
    size_t pairs = 0, delta = 0, ring_page = 0;
    for (int i = 0; i < prog->op_count; i++) {
        const op *o = &prog->ops[i];
        step *s = &self->steps[i];
        if (o->kind == OP_ATTENTION) {
            pairs = MAX(pairs, o->attention.rope ? (size_t)o->attention.rope->pairs : 0);
            attention_op spec = attention_as_run(&o->attention);
            attention_reserve(space, &spec, &self->base, (int)threads);
            ring_page = MAX(ring_page, s->cache.ring_pages ? s->state_bytes / s->cache.ring_pages : 0);
        } else if (o->kind == OP_DELTA) {
            delta = MAX(delta, delta_scratch_floats(&o->delta));
            s->constants = take(self, delta_constant_floats(&o->delta), sizeof(float));
        }
    }
    self->rope_table = take(self, rows * 2 * pairs, sizeof(float));
    self->delta_scratch = take(self, threads * delta, sizeof(float));
    space->blocks = take(self, rows, sizeof(query_block));
    space->pieces = take(self, space->piece_count, sizeof(block_piece));
    space->spans_done = take(self, space->counter_count, sizeof(atomic_int));
    space->workers = take(self, threads * space->worker_floats, sizeof(float));
    space->partials = take(self, space->partial_floats, sizeof(float));
    uint8_t *spill = take(self, rows / PAGE_TOKENS, ring_page);
    for (int i = 0; i < prog->op_count; i++)
        self->steps[i].cache.spill =
            self->steps[i].last_reader > i ? take(self, rows / PAGE_TOKENS, ring_page) : spill;
}

static void lay_out_latents_and_indexers(cpu_backend *self) {
    const size_t rows = (size_t)self->base.max_rows, threads = (size_t)pool_size(self->cpu.workers);
    size_t heads = 0, groups = 0, window_keys = 0, size = 0, top_k = 0, scratch = 0, queries = 0, scores = 0;
    for (const op *o = self->prog->ops; o < self->prog->ops + self->prog->op_count; o++) {
        groups = MAX(groups, o->kind == OP_MATMUL ? (size_t)o->matmul.groups : 0);
        if (o->kind != OP_ATTENTION)
            continue;
        const attention_op *spec = &o->attention;
        const indexer_spec *indexer = &spec->indexer;
        heads = MAX(heads, spec->latent.rank ? (size_t)spec->heads : 0);
        window_keys = spec->compressed.enabled ? ROUND_UP(rows, PAGE_TOKENS) : window_keys;
        size = MAX(size, ROUND_UP((size_t)spec->head_size, BLOCK));
        top_k = MAX(top_k, (size_t)indexer->top_k);
        scratch = MAX(scratch, indexer_scratch_floats(indexer));
        queries = MAX(queries, (size_t)indexer->heads * ROUND_UP((size_t)indexer->head_size, BLOCK));
        scores = MAX(scores, indexer_score_floats(indexer, self->base.context));
    }
    self->latent_queries = take(self, rows * heads * size, sizeof(float));
    self->latent_results = take(self, rows * heads * size, sizeof(float));
    self->window_keys = take(self, window_keys * size, sizeof(float));
    self->by_head.strips = take(self, rows * MAX(heads, groups), sizeof(strip));
    self->selected = take(self, rows * top_k, sizeof(int32_t));
    self->index_scratch = take(self, threads * scratch, sizeof(float));
    self->index_queries = take(self, rows * queries, sizeof(float));
    self->index_scores = take(self, rows * scores, sizeof(float));
}

static void lay_out_scratch(cpu_backend *self) {
    const program *prog = self->prog;
    size_t rows = (size_t)self->base.max_rows, outputs = (size_t)self->base.max_outputs;
    size_t threads = (size_t)pool_size(self->cpu.workers), blocks = 0, routes = 0, runs = 0,
           widest = (size_t)prog->width;
    for (size_t i = 0; i < self->matrix_count; i++)
        blocks = MAX(blocks, (size_t)self->matrices[i].blocks);
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        routes = MAX(routes, o->kind == OP_EXPERTS ? rows * o->experts.used : 0);
        runs = MAX(runs, o->kind == OP_MATMUL ? rows * o->matmul.groups : 0);
        widest = MAX(widest, o->out == SLOT_LOGITS ? 0 : (size_t)o->out_width);
    }
    size_t operand_blocks = MAX(MAX(rows, routes), runs) * blocks;
    for (int i = 0; i < prog->op_count; i++) /* latent attention's matrices take each head as a row */
        for (int part = 0; prog->ops[i].kind == OP_ATTENTION && part < self->steps[i].part_count; part++)
            operand_blocks = MAX(operand_blocks, rows * self->steps[i].stored[part]->dims[2] *
                                                     (size_t)self->steps[i].parts[part].weights->blocks);
    self->scratch_bytes = 0;
    for (int i = 0; i < SLOT_COUNT; i++)
        self->slots[i] =
            take(self, (i == SLOT_LOGITS ? outputs : rows) * MAX(prog->slot_widths[i], prog->width),
                 sizeof(float));
    self->input.forms[FORM_INT8] = take(self, operand_blocks, sizeof(int8_block));
    self->hidden.forms[FORM_INT8] = take(self, operand_blocks, sizeof(int8_block));
    self->dense.strips = take(self, rows, sizeof(strip));
    self->routes.plan.strips = take(self, routes, sizeof(strip));
    self->routes.choices = take(self, routes, sizeof(route));
    self->routes.sources = take(self, routes, sizeof(int32_t));
    self->expert_outputs = take(self, routes * MAX(prog->width, EXPERTS_MAX), sizeof(float));
    self->positions = take(self, rows, sizeof(int32_t));
    self->row_segments = take(self, rows, sizeof(const segment *));
    self->lora.row_adapters = take(self, rows, sizeof(int32_t));
    self->lora.reduced = take(self, rows * (size_t)self->lora.width, sizeof(float));
    self->lengths = take(self, rows, sizeof(int32_t));
    self->spare = take(self, rows * widest, sizeof(float));
    self->ngram_rows = take(self, rows * NGRAM_MAX_HEADS, sizeof(int32_t));
    self->stored_row = take(self, widest, sizeof(float));
    lay_out_sequence_ops(self);
    lay_out_latents_and_indexers(self);
    self->sample_scratch = take(self, threads * 2 * prog->vocabulary, sizeof(float));
    self->scores = take(self, outputs, sizeof(token_scores));
    self->sampled = take(self, outputs, sizeof(int32_t));
    self->input.forms[FORM_BOUNDED] = take(self, operand_blocks, sizeof(int8_block));
    self->hidden.forms[FORM_BOUNDED] = take(self, operand_blocks, sizeof(int8_block));
    self->input.forms[FORM_FLOAT] = take(self, operand_blocks, sizeof(float_block));
    self->hidden.forms[FORM_FLOAT] = take(self, operand_blocks, sizeof(float_block));
    self->input.forms[FORM_PAIRS] = take(self, operand_blocks, sizeof(pair_block));
    self->hidden.forms[FORM_PAIRS] = take(self, operand_blocks, sizeof(pair_block));
    self->hidden_copy = take(self, operand_blocks, sizeof(float_block));
}

/* Weights that do not all fit take half of the memory. The others are read from the file's mapping at every
 * step, and the system caches what it can of them. */
static uint64_t weight_budget(cpu_backend *self) {
    uint64_t whole = matrices_place(self->matrices, self->matrix_count, UINT64_MAX, NULL);
    if (self->weight_memory)
        return self->weight_memory;
    uint64_t available = system_available_memory();
    if (whole + self->scratch_bytes <= available / 10 * 9)
        return whole;
    char sizes[2][16];
    log_line(LOG_WARN,
             "the weights take %s but %s of memory is free, so they will be read from the file as needed, "
             "slowly; a smaller quant would be faster",
             format_size(whole, sizes[0]), format_size(available, sizes[1]));
    return available / 2;
}

static bool load(cpu_backend *self, const backend_options *options, error *err) {
    lay_out_scratch(self);
    uint64_t budget = weight_budget(self);
    self->packed_bytes = matrices_place(self->matrices, self->matrix_count, budget, NULL);
    self->weights = system_alloc_pages(self->packed_bytes, true);
    self->scratch = system_alloc_pages(self->scratch_bytes, true);
    if (self->scratch)
        lay_out_scratch(self);
    if (!memory_map(self, options, err))
        return false;
    if (!self->weights || !self->scratch)
        return fail_memory(err);
    for (int i = 0; i < self->prog->op_count; i++)
        if (self->prog->ops[i].kind == OP_DELTA)
            delta_prepare(&self->prog->ops[i].delta, self->steps[i].constants);
    matrices_place(self->matrices, self->matrix_count, budget, self->weights);
    return matrices_pack(self->matrices, self->matrix_count, self->cpu.tier, self->cpu.workers, err);
}

static bool check_slot(const cpu_backend *self, slot which, size_t count, error *err) {
    size_t rows = (size_t)(which == SLOT_LOGITS ? self->base.max_outputs : self->base.max_rows);
    return count <= rows * (size_t)MAX(self->prog->slot_widths[which], self->prog->width) ||
           fail(err, "slot %d does not hold %zu values", which, count);
}

static bool read_slot(backend *base, slot which, float *values, size_t count, error *err) {
    const cpu_backend *self = (cpu_backend *)base;
    if (!check_slot(self, which, count, err))
        return false;
    memcpy(values, self->slots[which], count * sizeof *values);
    return true;
}

static bool write_slot(backend *base, slot which, const float *values, size_t count, error *err) {
    const cpu_backend *self = (cpu_backend *)base;
    if (!check_slot(self, which, count, err))
        return false;
    memcpy(self->slots[which], values, count * sizeof *values);
    return true;
}

static void destroy(backend *base) {
    cpu_backend *self = (cpu_backend *)base;
    pool_destroy(self->cpu.workers);
    system_free_pages(self->weights, self->packed_bytes);
    system_free_pages(self->scratch, self->scratch_bytes);
    memory_unmap(self);
    arena_free(&self->lora_mem);
    free(self->steps);
    free(self->matrices);
    free(self->views);
    free(self);
}

/* Returns the suffix for the tier's name in the profile. An f32 cache asks for exact results. */
static const char *choose_kernels(cpu_backend *self) {
    self->table = *kernels_for(isa_active());
#ifdef __x86_64__
    if (isa_active() == ISA_AVX512VNNI && cpu_has_fast_bf16() && self->cache_type != CACHE_F32) {
        kernels_use_pairs(&self->table);
        return "+bf16";
    }
#endif
    return "";
}

backend *cpu_backend_create(const program *prog, const backend_options *options, error *err) {
    static const backend_calls calls = {.run = cpu_run,
                                        .copy_page = cpu_copy_page,
                                        .read_page = cpu_read_page,
                                        .write_page = cpu_write_page,
                                        .copy_state = cpu_copy_state,
                                        .read_state = cpu_read_state,
                                        .write_state = cpu_write_state,
                                        .read_slot = read_slot,
                                        .write_slot = write_slot,
                                        .measure_ceilings = cpu_measure_ceilings,
                                        .destroy = destroy};
    cpu_backend *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    backend *base = &self->base;
    *base = (backend){.calls = &calls,
                      .context = options->context,
                      .same_bits = true,
                      .takes_requests = true,
                      .takes_ranges = true};
    int outputs = options->max_outputs ? options->max_outputs : MAX(DEFAULT_OUTPUTS, options->least_outputs);
    base->max_rows = options->max_rows ? options->max_rows : MAX(DEFAULT_ROWS, outputs);
    base->max_rows = MAX(base->max_rows, options->least_rows);
    if (prog->bidirectional)
        base->max_rows = MAX(base->max_rows, base->context);
    base->max_outputs = MIN(outputs, base->max_rows);
    base->short_context = program_short_context(prog);
    self->prog = prog;
    self->cache_type = options->cache;
    self->weight_memory = options->weight_memory;
    const char *departures = choose_kernels(self);
    self->cpu = (cpu_context){&self->table, pool_create(options->threads, err)};
    if (!self->cpu.workers || !plan_steps(self, err) || !load(self, options, err)) {
        destroy(base);
        return NULL;
    }
    char name[64];
    cpu_name(name);
    int threads = pool_size(self->cpu.workers);
    snprintf(base->description, sizeof base->description, "%s, %s, %d thread%s", name, isa_name(isa_active()),
             threads, threads == 1 ? "" : "s");
    snprintf(base->profile, sizeof base->profile, "cpu %s%s kernels=%d cache=%d state=%zu",
             isa_name(isa_active()), departures, KERNEL_VERSION, options->cache, base->state_bytes);
    return base;
}
