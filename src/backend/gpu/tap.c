#include "backend/gpu/tap.h"

void tap_route(const tap *watcher, const experts_op *spec, int index, int expert, float share,
               const float *inputs, const float *hidden) {
    int row = index / spec->used;
    const float *input = inputs + (size_t)row * spec->up->dims[0];
    if (watcher->see_route)
        watcher->see_route(watcher->context, row, index % spec->used, expert, share, input);
    if (!watcher->see_expert)
        return;
    watcher->see_expert(watcher->context, spec->gate, expert, input);
    if (spec->up != spec->gate)
        watcher->see_expert(watcher->context, spec->up, expert, input);
    watcher->see_expert(watcher->context, spec->down, expert, hidden);
}
