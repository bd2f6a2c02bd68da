#include "model/mixers/compressed.h"

#include <math.h>

#include "base/util.h"
#include "model/builder_state.h"
#include "model/mixers/indexer.h"
#include "model/rope.h"

enum {
    MOST_WINDOW = 1 << 16,
};

rope_settings compressed_rope(const model_shape *shape, bool compresses) {
    rope_settings r = shape->rope;
    r.attention_factor = 1;
    r.base = compresses ? shape->compressed.rope_base : r.base;
    r.scaling = compresses ? r.scaling : ROPE_PLAIN;
    r.factor = compresses ? r.factor : 1;
    return r;
}

static bool check(const model_shape *shape, const layer_spec *layer, error *err) {
    const compressed_shape *c = &shape->compressed;
    const int ratio = layer->compress_ratio;
    if (!attention_mixer.check(shape, layer, err) ||
        !shape_check_size("the number of key-value heads", layer->kv_heads, 1, err) ||
        !shape_check_size("the rotated part of a head", shape->rope.dims, layer->head_size - 1, err) ||
        !shape_check_size("the sliding window", shape->window, MOST_WINDOW, err) ||
        !shape_check_size("the rank of the queries", shape->latent.query_rank, MODEL_MAX_WIDTH, err) ||
        !shape_check_size("the number of output groups", c->groups, layer->heads, err) ||
        !shape_check_size("the rank of an output group", c->output_rank, MODEL_MAX_WIDTH / c->groups, err))
        return false;
    if (layer->heads % c->groups)
        return fail(err, "%d heads cannot form %d equal output groups", layer->heads, c->groups);
    if (ratio && ratio != RATIO_SPARSE && ratio != RATIO_HEAVY)
        return fail(err, "a compress ratio of %d is not supported; 0, %d and %d are", ratio, RATIO_SPARSE,
                    RATIO_HEAVY);
    rope_settings rope = compressed_rope(shape, true);
    return rope_complete(&rope, layer->head_size, err);
}

static op outline(const model_shape *shape, const layer_spec *layer) {
    const int ratio = layer->compress_ratio;
    attention_op spec = {
        .heads = layer->heads,
        .kv_heads = 1,
        .head_size = layer->head_size,
        .scale = 1 / sqrtf((float)layer->head_size),
        .window = shape->window,
        .compressed = {.enabled = true, .ratio = ratio, .overlaps = ratio == RATIO_SPARSE},
    };
    if (ratio == RATIO_SPARSE) {
        spec.indexer = indexer_outline(shape, layer);
        spec.indexer.pool = ratio;
        spec.indexer.top_k *= ratio;
    }
    return (op){OP_ATTENTION, SLOT_QKV, SLOT_MIXED, .out_width = layer->heads * layer->head_size,
                .attention = spec};
}

const mixer compressed_mixer = {"sliding_attention", check, outline};

static tensor_axis if_selects(extent_site at, tensor_axis along) {
    return at.layer->compress_ratio == RATIO_SPARSE ? along : axis_of(0);
}

tensor_axis extent_ratio(extent_site at) {
    return axis_of(at.layer->compress_ratio);
}

tensor_axis extent_entry(extent_site at) {
    return axis_of(at.layer->compress_ratio ? at.layer->head_size : 0);
}

tensor_axis extent_compressor(extent_site at) {
    return axis_of(extent_entry(at).size * (at.layer->compress_ratio == RATIO_SPARSE ? 2 : 1));
}

tensor_axis extent_indexer_entry(extent_site at) {
    return if_selects(at, extent_indexer_key(at));
}

tensor_axis extent_indexer_compressor(extent_site at) {
    return axis_of(2 * extent_indexer_entry(at).size);
}

tensor_axis extent_selecting_heads(extent_site at) {
    return if_selects(at, extent_indexer_heads(at));
}

tensor_axis extent_selecting_queries(extent_site at) {
    return if_selects(at, extent_indexer_queries(at));
}

tensor_axis extent_heads(extent_site at) {
    return axis_of(at.layer->heads);
}

tensor_axis extent_group(extent_site at) {
    return axis_of(extent_queries(at).size / at.shape->compressed.groups);
}

tensor_axis extent_group_output(extent_site at) {
    return axis_of(at.shape->compressed.output_rank);
}

tensor_axis extent_group_outputs(extent_site at) {
    return axis_of(at.shape->compressed.groups * at.shape->compressed.output_rank);
}

/* Returns the width of the attention's input. */
static int emit_inputs(builder *b, const attention_op *spec) {
    const indexer_spec *indexer = &spec->indexer;
    const int queries = spec->heads * spec->head_size + indexer->heads * indexer->head_size;
    const int own = queries + spec->head_size + compressor_width(&spec->compressed, spec->head_size);
    const int width = own + compressor_width(&spec->compressed, indexer->head_size) + indexer->heads;
    builder_qkv_part(b, "attn_kv attn_compressor_kv attn_compressor_gate", SLOT_NORMED, queries, width);
    if (indexer->heads)
        builder_qkv_part(b, "indexer_compressor_kv indexer_compressor_gate indexer.proj", SLOT_NORMED, own,
                         width);
    builder_low_rank_queries(b, b->shape->epsilon);
    builder_qkv_part(b, "attn_q_b indexer.attn_q_b", SLOT_MIXED, 0, width);
    return width;
}

void emit_compressed_attention(builder *b) {
    op next = outline(b->shape, builder_layer(b));
    attention_op *spec = &next.attention;
    next.in_width = emit_inputs(b, spec);
    spec->rope = b->ropes[spec->compressed.ratio ? LAYER_ROPE_MAIN : LAYER_ROPE_LOCAL];
    spec->query_norm = builder_weightless_norm(b, spec->head_size);
    spec->key_norm = builder_norm(b, "attn_kv_a_norm");
    spec->sinks = builder_values(b, "attn_sinks", ".weight");
    spec->compressed.keys = (compressor){builder_values(b, "attn_compressor_ape", ".weight"),
                                         builder_norm(b, "attn_compressor_norm")};
    spec->compressed.indexer_keys = (compressor){builder_values(b, "indexer_compressor_ape", ".weight"),
                                                 builder_norm(b, "indexer_compressor_norm")};
    builder_emit(b, next);
    builder_emit(b, builder_grouped(builder_matmul_op(b, "attn_output_a", SLOT_MIXED, SLOT_NORMED),
                                    b->shape->compressed.groups));
    builder_matmul(b, "attn_output_b", SLOT_NORMED, SLOT_BRANCH);
    b->pick_due = b->layer == b->pick_layer;
}
