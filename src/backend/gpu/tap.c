#include "backend/gpu/tap.h"

void tap_route(const tap *watcher, const experts_op *spec, int index, int expert, const float *inputs,
               const float *hidden) {
    const float *input = inputs + (size_t)(index / spec->used) * spec->up->dims[0];
    watcher->see_expert(watcher->context, spec->gate, expert, input);
    if (spec->up != spec->gate)
        watcher->see_expert(watcher->context, spec->up, expert, input);
    watcher->see_expert(watcher->context, spec->down, expert, hidden);
}
