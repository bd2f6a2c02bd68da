#include "calibrate/backward.h"

#include <math.h>

#include "backend/op_weights.h"

size_t backward_stride(const cut_model *m, size_t rows) {
    size_t count = m->sublayers.count;
    return compute_has_plenty(m->on, count * rows * m->width * sizeof(float))
               ? 1
               : (size_t)ceil(sqrt((double)count));
}

void backward_open(backward_pass *p, const cut_model *m, const weight_set *weights, size_t rows) {
    *p = (backward_pass){m, weights, {.count = rows}, .stride = backward_stride(m, rows), .mem.on = m->on};
    p->gradients = activations_new(m, NULL, p->rows, &p->mem);
    p->in = activations_new(m, NULL, p->rows, &p->mem);
    p->residuals = HOST_NEW(&p->mem, float *, m->sublayers.count);
    /* The embedding reads none, so it lends its room to the next. */
    for (size_t i = 0; p->residuals && i < m->sublayers.count; i++)
        p->residuals[i] = i < 2 ? p->in.residual
                          : i > p->stride && i % p->stride
                              ? p->residuals[i % p->stride]
                              : stash_take(&p->mem, rows * m->width * sizeof(float));
}

void backward_close(backward_pass *p) {
    device_arena_free(&p->mem);
    *p = (backward_pass){0};
}

static void go_forward(backward_pass *p, size_t first, size_t end) {
    for (size_t i = first; i < end && !p->mem.on->failed; i++) {
        sublayer_run run;
        sublayer_open(&run, p->model, i, p->weights);
        p->in.residual = p->residuals[i];
        sublayer_advance(&run, p->in, p->residuals[i + 1], p->rows);
        sublayer_close(&run);
    }
    p->top = end;
}

void backward_begin(backward_pass *p, const int32_t *tokens, size_t top) {
    p->in.tokens = tokens;
    go_forward(p, 0, top);
}

void backward_enter(backward_pass *p, size_t index, sublayer_run *run) {
    if (index / p->stride < p->top / p->stride)
        go_forward(p, index - index % p->stride, index);
    sublayer_open(run, p->model, index, p->weights);
    run->pass.tape.records = true;
    /* No step reads the sublayer's result, so its last product can be left out. */
    const sublayer *s = run->sublayer;
    weight_site sites[MATMUL_MAX_PARTS];
    int count = sites_of(&run->ops[s->op_count - 1], sites);
    if (count && sites[count - 1].adds_to_residual)
        run->pass.tape.unread = *sites[count - 1].weight;
    p->in.residual = p->residuals ? p->residuals[index] : NULL;
}
