#include "model/mixers/indexer.h"

enum {
    MOST_HEADS = 256,
    MOST_SELECTED = 1 << 16,
};

static bool check_pool(const latent_shape *l, error *err) {
    return (l->pool > 0 && PAGE_TOKENS % l->pool == 0 && l->top_k % l->pool == 0) ||
           fail(err, "the indexer's compress ratio is %d, but must divide both %d and its budget of %d",
                l->pool, PAGE_TOKENS, l->top_k);
}

bool indexer_check(const model_shape *shape, error *err) {
    const latent_shape *l = &shape->latent;
    return shape_check_size("the number of the indexer's heads", l->indexer_heads, MOST_HEADS, err) &&
           shape_check_size("the size of the indexer's heads", l->indexer_size, MODEL_MAX_HEAD_SIZE, err) &&
           shape_check_size("the rotated part of a head", shape->rope.dims, l->indexer_size, err) &&
           shape_check_size("the number of positions that the indexer selects", l->top_k, MOST_SELECTED,
                            err) &&
           (l->rank || shape->compressed.groups || check_pool(l, err)) &&
           (!shape->layer_specs[0].shares_selection || fail(err, "the first layer must have an indexer"));
}

indexer_spec indexer_outline(const model_shape *shape, const layer_spec *layer) {
    const latent_shape *l = &shape->latent;
    if (layer->shares_selection)
        return (indexer_spec){.top_k = l->top_k};
    return (indexer_spec){
        .top_k = l->top_k, .heads = l->indexer_heads, .head_size = l->indexer_size, .pool = l->pool};
}

tensor_axis extent_indexer_heads(extent_site at) {
    return axis_of(at.shape->latent.indexer_heads);
}

tensor_axis extent_indexer_key(extent_site at) {
    return axis_of(at.shape->latent.indexer_size);
}

tensor_axis extent_indexer_queries(extent_site at) {
    return axis_of(at.shape->latent.indexer_heads * at.shape->latent.indexer_size);
}
