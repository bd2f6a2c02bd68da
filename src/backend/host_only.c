#include "backend/host_only.h"

static const char *attention_feature(const attention_op *spec) {
    if (spec->relative_bias)
        return "a relative position bias";
    if (spec->gates_last)
        return "an attention gate with its own matrix";
    if (spec->growth != 0)
        return "attention scaled by position";
    if (spec->norms_span_heads)
        return "query and key norms across heads";
    return NULL;
}

static const char *op_feature(const op *o) {
    return o->kind == OP_ATTENTION ? attention_feature(&o->attention) : NULL;
}

const char *program_host_only_feature(const program *prog) {
    const char *feature = NULL;
    for (int i = 0; i < prog->op_count && !feature; i++)
        feature = op_feature(&prog->ops[i]);
    return feature;
}
