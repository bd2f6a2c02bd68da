/* Latent attention's matrices, one a head: into the latent's space before the softmax, and out of it after.
 */
#include "backend/cpu/pass.h"

#include <string.h>

/* Where the heads of a batch lie. */
typedef struct head_rows {
    float *values;
    int width, step; /* between rows, and between a row's heads */
} head_rows;

static void multiply_heads(const pass *p, int part, head_rows in, head_rows out) {
    cpu_backend *self = p->self;
    const tap *watcher = p->work->tap;
    const int heads = p->op->attention.heads;
    for (int i = 0; watcher && watcher->see_expert && i < p->rows * heads; i++)
        watcher->see_expert(watcher->context, p->step->stored[part], i % heads,
                            in.values + (size_t)(i / heads) * in.width + i % heads * in.step);
    self->by_head = (row_plan){
        .strips = self->by_head.strips, .head_rows = p->rows, .in_step = in.step, .out_step = out.step};
    for (int head = 0; head < heads; head++)
        row_plan_add(&self->by_head, p->rows, head);
    operand_begin(&self->input, &self->by_head, &p->step->parts[part], 1);
    operand_fill(&self->cpu, &self->input, in.values, in.width, NULL, NULL);
    matmul_run(&self->cpu, &self->input, &p->step->parts[part], 1, out.values, out.width, false);
}

static int query_size(const attention_op *spec) {
    return (int)spec->latent.key_up->dims[0] + spec->head_size - spec->latent.rank;
}

/* Adds the end of each query, which passes through no matrix, and caches the key. */
static void complete_row(const pass *p, size_t row) {
    const attention_op *spec = &p->op->attention;
    const cpu_backend *self = p->self;
    const head_layout *layout = &p->step->cache.layout;
    const int rank = spec->latent.rank, rotated = spec->head_size - rank;
    const float *in = self->slots[p->op->in] + row * p->op->in_width;
    float *out = self->latent_queries + row * spec->heads * spec->head_size;
    for (int head = 0; head < spec->heads; head++, out += spec->head_size) {
        in += query_size(spec);
        memcpy(out + rank, in - rotated, rotated * sizeof *out);
    }
    in += spec->indexer.heads * spec->indexer.head_size;
    float *key = self->latent_results + row * layout->padded; /* that space is still free */
    self->cpu.tier->normalize(in, key, rank, &spec->key_norm);
    for (int i = rank; i < layout->padded; i++)
        key[i] = i < spec->head_size ? in[i] : 0;
    rope_rotate(pass_rope_table(p, row), spec->rope->pairs, spec->rope->halves, key + rank);
    cache_store_latent(layout, self->cpu.tier, pass_cached(p, row, self->positions[row]),
                       self->positions[row] % PAGE_TOKENS, key);
}

void pass_absorb_queries(const pass *p) {
    const attention_op *spec = &p->op->attention;
    multiply_heads(p, 0, (head_rows){p->self->slots[p->op->in], p->op->in_width, query_size(spec)},
                   (head_rows){p->self->latent_queries, spec->heads * spec->head_size, spec->head_size});
    pass_each_row(p, complete_row);
}

void pass_expand_latents(const pass *p) {
    const op *o = p->op;
    const int heads = o->attention.heads, size = o->attention.head_size;
    multiply_heads(p, 1, (head_rows){p->self->latent_results, heads * size, size},
                   (head_rows){p->self->slots[o->out], o->out_width, o->out_width / heads});
}
