/* The text models of Mistral Small 3.1 and 3.2, which are Mistral's, and of Ministral 3, whose queries grow
 * with their position. Both are published as model_type mistral3, beside a vision tower. */
#include "model/families/decoder.h"

#include "model/config.h"

static const config_key ministral3_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 262144},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 8},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 128},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 0},
    {0},
};

static bool read_growth(model_shape *shape, const json_t *config, error *err) {
    int original = shape->rope.original_context;
    const config_key keys[] = {
        {"llama_4_scaling_beta", SHAPE_FIELD(query_growth), KEY_REAL, KEY_REQUIRED},
        {original ? NULL : "original_max_position_embeddings", SHAPE_FIELD(rope.original_context), KEY_INT,
         KEY_REQUIRED},
        {0},
    };
    return config_read_keys(shape, config_rope_scaling(config), keys, err);
}

#define MISTRAL3_FAMILY                                                                                      \
    DECODER_FAMILY, .architecture = "mistral3", .has_query_growth = true, .gguf_only = true,                 \
                    .windows = WINDOWS_EVERYWHERE, .source_towers = "vision_tower multi_modal_projector",    \
                    .layer_tensors = llama_layer_tensors

const family ministral3_family = {
    MISTRAL3_FAMILY,
    .model_types = "ministral3 mistral3",
    .text_type = "ministral3",
    .own_config = ministral3_config,
    .finish_config = read_growth,
};

const family mistral3_family = {
    MISTRAL3_FAMILY,
    .model_types = "mistral3",
    .own_config = mistral_config,
    .assumed = "model_type=mistral",
};
