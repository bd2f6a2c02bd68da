#include "backend/offload/expert_cache.h"

#define DECAY 0.97857f /* a half-life of 32 tokens */
#define LEAD 4.0f
#define NEGLIGIBLE 1e-6f /* keeps a score that only decays from becoming subnormal, and so slow */

void expert_cache_reset(expert_cache *cache, int slot_count) {
    for (int expert = 0; expert < cache->experts; expert++) {
        cache->slots[expert] = expert < slot_count ? expert : EXPERT_ABSENT;
        cache->scores[expert] = 0;
    }
}

int expert_cache_use(expert_cache *cache, const host_route *routes, int rows, int used) {
    int hits = 0;
    for (int row = 0; row < rows; row++) {
        for (int expert = 0; expert < cache->experts; expert++)
            cache->scores[expert] = cache->scores[expert] * DECAY + NEGLIGIBLE;
        for (int rank = 0; rank < used; rank++, routes++) {
            cache->scores[routes->expert] += 1;
            hits += cache->slots[routes->expert] >= 0;
        }
    }
    return hits;
}

bool expert_cache_evict(expert_cache *cache, expert_fill *fill) {
    const float *scores = cache->scores;
    int best = -1, worst = -1;
    for (int expert = 0; expert < cache->experts; expert++) {
        if (cache->slots[expert] == EXPERT_ABSENT && (best < 0 || scores[expert] > scores[best]))
            best = expert;
        if (cache->slots[expert] >= 0 && (worst < 0 || scores[expert] < scores[worst]))
            worst = expert;
    }
    if (best < 0 || worst < 0 || scores[best] <= scores[worst] + LEAD)
        return false;
    *fill = (expert_fill){best, cache->slots[worst]};
    cache->slots[worst] = EXPERT_ABSENT;
    cache->slots[best] = EXPERT_ARRIVING;
    return true;
}
