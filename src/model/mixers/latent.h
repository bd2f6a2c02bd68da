/* Multi-head latent attention (MLA; DeepSeek-AI, "DeepSeek-V2"): see latent_spec. A layer's head_size is that
 * of a query as the checkpoint has it: the values that RoPE leaves alone, and then those that it rotates. */
#pragma once

#include "model/builder.h"
#include "model/mixers/indexer.h"

extern const mixer latent_mixer;

/* Queries come from one matrix, or through a low rank. The extents of the form that a model lacks are 0. */
extent extent_direct_queries, extent_query_rank;
extent extent_latent, extent_latent_key, extent_unrotated, extent_value_head, extent_value_heads;

/* residual += MLA(SLOT_NORMED), with the tensors under llama.cpp's names. */
void emit_latent_attention(builder *b);
