/* What the shaders cannot run. */
#include "backend/op_weights.h"
#include "backend/vulkan/module/state.h"

static bool is_plain(const norm *n) {
    return !n->weight || (!n->centered && !n->bias);
}

static const char *attention_feature(const attention_op *spec) {
    if (spec->compressed.enabled)
        return "compressed attention";
    if (spec->latent.rank && (spec->window || spec->query_norm.weight || spec->gated || spec->gates_last))
        return "latent attention with a window, a query norm or a gate";
    if (spec->indexer.top_k || spec->indexer.heads)
        return "sparse attention";
    return is_plain(&spec->query_norm) && is_plain(&spec->key_norm) && is_plain(&spec->value_norm)
               ? NULL
               : "LayerNorm of attention heads";
}

static const char *activation_feature(activation function) {
    return function > ACTIVATION_CLAMPED_SWIGLU ? "the clamped SiLU" : NULL;
}

static const char *op_feature(const op *o) {
    switch (o->kind) {
    case OP_ATTENTION:
        return attention_feature(&o->attention);
    case OP_EXPERTS:
        if (o->experts.routing.sqrt_softplus || o->experts.routing.token_experts)
            return "softplus and hash routers";
        return activation_feature(o->experts.function);
    case OP_FFN:
        return activation_feature(o->ffn.function);
    case OP_DELTA:
        return is_plain(&o->delta.out_norm) ? NULL : "LayerNorm in the delta rule";
    case OP_EMBED:
        return o->embed.ngrams ? "n-gram embeddings" : NULL;
    case OP_GATE:
        return o->gate.form != GATE_BY_SIDE ? "gated residual streams" : NULL;
    case OP_MATMUL:
        return o->matmul.groups ? "grouped products" : NULL;
    case OP_NORM:
    case OP_SCALE:
    case OP_INJECT:
    case OP_PICK:
        return NULL;
    }
    return "one of this model's ops";
}

static bool check_head(const char *kind, int size, int most, error *err) {
    return (size <= most && size % 2 == 0) ||
           fail(err, "the Vulkan shaders take even %s head sizes up to %d, not %d; use --device cpu", kind,
                most, size);
}

/* The scales of a quantized cache are written two at a time. */
static bool check_latent(const op *o, cache_type cache, error *err) {
    const attention_op *spec = &o->attention;
    int rank = spec->latent.rank, rotated = spec->head_size - rank;
    if (rank != padded_head_size(rank) || rank > MAX_HEAD_SIZE || spec->heads > EXPERTS_MAX ||
        o->out_width % 4)
        return fail(err,
                    "the Vulkan shaders lack latent attention of rank %d with %d heads; use --device cpu",
                    rank, spec->heads);
    if (cache != CACHE_F16 && CEIL_DIV(rotated, GROUP_VALUES) % 2)
        return fail(err, "the Vulkan shaders cannot quantize latent keys of %d values; use --kv-type f16",
                    spec->head_size);
    return check_head("rotated", rotated, MAX_ROTATED_SIZE, err);
}

static bool check_op(const program *prog, const op *o, cache_type cache, error *err) {
    if (writes_operand(o) && readers_of(prog, o).of_values)
        return fail(err, "the Vulkan shaders cannot run this model's layers; use --device cpu");
    int width = o->kind != OP_NORM ? prog->width : o->norm.group ? o->norm.group : o->in_width;
    if (width % 4)
        return fail(err, "the Vulkan shaders take widths that are multiples of 4, not %d; use --device cpu",
                    width);
    if (is_latent(o))
        return check_latent(o, cache, err);
    if (o->kind == OP_DELTA)
        return check_head("recurrent", o->delta.head_size, MAX_DELTA_SIZE, err);
    return o->kind != OP_ATTENTION || check_head("attention", o->attention.head_size, MAX_HEAD_SIZE, err);
}

bool check_program(const program *prog, cache_type cache, error *err) {
    const char *feature = program_has_hadamard(prog) ? "Hadamard-rotated weights"
                          : prog->adapter_count      ? "LoRA adapters that are not merged"
                                                     : NULL;
    for (int i = 0; i < prog->op_count && !feature; i++)
        feature = op_feature(&prog->ops[i]);
    if (feature)
        return fail(err, "the Vulkan shaders lack %s; use --device cpu", feature);
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++)
        if (!check_op(prog, o, cache, err))
            return false;
    return true;
}
