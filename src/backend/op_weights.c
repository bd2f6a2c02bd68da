#include "backend/op_weights.h"

#include <string.h>

int sites_of(op *o, weight_site out[MATMUL_MAX_PARTS]) {
    bool adds = o->add && o->out == SLOT_RESIDUAL;
    int count = 0;
    if (o->kind == OP_EMBED && !o->embed.ngrams)
        out[count++] = (weight_site){.weight = &o->embed.tokens};
    for (; o->kind == OP_MATMUL && count < o->matmul.part_count; count++)
        out[count] =
            (weight_site){&o->matmul.parts[count].weight, count == 0, adds && o->matmul.part_count == 1};
    if (o->kind == OP_FFN) {
        if (o->ffn.gate.weight)
            out[count++] = (weight_site){&o->ffn.gate.weight, true, false};
        out[count++] = (weight_site){&o->ffn.up.weight, !o->ffn.gate.weight, false};
        out[count++] = (weight_site){&o->ffn.down.weight, true, adds && !o->ffn.share};
    }
    if (o->kind == OP_EXPERTS) {
        out[count++] = (weight_site){.weight = &o->experts.gate};
        out[count++] = (weight_site){.weight = &o->experts.up};
        out[count++] = (weight_site){.weight = &o->experts.down};
    }
    if (o->kind == OP_ATTENTION && o->attention.latent.rank) {
        out[count++] = (weight_site){.weight = &o->attention.latent.key_up};
        out[count++] = (weight_site){.weight = &o->attention.latent.value_up};
    }
    return count;
}

const low_rank *adapter_change(const lora_adapter *adapter, const tensor *weight) {
    for (size_t i = 0; i < adapter->change_count; i++)
        if (strcmp(adapter->changes[i].name, weight->name) == 0)
            return &adapter->changes[i];
    return NULL;
}

bool program_has_hadamard(const program *prog) {
    weight_site sites[MATMUL_MAX_PARTS];
    for (int i = 0; i < prog->op_count; i++)
        for (int count = sites_of(&prog->ops[i], sites); count-- > 0;)
            if ((*sites[count].weight)->hadamard)
                return true;
    return false;
}
