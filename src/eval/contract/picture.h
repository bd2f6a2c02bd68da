/* The made-up image of the multimodal regime. */
#pragma once

#include "session/session.h"
#include "eval/contract/contract.h"

/* Raises *context by the most tokens that the regime's image can become, within the model's own context. */
bool picture_add_context(const char *gguf_path, const char *mmproj_path, const regime_terms *terms,
                         int *context, error *err);
/* Adds an image to the album, and appends its tokens. Each seed gives other pixels. */
bool picture_add(album *images, const runtime *run, const regime_terms *terms, uint64_t seed, token_list *out,
                 error *err);
