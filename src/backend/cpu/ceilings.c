/* This machine's two ceilings. Each is the best of several tries, so that a share of it is not flattering. */
#include "backend/cpu/state.h"

#include <stdatomic.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"

enum {
    PIECE = 8 << 20,
    PIECES = 128, /* a gigabyte: well past any processor's cache */
    READ_TRIES = 4,
    MOST_STREAMS = 8,
    ROUNDS = 1 << 17,
    TASKS_A_THREAD = 64,
    MULTIPLY_TRIES = 8,
};

typedef struct probe {
    const kernels *tier;
    uint8_t *memory;
    int streams;
    bool prefetch;
    atomic_uint_fast64_t products;
    atomic_uint sink;
} probe;

static void fill_piece(void *context, size_t piece, int worker) {
    (void)worker;
    memset(((probe *)context)->memory + piece * PIECE, (int)(piece | 1), PIECE);
}

static void read_piece(void *context, size_t piece, int worker) {
    (void)worker;
    probe *p = context;
    p->sink += p->tier->read_memory(p->memory + piece * PIECE, PIECE, p->streams, p->prefetch);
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

bool cpu_measure_ceilings(backend *base, ceilings *out, error *err) {
    const cpu_context *cpu = &((cpu_backend *)base)->cpu;
    size_t pieces = MIN((size_t)PIECES, system_available_memory() / 2 / PIECE + 1);
    probe p = {.tier = cpu->tier, .memory = system_alloc_pages(pieces * PIECE, true)};
    if (!p.memory)
        return fail_memory(err);
    *out = (ceilings){.arithmetic = "int8"};
    pool_run(cpu->workers, pieces, fill_piece, &p);
    for (int i = 0; i < READ_TRIES; i++) {
        p.prefetch = i % 2; /* some processors read faster without it */
        for (p.streams = 1; p.streams <= MOST_STREAMS; p.streams *= 2) {
            double rate = (double)(pieces * PIECE) / time_tasks(cpu->workers, pieces, read_piece, &p);
            out->bytes_per_second = MAX(out->bytes_per_second, rate);
        }
    }
    system_free_pages(p.memory, pieces * PIECE);
    for (int i = 0; i < MULTIPLY_TRIES; i++) {
        p.products = 0;
        double seconds =
            time_tasks(cpu->workers, (size_t)pool_size(cpu->workers) * TASKS_A_THREAD, multiply, &p);
        out->operations_per_second = MAX(out->operations_per_second, 2 * (double)p.products / seconds);
    }
    return true;
}
