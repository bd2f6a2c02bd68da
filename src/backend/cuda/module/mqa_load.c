/* Describes latent, sparse and compressed attention to the kernels of mqa.h. */
#include "backend/cuda/module/state.h"

enum {
    MOST_RESULTS = 1 << 17, /* of one head and one split, at a time */
    MOST_SCORES = 1 << 26,
};

bool is_multi_query(const op *o) {
    const attention_op *spec = &o->attention;
    return o->kind == OP_ATTENTION && (spec->latent.rank || spec->compressed.enabled || spec->indexer.top_k);
}

static int padded(int size) {
    return ROUND_UP(size, VECTOR_BLOCK);
}

static int value_size(const attention_op *spec) {
    return spec->latent.rank ? spec->latent.rank : padded(spec->head_size);
}

static selection selection_of(const cuda_backend *self, const attention_op *spec) {
    int run = spec->compressed.ratio ? spec->compressed.ratio : indexer_run(&spec->indexer);
    int all = spec->compressed.enabled && !spec->compressed.ratio ? 0 : self->base.context / run;
    int most = spec->indexer.top_k ? MIN(spec->indexer.top_k / run, all) : all;
    return (selection){run, __builtin_ctz((unsigned)run), most, self->multi_query.chosen};
}

/* 0 if the op has no indexer, or if the context is too short for that to matter. */
static int score_stride(const cuda_backend *self, const attention_op *spec) {
    selection choice = selection_of(self, spec);
    int runs = self->base.context / choice.run;
    return spec->indexer.heads && runs > choice.most ? ROUND_UP(runs, 4) : 0;
}

void load_mqa_buffers(cuda_backend *self) {
    size_t heads = 0, key_size = 0, values = 0, indexer_values = 0, scores = 0, chosen = 0, fresh = 0;
    for (const op *o = self->prog->ops; o < self->prog->ops + self->prog->op_count; o++) {
        const attention_op *spec = &o->attention;
        if (!is_multi_query(o))
            continue;
        heads = MAX(heads, (size_t)spec->heads);
        key_size = MAX(key_size, (size_t)padded(spec->head_size));
        values = MAX(values, (size_t)value_size(spec));
        if (spec->compressed.enabled)
            fresh = MAX(fresh, cache_array_bytes(self->cache, spec->head_size, self->base.max_rows));
        if (!score_stride(self, spec))
            continue;
        indexer_values = MAX(indexer_values, (size_t)spec->indexer.heads * padded(spec->indexer.head_size));
        scores = MAX(scores, (size_t)score_stride(self, spec));
        chosen = MAX(chosen, (size_t)selection_of(self, spec).most);
    }
    if (!heads)
        return;
    size_t row_results = heads * (self->exact ? EXACT_SPLITS : 1), all_rows = (size_t)self->base.max_rows;
    size_t rows = MAX(MIN(MIN(all_rows, MOST_RESULTS / row_results), MOST_SCORES / MAX(scores, 1)), 1);
    size_t results = MAX(rows * row_results, (size_t)self->device.processors * MQA_QUERIES);
    self->multi_query = (mqa_buffers){
        .rows = (int)rows,
        .queries = device_buffer(self, rows * heads * key_size * sizeof(half_bits)),
        .indexer_queries = device_buffer(self, rows * indexer_values * sizeof(half_bits)),
        .results = device_buffer(self, results * values * sizeof(half_bits)),
        .log_sums = device_buffer(self, results * sizeof(float)),
        .scores = device_buffer(self, rows * scores * sizeof(float)),
        .chosen = device_buffer(self, all_rows * chosen * sizeof(int32_t)),
        .fresh_keys = device_buffer(self, fresh),
    };
}

/* An op while it is loaded. Its heads are taken in the order of its input. */
typedef struct loading {
    cuda_backend *self;
    const attention_op *spec;
    mqa_step *to;
    int column;
    size_t page_offset; /* of its next array */
} loading;

/* The next `heads` arrays in each page. Their stride is known only when all the ops have their places. */
static vector_cache take_arrays(loading *l, int heads, int size, int slots) {
    vector_cache cache = {.first = l->self->counting ? NULL : l->self->pages + l->page_offset,
                          .head_bytes = (int)cache_array_bytes(l->self->cache, size, slots),
                          .size = padded(size),
                          .slots = slots};
    l->page_offset += (size_t)heads * cache.head_bytes;
    return cache;
}

/* For the input's next heads. Compressed attention rotates the ends of its heads, and the others the starts.
 */
static vector_job take_heads(loading *l, int heads, int size, const norm *how) {
    const rope_spec *rope = l->spec->rope;
    vector_job job = {.heads = heads,
                      .size = size,
                      .column = l->column,
                      .step = size,
                      .norm = load_norm(l->self, how, size),
                      .norm_size = size,
                      .rotates = true,
                      .rope_halves = rope->halves,
                      .rope_at = l->spec->compressed.enabled ? size - 2 * rope->pairs : 0,
                      .query_size = padded(size)};
    l->column += heads * size;
    return job;
}

static void add_job(loading *l, vector_job job) {
    preparation *p = &l->to->prepare;
    int at = job.run ? p->run_jobs++ : p->job_count;
    p->jobs[p->job_count++] = p->jobs[at];
    p->jobs[at] = job;
}

static void add_queries(loading *l) {
    vector_job job = take_heads(l, l->spec->heads, l->spec->head_size, &l->spec->query_norm);
    job.queries = l->self->multi_query.queries;
    job.step *= 1 + l->spec->gated;
    l->column = job.heads * job.step;
    add_job(l, job);
}

static void add_indexer_queries(loading *l) {
    const indexer_spec *spec = &l->spec->indexer;
    vector_job job = take_heads(l, spec->heads, spec->head_size, &spec->query_norm);
    job.rope_halves = spec->rope_halves;
    job.queries = l->self->multi_query.indexer_queries;
    if (l->to->index.heads)
        add_job(l, job);
}

static void add_indexer_key(loading *l) {
    const indexer_spec *spec = &l->spec->indexer;
    if (!spec->heads)
        return;
    vector_job job = take_heads(l, 1, spec->head_size, &spec->key_norm);
    job.rope_halves = spec->rope_halves;
    job.run = spec->pool;
    job.cache = l->to->index.keys = take_arrays(l, 1, spec->head_size, PAGE_TOKENS);
    add_job(l, job);
}

/* Only the end of each query is prepared here; key_up makes the rest. */
static void describe_latent(loading *l) {
    const attention_op *spec = l->spec;
    int rank = spec->latent.rank, unrotated = (int)spec->latent.key_up->dims[0];
    vector_job ends = take_heads(l, spec->heads, spec->head_size - rank, &(norm){0});
    ends.column = unrotated;
    ends.step += unrotated;
    ends.queries = l->self->counting ? NULL : l->self->multi_query.queries + rank;
    ends.query_size = padded(spec->head_size);
    l->column = ends.heads * ends.step;
    add_job(l, ends);
    add_indexer_queries(l);
    vector_job key = take_heads(l, 1, spec->head_size, &(norm){0});
    key.norm = load_norm(l->self, &spec->key_norm, rank);
    key.norm_size = key.rope_at = rank;
    key.cache = l->to->attend.keys = take_arrays(l, 1, spec->head_size, PAGE_TOKENS);
    add_job(l, key);
    add_indexer_key(l);
}

static void describe_sparse(loading *l) {
    const attention_op *spec = l->spec;
    add_queries(l);
    vector_job keys = take_heads(l, spec->kv_heads, spec->head_size, &spec->key_norm);
    vector_job values = take_heads(l, spec->kv_heads, spec->head_size, &spec->value_norm);
    keys.cache = values.cache = take_arrays(l, spec->kv_heads, spec->head_size, 2 * PAGE_TOKENS);
    values.rotates = false;
    values.first_slot = PAGE_TOKENS;
    add_job(l, keys);
    add_job(l, values);
    l->to->attend.keys = keys.cache;
    l->to->attend.paired = true;
    add_indexer_queries(l);
    add_indexer_key(l);
}

static vector_cache add_compressor(loading *l, const compressor *how, int size, int entries) {
    const compressed_spec *spec = &l->spec->compressed;
    int width = compressor_width(spec, size);
    vector_job job = take_heads(l, 1, size, &how->entry_norm);
    l->column += width - size;
    job.run = spec->ratio;
    job.overlaps = spec->overlaps;
    job.bias = load_floats(l->self, how->bias, spec->ratio * width / 2);
    job.cache = take_arrays(l, 1, size, entries);
    job.cache.slot_bits = __builtin_ctz(PAGE_TOKENS / entries);
    add_job(l, job);
    return job.cache;
}

static void describe_compressed(loading *l, uint8_t *state) {
    const attention_op *spec = l->spec;
    compressed_layout parts = compressed_layout_of(spec, l->self->cache);
    int size = padded(spec->head_size),
        page_bytes = (int)cache_array_bytes(l->self->cache, size, PAGE_TOKENS);
    l->to->attend.keys.size = size;
    l->to->attend.window = (key_window){
        .size = spec->window,
        .ring = {.first = state, .head_bytes = page_bytes, .size = size, .slots = PAGE_TOKENS},
        .ring_pages = parts.ring_pages,
        .fresh = {.first = l->self->multi_query.fresh_keys, .size = size, .slots = l->self->base.max_rows}};
    l->self->has_rings = true;
    add_queries(l);
    add_indexer_queries(l);
    vector_job key = take_heads(l, 1, spec->head_size, &spec->key_norm);
    key.cache = l->to->attend.window.fresh;
    key.by_row = true;
    add_job(l, key);
    if (!spec->compressed.ratio)
        return;
    l->to->prepare.inputs = (input_ring){.first = state ? state + parts.inputs_offset : NULL,
                                         .column = l->column,
                                         .width = parts.input_width,
                                         .rows = parts.input_rows};
    l->to->attend.keys = add_compressor(l, &spec->compressed.keys, spec->head_size, parts.entries);
    if (spec->indexer.heads)
        l->to->index.keys =
            add_compressor(l, &spec->compressed.indexer_keys, spec->indexer.head_size, parts.entries);
}

void load_mqa(cuda_backend *self, step *s) {
    const op *o = s->source;
    const attention_op *spec = &o->attention;
    const mqa_buffers *buffers = &self->multi_query;
    mqa_step *to = &s->multi_query;
    batch_view view = {.in_stride = o->in_width,
                       .cache_bits = (int)type_row_bytes(cache_tensor_type(self->cache), VECTOR_BLOCK) * 8 /
                                     VECTOR_BLOCK,
                       .rope_table = load_rope(self, spec->rope),
                       .rope_pairs = spec->rope->pairs};
    to->prepare = (preparation){.batch = view,
                                .frequencies = load_floats(self, spec->rope->frequencies, spec->rope->pairs),
                                .rope_scale = spec->rope->scale};
    to->attend = (mqa){.heads = spec->heads,
                       .kv_heads = spec->kv_heads,
                       .scale = spec->scale,
                       .value_size = value_size(spec),
                       .choice = selection_of(self, spec),
                       .sinks = load_floats(self, spec->sinks, spec->heads),
                       .queries = buffers->queries,
                       .query_size = padded(spec->head_size),
                       .results = buffers->results,
                       .log_sums = buffers->log_sums};
    bool has_weights = spec->latent.rank || spec->compressed.enabled;
    to->index = (indexing){.heads = score_stride(self, spec) ? spec->indexer.heads : 0,
                           .queries = buffers->indexer_queries,
                           .weight_column = has_weights ? o->in_width - spec->indexer.heads : -1,
                           .scores = buffers->scores,
                           .score_stride = score_stride(self, spec)};
    op_place place = cache_layout_add(&self->layout, o);
    loading l = {self, spec, to, .page_offset = spec->compressed.enabled ? place.page_offset : place.offset};
    if (spec->compressed.enabled) {
        describe_compressed(&l, address_of(self, place));
    } else if (spec->latent.rank) {
        describe_latent(&l);
        load_latent_matrices(self, s);
    } else {
        describe_sparse(&l);
    }
}
