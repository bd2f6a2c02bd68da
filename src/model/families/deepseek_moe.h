/* What DeepSeek's mixtures and those that follow them have in common: dense layers first, then routed experts
 * beside shared ones, and an MTP layer that is numbered as one more layer. */
#pragma once

#include "model/families/decoder.h"

extent extent_selection_bias;
extern const tensor_rule deepseek_dense_tensors[], deepseek_expert_tensors[], deepseek_mtp_tensors[];

/* A GGUF without expert_weights_norm leaves the routing weights as they are. */
void deepseek_start_metadata(model_shape *shape);
/* Counts the layers of the `first` type, which mlp_layer_types must start with, if the config has that list.
 */
bool deepseek_count_layers(const model_shape *shape, const json_t *config, const char *first,
                           const char *rest, int *count, error *err);
/* The same for the dense layers. */
bool deepseek_read_layer_types(model_shape *shape, const json_t *config, error *err);

#define DEEPSEEK_MOE_FAMILY                                                                                  \
    DECODER_BASICS, .activations = "silu swish", .tensors = decoder_tensors, .has_routing_shape = true,      \
                    .dense_tensors = deepseek_dense_tensors, .expert_tensors = deepseek_expert_tensors,      \
                    .mtp_tensors = deepseek_mtp_tensors, .start_metadata = deepseek_start_metadata,          \
                    .gguf_only = true

#define SIGMOID_ROUTER "scoring_func=sigmoid topk_method=noaux_tc moe_layer_freq=1"

/* A config's keys for the experts. The arguments are transformers' defaults. */
// clang-format off
#define DEEPSEEK_EXPERT_KEYS(count, used, width, shared, factor)                            \
    {"n_routed_experts num_local_experts num_experts", SHAPE_FIELD(experts), KEY_INT, count}, \
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, used},                      \
    {"moe_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, width},                   \
    {"n_shared_experts", SHAPE_FIELD(routing.shared_experts), KEY_INT_OR_NULL, shared},     \
    {"routed_scaling_factor", SHAPE_FIELD(routing.scale), KEY_REAL, factor}

#define SIGMOID_ROUTER_KEYS(dense, count, used)                                     \
    {"", SHAPE_FIELD(routing.gating), KEY_INT, GATING_SIGMOID},                     \
    {"norm_topk_prob", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},             \
    {"first_k_dense_replace", SHAPE_FIELD(routing.dense_layers), KEY_INT, dense},   \
    {"n_group", SHAPE_FIELD(routing.groups), KEY_INT_OR_NULL, count},               \
    {"topk_group", SHAPE_FIELD(routing.groups_used), KEY_INT_OR_NULL, used}
// clang-format on
