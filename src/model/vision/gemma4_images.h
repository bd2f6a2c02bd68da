/* What Gemma 4's two towers share. A picture keeps its proportions and fills a budget of tokens, and a
 * patch's position is the sum of an entry for its column and one for its row. */
#pragma once

#include "model/vision/kind.h"

/* `bidirectional` is the default of the language model's use_bidirectional_attention. The patch size and the
 * merge have been read. */
bool gemma4_read_config(vision_shape *s, const json_t *config, const json_t *processor, bool bidirectional,
                        error *err);
void gemma4_read_file(vision_shape *s, const gguf *file);
void gemma4_write_keys(const vision_shape *s, metadata *meta);
grid_limits gemma4_limit(const vision_shape *s, const vision_options *wanted, bool on_gpu);
vision_layout gemma4_lay_out(const vision_shape *s, grid_limits limits, int height, int width);

/* For a tensor whose source has a patch's values a pixel at a time, rather than a channel at a time. */
struct axis_swap gemma4_channels_first(const vision_shape *s);
/* Adds to job->residual, and overwrites job->normed. */
void gemma4_add_positions(const vision_shape *s, const tensor *table, vision_job *job);

/* The per-layer embeddings of an image's tokens are those of <pad>. */
#define GEMMA4_TOWER                                                                                         \
    .architecture = "gemma4", .filter = IMAGE_BICUBIC, .write_keys = gemma4_write_keys,                      \
    .limit = gemma4_limit, .lay_out = gemma4_lay_out,                                                        \
    .prompt = {"<pad>", {"<|image>", "<image|>"}, SPACING_TRIMMED}, .before = "<|image>",                    \
    .after = "<image|>", .framing_tokens = 2, .needs_cpu = true
