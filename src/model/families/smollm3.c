/* SmolLM3: Llama without RoPE in every fourth layer. */
#include "model/families/decoder.h"

#include <string.h>

#include "model/config.h"

enum {
    NOPE_PERIOD = 4, /* a GGUF has no key for another */
};

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 4},
    {"tie_word_embeddings", SHAPE_FIELD(tied), KEY_BOOL, true},
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 2e6},
    {0},
};

/* Despite its name, no_rope_layers has a 1 for each layer with RoPE. */
static bool check_layers(model_shape *shape, const json_t *config, error *err) {
    static const config_key keys[] = {{"no_rope_layer_interval", 0, KEY_INT, NOPE_PERIOD}, {0}};
    const json_t *flags = json_member(config, "no_rope_layers"), *types = json_member(config, "layer_types");
    int period = NOPE_PERIOD;
    if (!flags && !config_read_keys(&period, config, keys, err))
        return false;
    if (period != NOPE_PERIOD)
        return fail(err, "no_rope_layer_interval is only supported as %d", NOPE_PERIOD);
    for (size_t layer = 0; layer < (size_t)shape->layers; layer++) {
        const json_t *flag = json_array_get(flags, layer);
        const char *type = json_string_value(json_array_get(types, layer));
        bool rotates = json_is_true(flag) || json_number_value(flag) != 0;
        if (flags && (!flag || rotates != ((layer + 1) % NOPE_PERIOD != 0)))
            return fail(err,
                        "no_rope_layers is only supported as 0 in every fourth layer and 1 in the others");
        if (types && (!type || strcmp(type, attention_mixer.layer_type) != 0))
            return fail(err, "layer_types must give full_attention for layer %zu", layer);
    }
    return true;
}

const family smollm3_family = {
    DECODER_FAMILY,
    .architecture = "smollm3",
    .model_types = "smollm3",
    .own_config = own_config,
    .assumed = "use_sliding_window=false",
    .finish_config = check_layers,
    .nope_period = NOPE_PERIOD,
    .gguf_only = true,
    .layer_tensors = llama_layer_tensors,
};
