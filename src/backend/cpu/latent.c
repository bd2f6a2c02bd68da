/* Latent attention's matrices, one a head: into the latent's space before the softmax, and out of it after.
 */
#include "backend/cpu/pass.h"

#include <string.h>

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
    pass_multiply_heads(p, 0, spec->heads,
                        (head_rows){p->self->slots[p->op->in], p->op->in_width, query_size(spec)},
                        (head_rows){p->self->latent_queries, spec->heads * spec->head_size, spec->head_size});
    pass_each_row(p, complete_row);
}

void pass_expand_latents(const pass *p) {
    const op *o = p->op;
    const int heads = o->attention.heads, size = o->attention.head_size;
    pass_multiply_heads(p, 1, heads, (head_rows){p->self->latent_results, heads * size, size},
                        (head_rows){p->self->slots[o->out], o->out_width, o->out_width / heads});
}
