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
    return &p->op->attention.latent.indexer;
}

static head_layout layout_of(const pass *p) {
    return head_layout_for(p->self->cache_type, spec_of(p)->head_size);
}

/* The queries, a page's keys as f32, and their products. */
size_t indexer_scratch_floats(const indexer_spec *spec) {
    size_t padded = ROUND_UP((size_t)spec->head_size, BLOCK), heads = (size_t)spec->heads;
    return (heads + PAGE_TOKENS) * padded + heads * PAGE_TOKENS;
}

static float *scratch_of(const pass *p, int worker) {
    return p->self->index_scratch + worker * indexer_scratch_floats(spec_of(p));
}

/* The row's weights end its input, and its key comes before them. */
static const float *weights_of(const pass *p, size_t row) {
    return p->self->slots[p->op->in] + (row + 1) * p->op->in_width - spec_of(p)->heads;
}

static uint8_t *cached_keys(const pass *p, size_t row, int position) {
    return pass_cached(p, row, position) + p->step->cache.layout.array_bytes;
}

static void pad_and_rotate(const pass *p, size_t row, const head_layout *layout, float *head) {
    for (int i = layout->head_size; i < layout->padded; i++)
        head[i] = 0;
    rope_rotate(pass_rope_table(p, row), p->op->attention.rope->pairs, spec_of(p)->rope_halves, head);
}

static void store_key(void *context, size_t row, int worker) {
    const pass *p = context;
    const head_layout layout = layout_of(p);
    const int position = p->self->positions[row];
    float *key = scratch_of(p, worker);
    p->self->cpu.tier->normalize(weights_of(p, row) - layout.head_size, key, layout.head_size,
                                 &spec_of(p)->key_norm);
    pad_and_rotate(p, row, &layout, key);
    cache_store(&layout, p->self->cpu.tier, cached_keys(p, row, position), position % PAGE_TOKENS, key, NULL);
}

static void read_queries(const pass *p, size_t row, const head_layout *layout, float *out) {
    const int heads = spec_of(p)->heads, size = layout->head_size;
    const float *in = weights_of(p, row) - size - p->op->attention.head_size - heads * size;
    for (int head = 0; head < heads; head++) {
        memcpy(out + head * layout->padded, in + head * size, size * sizeof *out);
        pad_and_rotate(p, row, layout, out + head * layout->padded);
    }
    cache_rotate(layout, out, heads);
}

static void add_heads(float *restrict scores, const float *restrict products, const float *weights,
                      int heads) {
    memset(scores, 0, PAGE_TOKENS * sizeof *scores);
    for (int head = 0; head < heads; head++, products += PAGE_TOKENS)
        for (int i = 0; i < PAGE_TOKENS; i++)
            scores[i] += weights[head] * (products[i] > 0 ? products[i] : 0);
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
    if (position < spec_of(p)->top_k || first >= end)
        return;
    const head_layout layout = layout_of(p);
    float *queries = scratch_of(p, worker), *widened = queries + heads * layout.padded;
    float *products = widened + PAGE_TOKENS * layout.padded;
    read_queries(p, row, &layout, queries);
    for (int at = first; at < end; at += PAGE_TOKENS) {
        const uint8_t *keys = cached_keys(p, row, at);
        if (layout.type != CACHE_F32)
            cache_widen(&layout, p->self->cpu.tier, keys, true, widened);
        p->self->cpu.tier->multiply(&(product){.a = queries,
                                               .a_stride = layout.padded,
                                               .queries = heads,
                                               .b = layout.type == CACHE_F32 ? (const void *)keys : widened,
                                               .end = layout.padded,
                                               .width = PAGE_TOKENS,
                                               .out = products,
                                               .out_stride = PAGE_TOKENS,
                                               .next = cached_keys(p, row, MIN(at + PAGE_TOKENS, position)),
                                               .next_bytes = layout.array_bytes});
        add_heads(scores_of(p, row) + at, products, weights_of(p, row), heads);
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
    const int count = p->self->positions[row] + 1, top_k = spec_of(p)->top_k;
    if (count <= top_k)
        return;
    const float *scores = scores_of(p, row);
    int32_t *out = p->self->selected + row * top_k;
    int ties = top_k;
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
    if (furthest < spec_of(p)->top_k)
        return;
    scoring job = {p, (size_t)furthest / (TASK_PAGES * PAGE_TOKENS) + 1};
    pool_run(workers, (size_t)p->rows * job.tasks_each, score_pages, &job);
    pool_run(workers, (size_t)p->rows, select_row, &shared);
}
