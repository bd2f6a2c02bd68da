/* The tower of Qwen3-VL and Qwen3.5: a ViT with 2D RoPE that takes a picture at about its own size. */
#include "model/vision/kind.h"

#include <math.h>
#include <stdio.h>

#include "base/util.h"
#include "model/config.h"

#define TAPS_KEY VISION_KEY("is_deepstack_layers")
#define TAP_PREFIX "v.deepstack.%d."

enum {
    MERGE = 2,
    FRAMES = 2, /* temporal_patch_size; a picture is repeated as each frame */
    ROPE_BASE = 10000,
    MOST_TABLE_SIDE = 1024,
    /* Of one picture, unless the user or the file says otherwise. Attention costs their square. */
    USUAL_MIN_TOKENS = 64,
    CPU_MAX_TOKENS = 1024,
    GPU_MAX_TOKENS = 4096,
};

static const config_key config_keys[] = {
    {"hidden_size", VISION_FIELD(width), KEY_INT, 0},
    {"intermediate_size", VISION_FIELD(ffn_width), KEY_INT, 0},
    {"depth", VISION_FIELD(layers), KEY_INT, 0},
    {"num_heads", VISION_FIELD(heads), KEY_INT, 0},
    {"patch_size", VISION_FIELD(patch), KEY_INT, 0},
    {"out_hidden_size", VISION_FIELD(out_width), KEY_INT, 0},
    {"", VISION_FIELD(merge), KEY_INT, MERGE},
    {"", VISION_FIELD(epsilon), KEY_REAL, 1e-6},
    {0},
};

static bool read_taps(vision_shape *s, const json_t *list, error *err) {
    json_int_t previous = -1;
    for (; (size_t)s->taps < json_array_size(list); s->taps++) {
        json_int_t layer = json_integer_value(json_array_get(list, s->taps));
        if (layer <= previous || layer >= MIN(s->layers, VISION_MAX_LAYERS))
            return fail(err, "deepstack_visual_indexes must be layers of the tower, in ascending order");
        s->tapped[layer] = true;
        previous = layer;
    }
    return true;
}

static int read_pixels(const json_t *processor, const char *old_key, const char *key) {
    double pixels = json_member(processor, old_key) ? json_member_number(processor, old_key)
                                                    : json_member_number(json_member(processor, "size"), key);
    return (int)fmin(fmax(pixels, 0), INT32_MAX);
}

static bool read_config(vision_shape *s, const json_t *config, const json_t *vision, const json_t *processor,
                        error *err) {
    (void)config;
    s->min_pixels = read_pixels(processor, "min_pixels", "shortest_edge");
    s->max_pixels = read_pixels(processor, "max_pixels", "longest_edge");
    double side = sqrt(json_member_number(vision, "num_position_embeddings"));
    s->table_side = side == floor(side) ? (int)fmin(side, INT32_MAX) : 0;
    return config_read_keys(s, vision, config_keys, err) &&
           vision_check_activation(vision, "hidden_act", err) &&
           vision_check_fixed(vision, "spatial_merge_size", MERGE, err) &&
           vision_check_fixed(vision, "temporal_patch_size", FRAMES, err) &&
           vision_check_fixed(vision, "in_channels", 3, err) &&
           vision_check_fixed(json_member(vision, "rope_parameters"), "rope_theta", ROPE_BASE, err) &&
           read_taps(s, json_member(vision, "deepstack_visual_indexes"), err);
}

static void read_file(vision_shape *s, const gguf *file) {
    s->merge = MERGE;
    s->table_side = vision_file_int(&file->meta, VISION_KEY("image_size")) / MAX(s->patch, 1);
    const meta_entry *tapped = meta_find_array(&file->meta, TAPS_KEY, META_BOOL);
    for (size_t i = 0; tapped && i < MIN(tapped->count, (size_t)MIN(s->layers, VISION_MAX_LAYERS)); i++) {
        s->tapped[i] = ((const uint8_t *)tapped->values)[i] != 0;
        s->taps += s->tapped[i];
    }
}

static bool check(const vision_shape *s, error *err) {
    return vision_check_rope(s, err) &&
           (s->table_side <= MOST_TABLE_SIDE ||
            fail(err, "the vision tower's learned positions may have at most %d patches a side",
                 MOST_TABLE_SIDE));
}

static void write_keys(const vision_shape *s, metadata *meta) {
    meta_set_u32(meta, VISION_KEY("image_size"), s->table_side * s->patch);
    meta_set_u32(meta, VISION_KEY("spatial_merge_size"), MERGE);
    meta_set_array(meta, TAPS_KEY, META_BOOL, s->tapped, s->layers);
}

static bool list_tensors(const vision_shape *s, vision_tensors *out) {
    const int w = s->width, merged = w * MERGE * MERGE, p = s->patch;
    const vision_tensor inputs[] = {
        {"v.patch_embd.weight", "patch_embed.proj.weight", {p, p, 3, w}, .frames = FRAMES},
        {"v.patch_embd.weight.1", "patch_embed.proj.weight", {p, p, 3, w}, .frame = 1, .frames = FRAMES},
        {"v.patch_embd.bias", "patch_embed.proj.bias", .dims = {w}},
        {"v.position_embd.weight", "pos_embed.weight", .dims = {w, (uint64_t)s->table_side * s->table_side}},
    };
    const vision_module layer[] = {{"ln1", "norm1", 0, w},
                                   {"attn_qkv", "attn.qkv", w, 3 * w},
                                   {"attn_out", "attn.proj", w, w},
                                   {"ln2", "norm2", 0, w},
                                   {"ffn_up", "mlp.linear_fc1", w, s->ffn_width},
                                   {"ffn_down", "mlp.linear_fc2", s->ffn_width, w}};
    const vision_module side_merger[] = {{"norm", "norm", 0, merged},
                                         {"fc1", "linear_fc1", merged, merged},
                                         {"fc2", "linear_fc2", merged, s->out_width}};
    const vision_module merger[] = {{"v.post_ln", "norm", 0, w},
                                    {"mm.0", "linear_fc1", merged, merged},
                                    {"mm.2", "linear_fc2", merged, s->out_width}};
    bool ok = vision_add_tensors(out, inputs, COUNT_OF(inputs));
    for (int i = 0, taps = 0; ok && i < s->layers; i++) {
        ok = vision_add_modules(out, vision_layer_prefixes("blocks.", i), layer, COUNT_OF(layer), true);
        if (!s->tapped[i])
            continue;
        name_prefixes side = vision_layer_prefixes("deepstack_merger_list.", taps++);
        snprintf(side.name, sizeof side.name, TAP_PREFIX, i);
        ok = ok && vision_add_modules(out, side, side_merger, COUNT_OF(side_merger), true);
    }
    return ok && vision_add_modules(out, (name_prefixes){"", "merger."}, merger, COUNT_OF(merger), true);
}

static grid_limits limit(const vision_shape *s, const vision_options *wanted, bool on_gpu) {
    double area = (double)patches_token_side(s) * patches_token_side(s);
    int usual = on_gpu ? GPU_MAX_TOKENS : CPU_MAX_TOKENS;
    int most = wanted->max_tokens ? wanted->max_tokens : MAX(usual, wanted->min_tokens);
    double max =
        s->max_pixels && !wanted->max_tokens ? MAX(s->max_pixels, wanted->min_tokens * area) : most * area;
    double min = wanted->min_tokens ? wanted->min_tokens * area
                 : s->min_pixels    ? s->min_pixels
                                    : USUAL_MIN_TOKENS * area;
    max = MIN(max, most * area);
    return (grid_limits){MIN(min, max), max, most};
}

static vision_layout lay_out(const vision_shape *s, grid_limits limits, int height, int width) {
    return (vision_layout){.grid = patches_fit(height, width, patches_token_side(s), limits)};
}

/* From patches to tokens: a norm over each run of `norm_width` values, and an op. */
typedef struct merger {
    norm before;
    int norm_width, op;
} merger;

typedef struct qwen_parts {
    const tensor *positions;
    int patch_op, first_layer_op;
    merger mergers[1 + VISION_MAX_LAYERS]; /* the last layer's, then those of the tapped ones */
} qwen_parts;

/* Both frames are the same picture, so their weights add up. */
static int add_patches(assembly *a) {
    float *sum = assembly_floats(a, assembly_tensor(a, "v.patch_embd", "weight"));
    const float *second = assembly_floats(a, assembly_tensor(a, "v.patch_embd", "weight.1"));
    for (size_t i = 0; !a->failed && i < (size_t)patches_values(a->shape) * a->shape->width; i++)
        sum[i] += second[i];
    return assembly_patches(a, sum);
}

static merger add_merger(assembly *a, const char *norm_name, const char *up, const char *down) {
    return (merger){assembly_norm(a, norm_name), (int)assembly_tensor(a, norm_name, "weight")->dims[0],
                    assembly_mlp(a, up, down, ACTIVATION_GELU_ERF)};
}

static const void *build(assembly *a) {
    qwen_parts *parts = assembly_reserve(a, 1, sizeof *parts);
    if (!parts)
        return NULL;
    parts->positions = assembly_tensor(a, "v.position_embd", "weight");
    parts->patch_op = add_patches(a);
    parts->first_layer_op = assembly_layers(a, assembly_rope(a, ROPE_BASE, AXIS_ROW));
    merger *next = parts->mergers;
    *next++ = add_merger(a, "v.post_ln", "mm.0", "mm.2");
    for (int i = 0; i < a->shape->layers; i++) {
        snprintf(a->prefix, sizeof a->prefix, TAP_PREFIX, i);
        if (a->shape->tapped[i])
            *next++ = add_merger(a, "norm", "fc1", "fc2");
    }
    return parts;
}

/* The two entries of the table that a patch lies between, along one axis. */
typedef struct neighbours {
    size_t at[2];
    float share[2];
} neighbours;

static neighbours neighbours_of(int patch, int tokens, int table_side) {
    double place = (double)patch * (table_side - 1) / (tokens * MERGE - 1);
    int before = (int)place;
    float past = (float)(place - before);
    return (neighbours){{before, MIN(before + 1, table_side - 1)}, {1 - past, past}};
}

/* The learned positions are stretched bilinearly from corner to corner of the grid. */
static bool embed(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const qwen_parts *parts = pieces->parts;
    if (!pieces_embed(pieces, job, parts->patch_op, err))
        return false;
    for (size_t i = 0; i < (size_t)patches_count(job->grid, s); i++) {
        const int32_t *at = job->mrope_positions + i * ROPE_AXES;
        neighbours y = neighbours_of(at[AXIS_ROW], job->grid.height, s->table_side),
                   x = neighbours_of(at[AXIS_COLUMN], job->grid.width, s->table_side);
        for (int corner = 0; corner < 4; corner++)
            patches_add_entry(job->residual + i * s->width, parts->positions,
                              y.at[corner / 2] * s->table_side + x.at[corner % 2],
                              y.share[corner / 2] * x.share[corner % 2], job->normed);
    }
    return true;
}

/* Makes vector number `index` of every token from the residual as it is now. */
static bool merge(const tower_pieces *pieces, vision_job *job, int index, error *err) {
    const merger *m = &((const qwen_parts *)pieces->parts)->mergers[index];
    pieces_normalize(&m->before, job->normed, job->residual, pieces_residual_values(pieces, job),
                     m->norm_width);
    return pieces_project(pieces, job, m->op, index, err);
}

static bool run_layers(const tower_pieces *pieces, vision_job *job, error *err) {
    const uint8_t *tapped = pieces->shape->tapped;
    if (!pieces_run_layers(pieces, job, ((const qwen_parts *)pieces->parts)->first_layer_op, err))
        return false;
    int taps = 0;
    for (int i = 0; i < job->layers_done; i++)
        taps += tapped[i];
    return !tapped[job->layers_done - 1] || merge(pieces, job, taps, err);
}

static bool project(const tower_pieces *pieces, vision_job *job, error *err) {
    return merge(pieces, job, 0, err);
}

const vision_kind qwen3_vl_tower = {
    .projector_type = "qwen3vl_merger",
    .model_types = "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe",
    .source_roots = "visual. language_model.visual.",
    .has_layers = true,
    .normalizes = true,
    .filter = IMAGE_BICUBIC,
    .read_config = read_config,
    .read_file = read_file,
    .check = check,
    .write_keys = write_keys,
    .list_tensors = list_tensors,
    .limit = limit,
    .lay_out = lay_out,
    .prompt = {"<|image_pad|>", {"<|vision_start|>", "<|vision_end|>"}, SPACING_KEPT},
    .before = "<|vision_start|>",
    .after = "<|vision_end|>",
    .framing_tokens = 2,
    .build = build,
    .embed = embed,
    .run_layers = run_layers,
    .project = project,
};
