#include "backend/cpu/spans.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "backend/cpu/scalar.h"
#include "base/util.h"

enum {
    BLOCK_QUERIES = 96,        /* queries that share one reading of a KV cache page */
    SCORES_STRIDE = SPAN + 16, /* so that the queries' scores fall into different sets of the L1 cache */
};

static int group_size(const attention_op *spec) {
    return spec->heads / spec->kv_heads;
}

static int query_count(const head_task *t) {
    return t->block->rows * group_size(t->job->spec);
}

static bool ever_gathers(const attention_op *spec) {
    return spec->indexer.top_k || spec->compressed.enabled;
}

/* A row whose keys are not those of the next has a block to itself. */
int spans_block_rows(const attention_op *spec, int position) {
    const indexer_spec *indexer = &spec->indexer;
    int rows = spec->compressed.enabled ? 1 : BLOCK_QUERIES / group_size(spec);
    if (indexer->top_k)
        rows = MIN(rows, indexer->top_k + indexer_run(indexer) - 1 - position);
    return MAX(rows, 1);
}

size_t spans_result_floats(const attention_op *spec, int rows) {
    size_t each = ROUND_UP(spec->head_size, BLOCK) + sizeof(softmax_total) / sizeof(float);
    return ROUND_UP((size_t)rows * group_size(spec) * each, 16);
}

static softmax_total *totals_of(const head_task *t, const float *result) {
    return (softmax_total *)(result + query_count(t) * t->job->cache->layout.padded);
}

size_t spans_carve(head_task *t, float *scratch, const attention_op *spec) {
    size_t queries = (size_t)spans_block_rows(spec, 0) * group_size(spec),
           padded = ROUND_UP(spec->head_size, BLOCK);
    size_t result = spans_result_floats(spec, spans_block_rows(spec, 0)), used = 0;
    size_t across = spec->latent.rank ? ROUND_UP(queries, BLOCK) : 0;
    size_t sizes[] = {queries * padded,
                      queries * SCORES_STRIDE,
                      PAGE_TOKENS * padded,
                      result,
                      result,
                      padded * across,
                      PAGE_TOKENS * across,
                      ever_gathers(spec) ? (spec->latent.rank ? 1 : 2) * padded * SPAN : 0};
    float **parts[] = {&t->queries, &t->scores,         &t->widened,       &t->latest,
                       &t->total,   &t->queries_across, &t->scores_across, &t->gathered};
    for (size_t i = 0; i < COUNT_OF(sizes); used += sizes[i++])
        *parts[i] = scratch ? scratch + used : NULL;
    return used;
}

int spans_first_seen(const attention_job *job, const query_block *block, int row) {
    return job->spec->window ? MAX(block->position + row + 1 - job->spec->window, 0) : 0;
}

int spans_end_seen(const attention_job *job, const query_block *block, int row) {
    int position = block->position + row, end = block->part->position + block->part->rows;
    const indexer_spec *indexer = &job->spec->indexer;
    if (job->lists.count)
        return job->lists.count(job->lists.context, block->first_row + row);
    if (indexer_selects(indexer, position))
        return indexer->top_k + (position + 1) % indexer_run(indexer);
    if (!job->bidirectional)
        return position >= block->range.start ? MAX(position + 1, block->range.end) : position + 1;
    return job->spec->window ? MIN(position + job->spec->window, end) : end;
}

int spans_first_spilled(const segment *part) {
    return part->position / PAGE_TOKENS + 2;
}

static uint8_t *cached_head(const head_task *t, int page) {
    const layer_cache *cache = t->job->cache;
    const segment *part = t->block->part;
    size_t head = t->job->spec->latent.rank ? 0 : (size_t)t->kv_head * 2 * cache->layout.array_bytes;
    if (!cache->ring_pages)
        return cache->first + part->pages[page] * cache->stride + head;
    size_t size = attention_page_bytes(t->job->spec, &cache->layout);
    if (page >= spans_first_spilled(part))
        return t->block->spill + (page - spans_first_spilled(part)) * size + head;
    return cache->first + part->state * cache->stride + page % cache->ring_pages * size + head;
}

/* Heads are numbered as they lie in the op's input, gates included. */
static int query_head(const head_task *t, int query) {
    const attention_op *spec = t->job->spec;
    return (t->kv_head * group_size(spec) + query % group_size(spec)) * (spec->gated ? 2 : 1);
}

static int gate_head(const head_task *t, int query) {
    const attention_op *spec = t->job->spec;
    return query_head(t, query) + (spec->gates_last ? spec->heads + 2 * spec->kv_heads : 1);
}

/* Copies a head of the block's row, padded, and normed if `how` has a weight. */
static void read_head(const head_task *t, float *out, int row, int head, const norm *how) {
    const head_layout *layout = &t->job->cache->layout;
    const float *in =
        t->job->in + (size_t)(t->block->first_row + row) * t->job->in_width + head * layout->head_size;
    if (how && how->weight)
        t->tier->normalize(in, out, layout->head_size, how);
    else
        memcpy(out, in, layout->head_size * sizeof *out);
    for (int i = layout->head_size; i < layout->padded; i++)
        out[i] = 0;
}

static void rope_head(const head_task *t, float *restrict head, int row) {
    const rope_spec *rope = t->job->spec->rope;
    if (rope)
        rope_rotate(t->job->rope_table + (size_t)(t->block->first_row + row) * 2 * rope->pairs, rope->pairs,
                    rope->halves, head + t->job->spec->latent.rank);
}

void spans_store(const head_task *t, int first_span, int spans) {
    const attention_op *spec = t->job->spec;
    const int head = spec->heads * (spec->gated ? 2 : 1) + t->kv_head;
    float *key = t->queries, *value = t->latest;
    for (int row = 0; row < t->block->rows; row++) {
        int position = t->block->position + row;
        if (position / SPAN < first_span || position / SPAN >= first_span + spans)
            continue;
        read_head(t, key, row, head, &spec->key_norm);
        rope_head(t, key, row);
        read_head(t, value, row, head + spec->kv_heads, &spec->value_norm);
        cache_store(&t->job->cache->layout, t->tier, cached_head(t, position / PAGE_TOKENS),
                    position % PAGE_TOKENS, key, value);
    }
}

/* `count` is a multiple of BLOCK, which lets the compiler use vectors. */
static void blend_values(float *restrict out, const float *restrict in, int count, float keep, float take) {
    for (; count > 0; count -= BLOCK, out += BLOCK, in += BLOCK)
        for (int i = 0; i < BLOCK; i++)
            out[i] = out[i] * keep + in[i] * take;
}

static float query_growth(const attention_op *spec, int position) {
    int steps = position / spec->growth_step;
    return 1 + spec->growth * logf(1 + (float)steps);
}

/* What the softmax holds before any position: nothing, or the head's sink. */
static softmax_total first_total(const head_task *t, int query) {
    const attention_op *spec = t->job->spec;
    int head = t->kv_head * group_size(spec) + query % group_size(spec);
    return spec->sinks ? (softmax_total){spec->sinks[head] * EXP_LOG2_E, 1} : (softmax_total){-FLT_MAX, 0};
}

static void transpose_queries(const head_task *t) {
    const int padded = t->job->cache->layout.padded, queries = query_count(t),
              width = ROUND_UP(queries, BLOCK);
    for (int i = 0; i < padded; i++)
        for (int q = 0; q < width; q++)
            t->queries_across[i * width + q] = q < queries ? t->queries[q * padded + i] : 0;
}

void spans_begin(const head_task *t) {
    const attention_op *spec = t->job->spec;
    const head_layout *layout = &t->job->cache->layout;
    const int queries = query_count(t);
    for (int q = 0; q < queries; q++) {
        read_head(t, t->queries + q * layout->padded, q / group_size(spec), query_head(t, q),
                  &spec->query_norm);
        rope_head(t, t->queries + q * layout->padded, q / group_size(spec));
        if (spec->growth != 0)
            scale_values(t->queries + q * layout->padded, (size_t)layout->padded,
                         query_growth(spec, t->block->position + q / group_size(spec)));
        /* The softmax keeps only a NaN whose low bits are zero, so a query's own goes into the sum. */
        bool is_finite = isfinite(largest_magnitude(t->queries + q * layout->padded, layout->padded));
        totals_of(t, t->total)[q] = is_finite ? first_total(t, q) : (softmax_total){-FLT_MAX, NAN};
    }
    scale_values(t->queries, (size_t)queries * layout->padded, spec->scale * EXP_LOG2_E);
    cache_rotate(layout, t->queries, queries);
    memset(t->total, 0, (size_t)queries * layout->padded * sizeof(float));
    if (spec->latent.rank)
        transpose_queries(t);
}

static void multiply_cached(const head_task *t, product *p, const uint8_t *array, bool is_keys) {
    const head_layout *layout = &t->job->cache->layout;
    p->b_is_f16 = layout->type == CACHE_F16 && p->queries < WIDEN_FROM;
    p->b = array;
    p->next_bytes = layout->array_bytes;
    if (!p->b_is_f16 && layout->type != CACHE_F32) {
        cache_widen(layout, t->tier, array, is_keys, t->widened);
        p->b = t->widened;
    }
    t->tier->multiply(p);
}

/* Latent keys lie as values do, so here a vector lane owns a query rather than a position. Only the page's
 * first `positions` get their scores. */
static void score_latents(const head_task *t, const product *scoring, const uint8_t *array, int positions) {
    const head_layout *layout = &t->job->cache->layout;
    const int width = ROUND_UP(scoring->queries, BLOCK);
    if (layout->type != CACHE_F32)
        cache_widen(layout, t->tier, array, false, t->widened);
    t->tier->multiply(&(product){.a = layout->type == CACHE_F32 ? (const float *)array : t->widened,
                                 .a_stride = layout->padded,
                                 .queries = positions,
                                 .b = t->queries_across,
                                 .end = scoring->end,
                                 .width = width,
                                 .out = t->scores_across,
                                 .out_stride = width,
                                 .next = scoring->next,
                                 .next_bytes = layout->array_bytes});
    for (int q = 0; q < scoring->queries; q++)
        for (int position = 0; position < positions; position++)
            scoring->out[q * SCORES_STRIDE + position] = t->scores_across[position * width + q];
}

static int clamp(int value, int least, int most) {
    return MIN(MAX(value, least), most);
}

/* `offset` is that of the span's first position from the query's. Scores are kept as powers of 2. */
static void add_relative_bias(const attention_op *spec, int head, int offset, float *scores, int from,
                              int to) {
    const int reach = spec->bias_reach;
    const float *bias = spec->relative_bias + (size_t)head * (2 * reach + 1) + reach;
    for (int i = from; i < to; i++)
        scores[i] += bias[clamp(offset + i, -reach, reach)] * EXP_LOG2_E;
}

/* Turns the scores of the span's positions in [first, end) into weights, with zeros for what a row cannot
 * see. */
static void weigh(const head_task *t, int start, int first, int end, softmax_total *totals) {
    const int group = group_size(t->job->spec);
    first -= first % BLOCK;
    end = ROUND_UP(end, BLOCK);
    for (int row = 0, q = 0; row < t->block->rows; row++) {
        int from = clamp(spans_first_seen(t->job, t->block, row) - start, first, end);
        int to = clamp(spans_end_seen(t->job, t->block, row) - start, first, end);
        for (int head = 0; head < group; head++, q++) {
            float *scores = t->scores + q * SCORES_STRIDE;
            if (t->job->spec->relative_bias)
                add_relative_bias(t->job->spec, t->kv_head * group + head, start - t->block->position - row,
                                  scores, from, to);
            for (int i = first; i < from; i++)
                scores[i] = -INFINITY;
            for (int i = to; i < end; i++)
                scores[i] = -INFINITY;
            totals[q] = t->tier->softmax(scores + first, end - first);
        }
    }
}

static bool gathers(const head_task *t) {
    return t->job->lists.gather || t->job->cache->layout.key_run ||
           indexer_selects(&t->job->spec->indexer, t->block->position);
}

/* Copies a page's worth of the selected positions side by side, so that they pass for a page. */
static uint8_t *gather_page(const head_task *t, int page) {
    const head_layout *layout = &t->job->cache->layout;
    const indexer_spec *indexer = &t->job->spec->indexer;
    const int first = page * PAGE_TOKENS, run = indexer_run(indexer);
    const int count = MIN(PAGE_TOKENS, spans_end_seen(t->job, t->block, t->block->rows - 1) - first);
    const size_t keys = t->job->spec->latent.rank ? 0 : layout->array_bytes;
    uint8_t *gathered = (uint8_t *)t->gathered + first % SPAN / PAGE_TOKENS * (keys + layout->array_bytes);
    if (t->job->lists.gather) {
        t->job->lists.gather(t->job->lists.context, t->block->first_row, first, count, gathered);
        return gathered;
    }
    const int32_t *selected = t->job->selected + (size_t)t->block->first_row * indexer->top_k;
    const bool selects = indexer_selects(indexer, t->block->position);
    for (int i = 0; i < count; i += run) {
        /* The row's own, incomplete run follows the selected ones. */
        int position = !selects ? first + i
                                : run * (first + i < indexer->top_k ? selected[(first + i) / run]
                                                                    : t->block->position / run);
        int length = MIN(run, count - i);
        const uint8_t *from = cached_head(t, position / PAGE_TOKENS);
        if (keys)
            cache_copy_keys(layout, gathered, i, from, position % PAGE_TOKENS, length);
        cache_copy_values(layout, gathered + keys, i, from + keys, position % PAGE_TOKENS, length);
    }
    return gathered;
}

void spans_attend(const head_task *t, int span, float *result) {
    const head_layout *layout = &t->job->cache->layout;
    const int start = span * SPAN, start_page = start / PAGE_TOKENS;
    const int end_seen = spans_end_seen(t->job, t->block, t->block->rows - 1) - start;
    const int first = MAX(spans_first_seen(t->job, t->block, 0) - start, 0), end = MIN(end_seen, SPAN);
    const int first_page = first / PAGE_TOKENS, last_page = (end - 1) / PAGE_TOKENS;
    /* The arrays in the order of reading: keys, values, and the next span's first keys. Each product
     * prefetches the next array. */
    const uint8_t *arrays[2 * SPAN / PAGE_TOKENS + 1] = {0}, **array = arrays;
    const int pages = last_page + 1 - first_page;
    const bool is_latent = t->job->spec->latent.rank;
    for (int i = 0; i < pages; i++) {
        arrays[i] = (gathers(t) ? gather_page : cached_head)(t, start_page + first_page + i);
        arrays[pages + i] = arrays[i] + (is_latent ? 0 : layout->array_bytes);
    }
    arrays[2 * pages] =
        end_seen > SPAN && !gathers(t) ? cached_head(t, start_page + last_page + 1) : arrays[0];
    for (int page = first_page; page <= last_page; page++) {
        product scoring = {.a = t->queries,
                           .a_stride = layout->padded,
                           .queries = query_count(t),
                           .end = layout->type == CACHE_Q4_0 ? layout->padded : layout->head_size,
                           .width = PAGE_TOKENS,
                           .out = t->scores + page * PAGE_TOKENS,
                           .out_stride = SCORES_STRIDE,
                           .next = array[1]};
        if (is_latent)
            score_latents(t, &scoring, *array++, MIN(end - page * PAGE_TOKENS, PAGE_TOKENS));
        else
            multiply_cached(t, &scoring, *array++, true);
    }
    weigh(t, start, first, end, totals_of(t, result));
    for (int page = first_page; page <= last_page; page++) {
        product mixing = {.a = t->scores + page * PAGE_TOKENS,
                          .a_stride = SCORES_STRIDE,
                          .queries = query_count(t),
                          .first = MAX(first - page * PAGE_TOKENS, 0),
                          .end = MIN(end - page * PAGE_TOKENS, PAGE_TOKENS),
                          .width = layout->padded,
                          .adds = page > first_page,
                          .out = result,
                          .out_stride = layout->padded,
                          .next = array[1]};
        multiply_cached(t, &mixing, *array++, false);
    }
}

void spans_merge(const head_task *t, const float *result) {
    const int padded = t->job->cache->layout.padded;
    softmax_total *total = totals_of(t, t->total);
    const softmax_total *part = totals_of(t, result);
    for (int q = 0, queries = query_count(t); q < queries; q++, total++, part++) {
        if (part->sum == 0) /* the whole span is masked for this row */
            continue;
        float gap = fabsf(part->max - total->max), lesser = gap < 80 ? exp2f(-gap) : 0;
        float keep = part->max > total->max ? lesser : 1, take = part->max > total->max ? 1 : lesser;
        *total = (softmax_total){MAX(part->max, total->max), total->sum * keep + part->sum * take};
        blend_values(t->total + q * padded, result + q * padded, padded, keep, take);
    }
}

void spans_finish(const head_task *t) {
    const attention_op *spec = t->job->spec;
    const head_layout *layout = &t->job->cache->layout;
    const int group = group_size(spec), queries = query_count(t);
    cache_rotate(layout, t->total, queries);
    for (int q = 0; q < queries; q++) {
        size_t head =
            (size_t)(t->block->first_row + q / group) * spec->heads + t->kv_head * group + q % group;
        float *values = t->total + q * layout->padded, *gates = t->queries;
        scale_values(values, (size_t)layout->padded, 1 / totals_of(t, t->total)[q].sum);
        if (spec->gated || spec->gates_last) {
            read_head(t, gates, q / group, gate_head(t, q), NULL);
            t->tier->logistic(gates, layout->padded, &(logistic_activation){1, 1, 0});
            for (int i = 0; i < spec->head_size; i++)
                values[i] *= gates[i];
        }
        memcpy(t->job->out + head * spec->head_size, values, spec->head_size * sizeof(float));
    }
}
