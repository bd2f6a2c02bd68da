/* Whole programs: what comes before a family's layers, and after them. */
#include "model/builder_state.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "model/mixers/compressed.h"
#include "model/rope.h"
#include "model/streams.h"
#include "quant/quant.h"

static const float *make_frequencies(builder *b, const rope_settings *settings, const float *divisors) {
    float *frequencies = builder_allocate(b, (size_t)settings->dims / 2, sizeof *frequencies);
    if (frequencies)
        rope_frequencies(settings, divisors, frequencies);
    return frequencies;
}

/* With `from_file`, the file's tensors divide the frequencies. */
static const rope_spec *make_rope(builder *b, const rope_settings *settings, bool from_file) {
    const float *long_divisors = from_file ? builder_values(b, "rope_factors_long", ".weight") : NULL;
    const char *name = long_divisors ? "rope_factors_short" : "rope_freqs";
    const float *divisors = from_file ? builder_values(b, name, ".weight") : NULL;
    int pairs = settings->dims / 2;
    rope_spec *rope = builder_allocate(b, 1, sizeof *rope);
    uint8_t *axes =
        b->shape->family->rope_sections[0] ? builder_allocate(b, (size_t)pairs, sizeof *axes) : NULL;
    if (!rope)
        return NULL;
    if (axes)
        rope_axes(settings, axes);
    *rope = (rope_spec){
        .pairs = pairs,
        .halves = b->shape->family->rope_halves,
        .frequencies = make_frequencies(b, settings, divisors),
        .scale = settings->attention_factor,
        .axes = axes,
        .long_frequencies = long_divisors ? make_frequencies(b, settings, long_divisors) : NULL,
        .short_context = settings->original_context,
    };
    return rope;
}

static bool check_context(const model *m, int context, error *err) {
    int most = m->shape.rope.dynamic_after;
    return !most || (context ? context : m->shape.context) <= most ||
           fail_as(err, ERROR_USAGE,
                   "%s: has dynamic RoPE scaling, which is not supported past %d tokens; set --context to "
                   "that or less",
                   m->file->path, most);
}

static void begin(builder *b, model *m, int context) {
    const model_shape *s = &m->shape;
    *b = (builder){
        .model = m, .shape = s, .context = context ? context : s->context, .layer = -1, .pick_layer = -1};
    if (!s->family->uses_rope)
        return;
    if (s->family->mixer == &compressed_mixer) {
        rope_settings scaled = compressed_rope(s, true), plain = compressed_rope(s, false);
        b->ropes[LAYER_ROPE_MAIN] = make_rope(b, &scaled, true);
        b->ropes[LAYER_ROPE_LOCAL] = make_rope(b, &plain, false);
        return;
    }
    b->ropes[LAYER_ROPE_MAIN] = make_rope(b, &s->rope, true);
    if (s->family->windows == WINDOWS_PERIODIC)
        b->ropes[LAYER_ROPE_LOCAL] = make_rope(b, &s->local_rope, false);
}

static void emit_embedding(builder *b, slot out) {
    const model_shape *s = b->shape;
    /* builder_norm() says why the residual's scale divides it. */
    float scale =
        s->family->scaled_embedding ? sqrtf((float)s->width) : s->embedding_scale / s->residual_scale;
    op next = builder_op(b, OP_EMBED, out, out);
    next.in_width = next.out_width = shape_residual_width(s);
    next.embed = (embed_op){
        .tokens = builder_tensor(b, "token_embd", ".weight"),
        .positions = builder_tensor(b, "position_embd", ".weight"),
        .types = builder_tensor(b, "token_types", ".weight"),
        .scale = scale == 1 ? 0 : scale,
    };
    builder_emit(b, next);
    if (s->family->normed_embedding) {
        op normed = builder_op(b, OP_NORM, out, out);
        normed.norm = builder_weightless_norm(b, s->width);
        builder_emit(b, normed);
    }
}

/* SLOT_SIDE = (table[token] * sqrt(side) + norm(projection(embedding) / sqrt(width))) / sqrt(2), with a norm
 * for each layer's part. Dividing a norm's input is the same as enlarging its epsilon. */
static void emit_side_inputs(builder *b, slot embedded) {
    const model_shape *s = b->shape;
    int width = builder_matmul(b, "per_layer_model_proj", embedded, SLOT_BRANCH);
    op next = {.kind = OP_EMBED, .in = SLOT_SIDE, .out = SLOT_SIDE, .in_width = width, .out_width = width};
    next.embed = (embed_op){.tokens = builder_tensor(b, "per_layer_token_embd", ".weight"),
                            .scale = sqrtf((float)s->side_width / 2)};
    builder_emit(b, next);
    next.kind = OP_NORM;
    next.in = SLOT_BRANCH;
    next.add = true;
    next.norm = builder_scaled_norm(b, "per_layer_proj_norm", ".weight", sqrtf(0.5f));
    next.norm.epsilon *= (float)s->width;
    next.norm.group = s->side_width;
    builder_emit(b, next);
}

static void emit_inputs(builder *b, bool is_first) {
    const model_shape *s = b->shape;
    slot embedded = is_first ? SLOT_RESIDUAL : SLOT_NORMED;
    if (is_first || s->side_width)
        emit_embedding(b, embedded);
    if (is_first && s->family->encoder)
        emit_norm(b, "token_embd_norm");
    if (s->side_width)
        emit_side_inputs(b, embedded);
}

static void emit_layers(builder *b, int first, int end) {
    for (b->layer = first; b->layer < end; b->layer++) {
        b->shape->family->emit_layer(b);
        if (b->layer < b->shape->deepstack) {
            op next = builder_op(b, OP_INJECT, SLOT_RESIDUAL, SLOT_RESIDUAL);
            next.inject.index = b->layer + 1;
            builder_emit(b, next);
        }
    }
    b->layer = -1;
}

/* Suppressed tokens, as a bias of the logits: that way it also holds in drafts and when a GPU samples. NULL
 * if there are none. */
static const float *suppression(builder *b) {
    const meta_entry *ids = meta_find_array(&b->model->file->meta, MODEL_SUPPRESSED_KEY, META_I32);
    float *bias = ids ? builder_allocate(b, (size_t)b->shape->vocabulary, sizeof *bias) : NULL;
    int64_t id;
    for (size_t i = 0; bias && meta_int_at(ids, i, &id); i++)
        if (id >= 0 && id < b->shape->vocabulary)
            bias[id] = -1e4f;
    return bias;
}

static void emit_final_norm(builder *b, const char *gates, const char *norm_name) {
    if (b->shape->streams.count)
        emit_join_streams(b, gates, norm_name);
    else
        emit_norm(b, norm_name);
}

static void emit_logits(builder *b) {
    const model_shape *s = b->shape;
    op head = builder_op(b, OP_MATMUL, SLOT_NORMED, SLOT_LOGITS);
    op cap = builder_op(b, OP_SCALE, SLOT_LOGITS, SLOT_LOGITS);
    const tensor *weight = builder_tensor(b, s->tied ? "token_embd" : "output", ".weight");
    head.matmul = (matmul_op){.parts = {{weight, suppression(b)}}, .part_count = 1};
    head.out_width = cap.in_width = cap.out_width = s->vocabulary;
    builder_emit(b, head);
    cap.scale = (scale_op){.factor = s->logit_multiplier / s->logit_divisor, .cap = s->logit_cap};
    if (s->logit_cap > 0 || cap.scale.factor != 1)
        builder_emit(b, cap);
}

static const program *finish(builder *b, program outline, error *err) {
    program *prog = builder_allocate(b, 1, sizeof *prog);
    op *ops = builder_allocate(b, b->ops.count, sizeof *ops);
    if (prog && ops && !b->failed) {
        *prog = outline;
        prog->ops = ops;
        prog->op_count = (int)b->ops.count;
        prog->width = prog->slot_widths[SLOT_RESIDUAL] = shape_residual_width(b->shape);
        prog->vocabulary = b->shape->vocabulary;
        for (size_t i = 0; i < b->ops.count; i++) {
            ops[i] = b->ops.items[i];
            prog->slot_widths[ops[i].out] = MAX(prog->slot_widths[ops[i].out], ops[i].out_width);
            prog->reads_tokens = prog->reads_tokens || ops[i].kind == OP_EMBED ||
                                 (ops[i].kind == OP_EXPERTS && ops[i].experts.routing.token_experts);
            if (ops[i].kind == OP_GATE && ops[i].gate.form == GATE_MIX_READ)
                prog->slot_widths[SLOT_GATES] =
                    MAX(prog->slot_widths[SLOT_GATES], (int)ops[i].gate.mix.weight->dims[1]);
        }
    }
    free(b->ops.items);
    if (b->failed)
        fail_memory(err);
    return b->failed ? NULL : prog;
}

const program *model_build(model *m, const program_options *options, error *err) {
    const model_shape *s = &m->shape;
    int first = options->first, end = options->end;
    bool headless = options->headless;
    if ((!headless && !model_check_generates(m, err)) || !model_check_range(m, first, end, err) ||
        !check_context(m, options->context, err))
        return NULL;
    bool has_head = end == s->layers && !headless, keeps_hidden = has_head && options->keeps_hidden;
    bool picks_early = has_head && !keeps_hidden && MAX(s->deepstack, s->routing.hashed_layers) < s->layers;
    builder b;
    begin(&b, m, options->context);
    b.pick_layer = picks_early ? end - 1 : -1;
    emit_inputs(&b, first == 0);
    emit_layers(&b, first, end);
    if (keeps_hidden && s->streams.count)
        emit_keep_streams(&b);
    else if (keeps_hidden)
        set_norm(&b, "output_norm", SLOT_RESIDUAL, SLOT_BRANCH);
    if (has_head) {
        b.pick_due = !picks_early;
        emit_final_norm(&b, "output_hc", "output_norm");
        emit_logits(&b);
    }
    program outline = {
        .has_embedding = first == 0,
        .has_head = has_head,
        .keeps_hidden = keeps_hidden,
        .input_embed_count = s->sees_images && first == 0 ? 1 + s->deepstack : 0,
        .bidirectional = s->family->bidirectional,
        .adapters = m->adapters,
        .adapter_count = m->adapter_count,
    };
    return finish(&b, outline, err);
}

/* A copy of the left or right half of a matrix; as f32 if the middle of a row is inside a block. */
static const tensor *half_of(builder *b, const tensor *whole, size_t side) {
    size_t columns = whole->dims[0] / 2, whole_bytes = type_row_bytes(whole->type, whole->dims[0]);
    tensor_type type = columns % (size_t)type_layout_of(whole->type)->block_values ? TYPE_F32 : whole->type;
    size_t bytes = type_row_bytes(type, columns);
    tensor *half = builder_allocate(b, 1, sizeof *half);
    uint8_t *data = builder_allocate(b, whole->dims[1], bytes);
    float *decoded = builder_allocate(b, whole->dims[0], sizeof *decoded);
    if (!half || !data || !decoded)
        return NULL;
    for (size_t row = 0; row < whole->dims[1]; row++) {
        const uint8_t *from = (const uint8_t *)whole->data + row * whole_bytes;
        if (type != whole->type) {
            quant_decode(whole->type, from, decoded, whole->dims[0]);
            from = (const uint8_t *)decoded;
        }
        memcpy(data + row * bytes, from + side * bytes, bytes);
    }
    *half = (tensor){whole->name,
                     type,
                     2,
                     {columns, whole->dims[1], 1, 1},
                     whole->dims[1] * bytes,
                     .data = data,
                     .scales = whole->scales};
    return half;
}

/* The MTP layer's input is eh_proj(concat(enorm(embedding), hnorm(hidden))). We compute it as a sum of two
 * matmuls, each with half of eh_proj's columns. Each residual stream gets its own such sum. */
static void emit_mtp_half(builder *b, const char *norm_name, slot in, size_t side) {
    const int streams = b->shape->streams.count;
    if (streams)
        emit_stream_norm(b, norm_name, 1, in, SLOT_NORMED);
    else
        set_norm(b, norm_name, in, SLOT_NORMED);
    op next = builder_op(b, OP_MATMUL, SLOT_NORMED, SLOT_RESIDUAL);
    next.matmul = (matmul_op){
        .parts = {{half_of(b, builder_tensor(b, "nextn.eh_proj", ".weight"), side), NULL}}, .part_count = 1};
    next.add = in != SLOT_RESIDUAL;
    builder_emit(b, builder_grouped(next, MAX(streams, 1)));
}

const program *model_mtp(model *m, int context, error *err) {
    if (!model_has_mtp(m)) {
        fail_as(err, ERROR_USAGE, "%s: has no layer for multi-token prediction", m->file->path);
        return NULL;
    }
    if (!check_context(m, context, err))
        return NULL;
    builder b;
    begin(&b, m, context);
    emit_embedding(&b, SLOT_BRANCH);
    b.layer = b.pick_layer = m->shape.layers;
    emit_mtp_half(&b, "nextn.hnorm", SLOT_RESIDUAL, 1);
    emit_mtp_half(&b, "nextn.enorm", SLOT_BRANCH, 0);
    m->shape.family->emit_layer(&b);
    if (m->shape.streams.count)
        emit_keep_streams(&b);
    emit_final_norm(&b, "nextn.hc_head", "nextn.shared_head_norm");
    b.layer = -1;
    emit_logits(&b);
    return finish(&b, (program){.has_head = true, .keeps_hidden = b.keeps_branch}, err);
}
