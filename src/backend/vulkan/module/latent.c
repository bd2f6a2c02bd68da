/* Latent attention's matrices. Each head is an expert that every row is routed to. */
#include "backend/vulkan/module/state.h"

void load_latent(vulkan_backend *self, step *s) {
    const attention_op *spec = &s->source->attention;
    const tensor *sources[] = {spec->latent.key_up, spec->latent.value_up};
    for (s->matrices.count = 0; s->matrices.count < (int)COUNT_OF(sources); s->matrices.count++) {
        matrix *m = &s->matrices.parts[s->matrices.count];
        *m = describe_matrix(self, (linear){sources[s->matrices.count], NULL}, 0, 1);
        load_weights(self, m);
    }
    s->heads.query_stride = s->matrices.parts[0].inputs + spec->head_size - spec->latent.rank;
}

row_source absorb_queries(pass *p, const step *s) {
    const vulkan_backend *self = p->self;
    const matrix *key_up = &s->matrices.parts[0];
    int heads = s->heads.heads;
    latent_job job = {p->values[s->source->in], self->hidden,          self->routes,
                      s->heads.qkv_stride,      s->heads.query_stride, key_up->inputs};
    DISPATCH(p->queue, (kernel){.code = SHADER_LATENT}, ((grid){heads, p->rows, 1}), job);
    row_source rows = list_routes(p, heads, heads);
    project(p, key_up, rows, self->hidden, self->expert_results);
    return rows;
}

void expand_latents(pass *p, const step *s, row_source rows) {
    const vulkan_backend *self = p->self;
    const op *o = s->source;
    project(p, &s->matrices.parts[1], rows, self->hidden, self->expert_results);
    run_norm_job(p, (norm_job){self->expert_results, .operand = self->operands[o->out], .width = o->out_width,
                               .groups = 1});
}
