/* The indexer of sparse attention, which plain and latent attention share: see indexer_spec. */
#pragma once

#include "model/extent.h"

extent extent_indexer_heads, extent_indexer_key, extent_indexer_queries;

/* For a family that has_indexer, once its RoPE is complete. */
bool indexer_check(const model_shape *shape, error *err);
/* Its sizes without its weights; zeroed in other families. */
indexer_spec indexer_outline(const model_shape *shape, const layer_spec *layer);
