/* The language model of Idefics3 and SmolVLM: Llama, under another name in the checkpoint. */
#include "model/families/decoder.h"

const family idefics3_family = {
    .architecture = "llama",
    .model_types = "idefics3 smolvlm",
    .config = decoder_config,
    .activations = "silu swish",
    .assumed = "model_type=llama",
    .uses_rope = true,
    .gguf_only = true,
    .source_root = "model.text_model.",
    .source_layers = "layers.",
    .source_unused = "rotary_emb.inv_freq",
    .source_towers = "vision_model connector",
    .tensors = decoder_tensors,
    .layer_tensors = llama_layer_tensors,
    .emit_layer = emit_decoder_layer,
};
