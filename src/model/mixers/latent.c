#include "model/mixers/latent.h"

#include <math.h>

#include "model/builder_state.h"

/* transformers gives the norms of the two latents, and the indexer's, this epsilon, whatever the config says.
 */
#define LATENT_EPSILON 1e-6f

enum {
    RANK_MULTIPLE = 32,
    MOST_RANK = 4096,
};

static bool check(const model_shape *shape, const layer_spec *layer, error *err) {
    const latent_shape *l = &shape->latent;
    if (!shape_check_size("the head size", layer->head_size, MODEL_MAX_HEAD_SIZE, err) ||
        !shape_check_size("the rotated part of a head", shape->rope.dims, layer->head_size - 1, err) ||
        !shape_check_size("the size of a value head", l->value_size, MODEL_MAX_HEAD_SIZE, err) ||
        !shape_check_size("the rank of the keys and values", l->rank, MOST_RANK, err) ||
        !shape_check_size("the number of heads", layer->heads, MODEL_MAX_WIDTH / MODEL_MAX_HEAD_SIZE, err) ||
        ((l->query_rank || shape->family->has_indexer) &&
         !shape_check_size("the rank of the queries", l->query_rank, MOST_RANK, err)))
        return false;
    if (l->rank % RANK_MULTIPLE)
        return fail(err, "the rank of the keys and values is %d, but must be a multiple of %d", l->rank,
                    RANK_MULTIPLE);
    return (l->log_multiplier >= 0 && l->log_multiplier <= 10) ||
           fail(err, "YaRN's mscale_all_dim is %g, but must be from 0 to 100", 10 * l->log_multiplier);
}

/* YaRN lengthens whole queries and keys here, not only their rotated parts. */
static op outline(const model_shape *shape, const layer_spec *layer) {
    const latent_shape *l = &shape->latent;
    bool stretched = shape->rope.scaling != ROPE_PLAIN && shape->rope.factor > 1;
    float magnitude = stretched ? 1 + l->log_multiplier * logf(shape->rope.factor) : 1;
    attention_op spec = {
        .heads = layer->heads,
        .kv_heads = 1,
        .head_size = l->rank + shape->rope.dims,
        .scale = magnitude * magnitude / sqrtf((float)layer->head_size),
        .latent.rank = l->rank,
        .indexer = indexer_outline(shape, layer),
    };
    return (op){.kind = OP_ATTENTION, .out_width = layer->heads * l->value_size, .attention = spec};
}

const mixer latent_mixer = {"full_attention", check, outline};

tensor_axis extent_direct_queries(extent_site at) {
    return at.shape->latent.query_rank ? axis_of(0) : extent_queries(at);
}

tensor_axis extent_query_rank(extent_site at) {
    return axis_of(at.shape->latent.query_rank);
}

tensor_axis extent_latent(extent_site at) {
    return axis_of(at.shape->latent.rank);
}

tensor_axis extent_latent_key(extent_site at) {
    return axis_of(at.shape->latent.rank + at.shape->rope.dims);
}

tensor_axis extent_unrotated(extent_site at) {
    return axis_of(at.layer->head_size - at.shape->rope.dims);
}

tensor_axis extent_value_head(extent_site at) {
    return axis_of(at.shape->latent.value_size);
}

tensor_axis extent_value_heads(extent_site at) {
    return axis_of(at.layer->heads * at.shape->latent.value_size);
}

static norm latent_norm(builder *b, const char *name) {
    norm found = builder_norm(b, name);
    found.epsilon = LATENT_EPSILON;
    return found;
}

static void emit_low_rank_inputs(builder *b, bool selects, int queries, int width) {
    builder_qkv_part(b, selects ? "attn_kv_a_mqa indexer.attn_k indexer.proj" : "attn_kv_a_mqa", SLOT_NORMED,
                     queries, width);
    builder_low_rank_queries(b, LATENT_EPSILON);
    builder_qkv_part(b, selects ? "attn_q_b indexer.attn_q_b" : "attn_q_b", SLOT_MIXED, 0, width);
}

void emit_latent_attention(builder *b) {
    const layer_spec *layer = builder_layer(b);
    op next = outline(b->shape, layer);
    attention_op *spec = &next.attention;
    indexer_spec *indexer = &spec->indexer;
    int queries = layer->heads * layer->head_size + indexer->heads * indexer->head_size;
    next.in_width = queries + spec->head_size + indexer->head_size + indexer->heads;
    if (b->shape->latent.query_rank)
        emit_low_rank_inputs(b, indexer->heads, queries, next.in_width);
    else
        builder_matmul(b, "attn_q attn_kv_a_mqa", SLOT_NORMED, SLOT_QKV);
    spec->rope = b->ropes[layer->rope];
    spec->key_norm = latent_norm(b, "attn_kv_a_norm");
    spec->latent.key_up = builder_tensor(b, "attn_k_b", ".weight");
    spec->latent.value_up = builder_tensor(b, "attn_v_b", ".weight");
    indexer->key_norm = latent_norm(b, "indexer.k_norm");
    indexer->key_norm.centered = true;
    indexer->rope_halves = b->shape->family->indexer_rope_halves;
    builder_emit_mixer(b, next, "attn_output", SLOT_RESIDUAL);
}
