#include "model/vision/siglip.h"

#include "base/util.h"
#include "model/config.h"

#define SIDE_KEY VISION_KEY("image_size")

enum {
    MOST_SIDE = 4096, /* in pixels */
    MOST_SIDE_PATCHES = 128,
};

static const config_key config_keys[] = {
    {"intermediate_size", VISION_FIELD(ffn_width), KEY_INT, 3072},
    {"num_hidden_layers", VISION_FIELD(layers), KEY_INT, 12},
    {"image_size", VISION_FIELD(view_side), KEY_INT, 224},
    {"layer_norm_eps", VISION_FIELD(epsilon), KEY_REAL, 1e-6},
    {0},
};

bool siglip_read_config(vision_shape *s, const json_t *vision, const config_key *sizes, error *err) {
    if (!config_read_keys(s, vision, config_keys, err) || !config_read_keys(s, vision, sizes, err))
        return false;
    s->table_side = s->view_side / MAX(s->patch, 1);
    return vision_check_activation(vision, "hidden_act", err) &&
           vision_check_fixed(vision, "num_channels", 3, err);
}

void siglip_read_file(vision_shape *s, const gguf *file, int merge) {
    s->view_side = vision_file_int(&file->meta, SIDE_KEY);
    s->table_side = s->view_side / MAX(s->patch, 1);
    s->merge = vision_file_merge(&file->meta, merge);
    /* llama.cpp's converter once wrote them so, and many published files are from then. */
    const tensor *down = gguf_find_tensor(file, "v.blk.0.ffn_down.weight");
    s->swapped_ffn = down && down->dims[0] != (uint64_t)s->ffn_width;
}

bool siglip_check(const vision_shape *s, error *err) {
    if (s->view_side > MOST_SIDE || s->table_side > MOST_SIDE_PATCHES)
        return fail(err, "the vision tower's image_size may be at most %d pixels and %d patches", MOST_SIDE,
                    MOST_SIDE_PATCHES);
    return s->table_side % s->merge == 0 ||
           fail(err, "the vision tower's %d patches a side do not make tokens of %d", s->table_side,
                s->merge);
}

void siglip_write_keys(const vision_shape *s, metadata *meta) {
    meta_set_u32(meta, SIDE_KEY, s->view_side);
    meta_set_u32(meta, VISION_MERGE_KEY, s->merge);
}

bool siglip_list_tensors(const vision_shape *s, vision_tensors *out) {
    const int w = s->width, p = s->patch;
    const vision_tensor inputs[] = {
        {"v.patch_embd.weight", "embeddings.patch_embedding.weight", .dims = {p, p, 3, w}},
        {"v.patch_embd.bias", "embeddings.patch_embedding.bias", .dims = {w}},
        {"v.position_embd.weight", "embeddings.position_embedding.weight",
         .dims = {w, (uint64_t)s->table_side * s->table_side}},
    };
    const vision_module layer[] = {{"ln1", "layer_norm1", 0, w},
                                   {"attn_q", "self_attn.q_proj", w, w},
                                   {"attn_k", "self_attn.k_proj", w, w},
                                   {"attn_v", "self_attn.v_proj", w, w},
                                   {"attn_out", "self_attn.out_proj", w, w},
                                   {"ln2", "layer_norm2", 0, w},
                                   {s->swapped_ffn ? "ffn_down" : "ffn_up", "mlp.fc1", w, s->ffn_width},
                                   {s->swapped_ffn ? "ffn_up" : "ffn_down", "mlp.fc2", s->ffn_width, w}};
    const vision_module last = {"v.post_ln", "post_layernorm", 0, w};
    bool ok = vision_add_tensors(out, inputs, COUNT_OF(inputs));
    for (int i = 0; ok && i < s->layers; i++)
        ok = vision_add_modules(out, vision_layer_prefixes("encoder.layers.", i), layer, COUNT_OF(layer),
                                true);
    return ok && vision_add_modules(out, (name_prefixes){0}, &last, 1, true);
}

siglip_parts *siglip_build(assembly *a) {
    siglip_parts *parts = assembly_reserve(a, 1, sizeof *parts);
    if (!parts)
        return NULL;
    parts->positions = assembly_tensor(a, "v.position_embd", "weight");
    parts->patch_op = assembly_patches(a, assembly_floats(a, assembly_tensor(a, "v.patch_embd", "weight")));
    parts->first_layer_op = assembly_layers(a, NULL);
    parts->last_norm = assembly_norm(a, "v.post_ln");
    return parts;
}

bool siglip_embed(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const siglip_parts *parts = pieces->parts;
    if (!pieces_embed(pieces, job, parts->patch_op, err))
        return false;
    for (size_t i = 0; i < (size_t)patches_count(job->grid, s); i++) {
        const int32_t *at = job->mrope_positions + i * ROPE_AXES;
        patches_add_entry(job->residual + i * s->width, parts->positions,
                          (size_t)at[AXIS_ROW] * s->table_side + at[AXIS_COLUMN], 1, job->normed);
    }
    return true;
}

bool siglip_run_layers(const tower_pieces *pieces, vision_job *job, error *err) {
    return pieces_run_layers(pieces, job, ((const siglip_parts *)pieces->parts)->first_layer_op, err);
}

void siglip_finish(const tower_pieces *pieces, vision_job *job) {
    pieces_normalize(&((const siglip_parts *)pieces->parts)->last_norm, job->normed, job->residual,
                     pieces_residual_values(pieces, job), pieces->shape->width);
}
