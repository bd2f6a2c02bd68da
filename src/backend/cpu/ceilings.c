/* This machine's two ceilings. Each is the best of several tries, so that a share of it is not flattering. */
#include "backend/cpu/state.h"

#include <stdatomic.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"

enum {
    MOST_BYTES = 1 << 30,   /* read in one pass */
    LEAST_BYTES = 64 << 20, /* read in one try, which passes over small weights several times */
    LARGEST_PIECE = 4 << 20,
    PIECES_A_THREAD = 16,
    ROUNDS = 1 << 17,
    TASKS_A_THREAD = 64,
    MULTIPLY_TRIES = 4,
};

typedef struct probe {
    const kernels *tier;
    uint8_t *memory;
    size_t piece_bytes, pieces;
    int streams;
    bool prefetch;
    atomic_uint_fast64_t products;
    atomic_uint sink;
} probe;

static void fill_piece(void *context, size_t piece, int worker) {
    (void)worker;
    probe *p = context;
    memset(p->memory + piece * p->piece_bytes, (int)(piece | 1), p->piece_bytes);
}

static void read_piece(void *context, size_t task, int worker) {
    (void)worker;
    probe *p = context;
    p->sink += p->tier->read_memory(p->memory + task % p->pieces * p->piece_bytes, p->piece_bytes, p->streams,
                                    p->prefetch);
}

static void multiply(void *context, size_t task, int worker) {
    (void)worker;
    probe *p = context;
    uint32_t sink = (uint32_t)task;
    p->products += p->tier->multiply_add(ROUNDS, &sink);
    p->sink += sink;
}

static double time_tasks(pool *workers, size_t count, pool_task *run, probe *p) {
    double start = system_seconds();
    pool_run(workers, count, run, p);
    return system_seconds() - start;
}

static double best_read_rate(pool *workers, probe *p) {
    /* Processors differ in how many streams they read best, and some are faster without prefetches. */
    static const struct {
        int streams;
        bool prefetch;
    } patterns[] = {{2, true}, {2, false}, {4, true}, {8, true}, {8, false}};
    const size_t tasks = MAX(p->pieces, LEAST_BYTES / p->piece_bytes);
    double best = 0;
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        p->streams = patterns[i].streams;
        p->prefetch = patterns[i].prefetch;
        double rate = (double)(tasks * p->piece_bytes) / time_tasks(workers, tasks, read_piece, p);
        best = MAX(best, rate);
    }
    return best;
}

/* The bandwidth is that of reading the packed weights themselves, so it gains as much from huge pages and
 * from the processor's cache as a decode step does. Without packed weights, a fresh buffer stands in. */
bool cpu_measure_ceilings(backend *base, ceilings *out, error *err) {
    const cpu_backend *self = (cpu_backend *)base;
    const cpu_context *cpu = &self->cpu;
    const bool has_weights = self->packed_bytes >= 4096;
    size_t size = has_weights ? self->packed_bytes : system_available_memory() / 2 + LARGEST_PIECE;
    size = MIN(size, (size_t)MOST_BYTES);
    size_t piece = size / PIECES_A_THREAD / (size_t)pool_size(cpu->workers) / 4096 * 4096;
    probe p = {.tier = cpu->tier, .memory = has_weights ? self->weights : system_alloc_pages(size, true)};
    if (!p.memory)
        return fail_memory(err);
    p.piece_bytes = MIN(MAX(piece, (size_t)4096), (size_t)LARGEST_PIECE);
    p.pieces = size / p.piece_bytes;
    if (!has_weights)
        pool_run(cpu->workers, p.pieces, fill_piece, &p);
    *out = (ceilings){.bytes_per_second = best_read_rate(cpu->workers, &p), .arithmetic = "int8"};
    if (!has_weights)
        system_free_pages(p.memory, size);
    for (int i = 0; i < MULTIPLY_TRIES; i++) {
        p.products = 0;
        double seconds =
            time_tasks(cpu->workers, (size_t)pool_size(cpu->workers) * TASKS_A_THREAD, multiply, &p);
        out->operations_per_second = MAX(out->operations_per_second, 2 * (double)p.products / seconds);
    }
    return true;
}
