/* What one kind of tower says about itself: its settings and tensors, what it makes of a picture, the text
 * around that in a prompt, and its arithmetic. layout.c lists the kinds, and tower.c runs them. */
#pragma once

#include "model/vision/patches.h"
#include "model/vision/pieces.h"

#define VISION_KEY(name) "clip.vision." name
#define VISION_MERGE_KEY VISION_KEY("projector.scale_factor")
#define VISION_FIELD(field) offsetof(vision_shape, field)

/* Lists are separated by spaces. */
struct vision_kind {
    const char *projector_type; /* the mmproj file's */
    const char *model_types;    /* config.json's */
    const char *architecture;   /* of the language model; NULL for any that has M-RoPE */
    const char
        *source_roots; /* what the tower's tensors start with, after "model."; the first match counts */
    const char *source_unused; /* NULL, or what those start with, after their root, that are left out */
    bool has_layers;
    bool normalizes;     /* the default of the processor's do_normalize */
    image_filter filter; /* and that of its `resample` */

    /* `vision` is the config's vision_config. Both fill in what layout.c does not, before it checks the
     * sizes.
     */
    bool (*read_config)(vision_shape *s, const json_t *config, const json_t *vision, const json_t *processor,
                        error *err);
    void (*read_file)(vision_shape *s, const gguf *file);
    bool (*check)(const vision_shape *s, error *err); /* may be NULL */
    void (*write_keys)(const vision_shape *s, metadata *meta);
    bool (*list_tensors)(const vision_shape *s, vision_tensors *out); /* false without memory */

    /* These three may be NULL if a picture is just stretched to the view_side. */
    grid_limits (*limit)(const vision_shape *s, const vision_options *wanted, bool on_gpu);
    vision_layout (*lay_out)(const vision_shape *s, grid_limits limits, int height, int width);
    bool (*resize)(const vision_shape *s, vision_layout layout, image *out, const image *picture, error *err);

    vision_prompt prompt;
    /* The text before a picture's tokens and after them. If a picture has several views, `write_before` gives
     * the first instead. */
    const char *before, *after;
    void (*write_before)(buffer *out, vision_layout layout, int view);
    int framing_tokens; /* the most that such text has, for one view */

    bool needs_cpu;
    int (*scratch_width)(const vision_shape *s); /* of job->scratch, a patch; NULL for none */
    /* Adds the ops, and returns what the other three find in `pieces->parts`. */
    const void *(*build)(assembly *a);
    /* From the patches' values in job->normed to job->residual. */
    bool (*embed)(const tower_pieces *pieces, vision_job *job, error *err);
    /* Runs at least one layer, and raises job->layers_done. */
    bool (*run_layers)(const tower_pieces *pieces, vision_job *job, error *err);
    /* From job->residual to the view's rows. */
    bool (*project)(const tower_pieces *pieces, vision_job *job, error *err);
};

/* A number from the file's metadata; 0 if it is absent or negative. */
int vision_file_int(const metadata *meta, const char *key);
int vision_file_merge(const metadata *meta, int fallback);
/* Fails unless each head can turn on two axes. */
bool vision_check_rope(const vision_shape *s, error *err);
/* For a setting that the file has no key for, so that llama.cpp assumes it. */
bool vision_check_fixed(const json_t *holder, const char *key, double value, error *err);
bool vision_check_activation(const json_t *vision, const char *key, error *err);
/* Sets out_width from the language model's config, in which it has this default. */
bool vision_read_text_width(vision_shape *s, const json_t *config, int fallback, error *err);

/* A weight and perhaps a bias. One without inputs is a norm. */
typedef struct vision_module {
    const char *name, *source;
    int inputs, outputs;
} vision_module;

typedef struct name_prefixes {
    char name[48], source[48];
} name_prefixes;

/* `source_layers` is followed by the layer's number in the source's names. */
name_prefixes vision_layer_prefixes(const char *source_layers, int layer);
/* These two are false without memory. The tensors' dim_count, unused dims, frames and source_columns may be
 * 0, and are filled in. */
bool vision_add_tensors(vision_tensors *out, const vision_tensor *list, size_t count);
bool vision_add_modules(vision_tensors *out, name_prefixes prefixes, const vision_module *modules,
                        size_t count, bool has_biases);
