#include "model/streams.h"

#include "base/util.h"
#include "model/builder_state.h"
#include "model/words.h"

enum {
    MOST_ITERATIONS = 1000,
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
    return axis_of(3);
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

void emit_stream_norm(builder *b, const char *name, float factor, slot out) {
    op next = builder_op(b, OP_NORM, SLOT_RESIDUAL, out);
    next.in_width = next.out_width = shape_residual_width(b->shape);
    next.norm = builder_scaled_norm(b, name, ".weight", factor);
    next.norm.group = b->shape->width;
    next.norm.weight_spans_groups = true;
    builder_emit(b, next);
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
    emit_stream_norm(b, names, 1 / (float)b->shape->streams.count, SLOT_QKV);
    op next = gate(b, GATE_LOW_RANK, SLOT_GATES, SLOT_BRANCH);
    snprintf(names, sizeof names, "%s_down_inject %s_down %s_inject", prefix, prefix, prefix);
    next.in_width = builder_matmul(b, names, SLOT_QKV, SLOT_GATES);
    next.out_width = b->shape->streams.rank;
    builder_emit(b, next);
    next = gate(b, GATE_READ, SLOT_QKV, SLOT_NORMED);
    snprintf(names, sizeof names, "%s_up", prefix);
    next.in_width = builder_matmul(b, names, SLOT_BRANCH, SLOT_MIXED);
    builder_emit(b, next);
}

void emit_mix_streams(builder *b, const char *prefix, const char *norm_name) {
    const streams_shape *streams = &b->shape->streams;
    char names[3][WORD_SIZE];
    snprintf(names[0], WORD_SIZE, "%s_fn", prefix);
    snprintf(names[1], WORD_SIZE, "%s_scale", prefix);
    snprintf(names[2], WORD_SIZE, "%s_base", prefix);
    builder_pick(b);
    op next = gate(b, GATE_MIX_READ, SLOT_RESIDUAL, SLOT_MIXED);
    next.in_width = shape_residual_width(b->shape);
    next.gate.mix = (stream_mix){.input_norm = builder_weightless_norm(b, next.in_width),
                                 .weight = builder_float_matrix(b, names[0]),
                                 .scales = builder_values(b, names[1], ".weight"),
                                 .bias = builder_values(b, names[2], ".weight"),
                                 .iterations = streams->iterations,
                                 .epsilon = streams->epsilon};
    builder_emit(b, next);
    set_norm(b, norm_name, SLOT_MIXED, SLOT_NORMED);
}

void emit_write_streams(builder *b) {
    op next =
        gate(b, b->shape->family->mixes_streams ? GATE_MIX_WRITE : GATE_WRITE, SLOT_BRANCH, SLOT_RESIDUAL);
    next.out_width = shape_residual_width(b->shape);
    next.add = true;
    builder_emit(b, next);
}
