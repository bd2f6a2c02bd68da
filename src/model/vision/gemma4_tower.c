/* Gemma 4's tower: layers like the language model's, with 2D RoPE. The small models clamp the input and
 * output of each matrix, which no op does, so here every matrix is a piece of its own and the host works
 * between them.
 */
#include "model/vision/gemma4_images.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/config.h"

enum {
    ROPE_BASE = 100,
};

enum {
    QUERY,
    KEY,
    VALUE,
    OUTPUT,
    GATE,
    UP,
    DOWN,
    MATRIX_COUNT
};
enum {
    BEFORE_ATTENTION,
    AFTER_ATTENTION,
    BEFORE_FFN,
    AFTER_FFN,
    NORM_COUNT
};
enum {
    INPUT_MIN,
    INPUT_MAX,
    OUTPUT_MIN,
    OUTPUT_MAX,
    BOUND_COUNT
};

typedef struct module_names {
    const char *name, *source;
} module_names;

static const module_names matrix_names[MATRIX_COUNT] = {
    {"attn_q", "self_attn.q_proj"},   {"attn_k", "self_attn.k_proj"}, {"attn_v", "self_attn.v_proj"},
    {"attn_out", "self_attn.o_proj"}, {"ffn_gate", "mlp.gate_proj"},  {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"}};
static const module_names norm_names[NORM_COUNT] = {{"ln1", "input_layernorm"},
                                                    {"attn_post_norm", "post_attention_layernorm"},
                                                    {"ln2", "pre_feedforward_layernorm"},
                                                    {"ffn_post_norm", "post_feedforward_layernorm"}};
static const char *const bound_names[BOUND_COUNT] = {"input_min", "input_max", "output_min", "output_max"};

static const config_key config_keys[] = {
    {"hidden_size", VISION_FIELD(width), KEY_INT, 768},
    {"intermediate_size", VISION_FIELD(ffn_width), KEY_INT, 3072},
    {"num_hidden_layers", VISION_FIELD(layers), KEY_INT, 16},
    {"num_attention_heads", VISION_FIELD(heads), KEY_INT, 12},
    {"patch_size", VISION_FIELD(patch), KEY_INT, 16},
    {"pooling_kernel_size", VISION_FIELD(merge), KEY_INT, 3},
    {"position_embedding_size", VISION_FIELD(table_side), KEY_INT, 10240},
    {"rms_norm_eps", VISION_FIELD(epsilon), KEY_REAL, 1e-6},
    {"use_clipped_linears", VISION_FIELD(clips), KEY_BOOL, false},
    {"standardize", VISION_FIELD(standardizes), KEY_BOOL, false},
    {0},
};

static bool read_config(vision_shape *s, const json_t *config, const json_t *vision, const json_t *processor,
                        error *err) {
    return config_read_keys(s, vision, config_keys, err) &&
           vision_check_activation(vision, "hidden_activation", err) &&
           vision_check_fixed(vision, "num_key_value_heads", s->heads, err) &&
           vision_check_fixed(vision, "head_dim", (double)s->width / MAX(s->heads, 1), err) &&
           vision_check_fixed(json_member(vision, "rope_parameters"), "rope_theta", ROPE_BASE, err) &&
           gemma4_read_config(s, config, processor, false, err);
}

static void read_file(vision_shape *s, const gguf *file) {
    gemma4_read_file(s, file);
    s->clips = gguf_find_tensor(file, "v.blk.0.attn_q.input_min") != NULL;
    s->standardizes = gguf_find_tensor(file, "v.std_bias") != NULL;
}

static bool check(const vision_shape *s, error *err) {
    return vision_check_rope(s, err) &&
           (s->table_side >= s->merge ||
            fail(err, "the vision tower has too few learned positions for a token"));
}

static bool list_matrix(const vision_shape *s, vision_tensors *out, name_prefixes prefixes, int which) {
    const module_names *names = &matrix_names[which];
    char inner[32];
    snprintf(inner, sizeof inner, "%s.linear", names->source);
    const vision_module matrix = {names->name, inner, which == DOWN ? s->ffn_width : s->width,
                                  which == GATE || which == UP ? s->ffn_width : s->width};
    bool ok = vision_add_modules(out, prefixes, &matrix, 1, false);
    for (int i = 0; ok && s->clips && i < BOUND_COUNT; i++) {
        vision_tensor bound = {.dims = {1}, .is_bound = true};
        snprintf(bound.name, sizeof bound.name, "%s%s.%s", prefixes.name, names->name, bound_names[i]);
        snprintf(bound.source, sizeof bound.source, "%s%s.%s", prefixes.source, names->source,
                 bound_names[i]);
        ok = vision_add_tensors(out, &bound, 1);
    }
    return ok;
}

static bool list_layer(const vision_shape *s, vision_tensors *out, int layer) {
    name_prefixes prefixes = vision_layer_prefixes("encoder.layers.", layer);
    vision_module norms[NORM_COUNT + 2] = {
        [NORM_COUNT] = {"attn_q_norm", "self_attn.q_norm", 0, s->width / s->heads},
        {"attn_k_norm", "self_attn.k_norm", 0, s->width / s->heads}};
    for (int i = 0; i < NORM_COUNT; i++)
        norms[i] = (vision_module){norm_names[i].name, norm_names[i].source, 0, s->width};
    bool ok = vision_add_modules(out, prefixes, norms, COUNT_OF(norms), false);
    for (int i = 0; ok && i < MATRIX_COUNT; i++)
        ok = list_matrix(s, out, prefixes, i);
    return ok;
}

static bool list_tensors(const vision_shape *s, vision_tensors *out) {
    const int w = s->width, p = s->patch;
    const vision_tensor inputs[] = {
        {"v.patch_embd.weight",
         "patch_embedder.input_proj.weight",
         {p, p, 3, w},
         .source_columns = patches_values(s),
         .swap = gemma4_channels_first(s)},
        {"v.position_embd.weight", "patch_embedder.position_embedding_table", .dims = {w, s->table_side, 2}},
    };
    const vision_tensor statistics[] = {{"v.std_bias", "std_bias", .dims = {w}},
                                        {"v.std_scale", "std_scale", .dims = {w}}};
    const vision_module projector = {"mm.input_projection", "embedding_projection", w, s->out_width};
    bool ok = vision_add_tensors(out, inputs, COUNT_OF(inputs));
    for (int i = 0; ok && i < s->layers; i++)
        ok = list_layer(s, out, i);
    return ok && (!s->standardizes || vision_add_tensors(out, statistics, COUNT_OF(statistics))) &&
           vision_add_modules(out, (name_prefixes){0}, &projector, 1, false);
}

typedef struct clipped_matrix {
    int op;
    float bounds[BOUND_COUNT];
} clipped_matrix;

typedef struct layer_parts {
    norm norms[NORM_COUNT];
    clipped_matrix matrices[MATRIX_COUNT];
    int attention_op;
} layer_parts;

typedef struct gemma4_parts {
    const tensor *positions;
    const float *shift, *scale; /* NULL unless the tower standardizes */
    norm projector_norm;
    int patch_op, gate_op, projector_op;
    layer_parts layers[VISION_MAX_LAYERS];
} gemma4_parts;

/* Each half of a head turns on one axis, in pairs that are a quarter of the head apart. With the two middle
 * quarters exchanged they are half a head apart, as rope_spec has them. Scores do not depend on the order. */
static void exchange_quarters(float *head, int size) {
    const int quarter = size / 4;
    for (int i = quarter; head && i < 2 * quarter; i++) {
        float kept = head[i];
        head[i] = head[quarter + i];
        head[quarter + i] = kept;
    }
}

static norm head_norm(assembly *a, const char *module) {
    float *weight = assembly_floats(a, assembly_tensor(a, module, "weight"));
    exchange_quarters(weight, a->shape->width / a->shape->heads);
    return (norm){.weight = weight, .epsilon = a->shape->epsilon};
}

static clipped_matrix add_matrix(assembly *a, const char *module) {
    clipped_matrix m = {assembly_product(a, assembly_linear(a, module)),
                        {-INFINITY, INFINITY, -INFINITY, INFINITY}};
    for (int i = 0; i < BOUND_COUNT; i++) {
        const float *bound = assembly_floats(a, assembly_tensor(a, module, bound_names[i]));
        m.bounds[i] = bound ? *bound : m.bounds[i];
    }
    return m;
}

static void add_layer(assembly *a, layer_parts *layer, const rope_spec *rope) {
    const int width = a->shape->width, heads = a->shape->heads;
    for (int i = 0; i < NORM_COUNT; i++)
        layer->norms[i] = assembly_norm(a, norm_names[i].name);
    for (int i = 0; i < MATRIX_COUNT; i++)
        layer->matrices[i] = add_matrix(a, matrix_names[i].name);
    layer->attention_op = a->pieces->prog.op_count;
    assembly_op(a, OP_ATTENTION, SLOT_RESIDUAL, 3 * width, SLOT_MIXED, width)->attention =
        (attention_op){.heads = heads,
                       .kv_heads = heads,
                       .head_size = width / heads,
                       .scale = 1,
                       .query_norm = head_norm(a, "attn_q_norm"),
                       .key_norm = head_norm(a, "attn_k_norm"),
                       .value_norm = assembly_plain_norm(a, width / heads),
                       .rope = rope};
}

static const void *build(assembly *a) {
    const vision_shape *s = a->shape;
    gemma4_parts *parts = assembly_reserve(a, 1, sizeof *parts);
    if (!parts)
        return NULL;
    parts->positions = assembly_tensor(a, "v.position_embd", "weight");
    parts->shift = assembly_floats(a, assembly_tensor(a, "v", "std_bias"));
    parts->scale = assembly_floats(a, assembly_tensor(a, "v", "std_scale"));
    parts->projector_norm = assembly_plain_norm(a, s->width);
    parts->patch_op = assembly_patches(a, assembly_floats(a, assembly_tensor(a, "v.patch_embd", "weight")));
    parts->projector_op = assembly_product(a, assembly_linear(a, "mm.input_projection"));
    parts->gate_op = a->pieces->prog.op_count;
    assembly_op(a, OP_GATE, SLOT_RESIDUAL, s->ffn_width, SLOT_RESIDUAL, s->ffn_width)->gate.function =
        ACTIVATION_GELU_TANH;
    a->pieces->prog.slot_widths[SLOT_SIDE] = s->ffn_width;
    const rope_spec *rope = assembly_rope(a, ROPE_BASE, AXIS_COLUMN);
    for (int i = 0; i < s->layers; i++) {
        assembly_enter_layer(a, i);
        add_layer(a, &parts->layers[i], rope);
    }
    return parts;
}

static bool embed(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const gemma4_parts *parts = pieces->parts;
    for (size_t i = 0; i < (size_t)patches_count(job->grid, s) * patches_values(s); i++)
        job->normed[i] = 2 * (job->normed[i] - 0.5f);
    if (!pieces_embed(pieces, job, parts->patch_op, err))
        return false;
    gemma4_add_positions(s, parts->positions, job);
    return true;
}

/* One layer's run. The job's scratch space is `clamped` and then `qkv`. */
typedef struct layer_pass {
    const tower_pieces *pieces;
    const layer_parts *layer;
    vision_job *job;
    size_t rows, width;
    float *clamped, *qkv;
} layer_pass;

static int scratch_width(const vision_shape *s) {
    return MAX(s->width, s->ffn_width) + 3 * s->width;
}

/* A NaN stays one. */
static void clamp(float *out, const float *in, size_t count, float least, float most) {
    for (size_t i = 0; i < count; i++)
        out[i] = in[i] < least ? least : in[i] > most ? most : in[i];
}

/* Leaves the product in p->clamped. */
static bool multiply(const layer_pass *p, int which, const float *in, error *err) {
    const clipped_matrix *m = &p->layer->matrices[which];
    const op *o = &p->pieces->prog.ops[m->op];
    clamp(p->clamped, in, p->rows * o->in_width, m->bounds[INPUT_MIN], m->bounds[INPUT_MAX]);
    const float *out = pieces_run(p->pieces, p->job, p->clamped, (int)p->rows, m->op, 1, err);
    if (out)
        clamp(p->clamped, out, p->rows * o->out_width, m->bounds[OUTPUT_MIN], m->bounds[OUTPUT_MAX]);
    return out != NULL;
}

static void norm_residual(const layer_pass *p, int which) {
    pieces_normalize(&p->layer->norms[which], p->job->normed, p->job->residual, p->rows * p->width,
                     (int)p->width);
}

static void add_normed_product(const layer_pass *p, int which) {
    pieces_normalize(&p->layer->norms[which], p->job->normed, p->clamped, p->rows * p->width, (int)p->width);
    for (size_t i = 0; i < p->rows * p->width; i++)
        p->job->residual[i] += p->job->normed[i];
}

static bool attend(const layer_pass *p, error *err) {
    const size_t head_size = p->width / p->pieces->shape->heads;
    backend *host = p->pieces->device;
    norm_residual(p, BEFORE_ATTENTION);
    for (int which = QUERY; which <= VALUE; which++) {
        if (!multiply(p, which, p->job->normed, err))
            return false;
        for (size_t at = 0; which != VALUE && at < p->rows * p->width; at += head_size)
            exchange_quarters(p->clamped + at, (int)head_size);
        for (size_t row = 0; row < p->rows; row++)
            memcpy(p->qkv + (3 * row + which) * p->width, p->clamped + row * p->width,
                   p->width * sizeof(float));
    }
    if (!pieces_run(p->pieces, p->job, p->qkv, (int)p->rows, p->layer->attention_op, 1, err) ||
        !host->calls->read_slot(host, SLOT_MIXED, p->job->normed, p->rows * p->width, err) ||
        !multiply(p, OUTPUT, p->job->normed, err))
        return false;
    add_normed_product(p, AFTER_ATTENTION);
    return true;
}

static bool feed_forward(const layer_pass *p, error *err) {
    const gemma4_parts *parts = p->pieces->parts;
    backend *host = p->pieces->device;
    norm_residual(p, BEFORE_FFN);
    if (!multiply(p, UP, p->job->normed, err) ||
        !host->calls->write_slot(host, SLOT_SIDE, p->clamped, p->rows * p->pieces->shape->ffn_width, err) ||
        !multiply(p, GATE, p->job->normed, err))
        return false;
    const float *gated = pieces_run(p->pieces, p->job, p->clamped, (int)p->rows, parts->gate_op, 1, err);
    if (!gated || !multiply(p, DOWN, gated, err))
        return false;
    add_normed_product(p, AFTER_FFN);
    return true;
}

static bool run_layers(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const size_t rows = patches_count(job->grid, s);
    const layer_pass p = {.pieces = pieces,
                          .layer = &((const gemma4_parts *)pieces->parts)->layers[job->layers_done++],
                          .job = job,
                          .rows = rows,
                          .width = s->width,
                          .clamped = job->scratch,
                          .qkv = job->scratch + rows * MAX(s->width, s->ffn_width)};
    return attend(&p, err) && feed_forward(&p, err);
}

static bool project(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const gemma4_parts *parts = pieces->parts;
    const size_t width = s->width, count = (size_t)job->grid.height * job->grid.width * width;
    float *pooled = job->residual;
    patches_pool(pooled, job->residual, job->grid, s);
    for (size_t i = 0; i < count; i++) {
        pooled[i] *= sqrtf((float)width);
        if (s->standardizes)
            pooled[i] = (pooled[i] - parts->shift[i % width]) * parts->scale[i % width];
    }
    pieces_normalize(&parts->projector_norm, job->normed, pooled, count, s->width);
    return pieces_project(pieces, job, parts->projector_op, 0, err);
}

const vision_kind gemma4_tower = {
    GEMMA4_TOWER,
    .projector_type = "gemma4v",
    .model_types = "gemma4",
    .source_roots = "vision_tower. embed_vision.",
    .has_layers = true,
    .read_config = read_config,
    .read_file = read_file,
    .check = check,
    .list_tensors = list_tensors,
    .scratch_width = scratch_width,
    .build = build,
    .embed = embed,
    .run_layers = run_layers,
    .project = project,
};
