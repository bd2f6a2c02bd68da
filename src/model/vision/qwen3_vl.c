/* The tower of Qwen3-VL and Qwen3.5. */
#include "model/vision/layout.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "quant/quant.h"

#define PROJECTOR_TYPE "qwen3vl_merger"
#define KEY(name) "clip.vision." name

const char *const vision_token_names[3] = {"<|vision_start|>", "<|image_pad|>", "<|vision_end|>"};

static const char *const model_types[] = {"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"};

static const struct size_key {
    const char *config, *file;
    size_t offset;
    int most;
} sizes[] = {
    {"hidden_size", KEY("embedding_length"), offsetof(vision_shape, width), 1 << 14},
    {"intermediate_size", KEY("feed_forward_length"), offsetof(vision_shape, ffn_width), 1 << 16},
    {"depth", KEY("block_count"), offsetof(vision_shape, layers), VISION_MAX_LAYERS},
    {"num_heads", KEY("attention.head_count"), offsetof(vision_shape, heads), 1 << 10},
    {"patch_size", KEY("patch_size"), offsetof(vision_shape, patch), 64},
    {"out_hidden_size", KEY("projection_dim"), offsetof(vision_shape, out_width), 1 << 16},
};

static bool set_size(vision_shape *s, const struct size_key *key, const char *name, int64_t value,
                     error *err) {
    if (value < 1 || value > key->most)
        return fail(err, "the vision tower's %s must be a whole number from 1 to %d", name, key->most);
    *(int *)((char *)s + key->offset) = (int)value;
    return true;
}

static bool check_shape(const vision_shape *s, error *err) {
    if (s->width % (4 * s->heads))
        return fail(err, "the vision tower's width of %d does not make %d heads that turn on two axes",
                    s->width, s->heads);
    if (s->table_side < 1 || s->table_side > 1024)
        return fail(err, "the vision tower's learned positions must be a square of 1 to 1024 patches a side");
    for (int i = 0; i < 3; i++)
        if (!isfinite(s->mean[i]) || !isfinite(s->deviation[i]) || s->deviation[i] <= 0)
            return fail(err, "image_mean and image_std must be three numbers each, the second above 0");
    return (s->epsilon > 0 && s->epsilon < 1) ||
           fail(err, "the vision tower's epsilon must be between 0 and 1");
}

const char *vision_source_name(const char *name) {
    static const char *const prefixes[] = {"model.visual.", "visual.", "model.language_model.visual."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return name + strlen(prefixes[i]);
    return NULL;
}

bool vision_in_checkpoint(const json_t *config, const safetensors *weights) {
    const char *type = json_member_string(config, "model_type");
    bool known = false;
    for (size_t i = 0; type && i < COUNT_OF(model_types); i++)
        known |= strcmp(type, model_types[i]) == 0;
    for (size_t i = 0; known && i < weights->tensors.count; i++)
        if (vision_source_name(weights->tensors.items[i].name))
            return true;
    return false;
}

/* The file has no keys for these, so llama.cpp assumes them. */
static bool check_fixed(const json_t *holder, const char *key, double value, error *err) {
    return !json_member(holder, key) || fabs(json_member_number(holder, key) / value - 1) < 1e-6 ||
           fail(err, "the vision tower's %s must be %g", key, value);
}

static bool read_taps(vision_shape *s, const json_t *list, error *err) {
    json_int_t previous = -1;
    for (; (size_t)s->taps < json_array_size(list); s->taps++) {
        json_int_t layer = json_integer_value(json_array_get(list, s->taps));
        if (layer <= previous || layer >= s->layers)
            return fail(err, "deepstack_visual_indexes must be layers of the tower, in ascending order");
        s->tapped[layer] = true;
        previous = layer;
    }
    return true;
}

static void read_channels(float out[3], const json_t *given, bool used, float unused) {
    for (size_t i = 0; i < 3; i++) {
        const json_t *value = json_is_array(given) ? json_array_get(given, i) : given;
        out[i] = !used                   ? unused
                 : !given                ? 0.5f
                 : json_is_number(value) ? (float)json_number_value(value)
                                         : NAN;
    }
}

static int read_pixels(const json_t *processor, const char *old_key, const char *key) {
    double pixels = json_member(processor, old_key) ? json_member_number(processor, old_key)
                                                    : json_member_number(json_member(processor, "size"), key);
    return (int)fmin(fmax(pixels, 0), INT32_MAX);
}

bool vision_shape_from_config(vision_shape *out, const json_t *config, const json_t *processor, error *err) {
    const json_t *tower = json_member(config, "vision_config");
    *out = (vision_shape){.epsilon = 1e-6f,
                          .min_pixels = read_pixels(processor, "min_pixels", "shortest_edge"),
                          .max_pixels = read_pixels(processor, "max_pixels", "longest_edge")};
    for (const struct size_key *key = sizes; key < sizes + COUNT_OF(sizes); key++)
        if (!set_size(out, key, key->config, json_integer_value(json_member(tower, key->config)), err))
            return false;
    double side = sqrt(json_member_number(tower, "num_position_embeddings"));
    out->table_side = side == floor(side) ? (int)fmin(side, INT32_MAX) : 0;
    bool normalizes = !json_is_false(json_member(processor, "do_normalize"));
    read_channels(out->mean, json_member(processor, "image_mean"), normalizes, 0);
    read_channels(out->deviation, json_member(processor, "image_std"), normalizes, 1);
    const char *function = json_member_string(tower, "hidden_act");
    if (function && strcmp(function, "gelu_pytorch_tanh") != 0)
        return fail(err, "the vision tower's hidden_act must be gelu_pytorch_tanh");
    return check_fixed(tower, "spatial_merge_size", VISION_MERGE, err) &&
           check_fixed(tower, "temporal_patch_size", VISION_FRAMES, err) &&
           check_fixed(tower, "in_channels", 3, err) &&
           check_fixed(json_member(tower, "rope_parameters"), "rope_theta", VISION_ROPE_BASE, err) &&
           check_fixed(processor, "rescale_factor", 1.0 / 255, err) &&
           read_taps(out, json_member(tower, "deepstack_visual_indexes"), err) && check_shape(out, err);
}

void vision_shape_to_metadata(const vision_shape *s, metadata *meta) {
    meta_set_string(meta, "general.architecture", "clip");
    meta_set_string(meta, "general.type", "mmproj");
    meta_set_bool(meta, "clip.has_vision_encoder", true);
    meta_set_string(meta, "clip.projector_type", PROJECTOR_TYPE);
    meta_set_bool(meta, "clip.use_gelu", true);
    for (const struct size_key *key = sizes; key < sizes + COUNT_OF(sizes); key++)
        meta_set_u32(meta, key->file, *(const int *)((const char *)s + key->offset));
    meta_set_u32(meta, KEY("image_size"), s->table_side * s->patch);
    meta_set_u32(meta, KEY("spatial_merge_size"), VISION_MERGE);
    meta_set_f32(meta, KEY("attention.layer_norm_epsilon"), s->epsilon);
    meta_set_array(meta, KEY("image_mean"), META_F32, s->mean, 3);
    meta_set_array(meta, KEY("image_std"), META_F32, s->deviation, 3);
    meta_set_array(meta, KEY("is_deepstack_layers"), META_BOOL, s->tapped, s->layers);
    if (s->min_pixels)
        meta_set_u32(meta, KEY("image_min_pixels"), s->min_pixels);
    if (s->max_pixels)
        meta_set_u32(meta, KEY("image_max_pixels"), s->max_pixels);
}

/* A module is a weight and a bias. One without inputs is a norm. */
typedef struct module {
    const char *name, *source;
    int inputs, outputs;
} module;

static bool add_modules(vision_tensors *out, const char *prefix, const char *source_prefix,
                        const module *modules, size_t count) {
    for (size_t i = 0; i < 2 * count; i++) {
        const module *m = &modules[i / 2];
        const char *part = i % 2 ? "bias" : "weight";
        vision_tensor t = {.dim_count = 1, .dims = {m->outputs, 1, 1, 1}, .frames = 1};
        if (m->inputs && i % 2 == 0)
            t = (vision_tensor){
                .dim_count = 2, .dims = {m->inputs, m->outputs, 1, 1}, .is_matrix = true, .frames = 1};
        snprintf(t.name, sizeof t.name, "%s%s.%s", prefix, m->name, part);
        snprintf(t.source, sizeof t.source, "%s%s.%s", source_prefix, m->source, part);
        if (!array_push(out, t))
            return false;
    }
    return true;
}

bool vision_list_tensors(const vision_shape *s, vision_tensors *out, error *err) {
    const int w = s->width, merged = w * VISION_MERGE * VISION_MERGE, p = s->patch;
    const vision_tensor inputs[] = {
        {"v.patch_embd.weight", "patch_embed.proj.weight", {p, p, 3, w}, 4, false, 0, VISION_FRAMES},
        {"v.patch_embd.weight.1", "patch_embed.proj.weight", {p, p, 3, w}, 4, false, 1, VISION_FRAMES},
        {"v.patch_embd.bias", "patch_embed.proj.bias", {w, 1, 1, 1}, 1, false, 0, 1},
        {"v.position_embd.weight",
         "pos_embed.weight",
         {w, (uint64_t)s->table_side * s->table_side, 1, 1},
         2,
         false,
         0,
         1},
    };
    const module layer[] = {{"ln1", "norm1", 0, w},
                            {"attn_qkv", "attn.qkv", w, 3 * w},
                            {"attn_out", "attn.proj", w, w},
                            {"ln2", "norm2", 0, w},
                            {"ffn_up", "mlp.linear_fc1", w, s->ffn_width},
                            {"ffn_down", "mlp.linear_fc2", s->ffn_width, w}};
    const module side_merger[] = {{"norm", "norm", 0, merged},
                                  {"fc1", "linear_fc1", merged, merged},
                                  {"fc2", "linear_fc2", merged, s->out_width}};
    const module merger[] = {{"v.post_ln", "norm", 0, w},
                             {"mm.0", "linear_fc1", merged, merged},
                             {"mm.2", "linear_fc2", merged, s->out_width}};
    bool ok = true;
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        ok = ok && array_push(out, inputs[i]);
    for (int i = 0, taps = 0; ok && i < s->layers; i++) {
        char prefix[48], source[48];
        snprintf(prefix, sizeof prefix, "v.blk.%d.", i);
        snprintf(source, sizeof source, "blocks.%d.", i);
        ok = add_modules(out, prefix, source, layer, COUNT_OF(layer));
        if (!s->tapped[i])
            continue;
        snprintf(prefix, sizeof prefix, "v.deepstack.%d.", i);
        snprintf(source, sizeof source, "deepstack_merger_list.%d.", taps++);
        ok = ok && add_modules(out, prefix, source, side_merger, COUNT_OF(side_merger));
    }
    return (ok && add_modules(out, "", "merger.", merger, COUNT_OF(merger))) || fail_memory(err);
}

static int file_int(const metadata *meta, const char *key) {
    int64_t value = 0;
    meta_get_int(meta, key, &value);
    return (int)MIN(MAX(value, 0), INT32_MAX);
}

static float file_real(const metadata *meta, const char *key, size_t index) {
    const meta_entry *entry = meta_find(meta, key);
    double value;
    return entry && meta_real_at(entry, index, &value) ? (float)value : NAN;
}

static bool check_tensors(const vision_shape *s, const gguf *file, error *err) {
    vision_tensors list = {0};
    bool ok = vision_list_tensors(s, &list, err);
    for (size_t i = 0; ok && i < list.count; i++) {
        const tensor *t = gguf_find_tensor(file, list.items[i].name);
        if (!t || memcmp(t->dims, list.items[i].dims, sizeof t->dims) != 0 || !quant_can_decode(t->type))
            ok = fail(err, "tensor %s %s; download or convert the model again", list.items[i].name,
                      t ? "has a shape or type that the metadata does not call for" : "is missing");
    }
    free(list.items);
    return ok && (file->tensor_count == list.count ||
                  fail(err, "has tensors that have no place in the vision tower; it is of a variant that is "
                            "not supported"));
}

bool vision_shape_from_file(vision_shape *out, const gguf *file, error *err) {
    const metadata *meta = &file->meta;
    const char *type = meta_get_string(meta, "clip.projector_type");
    if (!type)
        return fail(err, "is not the mmproj file of a vision tower");
    if (strcmp(type, PROJECTOR_TYPE) != 0)
        return fail(err, "has a projector of the type %.40s, but only " PROJECTOR_TYPE " is supported", type);
    *out = (vision_shape){.epsilon = file_real(meta, KEY("attention.layer_norm_epsilon"), 0),
                          .min_pixels = file_int(meta, KEY("image_min_pixels")),
                          .max_pixels = file_int(meta, KEY("image_max_pixels"))};
    for (const struct size_key *key = sizes; key < sizes + COUNT_OF(sizes); key++)
        if (!set_size(out, key, key->file, file_int(meta, key->file), err))
            return false;
    out->table_side = file_int(meta, KEY("image_size")) / out->patch;
    for (size_t i = 0; i < 3; i++) {
        out->mean[i] = file_real(meta, KEY("image_mean"), i);
        out->deviation[i] = file_real(meta, KEY("image_std"), i);
    }
    const meta_entry *tapped = meta_find_array(meta, KEY("is_deepstack_layers"), META_BOOL);
    for (size_t i = 0; tapped && i < MIN(tapped->count, (size_t)out->layers); i++) {
        out->tapped[i] = ((const uint8_t *)tapped->values)[i] != 0;
        out->taps += out->tapped[i];
    }
    return check_shape(out, err) && check_tensors(out, file, err);
}

bool vision_check_fit(const vision_shape *s, const model_shape *text, error *err) {
    if (!text->sees_images)
        return fail(err, "is a vision tower, but the model is of a family that takes no images");
    return (s->out_width == text->width && s->taps == text->deepstack) ||
           fail(err, "belongs to another model: it gives %d x %d values a token, but this one takes %d x %d",
                1 + s->taps, s->out_width, 1 + text->deepstack, text->width);
}
