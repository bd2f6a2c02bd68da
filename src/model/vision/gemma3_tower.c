/* Gemma 3's tower. SigLIP sees a picture stretched to its square, and a token is the mean of its patches,
 * normed and multiplied by one matrix. */
#include "model/vision/siglip.h"

#include <math.h>

#include "base/util.h"
#include "model/config.h"

enum {
    USUAL_MERGE = 4,
};

static bool read_config(vision_shape *s, const json_t *config, const json_t *vision, const json_t *processor,
                        error *err) {
    (void)processor;
    static const config_key sizes[] = {{"hidden_size", VISION_FIELD(width), KEY_INT, 768},
                                       {"num_attention_heads", VISION_FIELD(heads), KEY_INT, 12},
                                       {"patch_size", VISION_FIELD(patch), KEY_INT, 16},
                                       {0}};
    static const config_key count[] = {{"mm_tokens_per_image", 0, KEY_INT, 256}, {0}};
    int tokens;
    if (!siglip_read_config(s, vision, sizes, err) || !config_read_keys(&tokens, config, count, err))
        return false;
    int side = (int)sqrt(tokens);
    if (!side || side * side != tokens || s->table_side % side)
        return fail(err, "mm_tokens_per_image must be a square whose side divides the tower's %d patches",
                    s->table_side);
    s->merge = s->table_side / side;
    s->attention = IMAGE_BIDIRECTIONAL;
    return vision_read_text_width(s, config, 2304, err);
}

static void read_file(vision_shape *s, const gguf *file) {
    siglip_read_file(s, file, USUAL_MERGE);
    s->attention = IMAGE_BIDIRECTIONAL;
}

static bool list_tensors(const vision_shape *s, vision_tensors *out) {
    const vision_tensor projector[] = {
        {"mm.soft_emb_norm.weight", "mm_soft_emb_norm.weight", {s->width}, .plus_one = true},
        {"mm.input_projection.weight", "mm_input_projection_weight", .dims = {s->out_width, s->width}},
    };
    return siglip_list_tensors(s, out) && vision_add_tensors(out, projector, COUNT_OF(projector));
}

/* The file has a row for each input, unlike any other matrix. */
static const tensor *transposed(assembly *a, const tensor *stored) {
    const size_t inputs = stored->dims[1], outputs = stored->dims[0];
    const float *from = assembly_floats(a, stored);
    float *to = assembly_reserve(a, inputs * outputs, sizeof *to);
    for (size_t row = 0; !a->failed && row < outputs; row++)
        for (size_t column = 0; column < inputs; column++)
            to[row * inputs + column] = from[column * outputs + row];
    a->pieces->decoded_bytes += inputs * outputs * sizeof *to;
    return assembly_matrix(a, stored, to, (int)inputs, (int)outputs);
}

static const void *build(assembly *a) {
    siglip_parts *parts = siglip_build(a);
    if (!parts)
        return NULL;
    parts->projector_norm = assembly_norm(a, "mm.soft_emb_norm");
    parts->projector_op = assembly_product(
        a, (linear){.weight = transposed(a, assembly_tensor(a, "mm.input_projection", "weight"))});
    return parts;
}

static bool project(const tower_pieces *pieces, vision_job *job, error *err) {
    const vision_shape *s = pieces->shape;
    const siglip_parts *parts = pieces->parts;
    siglip_finish(pieces, job);
    patches_pool(job->residual, job->normed, job->grid, s);
    pieces_normalize(&parts->projector_norm, job->normed, job->residual,
                     (size_t)job->grid.height * job->grid.width * s->width, s->width);
    return pieces_project(pieces, job, parts->projector_op, 0, err);
}

const vision_kind gemma3_tower = {
    SIGLIP_TOWER,
    .projector_type = "gemma3",
    .model_types = "gemma3",
    .architecture = "gemma3",
    .source_roots = "vision_tower.vision_model. vision_tower. multi_modal_projector.",
    .filter = IMAGE_BILINEAR,
    .read_config = read_config,
    .read_file = read_file,
    .check = siglip_check,
    .write_keys = siglip_write_keys,
    .list_tensors = list_tensors,
    /* <image_soft_token> lies past the end of some files' vocabularies. */
    .prompt = {"<pad>", {"<start_of_image>", "<end_of_image>"}, SPACING_TRIMMED},
    .before = "\n\n<start_of_image>",
    .after = "<end_of_image>\n\n",
    .framing_tokens = 6,
    .build = build,
    .project = project,
};
