/* From whatever the user calls a model to a GGUF that can be run. */
#pragma once

#include "hub/hub.h"

/* Returns the path of a GGUF, which the caller frees. `model` is a GGUF, a Hugging Face folder or a hub
 * reference. A GGUF is returned as it is unless a quant is asked for; anything else is converted once, into
 * ingot's cache, and again only when the source changes.
 *
 * `quant` may be NULL, and overrides a `:quant` in `model`. The default is q8_0 under a billion parameters
 * and q4_k_m from there up. 0 threads means all. */
char *resolve_model(const char *model, const char *quant, int threads, error *err);
/* The same for what source_locate() found, with a PEFT adapter merged in unless `adapter` is NULL. `quant` is
 * required. The result is cached under the repository's name. */
char *resolve_source(const model_source *origin, const char *adapter, const char *quant, int threads,
                     error *err);
