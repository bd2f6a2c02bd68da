/* The made-up image of the multimodal regime. */
#pragma once

#include "eval/contract/contract.h"
#include "session/session.h"

/* Raises *context by the most tokens that the regime's image can become, within the model's own context. */
bool picture_add_context(const char *gguf_path, const char *mmproj_path, const regime_terms *terms,
                         int *context, error *err);
/* Adds an image to the inputs, and appends its tokens. Each seed gives other pixels. */
bool picture_add(image_inputs *images, const session *run, const regime_terms *terms, uint64_t seed,
                 token_list *out, error *err);
