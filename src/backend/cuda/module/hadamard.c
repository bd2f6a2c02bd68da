/* Hadamard-rotated weights: rotates their products' inputs, and restores rows of the embedding. */
#include "backend/cuda/module/pass.h"

static rotation load_rotation(cuda_backend *self, const tensor *t) {
    const hadamard *how = t->hadamard;
    rotation loaded = {.block = how->block, .width = (int)t->dims[0]};
    loaded.signs = load_floats(self, how->signs, loaded.width);
    loaded.order = upload_bytes(self, how->order, t->dims[0] * sizeof *how->order);
    return loaded;
}

static bool is_rotated(const projection *weights, int part) {
    return weights->sources[part] && weights->sources[part]->hadamard;
}

void load_rotations(cuda_backend *self) {
    int widest = 0; /* in f16 */
    for (step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        const op *o = s->source;
        if (o->kind == OP_EMBED && !o->embed.ngrams && o->embed.tokens->hadamard) {
            s->table_rotation = load_rotation(self, o->embed.tokens);
            widest = MAX(widest, 2 * s->table_rotation.width);
        }
        /* Like the CPU, it takes a product's rotated parts to be rotated alike. */
        for (projection *p = s->projections; p < s->projections + STEP_PROJECTIONS; p++) {
            for (int i = 0; i < p->work.part_count && !p->rotation.block; i++)
                if (is_rotated(p, i))
                    p->rotation = load_rotation(self, p->sources[i]);
            widest = MAX(widest, p->rotation.width);
        }
    }
    self->rotated = operand_buffer(self, widest);
}

const half_bits *rotate_operand(cuda_backend *self, const projection *weights, const half_bits *operand,
                                int rows) {
    if (!weights->rotation.block)
        return operand;
    launch_rotate(&self->device, &weights->rotation, operand, rows, self->rotated);
    return self->rotated;
}

/* The parts that are rotated, or those that are not. */
static projection parts_of(const projection *weights, bool rotated) {
    projection some = *weights;
    some.rotation = (rotation){0};
    some.work.part_count = 0;
    for (int i = 0; i < weights->work.part_count; i++) {
        if (is_rotated(weights, i) != rotated)
            continue;
        some.sources[some.work.part_count] = weights->sources[i];
        some.work.parts[some.work.part_count++] = weights->work.parts[i];
    }
    some.may_unpack = some.may_unpack && some.work.part_count == weights->work.part_count;
    return some;
}

void project_rotated(pass *p, const projection *weights, product_input input, void *out) {
    projection rotated = parts_of(weights, true), plain = parts_of(weights, false);
    if (plain.work.part_count)
        project(p, &plain, input, out);
    else if (input.before.in)
        launch_norm(&p->self->device, &input.before, p->rows);
    project(p, &rotated, (product_input){.operand = rotate_operand(p->self, weights, input.operand, p->rows)},
            out);
}

/* The other tables and the input embeddings are not rotated, so they come first, with the tokens times 0. */
void embed_rotated(const pass *p, const step *s, embedding tables) {
    const gpu *on = &p->self->device;
    const op *o = s->source;
    float *stored = p->self->rotated, *out = p->values[o->out];
    launch_embed(on, &(embedding){.tokens = tables.tokens, .scale = tables.scale}, p->tables.rows, p->rows,
                 s->table_rotation.width, stored);
    tables.scale = 0;
    launch_embed(on, &tables, p->tables.rows, p->rows, o->out_width, out);
    launch_add_restored(on, &s->table_rotation, stored, p->tables.rows, p->rows, tables.input_embeds.values,
                        o->out_width, out);
}
