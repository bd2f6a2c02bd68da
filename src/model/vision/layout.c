/* The table of kinds, and the settings and checks that they all share. */
#include "model/vision/layout.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/config.h"
#include "model/vision/kind.h"
#include "model/words.h"
#include "quant/quant.h"

#define TYPE_KEY "clip.projector_type"
#define EPSILON_KEY VISION_KEY("attention.layer_norm_epsilon")
#define FILTER_KEY VISION_KEY("image_resize_algo")

extern const vision_kind qwen3_vl_tower, idefics3_tower, gemma3_tower, gemma4_tower, gemma4_unified_tower;

static const vision_kind *const kinds[] = {&qwen3_vl_tower, &idefics3_tower, &gemma3_tower, &gemma4_tower,
                                           &gemma4_unified_tower};

static const struct size_key {
    const char *name, *words;
    size_t offset;
    int most;
    bool of_layers;
} sizes[] = {
    {VISION_KEY("embedding_length"), "hidden size", VISION_FIELD(width), 1 << 14, false},
    {VISION_KEY("feed_forward_length"), "FFN size", VISION_FIELD(ffn_width), 1 << 16, true},
    {VISION_KEY("block_count"), "number of layers", VISION_FIELD(layers), VISION_MAX_LAYERS, true},
    {VISION_KEY("attention.head_count"), "number of heads", VISION_FIELD(heads), 1 << 10, true},
    {VISION_KEY("patch_size"), "patch size", VISION_FIELD(patch), 64, false},
    {VISION_KEY("projection_dim"), "output size", VISION_FIELD(out_width), 1 << 16, false},
};

static const struct filter_name {
    const char *name;
    int resample; /* Pillow's number */
} filters[] = {
    [IMAGE_BICUBIC] = {"bicubic", 3}, [IMAGE_BILINEAR] = {"bilinear", 2}, [IMAGE_LANCZOS] = {"lanczos", 1}};

static int size_of(const vision_shape *s, const struct size_key *key) {
    return *(const int *)((const char *)s + key->offset);
}

static bool check_size(const char *words, int value, int most, error *err) {
    return (value >= 1 && value <= most) ||
           fail(err, "the vision tower's %s must be a whole number from 1 to %d", words, most);
}

static bool check_shape(const vision_shape *s, error *err) {
    for (const struct size_key *key = sizes; key < sizes + COUNT_OF(sizes); key++)
        if ((s->kind->has_layers || !key->of_layers) &&
            !check_size(key->words, size_of(s, key), key->most, err))
            return false;
    if (!check_size("number of patches along a token", s->merge, 16, err) ||
        !check_size("number of learned positions a side", s->table_side, 1 << 16, err))
        return false;
    if (s->kind->has_layers && s->width % s->heads)
        return fail(err, "the vision tower's width of %d does not make %d heads", s->width, s->heads);
    for (int i = 0; i < 3; i++)
        if (!isfinite(s->mean[i]) || !isfinite(s->deviation[i]) || s->deviation[i] <= 0)
            return fail(err, "image_mean and image_std must be three numbers each, the second above 0");
    if (!(s->epsilon > 0 && s->epsilon < 1))
        return fail(err, "the vision tower's epsilon must be between 0 and 1");
    return !s->kind->check || s->kind->check(s, err);
}

static bool has_token(const metadata *meta, const char *name) {
    const meta_entry *tokens = meta_find_array(meta, "tokenizer.ggml.tokens", META_STRING);
    size_t size = strlen(name);
    for (size_t i = 0; tokens && i < tokens->count; i++) {
        meta_string token = ((const meta_string *)tokens->values)[i];
        if (token.size == size && memcmp(token.data, name, size) == 0)
            return true;
    }
    return false;
}

bool vision_suits_text_model(const metadata *meta) {
    const char *architecture = meta_get_string(meta, "general.architecture");
    for (size_t i = 0; architecture && i < COUNT_OF(kinds); i++)
        if (has_word(kinds[i]->architecture, architecture) && has_token(meta, kinds[i]->prompt.tokens[0]))
            return true;
    return false;
}

/* NULL unless the name starts with one of the list's words. */
static const char *after_any(const char *prefixes, const char *name) {
    for (char prefix[WORD_SIZE]; next_word(&prefixes, prefix);)
        if (strncmp(name, prefix, strlen(prefix)) == 0)
            return name + strlen(prefix);
    return NULL;
}

const char *vision_source_name(const vision_shape *shape, const char *name) {
    const char *inner = after_any("model.", name);
    const char *own = after_any(shape->kind->source_roots, inner ? inner : name);
    return own && !after_any(shape->kind->source_unused, own) ? own : NULL;
}

static const vision_kind *kind_of_config(const json_t *config) {
    const char *type = json_member_string(config, "model_type");
    for (size_t i = 0; type && i < COUNT_OF(kinds); i++)
        if (has_word(kinds[i]->model_types, type))
            return kinds[i];
    return NULL;
}

bool vision_in_checkpoint(const json_t *config, const safetensors *weights) {
    const vision_shape shape = {.kind = kind_of_config(config)};
    for (size_t i = 0; shape.kind && i < weights->tensors.count; i++)
        if (vision_source_name(&shape, weights->tensors.items[i].name))
            return true;
    return false;
}

bool vision_check_fixed(const json_t *holder, const char *key, double value, error *err) {
    return !json_member(holder, key) || fabs(json_member_number(holder, key) / value - 1) < 1e-6 ||
           fail(err, "the vision tower's %s must be %g", key, value);
}

bool vision_check_rope(const vision_shape *s, error *err) {
    return s->width % (4 * s->heads) == 0 ||
           fail(err, "the vision tower's width of %d does not make %d heads that turn on two axes", s->width,
                s->heads);
}

bool vision_check_activation(const json_t *vision, const char *key, error *err) {
    const char *function = json_member_string(vision, key);
    return !function || strcmp(function, "gelu_pytorch_tanh") == 0 ||
           fail(err, "the vision tower's %s must be gelu_pytorch_tanh", key);
}

bool vision_read_text_width(vision_shape *s, const json_t *config, int fallback, error *err) {
    const config_key keys[] = {{"hidden_size", VISION_FIELD(out_width), KEY_INT, fallback}, {0}};
    return config_read_keys(s, json_member(config, "text_config"), keys, err);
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

static bool read_resample(vision_shape *s, const json_t *given, error *err) {
    for (size_t i = 0; given && i < COUNT_OF(filters); i++) {
        s->filter = (image_filter)i;
        if (json_number_value(given) == filters[i].resample)
            return true;
    }
    return !given ||
           fail(err, "the image processor's resample must be 1 (Lanczos), 2 (bilinear) or 3 (bicubic)");
}

bool vision_shape_from_config(vision_shape *out, const json_t *config, const json_t *processor, error *err) {
    const vision_kind *kind = kind_of_config(config);
    *out = (vision_shape){.kind = kind, .filter = kind->filter};
    const json_t *asked = json_member(processor, "do_normalize");
    bool normalizes = asked ? !json_is_false(asked) : kind->normalizes;
    read_channels(out->mean, json_member(processor, "image_mean"), normalizes, 0);
    read_channels(out->deviation, json_member(processor, "image_std"), normalizes, 1);
    return vision_check_fixed(processor, "rescale_factor", 1.0 / 255, err) &&
           read_resample(out, json_member(processor, "resample"), err) &&
           kind->read_config(out, config, json_member(config, "vision_config"), processor, err) &&
           check_shape(out, err);
}

void vision_shape_to_metadata(const vision_shape *s, metadata *meta) {
    meta_set_string(meta, "general.architecture", "clip");
    meta_set_string(meta, "general.type", "mmproj");
    meta_set_bool(meta, "clip.has_vision_encoder", true);
    meta_set_string(meta, TYPE_KEY, s->kind->projector_type);
    meta_set_bool(meta, "clip.use_gelu", true);
    for (const struct size_key *key = sizes; key < sizes + COUNT_OF(sizes); key++)
        meta_set_u32(meta, key->name, size_of(s, key));
    meta_set_f32(meta, EPSILON_KEY, s->epsilon);
    meta_set_array(meta, VISION_KEY("image_mean"), META_F32, s->mean, 3);
    meta_set_array(meta, VISION_KEY("image_std"), META_F32, s->deviation, 3);
    if (s->filter != s->kind->filter)
        meta_set_string(meta, FILTER_KEY, filters[s->filter].name);
    s->kind->write_keys(s, meta);
    if (s->min_pixels)
        meta_set_u32(meta, VISION_KEY("image_min_pixels"), s->min_pixels);
    if (s->max_pixels)
        meta_set_u32(meta, VISION_KEY("image_max_pixels"), s->max_pixels);
}

name_prefixes vision_layer_prefixes(const char *source_layers, int layer) {
    name_prefixes prefixes;
    snprintf(prefixes.name, sizeof prefixes.name, VISION_LAYER_PREFIX, layer);
    snprintf(prefixes.source, sizeof prefixes.source, "%s%d.", source_layers, layer);
    return prefixes;
}

bool vision_add_tensors(vision_tensors *out, const vision_tensor *list, size_t count) {
    for (size_t i = 0; i < count; i++) {
        vision_tensor t = list[i];
        for (int axis = 0; axis < TENSOR_MAX_DIMS; axis++) {
            t.dim_count = t.dims[axis] ? axis + 1 : t.dim_count;
            t.dims[axis] = MAX(t.dims[axis], 1);
        }
        t.frames = MAX(t.frames, 1);
        t.source_columns = t.source_columns ? t.source_columns : t.dims[0];
        if (!array_push(out, t))
            return false;
    }
    return true;
}

bool vision_add_modules(vision_tensors *out, name_prefixes prefixes, const vision_module *modules,
                        size_t count, bool has_biases) {
    for (size_t i = 0; i < 2 * count; i += has_biases ? 1 : 2) {
        const vision_module *m = &modules[i / 2];
        const char *part = i % 2 ? "bias" : "weight";
        vision_tensor t = {.dims = {m->outputs}};
        if (m->inputs && i % 2 == 0)
            t = (vision_tensor){.dims = {m->inputs, m->outputs}, .is_matrix = true};
        snprintf(t.name, sizeof t.name, "%s%s.%s", prefixes.name, m->name, part);
        snprintf(t.source, sizeof t.source, "%s%s.%s", prefixes.source, m->source, part);
        if (!vision_add_tensors(out, &t, 1))
            return false;
    }
    return true;
}

bool vision_list_tensors(const vision_shape *s, vision_tensors *out, error *err) {
    return s->kind->list_tensors(s, out) || fail_memory(err);
}

int vision_file_int(const metadata *meta, const char *key) {
    int64_t value = 0;
    meta_get_int(meta, key, &value);
    return (int)MIN(MAX(value, 0), INT32_MAX);
}

int vision_file_merge(const metadata *meta, int fallback) {
    return meta_find(meta, VISION_MERGE_KEY) ? vision_file_int(meta, VISION_MERGE_KEY) : fallback;
}

static float file_real(const metadata *meta, const char *key, size_t index) {
    const meta_entry *entry = meta_find(meta, key);
    double value;
    return entry && meta_real_at(entry, index, &value) ? (float)value : NAN;
}

/* A file may hold an audio encoder too. */
static size_t count_vision_tensors(const gguf *file) {
    size_t count = 0;
    for (size_t i = 0; i < file->tensor_count; i++)
        count += !after_any("a. mm.a.", file->tensors[i].name);
    return count;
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
    return ok && (count_vision_tensors(file) == list.count ||
                  fail(err, "has tensors that have no place in the vision tower; it is of a variant that is "
                            "not supported"));
}

/* A file with an audio encoder names each one's type apart. */
static const vision_kind *kind_of_file(const metadata *meta, error *err) {
    const char *type = meta_get_string(meta, TYPE_KEY);
    type = type ? type : meta_get_string(meta, VISION_KEY("projector_type"));
    char known[256] = "";
    for (size_t i = 0; type && i < COUNT_OF(kinds); i++) {
        if (strcmp(type, kinds[i]->projector_type) == 0)
            return kinds[i];
        snprintf(known + strlen(known), sizeof known - strlen(known), " %s", kinds[i]->projector_type);
    }
    if (type)
        fail(err, "has a projector of the type %.40s, but only these are supported:%s", type, known);
    else
        fail(err, "is not the mmproj file of a vision tower");
    return NULL;
}

static bool read_filter(vision_shape *s, const char *name, error *err) {
    for (size_t i = 0; name && i < COUNT_OF(filters); i++) {
        s->filter = (image_filter)i;
        if (strcmp(name, filters[i].name) == 0)
            return true;
    }
    return !name || fail(err, FILTER_KEY " must be bicubic, bilinear or lanczos");
}

bool vision_shape_from_file(vision_shape *out, const gguf *file, error *err) {
    const metadata *meta = &file->meta;
    const vision_kind *kind = kind_of_file(meta, err);
    if (!kind)
        return false;
    *out = (vision_shape){.kind = kind,
                          .filter = kind->filter,
                          .epsilon = file_real(meta, EPSILON_KEY, 0),
                          .min_pixels = vision_file_int(meta, VISION_KEY("image_min_pixels")),
                          .max_pixels = vision_file_int(meta, VISION_KEY("image_max_pixels"))};
    for (const struct size_key *key = sizes; key < sizes + COUNT_OF(sizes); key++)
        if (kind->has_layers || !key->of_layers)
            *(int *)((char *)out + key->offset) = vision_file_int(meta, key->name);
    for (size_t i = 0; i < 3; i++) {
        out->mean[i] = file_real(meta, VISION_KEY("image_mean"), i);
        out->deviation[i] = file_real(meta, VISION_KEY("image_std"), i);
    }
    kind->read_file(out, file);
    return read_filter(out, meta_get_string(meta, FILTER_KEY), err) && check_shape(out, err) &&
           check_tensors(out, file, err);
}

bool vision_check_fit(const vision_shape *s, const model_shape *text, error *err) {
    const char *wanted = s->kind->architecture;
    if (!text->sees_images)
        return fail(err, "is a vision tower, but the model takes no images");
    if (wanted ? !has_word(wanted, text->family->architecture) : !text->family->rope_sections[0])
        return fail(err, "belongs to another model: a %s projector does not go with the architecture %s",
                    s->kind->projector_type, text->family->architecture);
    return (s->out_width == text->width && s->taps == text->deepstack) ||
           fail(err, "belongs to another model: it gives %d x %d values a token, but this one takes %d x %d",
                1 + s->taps, s->out_width, 1 + text->deepstack, text->width);
}
