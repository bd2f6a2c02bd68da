/* A limit on the time, memory and recursion that an untrusted grammar may use. Once it is spent it stays so,
 * and every function that uses it returns a harmless value, so a caller checks once, at the end. */
#pragma once

#include <stdint.h>

#include "base/account.h"
#include "base/arena.h"
#include "base/buffer.h"

enum {
    BUDGET_DEPTH = 1000,
    BUDGET_UNIT_BYTES = 16,
    BUDGET_UNITS_A_CHARGE = 4096,
};

typedef struct budget {
    int64_t work;       /* a unit is about one hash-table lookup */
    uint64_t uncharged; /* units whose memory is not on the current account yet */
    int depth;
    bool spent, out_of_memory;
    uint64_t seed; /* for hash tables, so that no input can be built to collide */
} budget;

/* Spends the budget unless `condition` holds, which it returns. */
static inline bool budget_require(budget *b, bool condition) {
    b->spent |= !condition;
    return condition;
}

/* Wraps an allocation, and returns whether it succeeded. */
static inline bool budget_got(budget *b, bool allocated) {
    b->out_of_memory |= !allocated;
    return budget_require(b, allocated);
}

static inline bool budget_spend(budget *b, size_t work) {
    b->work -= (int64_t)work;
    b->uncharged += work;
    if (b->uncharged >= BUDGET_UNITS_A_CHARGE && b->work >= 0) {
        budget_got(b, account_charge(b->uncharged * BUDGET_UNIT_BYTES, NULL));
        b->uncharged = 0;
    }
    return budget_require(b, !b->spent && b->work >= 0);
}

/* Memory is charged as work, which bounds both. */
static inline void *budget_alloc(budget *b, arena *mem, size_t count, size_t size) {
    if (!budget_spend(b, 1 + count * size / BUDGET_UNIT_BYTES))
        return NULL;
    void *memory = arena_alloc(mem, count, size);
    return budget_got(b, memory != NULL) ? memory : NULL;
}

#define BUDGET_NEW(b, mem, type, count) ((type *)budget_alloc(b, mem, count, sizeof(type)))

/* Call this before a recursive step and, if it succeeded, budget_leave() after it. */
static inline bool budget_enter(budget *b) {
    if (!budget_spend(b, 1) || !budget_require(b, b->depth < BUDGET_DEPTH))
        return false;
    b->depth++;
    return true;
}

static inline void budget_leave(budget *b) {
    b->depth--;
}

static inline void budget_renew(budget *b, int64_t work) {
    *b = (budget){.work = work, .uncharged = b->uncharged, .depth = b->depth, .seed = b->seed};
}
