/* Puts a program's weights on the device, or only counts their bytes. */
#include "backend/cuda/module/state.h"

#define STAGING_BYTES ((size_t)64 << 20)

static uint8_t *weight_room(cuda_backend *self, size_t bytes) {
    size_t at = self->base.weight_bytes;
    self->base.weight_bytes += ROUND_UP(bytes, 256);
    return self->counting ? NULL : self->weights + at;
}

static const void *load_bytes(cuda_backend *self, const void *data, size_t bytes) {
    uint8_t *room = data ? weight_room(self, bytes) : NULL;
    if (room)
        device_copy(self, room, data, bytes);
    return room;
}

static const float *load_floats(cuda_backend *self, const float *values, int count) {
    return load_bytes(self, values, (size_t)count * sizeof *values);
}

static norm_weights load_norm(cuda_backend *self, const norm *n, int width) {
    const float *weight = load_floats(self, n->weight, width);
    return (norm_weights){weight, load_floats(self, n->bias, width), n->epsilon, n->centered};
}

static stored_matrix load_stored(cuda_backend *self, const tensor *t) {
    if (!t)
        return (stored_matrix){0};
    return (stored_matrix){load_bytes(self, t->data, t->size), t->type, type_row_bytes(t->type, t->dims[0])};
}

static size_t packed_size(const packed_matrix *matrix, int rows) {
    return (size_t)CEIL_DIV(rows, TILE_OUTPUTS) * CEIL_DIV(matrix->inputs, TILE_INPUTS) * matrix->tile_bytes;
}

/* A row has at most 2^18 values, so the staging buffer holds at least one band of tiles. */
static void pack_rows(cuda_backend *self, const packed_matrix *matrix, stored_matrix staged,
                      const uint8_t *from, uint8_t *tiles) {
    int most_rows = (int)(STAGING_BYTES / staged.row_bytes / TILE_OUTPUTS * TILE_OUTPUTS);
    for (int row = 0; row < matrix->outputs; row += most_rows) {
        int rows = MIN(most_rows, matrix->outputs - row);
        device_copy(self, (void *)staged.data, from + row * staged.row_bytes, rows * staged.row_bytes);
        launch_pack(&self->device, matrix, staged, rows, tiles + packed_size(matrix, row));
    }
}

static packed_matrix load_matrix(cuda_backend *self, const linear *part, uint8_t *staging) {
    const tensor *t = part->weight;
    packed_matrix matrix = {.inputs = (int)t->dims[0], .outputs = (int)t->dims[1]};
    choose_layout(&matrix, t->type);
    size_t experts = t->dims[2], each = packed_size(&matrix, matrix.outputs);
    uint8_t *tiles = weight_room(self, experts * each);
    matrix.tiles = tiles;
    matrix.bias = load_floats(self, part->bias, matrix.outputs);
    stored_matrix staged = {staging, t->type, type_row_bytes(t->type, t->dims[0])};
    for (size_t i = 0; staging && i < experts; i++)
        pack_rows(self, &matrix, staged, (const uint8_t *)t->data + i * (t->size / experts),
                  tiles + i * each);
    return matrix;
}

size_t unpacked_size(const projection *p) {
    return p->may_unpack ? (size_t)p->outputs * operand_stride(p->work.parts[0].inputs) * sizeof(half_bits)
                         : 0;
}

static projection load_projection(cuda_backend *self, const op *o, const linear *parts, int count,
                                  uint8_t *staging) {
    projection p = {
        .work = {.part_count = count,
                 .scale = 1,
                 .end = o->add ? END_ADD : END_STORE,
                 .out_stride = o->out_width},
        /* The output matrix is much the largest and sees few rows, as does each expert. */
        .may_unpack = !self->exact && o->out != SLOT_LOGITS && o->kind != OP_EXPERTS,
    };
    for (int i = 0; i < count; i++) {
        p.work.parts[i] = load_matrix(self, &parts[i], staging);
        p.outputs += p.work.parts[i].outputs;
    }
    self->unpacked_bytes += unpacked_size(&p);
    return p;
}

static void load_ffn(cuda_backend *self, step *s, const ffn_op *ffn, uint8_t *staging) {
    const linear parts[] = {ffn->gate, ffn->up};
    int count = ffn->gate.weight ? 2 : 1;
    s->projections[0] = load_projection(self, s->source, parts + 2 - count, count, staging);
    product *first = &s->projections[0].work;
    first->end = END_ACTIVATE;
    first->gelu = ffn->function == ACTIVATION_GELU_TANH;
    first->out_stride = operand_stride(first->parts[0].outputs);
    s->projections[1] = load_projection(self, s->source, &ffn->down, 1, staging);
    s->projections[1].work.scale = HIDDEN_SCALE;
}

static void load_experts(cuda_backend *self, step *s, uint8_t *staging) {
    const experts_op *e = &s->source->experts;
    load_ffn(self, s, &(ffn_op){{e->gate, NULL}, {e->up, NULL}, {e->down, NULL}, e->function}, staging);
    s->projections[2] = load_projection(self, s->source, &(linear){e->router, NULL}, 1, staging);
    s->projections[0].work.gathers = true;
    s->projections[1].work.end = s->projections[2].work.end = END_STORE;
    s->projections[2].work.out_stride = s->projections[2].outputs;
}

/* Returns where each batch's turns will be. */
static const float *load_rope(cuda_backend *self, const rope *turn) {
    for (int i = 0; i < self->rope_count; i++)
        if (self->ropes[i].source == turn)
            return self->ropes[i].turns;
    if (self->rope_count == MAX_ROPES) {
        note(self, cudaErrorNotSupported);
        return NULL;
    }
    self->ropes[self->rope_count] = (device_rope){
        .source = turn,
        .frequencies = load_floats(self, turn->frequencies, turn->pairs),
        .turns = device_buffer(self, (size_t)self->base.max_rows * turn->pairs * 2 * sizeof(float)),
    };
    return self->ropes[self->rope_count++].turns;
}

static void load_attention(cuda_backend *self, step *s) {
    const attention_op *a = self->heads = &s->source->attention;
    s->attend = (attention){
        .heads = a->heads,
        .kv_heads = a->kv_heads,
        .head_size = a->head_size,
        .scale = a->scale,
        .window = a->window,
        .query_norm = load_norm(self, &a->query_norm, a->head_size),
        .key_norm = load_norm(self, &a->key_norm, a->head_size),
        .cache = self->counting ? NULL : self->cache + self->base.page_bytes,
        .quantized = self->quantized_cache,
    };
    self->base.page_bytes += (size_t)a->kv_heads * cached_head_bytes(a->head_size, self->quantized_cache);
    if (a->turn && a->turn->pairs) {
        s->attend.turned_pairs = a->turn->pairs;
        s->attend.turns_halves = a->turn->halves;
        s->attend.turns = load_rope(self, a->turn);
    }
}

static void load_step(cuda_backend *self, step *s, uint8_t *staging) {
    const op *o = s->source;
    switch (o->kind) {
    case OP_EMBED:
        s->tokens = load_stored(self, o->embed.tokens);
        s->positions = load_stored(self, o->embed.positions);
        break;
    case OP_NORM:
        s->norm = load_norm(self, &o->norm, o->in_width);
        break;
    case OP_MATMUL:
        s->projections[0] = load_projection(self, o, o->matmul.parts, o->matmul.part_count, staging);
        break;
    case OP_FFN:
        load_ffn(self, s, &o->ffn, staging);
        break;
    case OP_EXPERTS:
        load_experts(self, s, staging);
        break;
    case OP_ATTENTION:
        load_attention(self, s);
        break;
    case OP_PICK:
        break;
    }
}

void load_steps(cuda_backend *self) {
    self->base.weight_bytes = self->base.page_bytes = self->unpacked_bytes = 0;
    self->rope_count = 0;
    void *staging = NULL;
    if (!self->counting && !note(self, cudaMalloc(&staging, STAGING_BYTES)))
        return;
    for (int i = 0; i < self->prog->op_count; i++) {
        const op *o = &self->prog->ops[i];
        bool feeds_experts = i + 1 < self->prog->op_count && o[1].kind == OP_EXPERTS;
        self->steps[i] =
            (step){.source = o, .on_cpu = self->cpu_moe && (o->kind == OP_EXPERTS || feeds_experts)};
        if (!self->steps[i].on_cpu)
            load_step(self, &self->steps[i], staging);
    }
    if (staging) {
        note(self, cudaStreamSynchronize(self->device.stream));
        cudaFree(staging);
    }
}

int projection_count(const step *s) {
    op_kind kind = s->source->kind;
    return s->on_cpu ? 0 : kind == OP_EXPERTS ? 3 : kind == OP_FFN ? 2 : kind == OP_MATMUL;
}

void load_unpacked(cuda_backend *self) {
    half_bits *room = device_buffer(self, self->unpacked_bytes);
    for (step *s = self->steps; room && s < self->steps + self->prog->op_count; s++) {
        for (projection *p = s->projections; p < s->projections + projection_count(s); p++) {
            if (!p->may_unpack)
                continue;
            unpack_projection(self, p, room);
            p->unpacked = room;
            room += unpacked_size(p) / sizeof *room;
        }
    }
}
