/* The steps of attention. */
#include "backend/vulkan/module/state.h"

enum {
    LEAST_TILED_ROWS = 8,
    LONE_QUERIES = 4,      /* heads of one row that a workgroup takes, or twice as many */
    MOST_SMALL_SIZE = 256, /* a larger head leaves registers and shared memory for fewer queries */
    /* A card's cooperative matrices take this many submissions' work at once, or few tiles would leave it
     * idle. */
    FAST_RUN_FACTOR = 4,
};

_Static_assert(sizeof(heads_job) <= PUSH_BYTES && PAGE_TOKENS == 64, "as the shaders have them");

int padded_head_size(int head_size) {
    int size = 64;
    while (size < head_size)
        size *= 2;
    return size;
}

/* As the cache and the queries have it. */
static int padded_key_size(const attention_op *spec) {
    return spec->latent.rank ? ROUND_UP(spec->head_size, GROUP_VALUES) : padded_head_size(spec->head_size);
}

static int value_size(const attention_op *spec) {
    return spec->latent.rank ? spec->latent.rank : spec->head_size;
}

static address load_rope(vulkan_backend *self, const rope_spec *rope) {
    for (int i = 0; i < self->rope_count; i++)
        if (self->ropes[i].source == rope)
            return self->ropes[i].table.device;
    if (self->rope_count == MAX_ROPES) {
        note(&self->queue, VK_ERROR_TOO_MANY_OBJECTS);
        return 0;
    }
    staged table = staged_buffer(self, (size_t)self->base.max_rows * rope->pairs * 2 * sizeof(float));
    self->ropes[self->rope_count++] = (staged_rope){rope, table};
    return table.device;
}

static void load_heads(vulkan_backend *self, const op *o, heads_job *job) {
    const attention_op *spec = &o->attention;
    const norm *norms[] = {&spec->query_norm, &spec->key_norm, &spec->value_norm};
    const int spanned[] = {spec->heads, spec->kv_heads, 1};
    for (size_t i = 0; i < COUNT_OF(norms); i++) {
        job->norms[i] = load_floats(self, norms[i]->weight,
                                    (size_t)value_size(spec) * (spec->norms_span_heads ? spanned[i] : 1));
        job->epsilons[i] = norms[i]->epsilon;
    }
    job->norms_span_heads = spec->norms_span_heads;
    job->heads = spec->heads;
    job->qkv_stride = o->in_width;
    job->query_stride = spec->head_size * (spec->gated && !spec->gates_last ? 2 : 1);
    job->growth = spec->growth;
    job->growth_step = spec->growth_step;
    if (spec->rope && spec->rope->pairs) {
        job->rope = load_rope(self, spec->rope);
        job->rope_pairs = spec->rope->halves ? -spec->rope->pairs : spec->rope->pairs;
    }
}

void load_attention(vulkan_backend *self, step *s) {
    const attention_op *spec = &s->source->attention;
    op_place place = cache_layout_add(&self->layout, s->source);
    const step *owner = s - spec->shared_kv;
    cache_view cache = {.offset = spec->shared_kv ? owner->heads.cache.offset : (int)place.offset,
                        .ring_pages = place.ring_pages,
                        .kv_heads = spec->kv_heads,
                        .head_size = spec->head_size};
    s->heads = (heads_job){.cache = cache};
    load_heads(self, s->source, &s->heads);
    if (spec->latent.rank)
        load_latent(self, s);
    s->attend = (attend_job){cache,
                             .heads = spec->heads,
                             .window = spec->window,
                             .bidirectional = self->prog->bidirectional,
                             .bias_reach = spec->bias_reach,
                             .scale = spec->scale};
    s->attend.relative_bias =
        load_floats(self, spec->relative_bias, (size_t)spec->heads * (2 * spec->bias_reach + 1));
    s->sinks = load_floats(self, spec->sinks, (size_t)spec->heads);
    bool lends_ring = cache.ring_pages && !spec->shared_kv && kv_is_shared_later(self->prog, s->source);
    s->spill_area = lends_ring ? self->spill_areas++ : owner->spill_area;
    self->rules.has_rings = self->rules.has_rings || cache.ring_pages;
}

/* One op's keys and values in one page. */
static size_t page_part_bytes(const vulkan_backend *self, const attention_op *spec) {
    return spec->kv_heads * cache_head_bytes(&self->layout.format, spec->head_size);
}

/* One split of one row's partial results. */
static size_t partial_bytes(const attention_op *spec) {
    return (size_t)spec->heads * (padded_head_size(value_size(spec)) + 4) * sizeof(float);
}

/* Of every lone row's partial results together. */
static int most_lone_splits(const vulkan_backend *self) {
    return self->exact && !self->prog->bidirectional ? self->base.max_rows * EXACT_SPLITS
                                                     : MAX(self->base.max_rows, BUSY_WORKGROUPS);
}

void load_attention_buffers(vulkan_backend *self) {
    device_queue *q = &self->queue;
    size_t rows = (size_t)self->base.max_rows, queries = 0, partials = 0, spilled = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        const attention_op *spec = &s->source->attention;
        if (s->source->kind != OP_ATTENTION)
            continue;
        queries = MAX(queries, (size_t)spec->heads * padded_key_size(spec) * 2);
        partials = MAX(partials, partial_bytes(spec));
        spilled = MAX(spilled, s->heads.cache.ring_pages ? page_part_bytes(self, spec) : 0);
    }
    /* A tile's bits depend on where its segment starts, which in an encoder is always the same. */
    self->rules.tile_rows = !self->exact || self->prog->bidirectional ? TILE_ROWS : 0;
    self->rules.least_tiled_rows = LEAST_TILED_ROWS;
    self->queries = device_buffer(q, (rows + TILE_ROWS) * queries);
    self->partials = device_buffer(q, most_lone_splits(self) * partials);
    self->spill_bytes = rows / PAGE_TOKENS * spilled;
    self->spilled = device_buffer(q, self->spill_areas * self->spill_bytes);
}

/* A power of two, so that a recording lasts while the sequences grow. */
int attention_splits(const vulkan_backend *self, int lone_rows, int most_pages) {
    if (self->exact)
        return self->prog->bidirectional ? 1 : EXACT_SPLITS;
    int splits = 1;
    while (splits < MIN(most_pages, MOST_SPLITS) && 2 * splits * lone_rows <= BUSY_WORKGROUPS)
        splits *= 2;
    return splits;
}

static kernel kernel_for(const pass *p, shader code, const attention_op *spec, int first, int second) {
    cache_type type = p->self->cache;
    int bits = type == CACHE_Q4_0 ? 4 : type == CACHE_Q8_0 ? 8 : 16;
    if (code == SHADER_MERGE)
        return (kernel){code, {padded_head_size(value_size(spec)), bits}};
    return (kernel){code, {padded_key_size(spec), bits, first, second, spec->latent.rank}};
}

static void merge(const pass *p, const step *s, const attend_job *done, bool is_tiled) {
    const op *o = s->source;
    const attention_op *spec = &o->attention;
    size_t gates_at = (size_t)spec->head_size * (spec->gates_last ? spec->heads + 2 * spec->kv_heads : 1);
    merge_job job = {.list = done->list,
                     .partials = done->partials,
                     .sinks = s->sinks,
                     .operand = spec->latent.rank ? p->self->hidden : p->self->operands[o->out],
                     .gates =
                         spec->gated || spec->gates_last ? p->values[o->in] + gates_at * sizeof(float) : 0,
                     .is_tiled = is_tiled,
                     .heads = spec->heads,
                     .head_size = value_size(spec),
                     .splits = is_tiled ? 1 : p->plan.splits,
                     .qkv_stride = o->in_width,
                     .gate_stride = s->heads.query_stride};
    grid size = {spec->heads, is_tiled ? p->plan.shape.tiles : p->plan.shape.lone_rows,
                 is_tiled ? TILE_ROWS : 1};
    DISPATCH(p->queue, kernel_for(p, SHADER_MERGE, spec, 0, 0), size, job);
}

double attention_work(const pass *p, const attention_op *spec, int row) {
    const batch_row *at = &p->tables.rows[row];
    int keys = at->end - (spec->window ? MAX(at->start - spec->window, 0) : 0);
    return 2.0 * keys * spec->heads * spec->head_size;
}

/* Consecutive tiles, or lone rows, that one dispatch takes. */
typedef struct run {
    int count;
    double work;
} run;

/* As many from `first` on as stay within `most_work`, and at least one. */
static run next_run(const pass *p, const attention_op *spec, bool is_tiled, int first, double most_work) {
    run taken = {0};
    for (int i = first; i < (is_tiled ? p->plan.shape.tiles : p->plan.shape.lone_rows); i++) {
        double work = is_tiled ? p->tables.tiles[i].count * attention_work(p, spec, p->tables.tiles[i].first)
                               : attention_work(p, spec, p->tables.lone_rows[i]);
        /* A recording cannot be submitted in parts. */
        if (taken.count && taken.work + work > most_work && !p->queue->is_recording)
            break;
        taken = (run){taken.count + 1, taken.work + work};
    }
    return taken;
}

static void attend_alone(pass *p, const step *s, attend_job job) {
    const attention_op *spec = &s->source->attention;
    int group = job.heads / job.cache.kv_heads,
        queries = group > LONE_QUERIES ? 2 * LONE_QUERIES : LONE_QUERIES;
    size_t row_bytes = (size_t)p->plan.splits * partial_bytes(spec);
    job.list = p->plan.shape.tiles ? table_address(p, p->tables.lone_rows) : 0;
    for (int first = 0; first < p->plan.shape.lone_rows;) {
        run rows = next_run(p, spec, false, first, p->self->submission_work);
        attend_job part = job;
        part.list = first ? table_address(p, p->tables.lone_rows + first) : job.list;
        part.partials += first * row_bytes;
        grid size = {rows.count, job.cache.kv_heads * CEIL_DIV(group, queries), p->plan.splits};
        expect_work(p, rows.work);
        DISPATCH(p->queue, kernel_for(p, SHADER_ATTEND, spec, queries, false), size, part);
        first += rows.count;
    }
    merge(p, s, &job, false);
}

/* As tiles.comp divides it. */
static uint32_t tile_shared_bytes(int size, matrix_shape shape) {
    return (uint32_t)(TILE_KEYS * (2 * size + 16) + TILE_ROWS * (6 * TILE_KEYS + 32 + 4 * shape.n));
}

static bool tiles_are_cooperative(const vulkan_device *on, const attention_op *spec) {
    int size = padded_key_size(spec);
    return on->matrices.m && !spec->latent.rank && size <= MOST_SMALL_SIZE &&
           tile_shared_bytes(size, on->matrices) <= on->properties.limits.maxComputeSharedMemorySize;
}

static void dispatch_tiles(const pass *p, const attention_op *spec, attend_job job, int tiles, int heads) {
    const vulkan_device *on = p->queue->on;
    if (tiles_are_cooperative(on, spec)) {
        int threads = TILE_ROWS / on->matrices.m * on->matrices.lanes;
        DISPATCH(p->queue, kernel_for(p, SHADER_COOPERATIVE_TILES, spec, threads, 0),
                 ((grid){heads, tiles, 1}), job);
    } else {
        int queries = padded_key_size(spec) <= MOST_SMALL_SIZE ? 16 : 8;
        DISPATCH(p->queue, kernel_for(p, SHADER_ATTEND, spec, queries, true),
                 ((grid){tiles * (TILE_ROWS / queries), heads, 1}), job);
    }
}

/* A tile that is too much for one dispatch is divided by heads. */
static void attend_in_tiles(pass *p, const step *s, attend_job job) {
    const attention_op *spec = &s->source->attention;
    bool is_fast = device_is_discrete(p->queue->on) && tiles_are_cooperative(p->queue->on, spec);
    double most_work = p->self->submission_work * (is_fast ? FAST_RUN_FACTOR : 1);
    job.list = table_address(p, p->tables.tiles);
    for (int first = 0; first < p->plan.shape.tiles;) {
        run tiles = next_run(p, spec, true, first, most_work);
        int together = tiles.work > most_work ? MAX((int)(job.heads * most_work / tiles.work), 1) : job.heads;
        attend_job part = job;
        part.list = table_address(p, p->tables.tiles + first);
        for (part.first_head = 0; part.first_head < job.heads; part.first_head += together) {
            int heads = MIN(together, job.heads - part.first_head);
            expect_work(p, tiles.work * heads / job.heads);
            dispatch_tiles(p, spec, part, tiles.count, heads);
        }
        first += tiles.count;
    }
    merge(p, s, &job, true);
}

/* The last of each segment's spilled pages enter its ring. */
static void unspill(const pass *p, const attention_op *spec, const cache_view *cache) {
    size_t bytes = page_part_bytes(p->self, spec);
    for (int i = 0, copied = 0; i < p->plan.shape.spills; i++) {
        const batch_row *row = &p->tables.rows[p->tables.spill_rows[i]];
        int page = first_spilled_page(row->start) + i - row->spill;
        if (page + cache->ring_pages <= (row->end - 1) / PAGE_TOKENS)
            continue;
        if (copied++)
            queue_beside(p->queue);
        address ring = item_address(&p->self->states, row->state) + (uint32_t)cache->offset;
        queue_copy(p->queue, ring + page % cache->ring_pages * bytes, cache->spilled + i * bytes, bytes);
    }
}

void run_attention(pass *p, const step *s) {
    const vulkan_backend *self = p->self;
    const attention_op *spec = &s->source->attention;
    heads_job heads = s->heads;
    heads.cache.rows = self->rows.device;
    heads.cache.pages = self->page_addresses.device;
    heads.cache.spilled = self->spilled + s->spill_area * self->spill_bytes;
    heads.qkv = p->values[s->source->in];
    heads.queries = self->queries;
    row_source routes = spec->latent.rank ? absorb_queries(p, s) : (row_source){0};
    if (spec->latent.rank)
        heads.norms[0] = self->expert_results;
    DISPATCH(p->queue, kernel_for(p, SHADER_HEADS, spec, 0, 0),
             ((grid){spec->heads + (spec->shared_kv ? 0 : spec->kv_heads), p->rows, 1}), heads);
    attend_job job = s->attend;
    job.cache = heads.cache;
    job.queries = self->queries;
    job.partials = self->partials;
    if (p->plan.shape.tiles)
        attend_in_tiles(p, s, job);
    if (p->plan.shape.lone_rows)
        attend_alone(p, s, job);
    if (spec->latent.rank)
        expand_latents(p, s, routes);
    if (job.cache.ring_pages && !kv_is_shared_later(self->prog, s->source))
        unspill(p, spec, &job.cache);
}
