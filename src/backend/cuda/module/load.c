/* Puts a program's weights and work buffers on the device, or only counts their bytes. */
#include "backend/cuda/module/state.h"

#define STAGING_BYTES ((size_t)64 << 20)

_Static_assert((int)PAGE_KEYS == PAGE_TOKENS && (int)PRODUCT_MAX_PARTS == MATMUL_MAX_PARTS,
               "kernels.h is out of date");

/* Norms and attention write f16 operands, which only matmuls read; all other slots hold f32. */
static bool slots_fit(const op *o) {
    bool reads_operand = o->in == SLOT_NORMED || o->in == SLOT_MIXED;
    switch (o->kind) {
    case OP_EMBED:
    case OP_PICK:
        return o->out == SLOT_STREAM;
    case OP_NORM:
        return o->in == SLOT_STREAM && o->out == SLOT_NORMED;
    case OP_ATTENTION:
        return o->in == SLOT_QKV && o->out == SLOT_MIXED;
    case OP_MATMUL:
    case OP_FFN:
        return reads_operand && o->out != SLOT_NORMED && o->out != SLOT_MIXED;
    }
    return false;
}

static bool check_attention(const attention_op *a, const attention_op *first, error *err) {
    if (a->head_size > MAX_HEAD_SIZE || a->head_size % 2)
        return fail(err, "the GPU kernels take even head sizes up to %d, not %d; use --device cpu",
                    MAX_HEAD_SIZE, a->head_size);
    return (a->heads == first->heads && a->kv_heads == first->kv_heads && a->head_size == first->head_size) ||
           fail(err, "the GPU kernels need the same attention heads in every layer; use --device cpu");
}

bool check_program(const program *prog, error *err) {
    if (prog->bidirectional)
        return fail(err, "the GPU kernels cannot run an encoder; use --device cpu");
    const attention_op *first = NULL;
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        int width = o->kind == OP_FFN ? (int)o->ffn.up.weight->dims[1] : prog->width;
        if (!slots_fit(o))
            return fail(err, "the GPU kernels cannot run this model's layers; use --device cpu");
        if (width % 8)
            return fail(err, "the GPU kernels take widths that are multiples of 8, not %d; use --device cpu",
                        width);
        if (o->kind != OP_ATTENTION)
            continue;
        first = first ? first : &o->attention;
        if (!check_attention(&o->attention, first, err))
            return false;
    }
    return true;
}

void *device_buffer(cuda_backend *self, size_t bytes) {
    void *memory = NULL;
    if (self->counting)
        self->work_bytes += ROUND_UP(bytes, (size_t)2 << 20);
    else if (bytes && self->status == cudaSuccess && note(self, cudaMalloc(&memory, bytes)))
        self->on_device.items[self->on_device.count++] = memory;
    return memory;
}

static void *zeroed_buffer(cuda_backend *self, size_t bytes) {
    void *memory = device_buffer(self, bytes);
    if (memory)
        note(self, cudaMemsetAsync(memory, 0, bytes, self->device.stream));
    return memory;
}

/* Pinned, so that copies are asynchronous and kernels can write it. */
static void *host_buffer(cuda_backend *self, size_t bytes) {
    void *memory = NULL;
    if (!self->counting && bytes && self->status == cudaSuccess && note(self, cudaMallocHost(&memory, bytes)))
        self->on_host.items[self->on_host.count++] = memory;
    return memory;
}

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

/* A row has at most 2^18 values, so the staging buffer holds at least one band of tiles. */
static packed_matrix load_matrix(cuda_backend *self, const linear *part, uint8_t *staging) {
    const tensor *t = part->weight;
    packed_matrix matrix = {.inputs = (int)t->dims[0], .outputs = (int)t->dims[1]};
    choose_layout(&matrix, t->type);
    size_t band_bytes = (size_t)CEIL_DIV(matrix.inputs, TILE_INPUTS) * matrix.tile_bytes;
    uint8_t *tiles = weight_room(self, CEIL_DIV(matrix.outputs, TILE_OUTPUTS) * band_bytes);
    matrix.tiles = tiles;
    matrix.bias = load_floats(self, part->bias, matrix.outputs);
    stored_matrix staged = {staging, t->type, type_row_bytes(t->type, t->dims[0])};
    int most_rows = (int)(STAGING_BYTES / staged.row_bytes / TILE_OUTPUTS * TILE_OUTPUTS);
    for (int row = 0; staging && row < matrix.outputs; row += most_rows) {
        int rows = MIN(most_rows, matrix.outputs - row);
        device_copy(self, staging, (const uint8_t *)t->data + row * staged.row_bytes,
                    rows * staged.row_bytes);
        launch_pack(&self->device, &matrix, staged, rows, tiles + row / TILE_OUTPUTS * band_bytes);
    }
    return matrix;
}

static size_t unpacked_size(const projection *p) {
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
        /* The output matrix is much the largest, and sees few rows. */
        .may_unpack = !self->exact && o->out != SLOT_LOGITS,
    };
    for (int i = 0; i < count; i++) {
        p.work.parts[i] = load_matrix(self, &parts[i], staging);
        p.outputs += p.work.parts[i].outputs;
    }
    self->unpacked_bytes += unpacked_size(&p);
    return p;
}

static void load_ffn(cuda_backend *self, step *s, uint8_t *staging) {
    const ffn_op *ffn = &s->source->ffn;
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
        load_ffn(self, s, staging);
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
        self->steps[i].source = &self->prog->ops[i];
        load_step(self, &self->steps[i], staging);
    }
    if (staging) {
        note(self, cudaStreamSynchronize(self->device.stream));
        cudaFree(staging);
    }
}

static int projection_count(const step *s) {
    return s->source->kind == OP_FFN ? 2 : s->source->kind == OP_MATMUL;
}

/* Padding is multiplied by zero, so it must start finite. */
static half_bits *operand_buffer(cuda_backend *self, int width) {
    return zeroed_buffer(self, (size_t)self->base.max_rows * operand_stride(width) * sizeof(half_bits));
}

static void load_projection_buffers(cuda_backend *self) {
    size_t unpacked = 0;
    int hidden = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        for (int i = 0; i < projection_count(s); i++)
            unpacked = MAX(unpacked, unpacked_size(&s->projections[i]));
        if (s->source->kind == OP_FFN)
            hidden = MAX(hidden, s->projections[1].work.parts[0].inputs);
    }
    self->hidden = operand_buffer(self, hidden);
    self->unpacked = device_buffer(self, unpacked);
    self->gate_and_up =
        device_buffer(self, unpacked ? (size_t)self->base.max_rows * 2 * hidden * sizeof(half_bits) : 0);
}

static void load_attention_buffers(cuda_backend *self) {
    size_t rows = (size_t)self->base.max_rows, heads = (size_t)self->heads->heads;
    size_t splits = self->exact ? rows * EXACT_SPLITS : (size_t)self->device.processors * 2;
    self->queries =
        device_buffer(self, rows * heads * padded_head_size(self->heads->head_size) * sizeof(half_bits));
    self->partials =
        device_buffer(self, splits * heads * partial_size(self->heads->head_size) * sizeof(float));
    self->arrivals = zeroed_buffer(self, rows * heads * sizeof(int32_t));
}

void load_work_buffers(cuda_backend *self) {
    const program *prog = self->prog;
    size_t rows = (size_t)self->base.max_rows, outputs = prog->has_head ? (size_t)self->base.max_outputs : 0;
    size_t row_bytes = (size_t)prog->width * sizeof(float),
           logit_bytes = outputs * prog->vocabulary * sizeof(float);
    self->stream = device_buffer(self, rows * row_bytes);
    self->picked = device_buffer(self, outputs * row_bytes);
    self->final_norm = device_buffer(self, outputs * row_bytes);
    self->qkv = device_buffer(self, rows * prog->slot_widths[SLOT_QKV] * sizeof(float));
    self->logits = device_buffer(self, logit_bytes);
    self->normed = operand_buffer(self, prog->slot_widths[SLOT_NORMED]);
    self->mixed = operand_buffer(self, prog->slot_widths[SLOT_MIXED]);
    load_projection_buffers(self);
    if (self->heads)
        load_attention_buffers(self);
    self->table_capacity = tables_capacity(self);
    self->tables = device_buffer(self, self->table_capacity);
    self->host_tables = host_buffer(self, self->table_capacity);
    self->host_logits = host_buffer(self, logit_bytes);
    self->host_drawn = host_buffer(self, outputs * sizeof(int32_t));
    self->host_rows = host_buffer(self, (prog->has_head ? outputs : rows) * row_bytes);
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
