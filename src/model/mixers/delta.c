#include "model/mixers/delta.h"

#include "model/builder_state.h"

static bool check(const model_shape *shape, const layer_spec *layer, error *err) {
    (void)layer;
    const recurrent_shape *d = &shape->recurrent;
    return shape_check_size("the size of a linear-attention head", d->head_size, DELTA_MAX_HEAD_SIZE, err) &&
           shape_check_size("the length of the convolution", d->taps, DELTA_MAX_TAPS, err) &&
           shape_check_size("the number of linear value heads", d->value_heads,
                            MODEL_MAX_WIDTH / d->head_size, err) &&
           shape_check_size("the number of linear key heads", d->key_heads, d->value_heads, err) &&
           (d->value_heads % d->key_heads == 0 ||
            fail(err, "%d linear value heads cannot share %d key heads evenly", d->value_heads,
                 d->key_heads));
}

static op outline(const model_shape *shape, const layer_spec *layer) {
    (void)layer;
    const recurrent_shape *d = &shape->recurrent;
    delta_op spec = {
        .key_heads = d->key_heads, .value_heads = d->value_heads, .head_size = d->head_size, .taps = d->taps};
    return (op){.kind = OP_DELTA, .out_width = d->value_heads * d->head_size, .delta = spec};
}

const mixer delta_mixer = {"linear_attention", check, outline};

/* `before` values of something else, and then `unit` values for each value head. */
static tensor_axis value_heads_after(const model_shape *shape, int before, int unit) {
    const recurrent_shape *d = &shape->recurrent;
    int span = unit * d->value_heads;
    reordering order = {
        .first = (size_t)before, .span = (size_t)span, .unit = (size_t)unit, .ways = (size_t)d->key_heads};
    bool keeps_order = d->key_heads == d->value_heads || shape->family->grouped_value_heads;
    return (tensor_axis){before + span, keeps_order ? (reordering){0} : order};
}

tensor_axis extent_delta_head_size(extent_site at) {
    return axis_of(at.shape->recurrent.head_size);
}

tensor_axis extent_delta_taps(extent_site at) {
    return axis_of(at.shape->recurrent.taps);
}

tensor_axis extent_delta_heads(extent_site at) {
    return value_heads_after(at.shape, 0, 1);
}

tensor_axis extent_delta_values(extent_site at) {
    return value_heads_after(at.shape, 0, at.shape->recurrent.head_size);
}

tensor_axis extent_delta_qkv(extent_site at) {
    const recurrent_shape *d = &at.shape->recurrent;
    return value_heads_after(at.shape, 2 * d->key_heads * d->head_size, d->head_size);
}

void emit_delta(builder *b, const char *projections, const char *output, slot out) {
    op next = outline(b->shape, builder_layer(b));
    next.in_width = builder_matmul(b, projections, SLOT_NORMED, SLOT_QKV);
    next.delta.grouped = b->shape->family->grouped_value_heads;
    next.delta.sigmoid_gate = b->shape->recurrent.sigmoid_gate;
    next.delta.filter = builder_values(b, "ssm_conv1d", ".weight");
    next.delta.decay = builder_values(b, "ssm_a", "");
    next.delta.decay_bias = builder_values(b, "ssm_dt", ".bias");
    next.delta.out_norm = builder_norm(b, "ssm_norm");
    builder_emit_mixer(b, next, output, out);
}
