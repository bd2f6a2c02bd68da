/* What Gemma 4's unified models have in place of an encoder: a token's pixels go through two matrices, with
 * norms around them. The config divides a token into patches, but here a token is one patch. */
#include "model/vision/gemma4_images.h"

#include "base/util.h"
#include "model/config.h"

#define LAYER_NORM_EPSILON 1e-5f /* PyTorch's default, whatever the config says */

enum {
    PIXEL_NORM,
    PATCH_NORM,
    POSITION_NORM,
    NORM_COUNT
};

static const char *const norm_names[NORM_COUNT] = {"v.patch_norm.1", "v.patch_norm.2", "v.patch_norm.3"};

static const config_key config_keys[] = {
    {"mm_embed_dim", VISION_FIELD(width), KEY_INT, 3840},
    {"patch_size", VISION_FIELD(patch), KEY_INT, 16},
    {"pooling_kernel_size", VISION_FIELD(merge), KEY_INT, 3},
    {"mm_posemb_size", VISION_FIELD(table_side), KEY_INT, 1120},
    {"rms_norm_eps", VISION_FIELD(epsilon), KEY_REAL, 1e-6},
    {0},
};

static void join_patches(vision_shape *s) {
    s->patch = (int)MIN((int64_t)s->patch * s->merge, INT32_MAX);
    s->merge = 1;
}

static bool read_config(vision_shape *s, const json_t *config, const json_t *vision, const json_t *processor,
                        error *err) {
    if (!config_read_keys(s, vision, config_keys, err))
        return false;
    join_patches(s);
    return gemma4_read_config(s, config, processor, true, err);
}

static void read_file(vision_shape *s, const gguf *file) {
    gemma4_read_file(s, file);
    join_patches(s);
}

static bool list_tensors(const vision_shape *s, vision_tensors *out) {
    const int w = s->width, values = patches_values(s);
    const struct axis_swap channels = gemma4_channels_first(s);
    const vision_tensor inputs[] = {
        {"v.patch_norm.1.weight", "patch_ln1.weight", {values}, .swap = channels},
        {"v.patch_norm.1.bias", "patch_ln1.bias", {values}, .swap = channels},
        {"v.patch_embd.weight", "patch_dense.weight", {values, w}, .is_matrix = true, .swap = channels},
        {"v.patch_embd.bias", "patch_dense.bias", .dims = {w}},
        {"v.position_embd.weight", "pos_embedding", {w, s->table_side, 2}, .swap = {s->table_side, 2, w}},
    };
    const vision_module norms[] = {{norm_names[PATCH_NORM], "patch_ln2", 0, w},
                                   {norm_names[POSITION_NORM], "pos_norm", 0, w}};
    const vision_module projector = {"mm.input_projection", "embedding_projection", w, s->out_width};
    return vision_add_tensors(out, inputs, COUNT_OF(inputs)) &&
           vision_add_modules(out, (name_prefixes){0}, norms, COUNT_OF(norms), true) &&
           vision_add_modules(out, (name_prefixes){0}, &projector, 1, false);
}

typedef struct unified_parts {
    const tensor *positions;
    norm norms[NORM_COUNT], projector_norm;
    int patch_op, projector_op;
} unified_parts;

static const void *build(assembly *a) {
    unified_parts *parts = assembly_reserve(a, 1, sizeof *parts);
    if (!parts)
        return NULL;
    for (int i = 0; i < NORM_COUNT; i++) {
        parts->norms[i] = assembly_norm(a, norm_names[i]);
        parts->norms[i].epsilon = LAYER_NORM_EPSILON;
    }
    parts->positions = assembly_tensor(a, "v.position_embd", "weight");
    parts->projector_norm = assembly_plain_norm(a, a->shape->width);
    parts->patch_op = assembly_product(a, assembly_linear(a, "v.patch_embd"));
    parts->projector_op = assembly_product(a, assembly_linear(a, "mm.input_projection"));
    return parts;
}

static bool embed(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const unified_parts *parts = pieces->parts;
    pieces_normalize(&parts->norms[PIXEL_NORM], job->normed, job->normed,
                     (size_t)patches_count(job->grid, s) * patches_values(s), patches_values(s));
    if (!pieces_embed(pieces, job, parts->patch_op, err))
        return false;
    pieces_normalize(&parts->norms[PATCH_NORM], job->residual, job->residual,
                     pieces_residual_values(pieces, job), s->width);
    gemma4_add_positions(s, parts->positions, job);
    return true;
}

static bool project(const tower_pieces *pieces, vision_job *job, error *err) {
    const unified_parts *parts = pieces->parts;
    const size_t count = pieces_residual_values(pieces, job);
    pieces_normalize(&parts->norms[POSITION_NORM], job->residual, job->residual, count, pieces->shape->width);
    pieces_normalize(&parts->projector_norm, job->normed, job->residual, count, pieces->shape->width);
    return pieces_project(pieces, job, parts->projector_op, 0, err);
}

const vision_kind gemma4_unified_tower = {
    GEMMA4_TOWER,
    .projector_type = "gemma4uv",
    .model_types = "gemma4_unified",
    .source_roots = "vision_embedder. embed_vision.multimodal_embedder. embed_vision.",
    .read_config = read_config,
    .read_file = read_file,
    .list_tensors = list_tensors,
    .build = build,
    .embed = embed,
    .project = project,
};
