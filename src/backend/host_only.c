#include "backend/host_only.h"

static const char *attention_feature(const attention_op *spec) {
    if (spec->compressed.enabled)
        return "compressed attention";
    if (spec->relative_bias)
        return "a relative position bias";
    if (spec->gates_last)
        return "an attention gate with its own matrix";
    if (spec->growth != 0)
        return "attention scaled by position";
    if (spec->norms_span_heads)
        return "query and key norms across heads";
    if (spec->indexer.pool)
        return "sparse attention";
    return spec->latent.rank ? "multi-head latent attention" : NULL;
}

static const char *op_feature(const op *o) {
    switch (o->kind) {
    case OP_ATTENTION:
        return attention_feature(&o->attention);
    case OP_DELTA:
        if (o->delta.sigmoid_gate)
            return "the delta rule with a sigmoid gate";
        return o->delta.grouped ? "the delta rule with grouped value heads" : NULL;
    case OP_EMBED:
        return o->embed.ngrams ? "n-gram embeddings" : NULL;
    case OP_GATE:
        if (o->gate.form == GATE_MIX_READ || o->gate.form == GATE_MIX_WRITE)
            return "mixed residual streams";
        return o->gate.form != GATE_BY_SIDE ? "gated residual streams" : NULL;
    case OP_MATMUL:
        if (o->matmul.groups)
            return "grouped products";
        return o->matmul.column ? "multi-head latent attention" : NULL;
    default:
        return NULL;
    }
}

const char *program_host_only_feature(const program *prog) {
    const char *feature = NULL;
    for (int i = 0; i < prog->op_count && !feature; i++)
        feature = op_feature(&prog->ops[i]);
    return feature;
}
