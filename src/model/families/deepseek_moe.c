#include "model/families/deepseek_moe.h"

#include <string.h>

void deepseek_start_metadata(model_shape *shape) {
    shape->shares_among_used = false;
}

bool deepseek_count_layers(const model_shape *shape, const json_t *config, const char *first,
                           const char *rest, int *count, error *err) {
    const json_t *types = json_member(config, "mlp_layer_types");
    if (!types)
        return true;
    *count = 0;
    for (int layer = 0; layer < shape->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        if (type && strcmp(type, first) == 0 && *count == layer)
            ++*count;
        else if (!type || strcmp(type, rest) != 0)
            return fail(err, "mlp_layer_types must give %s for layer %d: only the first may be %s", rest,
                        layer, first);
    }
    return true;
}

bool deepseek_read_layer_types(model_shape *shape, const json_t *config, error *err) {
    return deepseek_count_layers(shape, config, "dense", "sparse", &shape->routing.dense_layers, err);
}

tensor_axis extent_selection_bias(extent_site at) {
    return axis_of(at.shape->routing.gating == GATING_SOFTMAX ? 0 : at.shape->experts);
}

static tensor_axis extent_shared_experts(extent_site at) {
    return axis_of(at.shape->routing.shared_experts * at.shape->expert_width);
}

const tensor_rule deepseek_dense_tensors[] = {DECODER_FFN_MATRICES, {0}};

const tensor_rule deepseek_expert_tensors[] = {
    DECODER_EXPERT_MATRICES("mlp.gate", "mlp.experts", "gate_proj", "up_proj", "down_proj"),
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias", extent_selection_bias, NULL,
     RULE_WHOLE_NAMES | RULE_OPTIONAL},
    {"ffn_gate_shexp", "mlp.shared_experts.gate_proj", extent_width, extent_shared_experts, 0},
    {"ffn_up_shexp", "mlp.shared_experts.up_proj", extent_width, extent_shared_experts, 0},
    {"ffn_down_shexp", "mlp.shared_experts.down_proj", extent_shared_experts, extent_width, 0},
    {0},
};

/* The last two repeat the model's own embedding and output matrix. */
const tensor_rule deepseek_mtp_tensors[] = {
    {"nextn.enorm", "enorm", extent_width, NULL, 0},
    {"nextn.hnorm", "hnorm", extent_width, NULL, 0},
    {"nextn.eh_proj", "eh_proj", extent_two_widths, extent_width, 0},
    {"nextn.shared_head_norm", "shared_head.norm", extent_width, NULL, 0},
    {"nextn.embed_tokens", "embed_tokens", extent_width, extent_vocabulary, RULE_IDLE},
    {"nextn.shared_head_head", "shared_head.head", extent_width, extent_vocabulary, RULE_IDLE},
    {0},
};
