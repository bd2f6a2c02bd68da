/* What a model is and what it needs, from its headers alone. Any architecture will do. */
#pragma once

#include "backend/backend.h"
#include "format/gguf.h"
#include "hub/hub.h"
#include "model/family.h"

typedef struct weight_count {
    uint64_t tensors, values, bytes;
} weight_count;

/* Sizes that the metadata does not give are 0. */
typedef struct summary {
    gguf *file;           /* NULL for a Hugging Face folder, of which only config.json is read */
    metadata from_config; /* for a folder: the shape keys that its GGUF would have */
    const metadata *meta;
    const char *architecture; /* or NULL */
    int64_t layers, width, vocabulary, context;
    weight_count by_type[TYPE_LIMIT], weights; /* a folder has only weights.values */
    uint64_t cached_values; /* KV cache values for one token, if every layer has plain attention */
    bool supported;
    model_shape shape; /* if so */
    error why_not;
} summary;

/* Close `out` whether this succeeds or not. It must not be moved. */
bool summary_open(summary *out, const model_source *origin, error *err);
void summary_close(summary *s);

/* The bytes of cache and state that one sequence of this length takes. */
uint64_t summary_cache_bytes(const summary *s, int64_t context, cache_type type);
