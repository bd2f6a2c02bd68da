/* Splits attention into tasks: by blocks of rows, by KV heads and, where those are too few for the threads,
 * by spans. */
#include "backend/cpu/attention.h"

#include <math.h>
#include <string.h>

#include "backend/cpu/spans.h"
#include "base/util.h"

enum {
    TASKS_A_THREAD = 2, /* more tasks are slower, since each starts with a cold cache */
    SPLIT_ROWS = 2,     /* whose spans' results there is room for, at the end of the context */
    LEAST_PARTIAL_FLOATS = 1 << 20,
};

attention_op attention_as_run(const attention_op *spec) {
    attention_op run = *spec;
    if (spec->norms_span_heads || spec->latent.rank)
        run.query_norm = run.key_norm = (norm){0};
    if (spec->compressed.enabled) {
        run.latent.rank = spec->head_size - 2 * spec->rope->pairs;
        run.window = 0;
    }
    if (run.latent.rank && spec->heads % BLOCK == 0)
        run.kv_heads = spec->heads / BLOCK;
    return run;
}

void attention_reserve(attention_space *space, const attention_op *spec, const backend *limits, int threads) {
    head_task unused;
    size_t spans = (size_t)CEIL_DIV(limits->context, SPAN), rows = (size_t)limits->max_rows;
    size_t partials = SPLIT_ROWS * spans * spec->kv_heads * spans_result_floats(spec, 1);
    space->worker_floats = MAX(space->worker_floats, spans_carve(&unused, NULL, spec));
    space->partial_floats = MAX(space->partial_floats, MAX(partials, LEAST_PARTIAL_FLOATS));
    space->piece_count = rows + TASKS_A_THREAD * (size_t)threads;
    space->counter_count = MAX(space->counter_count, rows * spec->kv_heads);
}

void rope_rotate(const float *table, int pairs, bool halves, float *restrict head) {
    const int step = halves ? 1 : 2, apart = halves ? pairs : 1;
    const float *cosines = table, *sines = table + pairs;
    for (int i = 0; i < pairs; i++, head += step) {
        float x = head[0], y = head[apart];
        head[0] = x * cosines[i] - y * sines[i];
        head[apart] = y * cosines[i] + x * sines[i];
    }
}

typedef struct plan {
    const attention_job *job;
    const kernels *tier;
    int block_count, piece_count;
    bool stores, attends;
} plan;

/* The thread that finishes a block's last span merges them all, so the split needs no barrier. */
static void attend_shared(const head_task *t, const block_piece *piece) {
    const query_block *block = t->block;
    const attention_job *job = t->job;
    size_t size = spans_result_floats(job->spec, block->rows);
    float *results = block->partials + (size_t)t->kv_head * block->spans * size;
    for (int span = piece->first_span; span < piece->first_span + piece->spans; span++)
        spans_attend(t, span, results + (span - block->first_span) * size);
    atomic_int *done =
        &job->space->spans_done[(block - job->space->blocks) * job->spec->kv_heads + t->kv_head];
    if (atomic_fetch_add(done, piece->spans) + piece->spans < block->spans)
        return;
    atomic_store_explicit(done, 0, memory_order_relaxed);
    for (int span = 0; span < block->spans; span++)
        spans_merge(t, results + span * size);
    spans_finish(t);
}

static void attend_alone(const head_task *t) {
    for (int span = 0; span < t->block->spans; span++) {
        spans_attend(t, t->block->first_span + span, t->latest);
        spans_merge(t, t->latest);
    }
    spans_finish(t);
}

static void run_task(void *context, size_t index, int worker) {
    const plan *p = context;
    const attention_space *space = p->job->space;
    const int kv_heads = p->job->spec->kv_heads;
    const block_piece *piece = &space->pieces[index / kv_heads];
    head_task t = {.job = p->job, .tier = p->tier, .block = piece->block, .kv_head = (int)(index % kv_heads)};
    spans_carve(&t, space->workers + worker * space->worker_floats, p->job->spec);
    /* A selection's spans count selected positions, so they do not tell where the row lies. */
    if (p->stores && !indexer_selects(&p->job->spec->indexer, piece->block->position))
        spans_store(&t, piece->first_span, piece->spans);
    else if (p->stores && piece->first_span == 0)
        spans_store(&t, piece->block->position / SPAN, 1);
    if (!p->attends)
        return;
    spans_begin(&t);
    if (piece->block->partials)
        attend_shared(&t, piece);
    else
        attend_alone(&t);
}

static int spilled_pages(const layer_cache *cache, const segment *part) {
    int end = CEIL_DIV(part->position + part->rows, PAGE_TOKENS);
    return cache->ring_pages ? MAX(end - spans_first_spilled(part), 0) : 0;
}

static bidirectional_range range_of(const attention_op *spec, const batch *work, const segment *part) {
    const bidirectional_range *range = work->ranges ? &work->ranges[part - work->segments] : NULL;
    return range && (spec->window || !range->windows_only) ? *range : (bidirectional_range){0};
}

/* Cuts the batch into blocks of rows, and returns the total number of spans that they attend to. */
static int64_t cut_blocks(plan *p, const batch *work) {
    const attention_job *job = p->job;
    const size_t page_bytes = attention_page_bytes(job->spec, &job->cache->layout);
    uint8_t *spill = job->cache->spill;
    int64_t spans = 0;
    int row = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        for (int done = 0, most; done < part->rows; done += most) {
            most = spans_block_rows(job->spec, part->position + done);
            query_block *b = &job->space->blocks[p->block_count++];
            *b = (query_block){part,
                               row + done,
                               MIN(most, part->rows - done),
                               part->position + done,
                               .spill = spill,
                               .range = range_of(job->spec, work, part)};
            b->first_span = spans_first_seen(job, b, 0) / SPAN;
            b->spans = CEIL_DIV(spans_end_seen(job, b, b->rows - 1), SPAN) - b->first_span;
            spans += b->spans;
        }
        row += part->rows;
        spill += spilled_pages(job->cache, part) * page_bytes;
    }
    return spans;
}

/* Blocks late in a sequence attend to the most positions, so they are scheduled first. */
static void cut_pieces(plan *p, int64_t spans, int threads) {
    const attention_space *space = p->job->space;
    const attention_op *spec = p->job->spec;
    int64_t longest = threads == 1 ? spans : CEIL_DIV(spans * spec->kv_heads, TASKS_A_THREAD * threads);
    size_t used = 0;
    for (int i = p->block_count - 1; i >= 0; i--) {
        query_block *b = &space->blocks[i];
        size_t size = (size_t)b->spans * spec->kv_heads * spans_result_floats(spec, b->rows);
        int count = size <= space->partial_floats - used ? (int)CEIL_DIV(b->spans, longest) : 1;
        if (count > 1) {
            b->partials = space->partials + used;
            used += size;
        }
        for (int first = 0; count > 0; count--) {
            int length = CEIL_DIV(b->spans - first, count);
            space->pieces[p->piece_count++] = (block_piece){b, b->first_span + first, length};
            first += length;
        }
    }
}

void attention_run(const cpu_context *cpu, const attention_job *job, const batch *work) {
    plan p = {.job = job, .tier = cpu->tier, .stores = !job->spec->shared_kv && !job->spec->latent.rank};
    cut_pieces(&p, cut_blocks(&p, work), pool_size(cpu->workers));
    size_t tasks = (size_t)p.piece_count * job->spec->kv_heads;
    /* Some task may read what another stores. */
    if (p.stores && (p.block_count > work->segment_count || job->spec->indexer.top_k)) {
        pool_run(cpu->workers, tasks, run_task, &p);
        p.stores = false;
    }
    p.attends = true;
    pool_run(cpu->workers, tasks, run_task, &p);
}

void attention_commit(const attention_job *job, const batch *work) {
    const layer_cache *cache = job->cache;
    const size_t size = attention_page_bytes(job->spec, &cache->layout);
    const uint8_t *spilled = cache->spill;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        for (int i = 0, count = spilled_pages(cache, part); i < count; i++, spilled += size) {
            int place = (spans_first_spilled(part) + i) % cache->ring_pages;
            if (count - i <= cache->ring_pages)
                memcpy(cache->first + part->state * cache->stride + place * size, spilled, size);
        }
    }
}
