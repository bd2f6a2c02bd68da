/* Seeded random values, tensors of any type, and small programs made of them. */
#pragma once

#include "backend/program.h"
#include "base/arena.h"
#include "base/util.h"

/* Uniform in (-size, size). */
float *random_floats(arena *mem, uint64_t *seed, size_t count, float size);
/* Blocks of random bytes, kept only if they decode to moderate values, so that every field is exercised. */
tensor *random_tensor(arena *mem, uint64_t *seed, tensor_type type, int columns, int rows);
/* Sets every byte to `value`, except where that would make a block's values huge or not finite. */
void fill_codes(tensor *t, uint8_t value);

typedef struct program_recipe {
    tensor_type type;
    int width, ffn_width, vocabulary, layers;
    int heads, kv_heads, head_size, window;
    int experts; /* 0, or how many replace the even layers' FFN; a row uses three */
} program_recipe;

/* Even layers are like Qwen3's and odd ones like GPT-2's, so that every form of every op appears. */
program *random_program(arena *mem, uint64_t *seed, const program_recipe *recipe);
/* Has the ops and features that those lack: a delta-rule layer, gated attention, a borrowed cache, inputs for
 * each layer, fused and shared experts, a rope on several axes, and two given vectors a row. `layers` is
 * ignored, and `heads` is also the delta rule's value heads. Without `recurrent`, the delta rule is left out.
 */
program *random_hybrid(arena *mem, uint64_t *seed, const program_recipe *recipe, bool recurrent);
