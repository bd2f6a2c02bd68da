/* Sparse attention's indexer: scores every position for each row, and selects the best. See indexer_spec. */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/cpu/scalar.h"

enum {
    TASK_PAGES = 32,
    DIGIT_BITS = 8,
    DIGITS = 1 << DIGIT_BITS,
};

static const indexer_spec *spec_of(const pass *p) {
    return &p->op->attention.indexer;
}

static head_layout layout_of(const pass *p) {
    return head_layout_for(p->self->cache_type, spec_of(p)->head_size);
}

/* Scoring takes the queries, a page's keys as f32, and their products. Pooling takes a key, RoPE's table, and
 * a page's keys both as they are cached and as f32. */
size_t indexer_scratch_floats(const indexer_spec *spec) {
    size_t padded = ROUND_UP((size_t)spec->head_size, BLOCK), heads = (size_t)spec->heads;
    return (heads + 1 + (size_t)2 * PAGE_TOKENS) * padded + heads * PAGE_TOKENS;
}

static float *scratch_of(const pass *p, int worker) {
    return p->self->index_scratch + worker * indexer_scratch_floats(spec_of(p));
}

/* The row's key ends its input, but for the heads' weights if it has any. */
static const float *key_of(const pass *p, size_t row) {
    const indexer_spec *spec = spec_of(p);
    return p->self->slots[p->op->in] + (row + 1) * p->op->in_width - (spec->pool ? 0 : spec->heads) -
           spec->head_size;
}

static uint8_t *cached_keys(const pass *p, size_t row, int position) {
    const attention_op *spec = &p->op->attention;
    const head_layout *own = &p->step->cache.layout;
    return pass_cached(p, row, position) +
           (spec->latent.rank ? own->array_bytes : attention_page_bytes(spec, own));
}

/* Copies a head and pads it. With a `rope_table` it is also rotated, and before that normed if `how` has a
 * weight. */
static void prepare_head(const pass *p, const float *in, const norm *how, const float *rope_table,
                         float *out) {
    const int size = spec_of(p)->head_size;
    if (rope_table && how->weight)
        p->self->cpu.tier->normalize(in, out, size, how);
    else
        memcpy(out, in, size * sizeof *out);
    for (int i = size; i % BLOCK; i++)
        out[i] = 0;
    if (rope_table)
        rope_rotate(rope_table, p->op->attention.rope->pairs, spec_of(p)->rope_halves, out);
}

static bool ends_run(const pass *p, size_t row) {
    return (p->self->positions[row] + 1) % indexer_run(spec_of(p)) == 0;
}

static void store_own(const pass *p, size_t row, float *key) {
    const head_layout layout = layout_of(p);
    const int position = p->self->positions[row];
    cache_store(&layout, p->self->cpu.tier, cached_keys(p, row, position), position % PAGE_TOKENS, key, NULL);
}

/* Keys that will be pooled are cached as they come. */
static void store_key(void *context, size_t row, int worker) {
    const pass *p = context;
    const indexer_spec *spec = spec_of(p);
    if (spec->pool && ends_run(p, row))
        return;
    float *key = scratch_of(p, worker);
    prepare_head(p, key_of(p, row), &spec->key_norm, spec->pool ? NULL : pass_rope_table(p, row), key);
    store_own(p, row, key);
}

/* The run's earlier keys always come from the cache, so it does not matter where batches were cut. */
static void store_pooled_key(void *context, size_t row, int worker) {
    const pass *p = context;
    if (!ends_run(p, row))
        return;
    const head_layout layout = layout_of(p);
    const int earlier = spec_of(p)->pool - 1, first = p->self->positions[row] - earlier;
    float *key = scratch_of(p, worker), *rope_table = key + layout.padded,
          *copied = rope_table + layout.padded;
    float *widened = layout.type == CACHE_F32 ? copied : copied + PAGE_TOKENS * layout.padded;
    /* Other threads are writing to this page, so only the run is read from it. */
    cache_copy_keys(&layout, (uint8_t *)copied, 0, cached_keys(p, row, first), first % PAGE_TOKENS, earlier);
    if (layout.type != CACHE_F32)
        cache_widen(&layout, p->self->cpu.tier, (uint8_t *)copied, true, widened);
    for (int i = 0; i < layout.padded; i++) {
        key[i] = 0;
        for (int k = 0; k < earlier; k++)
            key[i] += widened[i * PAGE_TOKENS + k];
    }
    cache_rotate(&layout, key, 1);
    add_scaled(key, key_of(p, row), (size_t)layout.head_size, 1);
    scale_values(key, (size_t)layout.head_size, 1 / (float)(earlier + 1));
    rope_fill(p->op->attention.rope, first, p->self->lengths[row], NULL, rope_table);
    prepare_head(p, key, &spec_of(p)->key_norm, rope_table, copied);
    store_own(p, row, copied);
}

static void read_queries(const pass *p, size_t row, const head_layout *layout, float *out) {
    const indexer_spec *spec = spec_of(p);
    const float *in =
        key_of(p, row) - (spec->pool ? 0 : p->op->attention.head_size) - spec->heads * spec->head_size;
    for (int head = 0; head < spec->heads; head++)
        prepare_head(p, in + head * spec->head_size, &spec->query_norm, pass_rope_table(p, row),
                     out + head * layout->padded);
    cache_rotate(layout, out, spec->heads);
}

/* `weights` may be NULL. GCC vectorizes the ReLU and the sum only as separate loops. */
static void add_heads(float *restrict scores, float *restrict products, const float *weights, int heads) {
    memset(scores, 0, PAGE_TOKENS * sizeof *scores);
    for (int head = 0; head < heads; head++, products += PAGE_TOKENS) {
        const float weight = weights ? weights[head] : 1;
        for (int i = 0; i < PAGE_TOKENS; i++)
            products[i] = products[i] > 0 ? products[i] : 0;
        for (int i = 0; i < PAGE_TOKENS; i++)
            scores[i] += weight * products[i];
    }
}

static float *scores_of(const pass *p, size_t row) {
    return p->self->index_scores + row * ROUND_UP((size_t)p->self->base.context, PAGE_TOKENS);
}

typedef struct scoring {
    const pass *p;
    size_t tasks_each; /* row */
} scoring;

static void score_pages(void *context, size_t task, int worker) {
    const scoring *job = context;
    const pass *p = job->p;
    const size_t row = task / job->tasks_each;
    const int position = p->self->positions[row], heads = spec_of(p)->heads;
    const int first = (int)(task % job->tasks_each) * TASK_PAGES * PAGE_TOKENS;
    const int end = MIN(first + TASK_PAGES * PAGE_TOKENS, position + 1);
    if (!indexer_selects(spec_of(p), position) || first >= end)
        return;
    const head_layout layout = layout_of(p);
    float *queries = scratch_of(p, worker), *widened = queries + heads * layout.padded;
    float *products = widened + PAGE_TOKENS * layout.padded;
    const float *weights = spec_of(p)->pool ? NULL : key_of(p, row) + layout.head_size;
    const int run = indexer_run(spec_of(p));
    const bool widens = layout.type != CACHE_F32 && (layout.type != CACHE_F16 || heads >= WIDEN_FROM);
    read_queries(p, row, &layout, queries);
    for (int at = first; at < end; at += PAGE_TOKENS) {
        const uint8_t *keys = cached_keys(p, row, at);
        if (widens)
            cache_widen(&layout, p->self->cpu.tier, keys, true, widened);
        p->self->cpu.tier->multiply(&(product){.a = queries,
                                               .a_stride = layout.padded,
                                               .queries = heads,
                                               .b = widens ? widened : (const void *)keys,
                                               .b_is_f16 = !widens && layout.type == CACHE_F16,
                                               .end = layout.padded,
                                               .width = PAGE_TOKENS,
                                               .out = products,
                                               .out_stride = PAGE_TOKENS,
                                               .next = cached_keys(p, row, MIN(at + PAGE_TOKENS, position)),
                                               .next_bytes = layout.array_bytes});
        float scores[PAGE_TOKENS];
        add_heads(scores, products, weights, heads);
        for (int last = run - 1; last < PAGE_TOKENS; last += run)
            scores_of(p, row)[(at + last) / run] = scores[last];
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
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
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
    if (!indexer_selects(spec_of(p), p->self->positions[row]))
        return;
    const int run = indexer_run(spec_of(p)), count = (p->self->positions[row] + 1) / run,
              top_k = spec_of(p)->top_k;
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
    int furthest = 0;
    for (int row = 0; row < p->rows; row++)
        furthest = MAX(furthest, p->self->positions[row]);
    pool_run(workers, (size_t)p->rows, store_key, &shared);
    if (spec_of(p)->pool)
        pool_run(workers, (size_t)p->rows, store_pooled_key, &shared);
    if (!indexer_selects(spec_of(p), furthest))
        return;
    scoring job = {p, (size_t)furthest / (TASK_PAGES * PAGE_TOKENS) + 1};
    pool_run(workers, (size_t)p->rows * job.tasks_each, score_pages, &job);
    pool_run(workers, (size_t)p->rows, select_row, &shared);
}
