#include "model/ngrams.h"

#include "model/builder_state.h"
#include "model/streams.h"

enum {
    MOST_TAPS = 16,
};

static tensor_axis if_present(extent_site at, int size) {
    return axis_of(at.layer->has_ngrams ? size : 0);
}

tensor_axis extent_ngram_head(extent_site at) {
    return if_present(at, at.shape->ngrams.head_size);
}

tensor_axis extent_ngram_heads(extent_site at) {
    return if_present(at, ngram_heads(&at.shape->ngrams.hash) * at.shape->ngrams.head_size);
}

tensor_axis extent_ngram_rows(extent_site at) {
    return if_present(at, at.shape->ngrams.rows);
}

tensor_axis extent_ngram_scale(extent_site at) {
    return if_present(at, 1);
}

tensor_axis extent_ngram_streams(extent_site at) {
    return if_present(at, shape_residual_width(at.shape));
}

tensor_axis extent_ngram_taps(extent_site at) {
    return if_present(at, at.shape->ngrams.taps);
}

void ngram_lists(ngram_hash *hash, ngram_list out[NGRAM_LISTS]) {
    size_t heads = (size_t)ngram_heads(hash);
    out[0] =
        (ngram_list){"ple.layer_multipliers", "layer_multipliers", hash->multipliers, (size_t)hash->size};
    out[1] = (ngram_list){"ple.head_offsets", "ngram_heads_offsets", hash->offsets, heads};
    out[2] = (ngram_list){"ple.head_vocab_sizes", "ngram_heads_vocab_sizes", hash->sizes, heads};
}

static bool check_ranges(const ngram_shape *n, error *err) {
    for (int head = 0; n->rows && head < ngram_heads(&n->hash); head++)
        if (!n->hash.sizes[head] || n->hash.sizes[head] > (uint64_t)n->rows ||
            n->hash.offsets[head] > (uint64_t)n->rows - n->hash.sizes[head])
            return fail(err, "the rows of n-gram head %d are not within the table's %d", head, n->rows);
    return true;
}

bool ngrams_check(const model_shape *shape, error *err) {
    const ngram_shape *n = &shape->ngrams;
    if (!n->hash.size)
        return true;
    return shape_check_size("the number of earlier tokens in an n-gram", n->hash.size - 1, NGRAM_MAX_SIZE - 1,
                            err) &&
           shape_check_size("the number of heads an n-gram", n->hash.heads_each,
                            NGRAM_MAX_HEADS / (n->hash.size - 1), err) &&
           shape_check_size("the size of an n-gram head", n->head_size, MODEL_MAX_WIDTH / NGRAM_MAX_HEADS,
                            err) &&
           shape_check_size("the length of the n-grams' convolution", n->taps, MOST_TAPS, err) &&
           shape_check_size("the layer with n-grams, counted from 1,", (int64_t)n->layer + 1, shape->layers,
                            err) &&
           check_ranges(n, err);
}

op ngrams_outline_lookup(const model_shape *shape) {
    int width = ngram_heads(&shape->ngrams.hash) * shape->ngrams.head_size;
    return (op){OP_EMBED, SLOT_NORMED, SLOT_NORMED, width, width, .embed.ngrams = &shape->ngrams.hash};
}

op ngrams_outline_gate(const model_shape *shape) {
    int width = shape_residual_width(shape);
    gate_op spec = {.form = GATE_NGRAMS,
                    .streams = shape->streams.count,
                    .ngrams = {.taps = shape->ngrams.taps, .dilation = shape->ngrams.hash.size}};
    return (op){OP_GATE, SLOT_QKV, SLOT_RESIDUAL, width + shape->width, width, .add = true, .gate = spec};
}

/* A file has each channel's taps together. */
static const float *filter_by_tap(builder *b) {
    size_t width = (size_t)shape_residual_width(b->shape), taps = (size_t)b->shape->ngrams.taps;
    const float *stored = builder_values(b, "ple_conv1d", ".weight");
    float *filter = builder_allocate(b, taps * width, sizeof *filter);
    for (size_t i = 0; stored && filter && i < taps * width; i++)
        filter[i % taps * width + i / taps] = stored[i];
    return filter;
}

static void emit_lookup(builder *b) {
    op next = ngrams_outline_lookup(b->shape);
    int layer = b->layer;
    b->layer = -1;
    next.embed.tokens = builder_tensor(b, NGRAM_TABLE, ".weight");
    const float *scale = builder_values(b, NGRAM_TABLE, ".scale");
    next.embed.scale = scale ? *scale : 0;
    b->layer = layer;
    builder_emit(b, next);
}

void emit_ngrams(builder *b) {
    emit_stream_norm(b, "ple_norm_query", 1, SLOT_RESIDUAL, SLOT_MIXED);
    emit_lookup(b);
    builder_matmul(b, "ple_key ple_value", SLOT_NORMED, SLOT_QKV);
    op next = ngrams_outline_gate(b->shape);
    next.gate.ngrams.key_norm = builder_norm(b, "ple_norm_key");
    next.gate.ngrams.value_norm = builder_norm(b, "ple_norm_conv");
    next.gate.ngrams.filter = filter_by_tap(b);
    builder_emit(b, next);
}
