/* SigLIP's image encoder (Zhai et al., 2023): a ViT for squares of one size. Several kinds of tower put a
 * projector of their own after it. */
#pragma once

#include "model/vision/kind.h"

typedef struct siglip_parts {
    const tensor *positions;
    int patch_op, first_layer_op;
    norm last_norm;
    /* The kind fills in these. */
    norm projector_norm;
    int projector_op;
} siglip_parts;

/* Reads what every config has. `sizes` has hidden_size, num_attention_heads and patch_size, whose defaults
 * differ. */
bool siglip_read_config(vision_shape *s, const json_t *vision, const config_key *sizes, error *err);
/* `merge` holds unless the file names one. */
void siglip_read_file(vision_shape *s, const gguf *file, int merge);
bool siglip_check(const vision_shape *s, error *err);
void siglip_write_keys(const vision_shape *s, metadata *meta);
bool siglip_list_tensors(const vision_shape *s, vision_tensors *out);

/* NULL without memory. */
siglip_parts *siglip_build(assembly *a);
bool siglip_embed(const tower_pieces *pieces, vision_job *job, error *err);
bool siglip_run_layers(const tower_pieces *pieces, vision_job *job, error *err);
/* Leaves the encoder's output in job->normed. */
void siglip_finish(const tower_pieces *pieces, vision_job *job);

#define SIGLIP_TOWER                                                                                         \
    .source_unused = "head.", .has_layers = true, .normalizes = true, .embed = siglip_embed,                 \
    .run_layers = siglip_run_layers
