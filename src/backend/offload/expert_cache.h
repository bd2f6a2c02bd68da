/* Which of a layer's experts the GPU holds. An expert's score counts its uses, and decays with each token.
 * The best expert outside replaces the worst inside once it leads by a margin: a fill reads as much host
 * memory as a miss does, so plain LRU would spend more than it saves (bench/expert_cache.py compares the
 * rules). */
#pragma once

#include "backend/offload/host_weights.h"

enum {
    EXPERT_ABSENT = -1,
    EXPERT_ARRIVING = -2, /* it has a slot, but its weights are still on their way */
};

typedef struct expert_cache {
    int experts;
    int32_t *slots; /* one an expert: its slot, or one of the above */
    float *scores;  /* one an expert, zero at first */
} expert_cache;

typedef struct expert_fill {
    int32_t expert, slot;
} expert_fill;

/* Starts with the first `slot_count` experts in the slots of their own numbers. */
void expert_cache_reset(expert_cache *cache, int slot_count);
/* Counts the routes of `rows` tokens, and returns how many of them hit. */
int expert_cache_use(expert_cache *cache, const host_route *routes, int rows, int used);
/* False if no fill is due. Else the slot's old expert is absent from now on, and the new one is arriving. */
bool expert_cache_evict(expert_cache *cache, expert_fill *fill);

static inline void expert_cache_arrive(expert_cache *cache, expert_fill fill) {
    cache->slots[fill.expert] = fill.slot;
}
