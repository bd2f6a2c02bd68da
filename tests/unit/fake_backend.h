/* The backend under a fake engine, and the model that it computes. */
#pragma once

#include "fake_engine.h"

/* Without its engine and its tokenizer. */
fake_engine *fake_backend_create(fake_setup setup);

/* All that a row is given, as one number. `input_embeds` and `mrope_positions` may be NULL. */
uint64_t fake_input(int32_t token, int position, const float *input_embeds, const int32_t *mrope_positions);
/* What a row puts in its page, after rows whose hash is `earlier`. */
uint64_t fake_next_state(const fake_engine *fake, uint64_t earlier, uint64_t input);
void fake_logits(const fake_engine *fake, uint64_t state, int position, float *logits);
