/* The steps of matmuls whose rows are several runs, each a product of its own. */
#include <stdlib.h>

#include "backend/cuda/module/pass.h"

static void tap_groups(const pass *p, const step *s, const product *work) {
    const tap *watcher = p->tap;
    int groups = s->source->matmul.groups;
    float *runs = download_operand(p->self, work->operand, work->rows, work);
    for (int i = 0; runs && i < work->rows; i++)
        watcher->see_expert(watcher->context, s->source->matmul.parts[0].weight, i % groups,
                            runs + (size_t)i * work->parts[0].inputs);
    free(runs);
}

/* Each group's matrix is an expert that every row uses. */
static void multiply_own(pass *p, const step *s, product work) {
    cuda_backend *self = p->self;
    const op *o = s->source;
    work.routed = self->by_group;
    work.routed.rows = p->rows;
    work.routed.experts = work.routed.used = o->matmul.groups;
    work.routed.group_rows = work.scratch ? WGMMA_ROWS : p->rows <= 8 ? 8 : p->rows <= 32 ? 32 : 64;
    work.out = self->group_results;
    if (p->listed_rows != p->rows || p->listed_groups != o->matmul.groups)
        launch_list_groups(&self->device, &work.routed);
    p->listed_rows = p->rows;
    p->listed_groups = o->matmul.groups;
    if (p->tap && p->tap->see_expert)
        tap_groups(p, s, &work);
    multiply_packed(&self->device, &work);
    launch_ungroup(&self->device, &work.routed, self->group_results, o->out_width,
                   s->read_as_values || !s->read_as_operand ? p->values[o->out] : NULL,
                   s->read_as_operand ? self->operands[o->out] : NULL);
}

void run_grouped(pass *p, const step *s) {
    const op *o = s->source;
    product work = s->projections[PROJECT_IN].work;
    work.rows = p->rows * o->matmul.groups;
    work.operand = p->self->operands[o->in];
    /* An operand is there only from attention or a norm, which give each run its own row. */
    if (!p->has_operand[o->in])
        launch_round(&p->self->device, p->values[o->in], work.rows, work.parts[0].inputs,
                     p->self->operands[o->in]);
    if (p->self->device.has_warpgroups && p->rows > BANDED_ROWS)
        choose_wgmma(p, &work);
    if (work.gathers) {
        multiply_own(p, s, work);
    } else {
        work.out = p->values[o->out];
        multiply_packed(&p->self->device, &work);
    }
    p->has_operand[o->out] = work.gathers && s->read_as_operand;
}
