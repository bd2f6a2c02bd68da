/* Multi-head attention with GQA, over all earlier positions or a sliding window. */
#include <math.h>

#include "model/builder_state.h"
#include "model/mixers/indexer.h"
#include "model/words.h"

static bool check(const model_shape *shape, const layer_spec *layer, error *err) {
    (void)shape;
    return shape_check_size("the head size", layer->head_size, MODEL_MAX_HEAD_SIZE, err) &&
           shape_check_size("the size of all heads", (int64_t)layer->heads * layer->head_size,
                            MODEL_MAX_WIDTH, err) &&
           (layer->heads % layer->kv_heads == 0 ||
            fail(err, "%d heads cannot share %d key-value heads evenly", layer->heads, layer->kv_heads));
}

static op outline(const model_shape *shape, const layer_spec *layer) {
    attention_op spec = {
        .heads = layer->heads,
        .kv_heads = layer->kv_heads,
        .head_size = layer->head_size,
        .scale = shape->attention_scale > 0 ? shape->attention_scale : 1 / sqrtf((float)layer->head_size),
        /* A bidirectional model's window is centred on the query, which it does not count. */
        .window = layer->window && shape->family->bidirectional ? layer->window / 2 + 1 : layer->window,
        .gated = shape->family->gated_attention,
        .indexer = indexer_outline(shape, layer),
    };
    return (op){.kind = OP_ATTENTION, .out_width = layer->heads * layer->head_size, .attention = spec};
}

const mixer attention_mixer = {"full_attention", check, outline};

/* The indexer's queries and key follow the attention's own input. Returns the width of both. */
static int emit_indexed_inputs(builder *b, const char *projections, indexer_spec *indexer) {
    op own = builder_matmul_op(b, projections, SLOT_NORMED, SLOT_QKV);
    int column = own.out_width;
    own.out_width += (indexer->heads + 1) * indexer->head_size;
    builder_emit(b, own);
    builder_qkv_part(b, "indexer.q_proj indexer.k_proj", SLOT_NORMED, column, own.out_width);
    indexer->query_norm = builder_norm(b, "indexer.q_norm");
    indexer->key_norm = builder_norm(b, "indexer.k_norm");
    indexer->rope_halves = b->shape->family->rope_halves;
    return own.out_width;
}

void emit_attention_into(builder *b, const char *projections, const char *output, slot out) {
    const layer_spec *layer = builder_layer(b);
    char queries[WORD_SIZE];
    bool shares_kv = layer->kv_source_layer != b->layer && next_word(&projections, queries);
    op next = outline(b->shape, layer);
    next.in_width =
        next.attention.indexer.heads
            ? emit_indexed_inputs(b, projections, &next.attention.indexer)
            : builder_matmul(b, shares_kv ? queries : projections, builder_normed_slot(b), SLOT_QKV);
    b->attention_at[b->layer] = (int)b->ops.count;
    attention_op *spec = &next.attention;
    spec->query_norm = builder_norm(b, "attn_q_norm");
    spec->norms_span_heads = b->shape->family->norms_span_heads;
    spec->sinks = builder_values(b, "attn_sinks", ".weight");
    spec->rope = b->ropes[layer->rope];
    spec->gates_last = layer_has(b, "attn_gate");
    /* No query grows within the original context, and a GPU can run attention only without growth. */
    spec->growth_step = b->shape->rope.original_context;
    spec->growth = b->context > spec->growth_step ? b->shape->query_growth : 0;
    spec->shared_kv = b->attention_at[b->layer] - b->attention_at[layer->kv_source_layer];
    if (!shares_kv)
        spec->key_norm = builder_norm(b, "attn_k_norm");
    if (!shares_kv && b->shape->family->normed_values)
        spec->value_norm = builder_weightless_norm(b, layer->head_size);
    builder_emit_mixer(b, next, output, out);
}

void emit_attention(builder *b, const char *projections, const char *output) {
    emit_attention_into(b, projections, output, SLOT_RESIDUAL);
}
