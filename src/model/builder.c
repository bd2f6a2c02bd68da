#include "model/builder.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/model.h"
#include "model/rope.h"
#include "model/words.h"
#include "quant/quant.h"

/* model_open() has checked every tensor, so only memory can run out; that is noted and reported once. */
struct builder {
    model *model;
    const model_shape *shape;
    bool headless;
    int layer; /* -1 outside the layers */
    const rope *turn;
    ARRAY(op) ops;
    bool failed;
};

static const tensor *find(const builder *b, const char *name, const char *suffix) {
    char full[2 * WORD_SIZE];
    if (b->layer < 0)
        snprintf(full, sizeof full, "%s.%s", name, suffix);
    else
        snprintf(full, sizeof full, "blk.%d.%s.%s", b->layer, name, suffix);
    return gguf_find_tensor(b->model->file, full);
}

static void *allocate(builder *b, size_t count, size_t size) {
    void *memory = arena_alloc(&b->model->mem, count, size);
    b->failed = b->failed || !memory;
    return memory;
}

static const float *find_values(builder *b, const char *name, const char *suffix) {
    const tensor *t = find(b, name, suffix);
    float *values = t ? allocate(b, t->dims[0] * t->dims[1], sizeof *values) : NULL;
    if (values)
        quant_decode(t->type, t->data, values, t->dims[0] * t->dims[1]);
    return values;
}

static linear find_linear(builder *b, const char *name) {
    return (linear){find(b, name, "weight"), find_values(b, name, "bias")};
}

static norm find_norm(builder *b, const char *name) {
    return (norm){find_values(b, name, "weight"), find_values(b, name, "bias"), b->shape->epsilon,
                  b->shape->family->centered_norms, 0};
}

static void emit(builder *b, op next) {
    b->failed = !array_push(&b->ops, next) || b->failed;
}

static op on_stream(const builder *b, op_kind kind, slot in, slot out) {
    return (op){
        .kind = kind, .in = in, .out = out, .in_width = b->shape->width, .out_width = b->shape->width};
}

static slot normed_slot(const builder *b) {
    return b->shape->family->encoder ? SLOT_STREAM : SLOT_NORMED;
}

void emit_norm(builder *b, const char *name) {
    op next = on_stream(b, OP_NORM, SLOT_STREAM, normed_slot(b));
    next.norm = find_norm(b, name);
    emit(b, next);
}

static void emit_matmul(builder *b, const char *names, slot in, slot out) {
    op next = {.kind = OP_MATMUL, .in = in, .out = out, .add = out == SLOT_STREAM, .matmul.part_count = 0};
    for (char name[WORD_SIZE]; next_word(&names, name);) {
        linear part = find_linear(b, name);
        next.matmul.parts[next.matmul.part_count++] = part;
        next.in_width = (int)part.weight->dims[0];
        next.out_width += (int)part.weight->dims[1];
    }
    emit(b, next);
}

void emit_attention(builder *b, const char *projections, const char *output) {
    const model_shape *s = b->shape;
    emit_matmul(b, projections, normed_slot(b), SLOT_QKV);
    emit(b, (op){.kind = OP_ATTENTION,
                 .in = SLOT_QKV,
                 .out = SLOT_MIXED,
                 .in_width = (s->heads + 2 * s->kv_heads) * s->head_size,
                 .out_width = s->heads * s->head_size,
                 .attention = {
                     .heads = s->heads,
                     .kv_heads = s->kv_heads,
                     .head_size = s->head_size,
                     .scale = 1 / sqrtf((float)s->head_size),
                     .window = s->windowed[b->layer] ? s->window : 0,
                     .query_norm = find_norm(b, "attn_q_norm"),
                     .key_norm = find_norm(b, "attn_k_norm"),
                     .turn = b->turn,
                 }});
    emit_matmul(b, output, SLOT_MIXED, SLOT_STREAM);
    if (b->layer == s->layers - 1 && !b->headless)
        emit(b, on_stream(b, OP_PICK, SLOT_STREAM, SLOT_STREAM));
}

void emit_ffn(builder *b, activation function) {
    const tensor *router = find(b, "ffn_gate_inp", "weight");
    op next = on_stream(b, router ? OP_EXPERTS : OP_FFN, normed_slot(b), SLOT_STREAM);
    next.add = true;
    if (router)
        next.experts = (experts_op){
            .router = router,
            .gate = find(b, "ffn_gate_exps", "weight"),
            .up = find(b, "ffn_up_exps", "weight"),
            .down = find(b, "ffn_down_exps", "weight"),
            .used = b->shape->experts_used,
            .among_used = b->shape->shares_among_used,
            .function = function,
        };
    else
        next.ffn = (ffn_op){find_linear(b, "ffn_gate"), find_linear(b, "ffn_up"), find_linear(b, "ffn_down"),
                            function, NULL};
    emit(b, next);
}

static const rope *make_rope(builder *b) {
    const rope_settings *settings = &b->shape->rope;
    rope *turn = allocate(b, 1, sizeof *turn);
    float *frequencies = allocate(b, (size_t)settings->dims / 2, sizeof *frequencies);
    if (!turn || !frequencies)
        return NULL;
    rope_frequencies(settings, find_values(b, "rope_freqs", "weight"), frequencies);
    *turn = (rope){settings->dims / 2, b->shape->family->rope_halves, frequencies, settings->attention_factor,
                   NULL};
    return turn;
}

static void emit_layers(builder *b, int first, int end) {
    const model_shape *s = b->shape;
    b->turn = s->family->uses_rope ? make_rope(b) : NULL;
    if (first == 0) {
        op next = on_stream(b, OP_EMBED, SLOT_STREAM, SLOT_STREAM);
        next.embed = (embed_op){find(b, "token_embd", "weight"), find(b, "position_embd", "weight"),
                                find(b, "token_types", "weight"), 0};
        emit(b, next);
        if (s->family->encoder)
            emit_norm(b, "token_embd_norm");
    }
    for (b->layer = first; b->layer < end; b->layer++)
        s->family->emit_layer(b);
    b->layer = -1;
    if (end == s->layers && !b->headless) {
        emit_norm(b, "output_norm");
        emit_matmul(b, s->tied ? "token_embd" : "output", SLOT_NORMED, SLOT_LOGITS);
    }
}

const program *model_program(model *m, int first, int end, error *err) {
    return model_build(m, &(program_options){.first = first, .end = end}, err);
}

const program *model_build(model *m, const program_options *options, error *err) {
    int first = options->first, end = options->end;
    bool headless = options->headless || m->headless;
    if (!headless && !model_check_generates(m, err))
        return NULL;
    builder b = {.model = m, .shape = &m->shape, .headless = headless, .layer = -1};
    emit_layers(&b, first, end);
    program *prog = allocate(&b, 1, sizeof *prog);
    op *ops = allocate(&b, b.ops.count, sizeof *ops);
    if (prog && ops && !b.failed) {
        *prog = (program){
            .ops = ops,
            .op_count = (int)b.ops.count,
            .width = m->shape.width,
            .vocabulary = m->shape.vocabulary,
            .has_embedding = first == 0,
            .has_head = end == m->shape.layers && !headless,
            .reads_tokens = first == 0,
            .bidirectional = m->shape.family->encoder,
        };
        for (size_t i = 0; i < b.ops.count; i++) {
            ops[i] = b.ops.items[i];
            prog->slot_widths[ops[i].out] = MAX(prog->slot_widths[ops[i].out], ops[i].out_width);
        }
    }
    free(b.ops.items);
    if (b.failed)
        fail_memory(err);
    return b.failed ? NULL : prog;
}

bool model_pooler(model *m, pooler *out, error *err) {
    builder b = {.model = m, .shape = &m->shape, .layer = -1};
    *out = (pooler){
        .kind = m->shape.pooling,
        .width = m->shape.width,
        .last_norm = find_norm(&b, "output_norm"),
        .hidden = {find_values(&b, "cls", "weight"), find_values(&b, "cls", "bias")},
        .score = {find_values(&b, "cls.output", "weight"), find_values(&b, "cls.output", "bias")},
    };
    return !b.failed || fail_memory(err);
}
