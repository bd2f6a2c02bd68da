/* The CPU backend's choice of experts, for calibration. */
#include "backend/arrays.h"
#include "backend/cpu/routing.h"
#include "base/arena.h"

bool arrays_choose_experts(const experts_op *spec, const float *scores, const int32_t *tokens, size_t rows,
                           int32_t *experts, pool *workers) {
    size_t count = rows * (size_t)spec->used;
    arena mem = {0};
    routing routes = {.choices = ARENA_NEW(&mem, route, count),
                      .sources = ARENA_NEW(&mem, int32_t, count),
                      .plan.strips = ARENA_NEW(&mem, strip, count)};
    bool ok = routes.choices && routes.sources && routes.plan.strips;
    if (ok)
        routing_choose(&routes, workers, spec, scores, tokens, (int)rows);
    for (size_t i = 0; ok && i < count; i++)
        experts[i] = routes.choices[i].expert;
    arena_free(&mem);
    return ok;
}
