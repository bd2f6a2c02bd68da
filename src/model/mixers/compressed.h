/* Attention over a window and over compressed runs of positions (DeepSeek-AI, "DeepSeek-V4"): see
 * compressed_spec. */
#pragma once

#include "model/builder.h"

/* The ratios of CSA, whose runs overlap and are selected by an indexer, and of HCA. */
enum {
    RATIO_SPARSE = 4,
    RATIO_HEAVY = 128,
};

extern const mixer compressed_mixer;

/* What a layer's compressors read and give, and the indexer's sizes. They are 0 where it has none. */
extent extent_ratio, extent_compressor, extent_entry, extent_indexer_compressor, extent_indexer_entry;
extent extent_selecting_heads, extent_selecting_queries;
extent extent_heads, extent_group, extent_group_output, extent_group_outputs;

/* The RoPE of the layers that compress, or of the others. */
rope_settings compressed_rope(const model_shape *shape, bool compresses);
/* SLOT_BRANCH = attention(SLOT_NORMED), with the tensors under llama.cpp's names. */
void emit_compressed_attention(builder *b);
