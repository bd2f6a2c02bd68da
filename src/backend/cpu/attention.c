#include "backend/cpu/attention.h"

#include <float.h>
#include <string.h>

#include "backend/cpu/scalar.h"
#include "base/util.h"

enum {
    BLOCK_QUERIES = 48, /* that share one reading of a page; their state nearly fills the L1 cache */
    WIDEN_FROM = 12,    /* queries from which widening a page once beats widening it in each product */
};

static int group_size(const attention_op *spec) {
    return spec->heads / spec->kv_heads;
}

static int block_rows(const attention_op *spec) {
    return MAX(BLOCK_QUERIES / group_size(spec), 1);
}

/* A worker's scratch space, for the queries of one block and one key-value head. */
typedef struct workspace {
    float *queries, *results, *scores, *widened, *keep;
    softmax_state *states;
} workspace;

static size_t carve(workspace *w, float *base, const attention_op *spec) {
    size_t queries = ROUND_UP((size_t)block_rows(spec) * group_size(spec), 16),
           padded = ROUND_UP(spec->head_size, BLOCK);
    size_t sizes[] = {
        queries * padded,     queries * padded, queries * PAGE_TOKENS,
        PAGE_TOKENS * padded, queries,          queries * sizeof(softmax_state) / sizeof(float)};
    float *parts[COUNT_OF(sizes)];
    size_t used = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); used += sizes[i++])
        parts[i] = base ? base + used : NULL;
    *w = (workspace){parts[0], parts[1], parts[2], parts[3], parts[4], (softmax_state *)parts[5]};
    return used;
}

size_t attention_scratch(const attention_op *spec) {
    workspace unused;
    return carve(&unused, NULL, spec);
}

void rope_fill(const rope *turn, int position, float *out) {
    for (int i = 0; i < turn->pairs; i++) {
        float angle = (float)position * turn->frequencies[i];
        out[i] = cosf(angle) * turn->scale;
        out[turn->pairs + i] = sinf(angle) * turn->scale;
    }
}

/* The work of one task. */
typedef struct task {
    const attention_job *job;
    const kernels *tier;
    const query_block *block;
    int kv_head;
    workspace w;
} task;

/* Where a head of a row lies in the op's input; keys follow the queries, and values the keys. */
static const float *input_head(const task *t, int row, int head) {
    const attention_op *spec = t->job->spec;
    return t->job->qkv + ((size_t)row * (spec->heads + 2 * spec->kv_heads) + head) * spec->head_size;
}

static uint8_t *cached_head(const task *t, int page) {
    const attention_job *job = t->job;
    return job->cache + t->block->pages[page] * job->page_bytes + t->kv_head * 2 * job->layout.array_bytes;
}

static void copy_padded(float *out, const float *head, const cache_layout *layout) {
    memcpy(out, head, layout->head_size * sizeof *out);
    memset(out + layout->head_size, 0, (layout->padded - layout->head_size) * sizeof *out);
}

/* Copies a query or a key, normed and turned. */
static void prepare_head(const task *t, float *restrict out, int row, int head, const norm *how) {
    const attention_op *spec = t->job->spec;
    copy_padded(out, input_head(t, row, head), &t->job->layout);
    if (how->weight)
        t->tier->normalize(out, out, spec->head_size, how);
    if (!spec->turn)
        return;
    int pairs = spec->turn->pairs, step = spec->turn->halves ? 1 : 2, apart = spec->turn->halves ? pairs : 1;
    const float *cosines = t->job->turns + (size_t)row * 2 * pairs, *sines = cosines + pairs;
    for (int i = 0; i < pairs; i++, out += step) {
        float x = out[0], y = out[apart];
        out[0] = x * cosines[i] - y * sines[i];
        out[apart] = y * cosines[i] + x * sines[i];
    }
}

static void store_block(const task *t) {
    const attention_op *spec = t->job->spec;
    float *key = t->w.queries, *value = t->w.results;
    for (int i = 0; i < t->block->rows; i++) {
        int row = t->block->first_row + i, position = t->block->position + i;
        prepare_head(t, key, row, spec->heads + t->kv_head, &spec->key_norm);
        copy_padded(value, input_head(t, row, spec->heads + spec->kv_heads + t->kv_head), &t->job->layout);
        cache_store(&t->job->layout, t->tier, cached_head(t, position / PAGE_TOKENS), position % PAGE_TOKENS,
                    key, value);
    }
}

static int first_seen(const attention_op *spec, int position) {
    return spec->window ? MAX(position + 1 - spec->window, 0) : 0;
}

/* The position after the last that a row of the block sees. */
static int end_seen(const task *t, int row) {
    return t->job->bidirectional ? t->block->sequence_end : t->block->position + row + 1;
}

static int within_page(int position, int page) {
    return MIN(MAX(position - page * PAGE_TOKENS, 0), PAGE_TOKENS);
}

static void multiply_cached(const task *t, product *p, const uint8_t *array, bool is_keys) {
    const cache_layout *layout = &t->job->layout;
    bool widen = layout->type == CACHE_Q8_0 || (layout->type == CACHE_F16 && p->queries >= WIDEN_FROM);
    if (widen)
        cache_widen(layout, t->tier, array, is_keys, t->w.widened);
    p->b = widen ? (const void *)t->w.widened : array;
    p->b_is_f16 = !widen && layout->type == CACHE_F16;
    t->tier->multiply(p);
}

static void attend_page(const task *t, int page, int last_page) {
    const attention_op *spec = t->job->spec;
    const workspace *w = &t->w;
    const int group = group_size(spec), padded = t->job->layout.padded, position = t->block->position;
    const int queries = t->block->rows * group;
    const uint8_t *keys = cached_head(t, page), *values = keys + t->job->layout.array_bytes;
    product scoring = {.a = w->queries,
                       .a_stride = padded,
                       .queries = queries,
                       .end = spec->head_size,
                       .width = PAGE_TOKENS,
                       .out = w->scores,
                       .next = values};
    multiply_cached(t, &scoring, keys, true);
    for (int i = 0, q = 0; i < t->block->rows; i++) {
        int first = within_page(first_seen(spec, position + i), page),
            end = within_page(end_seen(t, i), page);
        for (int head = 0; head < group; head++, q++)
            w->keep[q] = t->tier->softmax_page(w->scores + q * PAGE_TOKENS, first, end, &w->states[q]);
    }
    product mixing = {.a = w->scores,
                      .a_stride = PAGE_TOKENS,
                      .queries = queries,
                      .first = within_page(first_seen(spec, position), page),
                      .end = within_page(end_seen(t, t->block->rows - 1), page),
                      .width = padded,
                      .keep = w->keep,
                      .out = w->results,
                      .next = cached_head(t, MIN(page + 1, last_page))};
    multiply_cached(t, &mixing, values, false);
}

/* `count` is a multiple of BLOCK, which lets the compiler use vectors. */
static void scale_head(float *values, int count, float factor) {
    for (; count > 0; count -= BLOCK, values += BLOCK)
        for (int i = 0; i < BLOCK; i++)
            values[i] *= factor;
}

static void attend_block(const task *t) {
    const attention_op *spec = t->job->spec;
    const query_block *block = t->block;
    const workspace *w = &t->w;
    const int group = group_size(spec), padded = t->job->layout.padded, queries = block->rows * group;
    for (int q = 0; q < queries; q++) {
        prepare_head(t, w->queries + q * padded, block->first_row + q / group, t->kv_head * group + q % group,
                     &spec->query_norm);
        w->states[q] = (softmax_state){.max = -FLT_MAX};
    }
    scale_head(w->queries, queries * padded, spec->scale);
    memset(w->results, 0, (size_t)queries * padded * sizeof(float));
    int last_page = (end_seen(t, block->rows - 1) - 1) / PAGE_TOKENS;
    for (int page = first_seen(spec, block->position) / PAGE_TOKENS; page <= last_page; page++)
        attend_page(t, page, last_page);
    for (int q = 0; q < queries; q++) {
        size_t head = (size_t)(block->first_row + q / group) * spec->heads + t->kv_head * group + q % group;
        scale_head(w->results + q * padded, padded, 1 / add_partials(w->states[q].sums));
        memcpy(t->job->out + head * spec->head_size, w->results + q * padded,
               spec->head_size * sizeof(float));
    }
}

typedef struct pass {
    const attention_job *job;
    const kernels *tier;
    int block_count;
    size_t scratch_size;
    bool stores, attends;
} pass;

/* Late blocks see the most of the cache, so they go first. */
static void run_task(void *context, size_t index, int worker) {
    const pass *p = context;
    int kv_heads = p->job->spec->kv_heads;
    task t = {.job = p->job,
              .tier = p->tier,
              .block = &p->job->blocks[p->block_count - 1 - index / kv_heads],
              .kv_head = (int)(index % kv_heads)};
    carve(&t.w, p->job->scratch + worker * p->scratch_size, p->job->spec);
    if (p->stores)
        store_block(&t);
    if (p->attends)
        attend_block(&t);
}

void attention_run(const cpu_context *cpu, const attention_job *job, const batch *work) {
    pass p = {.job = job, .tier = cpu->tier, .scratch_size = attention_scratch(job->spec), .stores = true};
    int most = block_rows(job->spec), row = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        for (int done = 0; done < part->rows; done += most)
            job->blocks[p.block_count++] =
                (query_block){row + done, MIN(most, part->rows - done), part->position + done,
                              part->position + part->rows, part->pages};
        row += part->rows;
    }
    size_t tasks = (size_t)p.block_count * job->spec->kv_heads;
    if (p.block_count > work->segment_count) { /* some block reads what another stores */
        pool_run(cpu->workers, tasks, run_task, &p);
        p.stores = false;
    }
    p.attends = true;
    pool_run(cpu->workers, tasks, run_task, &p);
}
