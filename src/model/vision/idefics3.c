/* The tower of Idefics3 and SmolVLM. SigLIP sees a picture's tiles and then the whole of it, and a token is
 * its patches side by side (a pixel shuffle), times one matrix. */
#include "model/vision/siglip.h"

#include <string.h>

#include "base/util.h"
#include "model/config.h"

#define EDGE_KEY VISION_KEY("preproc_image_size")
#define SPLITS_KEY "ingot.vision.splits" /* true if it is absent */
#define BOUNDARY "<fake_token_around_image>"
#define BEFORE_WHOLE BOUNDARY "<global-img>"

enum {
    USUAL_MERGE = 2,
    USUAL_SIDE_TILES = 4,
    MOST_SIDE_TILES = 8,
    MOST_EDGE = 4096,
};

static bool read_config(vision_shape *s, const json_t *config, const json_t *vision, const json_t *processor,
                        error *err) {
    static const config_key sizes[] = {{"hidden_size", VISION_FIELD(width), KEY_INT, 1152},
                                       {"num_attention_heads", VISION_FIELD(heads), KEY_INT, 16},
                                       {"patch_size", VISION_FIELD(patch), KEY_INT, 32},
                                       {0}};
    static const config_key merge[] = {{"scale_factor", VISION_FIELD(merge), KEY_INT, USUAL_MERGE}, {0}};
    if (!siglip_read_config(s, vision, sizes, err))
        return false;
    const config_key edge[] = {{"longest_edge", VISION_FIELD(longest_edge), KEY_INT,
                                USUAL_SIDE_TILES * MIN(s->view_side, MOST_EDGE)},
                               {0}};
    const json_t *tile = json_member(json_member(processor, "max_image_size"), "longest_edge");
    if (tile && json_number_value(tile) != s->view_side)
        return fail(err, "the image processor's max_image_size must be the tower's image_size, %d",
                    s->view_side);
    if (json_is_false(json_member(processor, "do_resize")))
        return fail(err, "the image processor's do_resize is only supported as true");
    s->splits = !json_is_false(json_member(processor, "do_image_splitting"));
    return config_read_keys(s, config, merge, err) &&
           config_read_keys(s, json_member(processor, "size"), edge, err) &&
           vision_read_text_width(s, config, 4096, err);
}

static void read_file(vision_shape *s, const gguf *file) {
    siglip_read_file(s, file, USUAL_MERGE);
    int edge = vision_file_int(&file->meta, EDGE_KEY);
    s->longest_edge = edge ? edge : USUAL_SIDE_TILES * MIN(s->view_side, MOST_EDGE);
    s->splits = true;
    meta_get_bool(&file->meta, SPLITS_KEY, &s->splits);
}

static bool check(const vision_shape *s, error *err) {
    return siglip_check(s, err) &&
           ((s->longest_edge >= 1 && s->longest_edge <= MIN(MOST_EDGE, MOST_SIDE_TILES * s->view_side)) ||
            fail(err, "a picture's longest edge must be from 1 to %d pixels, and at most %d tiles", MOST_EDGE,
                 MOST_SIDE_TILES));
}

static void write_keys(const vision_shape *s, metadata *meta) {
    siglip_write_keys(s, meta);
    meta_set_u32(meta, EDGE_KEY, s->longest_edge);
    if (!s->splits)
        meta_set_bool(meta, SPLITS_KEY, false);
}

static bool list_tensors(const vision_shape *s, vision_tensors *out) {
    const vision_module projector = {"mm.model.fc", "modality_projection.proj",
                                     s->width * s->merge * s->merge, s->out_width};
    return siglip_list_tensors(s, out) && vision_add_modules(out, (name_prefixes){0}, &projector, 1, false);
}

static grid_limits limit(const vision_shape *s, const vision_options *wanted, bool on_gpu) {
    (void)on_gpu;
    int side = s->splits ? CEIL_DIV(s->longest_edge, s->view_side) : 0;
    vision_layout square = {.grid = patches_fixed_grid(s), .tiles = {side, side}};
    int own = MIN(vision_view_count(square) * vision_view_tokens(square), VISION_MOST_TOKENS);
    return patches_limit(
        s, MAX(wanted->max_tokens ? MIN(wanted->max_tokens, own) : own, vision_view_tokens(square)));
}

/* The short side of a picture whose long side is scaled to `edge`. The ratio is taken as transformers takes
 * it, since the result is rounded down. */
static int short_side(vision_grid pixels, int edge) {
    double ratio = (double)pixels.width / pixels.height;
    return (int)(pixels.width >= pixels.height ? edge / ratio : edge * ratio);
}

static vision_grid oriented(vision_grid like, int longer, int shorter) {
    return like.width >= like.height ? (vision_grid){shorter, longer} : (vision_grid){longer, shorter};
}

static vision_grid scaled_size(int height, int width, int edge) {
    vision_grid pixels = {height, width};
    return oriented(pixels, edge, MAX(ROUND_UP(short_side(pixels, edge), 2), 1));
}

static vision_grid tiles_of(vision_grid pixels, int side) {
    int longer = CEIL_DIV(MAX(pixels.height, pixels.width), side);
    int shorter = MAX(CEIL_DIV(short_side(pixels, longer * side), side), 1);
    return longer > 1 ? oriented(pixels, longer, shorter) : (vision_grid){0};
}

/* A picture that would have too many tokens is scaled down by a tile at a time. */
static vision_layout lay_out(const vision_shape *s, grid_limits limits, int height, int width) {
    vision_layout layout = {.grid = patches_fixed_grid(s), .longest_edge = s->longest_edge};
    while (s->splits) {
        layout.tiles = tiles_of(scaled_size(height, width, layout.longest_edge), s->view_side);
        if (vision_view_count(layout) * vision_view_tokens(layout) <= limits.most_tokens)
            break;
        int fewer = CEIL_DIV(layout.longest_edge, s->view_side) - 1;
        if (!fewer) /* a square of an odd size was rounded up past one tile */
            return (vision_layout){.grid = layout.grid, .longest_edge = layout.longest_edge};
        layout.longest_edge = fewer * s->view_side;
    }
    return layout;
}

/* Copies a square as wide as `views`, whose corner is at tile (row, column) of `from`. */
static void copy_view(image *views, int view, const image *from, int row, int column) {
    size_t side = views->width, stride = (size_t)from->width * 3;
    const uint8_t *corner = from->pixels + side * (row * stride + (size_t)column * 3);
    for (size_t y = 0; y < side; y++)
        memcpy(views->pixels + (view * side + y) * side * 3, corner + y * stride, side * 3);
}

/* Each step starts from the one before, as in transformers. */
static bool resize(const vision_shape *s, vision_layout layout, image *out, const image *picture,
                   error *err) {
    const int side = s->view_side, views = vision_view_count(layout), columns = layout.tiles.width;
    vision_grid size = scaled_size(picture->height, picture->width, layout.longest_edge);
    image scaled = {0}, tiled = {0}, whole = {0};
    bool ok = image_resize(&scaled, picture, size.width, size.height, s->filter, err) &&
              (views == 1 ||
               image_resize(&tiled, &scaled, columns * side, layout.tiles.height * side, s->filter, err)) &&
              image_resize(&whole, views == 1 ? &scaled : &tiled, side, side, s->filter, err) &&
              image_allocate(out, side, views * side, err);
    for (int view = 0; ok && view < views - 1; view++)
        copy_view(out, view, &tiled, view / columns, view % columns);
    if (ok)
        copy_view(out, views - 1, &whole, 0, 0);
    image_free(&scaled);
    image_free(&tiled);
    image_free(&whole);
    return ok;
}

static void write_before(buffer *out, vision_layout layout, int view) {
    int row = view / layout.tiles.width, column = view % layout.tiles.width;
    if (row == layout.tiles.height)
        buffer_puts(out, "\n\n" BEFORE_WHOLE);
    else
        buffer_printf(out, "%s" BOUNDARY "<row_%d_col_%d>", row && !column ? "\n" : "", row + 1, column + 1);
}

static const void *build(assembly *a) {
    siglip_parts *parts = siglip_build(a);
    if (parts)
        parts->projector_op = assembly_product(a, assembly_linear(a, "mm.model.fc"));
    return parts;
}

/* Patches are in the order of their tokens, so the shuffle moves nothing. */
static bool project(const tower_pieces *pieces, vision_job *job, error *err) {
    siglip_finish(pieces, job);
    return pieces_project(pieces, job, ((const siglip_parts *)pieces->parts)->projector_op, 0, err);
}

const vision_kind idefics3_tower = {
    SIGLIP_TOWER,
    .projector_type = "idefics3",
    .model_types = "idefics3 smolvlm",
    .architecture = "llama",
    .source_roots = "vision_model. connector.",
    .filter = IMAGE_LANCZOS,
    .read_config = read_config,
    .read_file = read_file,
    .check = check,
    .write_keys = write_keys,
    .list_tensors = list_tensors,
    .limit = limit,
    .lay_out = lay_out,
    .resize = resize,
    .prompt = {"<image>", {BOUNDARY, BOUNDARY}, SPACING_NO_SEPARATOR},
    .before = BEFORE_WHOLE,
    .after = BOUNDARY,
    .write_before = write_before,
    .framing_tokens = 16, /* some vocabularies spell a tile's name out */
    .build = build,
    .project = project,
};
