#include "calibrate/gating.h"

#include <string.h>

bool gating_open(gating *g, activation function, int width, error *err) {
    g->gate = (op){.kind = OP_GATE,
                   .in = SLOT_RESIDUAL,
                   .out = SLOT_RESIDUAL,
                   .in_width = width,
                   .out_width = width,
                   .gate = {.function = function}};
    g->prog = (program){.ops = &g->gate,
                        .op_count = 1,
                        .width = width,
                        .slot_widths = {[SLOT_RESIDUAL] = width, [SLOT_SIDE] = width}};
    backend_options options = {.threads = 1,
                               .cache = CACHE_F32,
                               .context = GATING_ROWS,
                               .max_rows = GATING_ROWS,
                               .cache_tokens = GATING_ROWS,
                               .states = 1};
    g->compute = backend_create_on_host(&g->prog, &options, err);
    return g->compute != NULL;
}

void gating_close(gating *g) {
    backend_destroy(g->compute);
    *g = (gating){0};
}

bool gating_apply(gating *g, float *gates, const float *ups, size_t rows, error *err) {
    /* The program has no cache, so any page will do. */
    static const int32_t pages[GATING_ROWS / PAGE_TOKENS] = {0};
    size_t count = rows * (size_t)g->prog.width;
    batch work = {.segments = &(segment){.rows = (int)rows, .pages = pages},
                  .segment_count = 1,
                  .rows = (int)rows,
                  .residual = gates};
    batch_result result;
    if (!g->compute->calls->write_slot(g->compute, SLOT_SIDE, ups, count, err) ||
        !g->compute->calls->run(g->compute, &work, &result, err))
        return false;
    memcpy(gates, result.residual, count * sizeof *gates);
    return true;
}
