#include "model/streams.h"

#include "base/util.h"
#include "model/builder_state.h"
#include "model/words.h"

enum {
    MOST_ITERATIONS = 1000,
    MIXING_PARTS = 3,
};

tensor_axis extent_streams(extent_site at) {
    return axis_of(at.shape->streams.count);
}

tensor_axis extent_stream_rank(extent_site at) {
    return axis_of(at.shape->streams.rank);
}

tensor_axis extent_all_streams(extent_site at) {
    return axis_of(shape_residual_width(at.shape));
}

tensor_axis extent_mixing_gates(extent_site at) {
    return axis_of(at.shape->streams.count * (2 + at.shape->streams.count));
}

tensor_axis extent_mixing_scales(extent_site at) {
    (void)at;
    return axis_of(MIXING_PARTS);
}

static bool check_mixing(const streams_shape *streams, error *err) {
    return shape_check_size("the number of Sinkhorn iterations", streams->iterations, MOST_ITERATIONS, err) &&
           ((streams->epsilon >= 0 && streams->epsilon <= 1) ||
            fail(err, "the streams' epsilon is %g, but must be from 0 to 1", streams->epsilon));
}

bool streams_check(const model_shape *shape, error *err) {
    return shape_check_size("the number of residual streams", shape->streams.count,
                            MIN(STREAMS_MAX, MODEL_MAX_WIDTH / shape->width), err) &&
           (shape->family->mixes_streams ? check_mixing(&shape->streams, err)
                                         : shape_check_size("the rank of the streams' gates",
                                                            shape->streams.rank, MODEL_MAX_WIDTH, err)) &&
           (!shape->pooling ||
            fail(err, "embeddings and scores are not supported from a model with residual streams"));
}

static void push_stream_norm(builder *b, norm how, bool weight_spans, slot in, slot out) {
    op next = builder_op(b, OP_NORM, in, out);
    next.in_width = next.out_width = shape_residual_width(b->shape);
    next.norm = how;
    next.norm.group = b->shape->width;
    next.norm.weight_spans_groups = weight_spans;
    builder_emit(b, next);
}

void emit_stream_norm(builder *b, const char *name, float factor, slot in, slot out) {
    bool spans = builder_tensor(b, name, ".weight")->dims[0] > (uint64_t)b->shape->width;
    push_stream_norm(b, builder_scaled_norm(b, name, ".weight", factor), spans, in, out);
}

static op gate(const builder *b, gate_form form, slot in, slot out) {
    op next = builder_op(b, OP_GATE, in, out);
    next.gate = (gate_op){.form = form, .streams = b->shape->streams.count, .column = b->shape->streams.rank};
    return next;
}

/* Both gates' inputs and the sum over the streams are divided by their number, so the norm does that once. */
void emit_read_streams(builder *b, const char *prefix) {
    char names[3 * WORD_SIZE];
    builder_pick(b);
    snprintf(names, sizeof names, "%s_norm", prefix);
    emit_stream_norm(b, names, 1 / (float)b->shape->streams.count, SLOT_RESIDUAL, SLOT_QKV);
    const slot narrow = b->keeps_branch ? SLOT_SIDE : SLOT_BRANCH;
    op next = gate(b, GATE_LOW_RANK, SLOT_GATES, narrow);
    snprintf(names, sizeof names, "%s_down_inject %s_down %s_inject", prefix, prefix, prefix);
    next.in_width = builder_matmul(b, names, SLOT_QKV, SLOT_GATES);
    next.out_width = b->shape->streams.rank;
    builder_emit(b, next);
    next = gate(b, GATE_READ, SLOT_QKV, SLOT_NORMED);
    snprintf(names, sizeof names, "%s_up", prefix);
    next.in_width = builder_matmul(b, names, narrow, SLOT_MIXED);
    builder_emit(b, next);
}

static const tensor *mixing_part(builder *b, const char *prefix, const char *part, int columns, int rows) {
    char name[WORD_SIZE];
    snprintf(name, sizeof name, "%s_%s", prefix, part);
    return builder_float_matrix(b, name, columns, rows);
}

/* Before the head nothing is written back, so there is only the first part of the gates. */
static void emit_mix(builder *b, const char *prefix, const char *norm_name, bool is_head) {
    const streams_shape *streams = &b->shape->streams;
    const int width = shape_residual_width(b->shape);
    const int gates = is_head ? streams->count : extent_mixing_gates((extent_site){b->shape, NULL}).size;
    const tensor *scales = mixing_part(b, prefix, "scale", is_head ? 1 : MIXING_PARTS, 1);
    const tensor *bias = mixing_part(b, prefix, "base", gates, 1);
    builder_pick(b);
    op next = gate(b, GATE_MIX_READ, SLOT_RESIDUAL, SLOT_MIXED);
    next.in_width = width;
    next.gate.mix = (stream_mix){.input_norm = builder_weightless_norm(b, width),
                                 .weight = mixing_part(b, prefix, "fn", width, gates),
                                 .scales = scales ? scales->data : NULL,
                                 .bias = bias ? bias->data : NULL,
                                 .iterations = streams->iterations,
                                 .epsilon = streams->epsilon};
    builder_emit(b, next);
    set_norm(b, norm_name, SLOT_MIXED, SLOT_NORMED);
}

void emit_mix_streams(builder *b, const char *prefix, const char *norm_name) {
    emit_mix(b, prefix, norm_name, false);
}

void emit_join_streams(builder *b, const char *prefix, const char *norm_name) {
    if (b->shape->family->mixes_streams)
        emit_mix(b, prefix, norm_name, true);
    else
        emit_read_streams(b, prefix);
}

/* An MTP layer norms each stream again, which then only applies its weight. */
void emit_keep_streams(builder *b) {
    push_stream_norm(b, builder_weightless_norm(b, b->shape->width), false, SLOT_RESIDUAL, SLOT_BRANCH);
    b->keeps_branch = true;
}

void emit_write_streams(builder *b) {
    op next =
        gate(b, b->shape->family->mixes_streams ? GATE_MIX_WRITE : GATE_WRITE, SLOT_BRANCH, SLOT_RESIDUAL);
    next.out_width = shape_residual_width(b->shape);
    next.add = true;
    builder_emit(b, next);
}
