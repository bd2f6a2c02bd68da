/* Loads the matrices of matmuls and FFNs. */
#include "backend/cuda/module/state.h"

static void add_part(projection *p, const tensor *source, packed_matrix matrix) {
    matrix.column = p->outputs;
    p->sources[p->work.part_count] = source;
    p->work.parts[p->work.part_count++] = matrix;
    p->outputs += matrix.outputs;
    p->work.out_stride = p->outputs;
}

projection load_projection(cuda_backend *self, const linear *parts, int count, uint8_t *staging) {
    projection p = {.work = {.scale = 1, .end = END_STORE}, .may_unpack = !self->exact};
    for (int i = 0; i < count; i++) {
        bool repeats = i && parts[i].weight == parts[i - 1].weight && parts[i].bias == parts[i - 1].bias;
        add_part(&p, parts[i].weight,
                 repeats ? p.work.parts[i - 1] : upload_matrix(self, &parts[i], 0, 1, staging));
    }
    return p;
}

void load_matmul(cuda_backend *self, step *s, uint8_t *staging) {
    const op *o = s->source;
    projection *p = &s->projections[PROJECT_IN];
    *p = load_projection(self, o->matmul.parts, o->matmul.part_count, staging);
    p->work.end = o->add ? END_ADD : END_STORE;
    /* The output matrix is much the largest, and sees few rows. */
    p->may_unpack = p->may_unpack && o->out != SLOT_LOGITS;
}

void load_ffn(cuda_backend *self, step *s, const ffn_op *ffn, uint8_t *staging) {
    projection *in = &s->projections[PROJECT_IN], *out = &s->projections[PROJECT_OUT];
    const linear parts[] = {ffn->gate, ffn->up};
    int pieces = ffn->gate.weight == ffn->up.weight ? 2 : 1;
    *in = (projection){.work = {.scale = 1, .end = END_ACTIVATE, .function = ffn->function}};
    for (int i = ffn->gate.weight ? 0 : 1; i < 2; i++)
        add_part(in, parts[i].weight, upload_matrix(self, &parts[i], i % pieces, pieces, staging));
    in->work.out_stride = operand_stride(in->work.parts[0].outputs);
    in->may_unpack = !self->exact && in->work.parts[0].outputs % 8 == 0;
    *out = load_projection(self, &ffn->down, 1, staging);
    out->work.scale = HIDDEN_SCALE;
    out->work.end = s->source->add && !ffn->share ? END_ADD : END_STORE;
    if (!ffn->share)
        return;
    size_t width = (size_t)s->source->in_width;
    tensor share = {.type = TYPE_F32, .dims = {width, 1, 1, 1}, .data = ffn->share};
    s->projections[PROJECT_SCORES] = (projection){.work = {.scale = 1, .end = END_STORE}};
    add_part(&s->projections[PROJECT_SCORES], NULL,
             upload_matrix(self, &(linear){&share, NULL}, 0, 1, staging));
}

void load_staging_buffer(cuda_backend *self) {
    int width = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        int copies = s->source->kind == OP_EXPERTS  ? s->source->experts.used
                     : s->source->kind == OP_MATMUL ? MAX(s->source->matmul.groups, 1)
                                                    : 1;
        for (const projection *p = s->projections; p < s->projections + STEP_PROJECTIONS; p++)
            width = MAX(width, copies * operand_stride(p->work.parts[0].inputs));
    }
    size_t values = SCRATCH_LEAD + (size_t)self->base.max_rows * width;
    half_bits *room = self->device.has_warpgroups ? device_buffer(self, values * sizeof *room) : NULL;
    self->staged = room ? room + SCRATCH_LEAD : NULL;
}

bool is_adapted_or_rotated(const step *s, const batch_shape *shape) {
    for (const projection *p = s->projections; p < s->projections + STEP_PROJECTIONS; p++)
        if ((shape->adapted && p->lora.ranks) || p->rotation.block)
            return true;
    return false;
}
