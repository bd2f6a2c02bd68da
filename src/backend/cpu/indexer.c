/* Sparse attention's indexer: scores every position for each row, and selects the best. See indexer_spec. */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/cpu/scalar.h"

enum {
    TASK_KEYS = 32 * PAGE_TOKENS,
    BLOCK_ROWS = 16, /* that share one reading of the keys */
    DIGIT_BITS = 11,
    DIGITS = 1 << DIGIT_BITS,
};

static const indexer_spec *spec_of(const pass *p) {
    return &p->op->attention.indexer;
}

static bool is_compressed(const pass *p) {
    return p->op->attention.compressed.enabled;
}

static bool pools_keys(const pass *p) {
    return spec_of(p)->pool && !is_compressed(p);
}

/* Of the keys that are scored: a page has one a run. */
static head_layout layout_of(const pass *p) {
    return head_layout_with(p->self->cache_type, spec_of(p)->head_size,
                            PAGE_TOKENS / indexer_run(spec_of(p)));
}

/* Pooling takes a key, RoPE's table, and a page's keys both as they are cached and as f32. Scoring takes the
 * last two, and the heads' weights. */
size_t indexer_scratch_floats(const indexer_spec *spec) {
    return (2 + (size_t)2 * PAGE_TOKENS) * ROUND_UP((size_t)spec->head_size, BLOCK) +
           ROUND_UP((size_t)spec->heads, BLOCK);
}

size_t indexer_score_floats(const indexer_spec *spec, int context) {
    return spec->heads ? ROUND_UP((size_t)(context / indexer_run(spec)), PAGE_TOKENS) : 0;
}

static float *scratch_of(const pass *p, int worker) {
    return p->self->index_scratch + worker * indexer_scratch_floats(spec_of(p));
}

/* The heads' weights end the row's input, if they have any. */
static const float *weights_of(const pass *p, size_t row) {
    return p->self->slots[p->op->in] + (row + 1) * p->op->in_width - (pools_keys(p) ? 0 : spec_of(p)->heads);
}

static const float *key_of(const pass *p, size_t row) {
    return weights_of(p, row) - spec_of(p)->head_size;
}

static const float *queries_of(const pass *p, size_t row) {
    const attention_op *spec = &p->op->attention;
    if (is_compressed(p))
        return p->self->slots[p->op->in] + row * p->op->in_width + spec->heads * spec->head_size;
    return key_of(p, row) - (pools_keys(p) ? 0 : spec->head_size) -
           spec->indexer.heads * spec->indexer.head_size;
}

static uint8_t *cached_keys(const pass *p, size_t row, int position) {
    const attention_op *spec = &p->op->attention;
    const head_layout *own = &p->step->cache.layout;
    if (is_compressed(p))
        return pass_entries(p, row, position) + p->step->compressed.indexer_offset;
    return pass_cached(p, row, position) +
           (spec->latent.rank ? own->array_bytes : attention_page_bytes(spec, own));
}

/* Copies a head and pads it. With a `rope_table` it is also rotated, and before that normed if `how` has a
 * weight. */
static void prepare_head(const pass *p, const float *in, const norm *how, const float *rope_table,
                         float *out) {
    const int size = spec_of(p)->head_size, pairs = p->op->attention.rope->pairs;
    if (rope_table && how->weight)
        p->self->cpu.tier->normalize(in, out, size, how);
    else
        memcpy(out, in, size * sizeof *out);
    for (int i = size; i % BLOCK; i++)
        out[i] = 0;
    if (rope_table)
        rope_rotate(rope_table, pairs, spec_of(p)->rope_halves,
                    out + (is_compressed(p) ? size - 2 * pairs : 0));
}

static bool ends_run(const pass *p, size_t row) {
    return (p->self->positions[row] + 1) % indexer_run(spec_of(p)) == 0;
}

/* The place of a key that waits to be pooled. */
typedef struct waiting_key {
    head_layout layout;
    uint8_t *array;
    int index;
} waiting_key;

static waiting_key waiting_key_at(const pass *p, size_t row, int position) {
    const head_layout pooled = layout_of(p);
    const int within = position % PAGE_TOKENS;
    return (waiting_key){head_layout_with(pooled.type, pooled.head_size, PAGE_TOKENS - pooled.positions),
                         cached_keys(p, row, position) + pooled.array_bytes,
                         within - within / spec_of(p)->pool};
}

static void store_waiting_key(void *context, size_t row, int worker) {
    const pass *p = context;
    if (ends_run(p, row))
        return;
    const waiting_key place = waiting_key_at(p, row, p->self->positions[row]);
    float *key = scratch_of(p, worker);
    prepare_head(p, key_of(p, row), NULL, NULL, key);
    cache_store_latent(&place.layout, p->self->cpu.tier, place.array, place.index, key);
}

/* The run's earlier keys always come from the cache, so it does not matter where batches were cut. `spare`
 * has room for two pages of f32. */
static void pool_keys(const pass *p, size_t row, float *key, float *spare) {
    const head_layout page = head_layout_for(p->self->cache_type, spec_of(p)->head_size);
    const int earlier = spec_of(p)->pool - 1;
    const waiting_key first = waiting_key_at(p, row, p->self->positions[row] - earlier);
    float *widened = page.type == CACHE_F32 ? spare : spare + PAGE_TOKENS * page.padded;
    /* Other threads are writing to this page, so only the run is read from it. */
    cache_copy_values(&first.layout, (uint8_t *)spare, 0, first.array, first.index, earlier);
    if (page.type != CACHE_F32)
        cache_widen(&page, p->self->cpu.tier, (uint8_t *)spare, false, widened);
    memset(key, 0, page.padded * sizeof *key);
    for (int k = 0; k < earlier; k++)
        add_scaled(key, widened + k * page.padded, (size_t)page.padded, 1);
    cache_rotate(&page, key, 1);
    add_scaled(key, key_of(p, row), (size_t)page.head_size, 1);
    scale_values(key, (size_t)page.head_size, 1 / (float)(earlier + 1));
}

static void store_key(const pass *p, size_t row, int worker) {
    const head_layout layout = layout_of(p);
    const int position = p->self->positions[row], run = indexer_run(spec_of(p));
    float *mean = scratch_of(p, worker), *rope_table = mean + layout.padded,
          *key = rope_table + layout.padded;
    if (pools_keys(p)) {
        pool_keys(p, row, mean, key);
        rope_fill(p->op->attention.rope, position + 1 - run, p->self->lengths[row], NULL, rope_table);
        prepare_head(p, mean, &spec_of(p)->key_norm, rope_table, key);
    } else {
        prepare_head(p, key_of(p, row), &spec_of(p)->key_norm, pass_rope_table(p, row), key);
    }
    cache_store(&layout, p->self->cpu.tier, cached_keys(p, row, position), position % PAGE_TOKENS / run, key,
                NULL);
}

static float *prepared_queries(const pass *p, size_t row) {
    return p->self->index_queries + row * spec_of(p)->heads * ROUND_UP(spec_of(p)->head_size, BLOCK);
}

static void prepare_row(void *context, size_t row, int worker) {
    const pass *p = context;
    const indexer_spec *spec = spec_of(p);
    if (!is_compressed(p) && ends_run(p, row))
        store_key(p, row, worker);
    if (!indexer_selects(spec, p->self->positions[row]))
        return;
    const head_layout layout = layout_of(p);
    for (int head = 0; head < spec->heads; head++)
        prepare_head(p, queries_of(p, row) + head * spec->head_size, &spec->query_norm,
                     pass_rope_table(p, row), prepared_queries(p, row) + head * layout.padded);
    cache_rotate(&layout, prepared_queries(p, row), spec->heads);
}

static float *scores_of(const pass *p, size_t row) {
    return p->self->index_scores + row * indexer_score_floats(spec_of(p), p->self->base.context);
}

/* How many keys the row scores. */
static int count_scored(const pass *p, size_t row) {
    const int position = p->self->positions[row];
    return indexer_selects(spec_of(p), position) ? (position + 1) / indexer_run(spec_of(p)) : 0;
}

/* The PAGE_TOKENS keys from number `first` on, as one array. Those from `end` on may be anything. */
static const uint8_t *gather_keys(const pass *p, size_t row, const head_layout *layout, int first, int end,
                                  uint8_t *spare) {
    const int run = PAGE_TOKENS / layout->positions;
    if (run == 1)
        return cached_keys(p, row, first);
    for (int i = 0; i < MIN(PAGE_TOKENS, end - first); i += layout->positions)
        cache_copy_keys(layout, spare, i, cached_keys(p, row, (first + i) * run), 0, layout->positions);
    return spare;
}

typedef struct scoring {
    const pass *p;
    size_t tasks_each; /* row */
} scoring;

/* How many rows the block that starts at this one has; 0 if none does. */
static int count_block(const pass *p, size_t row) {
    const segment *part = p->self->row_segments[row];
    const int done = p->self->positions[row] - part->position;
    return done % BLOCK_ROWS ? 0 : MIN(BLOCK_ROWS, part->rows - done);
}

static void score_keys(void *context, size_t task, int worker) {
    const scoring *job = context;
    const pass *p = job->p;
    const size_t first_row = task / job->tasks_each, rows = (size_t)count_block(p, first_row);
    const int first = (int)(task % job->tasks_each) * TASK_KEYS, heads = spec_of(p)->heads;
    const int end = rows ? MIN(first + TASK_KEYS, count_scored(p, first_row + rows - 1)) : 0;
    if (first >= end)
        return;
    const head_layout layout = layout_of(p), page = head_layout_for(layout.type, layout.head_size);
    const bool widens = layout.type != CACHE_F32 && (layout.type != CACHE_F16 || rows * heads >= WIDEN_FROM);
    float *spare = scratch_of(p, worker), *widened = spare + PAGE_TOKENS * page.padded;
    float *ones = widened + PAGE_TOKENS * page.padded;
    for (int head = 0; head < heads; head++)
        ones[head] = 1;
    for (int at = first; at < end; at += PAGE_TOKENS) {
        const uint8_t *keys = gather_keys(p, first_row, &layout, at, end, (uint8_t *)spare);
        if (widens)
            cache_widen(&page, p->self->cpu.tier, keys, true, widened);
        product products = {
            .a_stride = page.padded,
            .queries = heads,
            .b = widens ? widened : (const void *)keys,
            .b_is_f16 = !widens && layout.type == CACHE_F16,
            .end = page.padded,
            .width = PAGE_TOKENS,
            .next = cached_keys(p, first_row, MIN(at + PAGE_TOKENS, end - 1) * indexer_run(spec_of(p))),
            .next_bytes = layout.array_bytes};
        for (size_t row = first_row; row < first_row + rows; row++) {
            products.a = prepared_queries(p, row);
            if (at < count_scored(p, row))
                p->self->cpu.tier->score_keys(
                    &(indexing){products, pools_keys(p) ? ones : weights_of(p, row), scores_of(p, row) + at});
        }
    }
}

/* As unsigned numbers, these are in the order of the scores. */
static uint32_t sort_key(float score) {
    uint32_t bits = float_bits(score);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* A radix select. Returns the least key that is wanted, and leaves in *wanted how many with that key are. */
static uint32_t find_threshold(const float *scores, int count, int *wanted) {
    uint32_t prefix = 0, known = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        int counts[DIGITS] = {0};
        for (int i = 0; i < count; i++)
            if ((sort_key(scores[i]) & known) == prefix)
                counts[(sort_key(scores[i]) >> shift) % DIGITS]++;
        uint32_t digit = DIGITS - 1;
        while (counts[digit] < *wanted)
            *wanted -= counts[digit--];
        prefix |= digit << shift;
        known |= (uint32_t)(DIGITS - 1) << shift;
    }
    return prefix;
}

static void select_row(void *context, size_t row, int worker) {
    (void)worker;
    const pass *p = context;
    const int run = indexer_run(spec_of(p)), count = count_scored(p, row), top_k = spec_of(p)->top_k;
    if (!count)
        return;
    const float *scores = scores_of(p, row);
    int32_t *out = p->self->selected + row * top_k;
    int ties = top_k / run;
    uint32_t threshold = find_threshold(scores, count, &ties);
    for (int i = 0; i < count; i++)
        if (sort_key(scores[i]) > threshold || (sort_key(scores[i]) == threshold && ties-- > 0))
            *out++ = i;
}

void pass_select_positions(const pass *p) {
    pool *workers = p->self->cpu.workers;
    pass shared = *p;
    int most = 0;
    for (int row = 0; row < p->rows; row++)
        most = MAX(most, count_scored(p, (size_t)row));
    if (pools_keys(p))
        pool_run(workers, (size_t)p->rows, store_waiting_key, &shared);
    pool_run(workers, (size_t)p->rows, prepare_row, &shared);
    if (!most)
        return;
    scoring job = {p, (size_t)CEIL_DIV(most, TASK_KEYS)};
    pool_run(workers, (size_t)p->rows * job.tasks_each, score_keys, &job);
    pool_run(workers, (size_t)p->rows, select_row, &shared);
}
