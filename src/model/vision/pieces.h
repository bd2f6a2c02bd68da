/* A tower as one bidirectional program, which is run a piece at a time: rows change in number and width from
 * one piece to the next, and the host works on them in between. */
#pragma once

#include "model/vision/tower.h"

#define VISION_LAYER_PREFIX "v.blk.%d."

typedef struct tower_pieces {
    const vision_shape *shape;
    program prog;
    const void *parts;      /* the kind's own */
    uint64_t decoded_bytes; /* of the weights that are also held as f32 */
    bool on_gpu;
    backend *device;
    int32_t *pages;
} tower_pieces;

/* Builds the program. Every tensor has been checked, so only memory can run out; that is noted, and reported
 * once. What it makes points into the file and into `mem`. */
typedef struct assembly {
    tower_pieces *pieces;
    const gguf *file;
    const vision_shape *shape;
    arena *mem;
    char prefix[32]; /* of the modules that are named next */
    bool failed;
} assembly;

assembly assembly_start(tower_pieces *pieces, const gguf *file, const vision_shape *shape, arena *mem);
void assembly_enter_layer(assembly *a, int layer);
void *assembly_reserve(assembly *a, size_t count, size_t size);

/* NULL if the file has no such tensor. */
const tensor *assembly_tensor(const assembly *a, const char *module, const char *part);
/* A copy that the caller may change; NULL for NULL. */
float *assembly_floats(assembly *a, const tensor *t);
/* An f32 matrix of these values, named as `like`. */
const tensor *assembly_matrix(assembly *a, const tensor *like, const float *values, int inputs, int outputs);
linear assembly_linear(assembly *a, const char *module);
/* LayerNorm if the module has a bias, and otherwise RMSNorm. */
norm assembly_norm(assembly *a, const char *module);
/* An RMSNorm that has no weight. */
norm assembly_plain_norm(assembly *a, int width);
/* 2D RoPE: the first half of a head's pairs follow `first_axis`, and the rest, at the same frequencies, the
 * other one. */
const rope_spec *assembly_rope(assembly *a, float base, int first_axis);

/* Into SLOT_RESIDUAL from another slot, an op adds. */
op *assembly_op(assembly *a, op_kind kind, slot in, int in_width, slot out, int out_width);
/* These add a piece from the residual to the residual, and return its op's number. */
int assembly_product(assembly *a, linear by);
int assembly_mlp(assembly *a, const char *up, const char *down, activation function);
/* The convolution v.patch_embd, with these values for its weight. */
int assembly_patches(assembly *a, const float *weights);
/* A ViT's layers, with a LayerNorm before attention and before a plain FFN. `rope` may be NULL. */
int assembly_layers(assembly *a, const rope_spec *rope);

/* Runs ops on `rows` rows of the job's next view. The result lasts until the next piece runs; NULL on
 * failure.
 */
const float *pieces_run(const tower_pieces *self, const vision_job *job, const float *input, int rows,
                        int first_op, int op_count, error *err);
/* Makes job->residual from job->normed by one op. */
bool pieces_embed(const tower_pieces *self, vision_job *job, int op_number, error *err);
/* Goes on through the layers that assembly_layers() put at `first_op`, and stops after any that is tapped. */
bool pieces_run_layers(const tower_pieces *self, vision_job *job, int first_op, error *err);
/* Makes vector number `index` of each of the view's tokens from job->normed, by one op. */
bool pieces_project(const tower_pieces *self, vision_job *job, int op_number, int index, error *err);
size_t pieces_residual_values(const tower_pieces *self, const vision_job *job);
/* Norms each run of `width` among `count` values. `out` may be `in`. */
void pieces_normalize(const norm *how, float *out, const float *in, size_t count, int width);
