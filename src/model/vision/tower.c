#include "model/vision/tower.h"

#include <stdlib.h>
#include <string.h>

#include "backend/devices.h"
#include "backend/watched.h"
#include "base/report.h"
#include "base/util.h"
#include "model/vision/companion.h"
#include "model/vision/patches.h"
#include "model/vision/pieces.h"
#include "quant/quant.h"

/* Of one picture, unless the user or the file says otherwise. Attention costs their square. */
enum {
    USUAL_MIN_TOKENS = 64,
    CPU_MAX_TOKENS = 1024,
    GPU_MAX_TOKENS = 4096,
};

struct tower {
    gguf *file;
    vision_shape shape;
    tower_pieces pieces;
    grid_limits limits;
    backend_options options;
    bool on_gpu;
    gpu_device gpu;
    backend *device; /* NULL until the first picture */
    int32_t *pages;
    arena mem;
};

static int token_side(const tower *self) {
    return self->shape.patch * VISION_MERGE;
}

static void set_limits(tower *self, const vision_options *wanted, bool on_gpu) {
    const vision_shape *s = &self->shape;
    double area = (double)token_side(self) * token_side(self);
    int usual = on_gpu ? GPU_MAX_TOKENS : CPU_MAX_TOKENS;
    int most = wanted->max_tokens ? wanted->max_tokens : MAX(usual, wanted->min_tokens);
    double max =
        s->max_pixels && !wanted->max_tokens ? MAX(s->max_pixels, wanted->min_tokens * area) : most * area;
    double min = wanted->min_tokens ? wanted->min_tokens * area
                 : s->min_pixels    ? s->min_pixels
                                    : USUAL_MIN_TOKENS * area;
    max = MIN(max, most * area);
    self->limits = (grid_limits){MIN(min, max), max, most};
    int patches = patches_count((vision_grid){most, 1});
    self->options.context = self->options.max_rows = patches;
    self->options.cache_tokens = patches;
    /* Keys and values last for one layer, so the CPU gains nothing by rounding them. */
    self->options.cache = on_gpu ? CACHE_F16 : CACHE_F32;
}

static bool plan_gpu(tower *self, gpu_plan *plan, error *err) {
    return gpu_open(&self->gpu, self->options.device, err) &&
           gpu_plan_whole(&self->gpu, &self->pieces.prog, &self->options, plan, err);
}

static void place(tower *self, const vision_options *wanted, const backend_options *where) {
    self->options = (backend_options){.device = where->device,
                                      .threads = where->threads,
                                      .exact = where->exact,
                                      .gpu_memory = where->gpu_memory};
    gpu_plan plan;
    error why;
    set_limits(self, wanted, true);
    self->on_gpu = where->device != DEVICE_CPU && plan_gpu(self, &plan, &why);
    if (where->device != DEVICE_CPU && !self->on_gpu)
        log_line(LOG_WARN, "the vision tower runs on the CPU: %s%s", why.message,
                 why.kind == ERROR_MEMORY
                     ? "; lower --image-max-tokens or --pool-tokens, or give a mixture --n-cpu-moe"
                     : "");
    set_limits(self, wanted, self->on_gpu);
}

static bool check_file(tower *self, const model_shape *text, error *err) {
    return (vision_shape_from_file(&self->shape, self->file, err) &&
            vision_check_fit(&self->shape, text, err)) ||
           fail_in(err, "%s", self->file->path);
}

tower *tower_open(const char *path, const model_shape *text, const vision_options *options,
                  const backend_options *where, error *err) {
    tower *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->file = gguf_open(path, err);
    if (!self->file || !gguf_probe_tensors(self->file, err) || !check_file(self, text, err) ||
        !tower_pieces_build(&self->pieces, self->file, &self->shape, &self->mem, err)) {
        tower_close(self);
        return NULL;
    }
    place(self, options, where);
    return self;
}

void tower_close(tower *self) {
    if (!self)
        return;
    backend_destroy(self->device);
    gguf_close(self->file);
    arena_free(&self->mem);
    free(self);
}

const gguf *tower_file(const tower *self) {
    return self->file;
}

bool tower_is_on_gpu(const tower *self) {
    return self->on_gpu;
}

vision_grid tower_grid(const tower *self, int height, int width) {
    return patches_fit(height, width, token_side(self), self->limits);
}

bool tower_resize(const tower *self, image *out, const image *picture, error *err) {
    vision_grid grid = tower_grid(self, picture->height, picture->width);
    return image_resize(out, picture, grid.width * token_side(self), grid.height * token_side(self), err);
}

static bool load(tower *self, error *err) {
    int count = CEIL_DIV(self->options.context, PAGE_TOKENS);
    if (!self->pages)
        self->pages = ARENA_NEW(&self->mem, int32_t, count);
    if (!self->pages)
        return fail_memory(err);
    for (int i = 0; i < count; i++)
        self->pages[i] = i;
    const program *prog = &self->pieces.prog;
    gpu_plan plan;
    /* Another model may have taken the room since the tower was opened. */
    self->device = self->on_gpu && plan_gpu(self, &plan, NULL)
                       ? gpu_start(&self->gpu, prog, &self->options, &plan, err)
                       : backend_create_on_host(prog, &self->options, err);
    self->device = backend_watch_file(self->device, self->file, err);
    return self->device || fail_in(err, "%s", self->file->path);
}

/* `work` lacks only its segment. The result lasts until the next piece runs. */
static const float *run_piece(tower *self, batch work, error *err) {
    segment whole = {.rows = work.rows, .pages = self->pages};
    work.segments = &whole;
    work.segment_count = 1;
    batch_result result;
    return self->device->calls->run(self->device, &work, &result, err) ? result.residual : NULL;
}

/* Ops that keep a row a patch. */
static bool run_on_patches(tower *self, vision_job *job, const float *input, int first, int count,
                           error *err) {
    int rows = patches_count(job->grid);
    const float *output = run_piece(self,
                                    (batch){.rows = rows,
                                            .residual = input,
                                            .mrope_positions = job->mrope_positions,
                                            .first_op = first,
                                            .op_count = count},
                                    err);
    if (output)
        memcpy(job->residual, output, (size_t)rows * self->shape.width * sizeof *output);
    return output != NULL;
}

static size_t token_values(const tower *self) {
    return (size_t)(1 + self->shape.taps) * self->shape.out_width;
}

static uint64_t most_bytes(const tower *self) {
    const vision_shape *s = &self->shape;
    uint64_t tokens = (uint64_t)self->limits.max_pixels / token_side(self) / token_side(self);
    /* A patch has about twelve rows as wide as the residual: in slots, operands, the cache and the job. */
    uint64_t patch = 12 * s->width + s->ffn_width + 2 * 3 * s->patch * s->patch;
    uint64_t bytes = tokens * (VISION_MERGE * VISION_MERGE * patch + token_values(self)) * sizeof(float);
    /* The learned positions, and three copies of the patches' weights, are also held as f32. */
    bytes +=
        (uint64_t)(s->table_side * s->table_side + 3 * 3 * s->patch * s->patch) * s->width * sizeof(float);
    for (size_t i = 0; i < self->file->part_count; i++)
        bytes += self->file->parts[i].size;
    return bytes;
}

uint64_t tower_bytes(const model *text, const vision_options *options) {
    if (options->off || !text->shape.sees_images || text->shape.pooling)
        return 0;
    arena mem = {0};
    error ignored;
    const char *path = options->path ? options->path : companion_find(text, &mem);
    const backend_options where = {.device = DEVICE_CPU};
    tower *self = path ? tower_open(path, &text->shape, options, &where, &ignored) : NULL;
    uint64_t bytes = self ? most_bytes(self) : 0;
    tower_close(self);
    arena_free(&mem);
    return bytes;
}

bool tower_begin(tower *self, vision_job *job, const image *resized, error *err) {
    const vision_shape *s = &self->shape;
    vision_grid grid = {resized->height / token_side(self), resized->width / token_side(self)};
    size_t patches = patches_count(grid);
    *job = (vision_job){.grid = grid,
                        .rows = calloc((size_t)grid.height * grid.width, token_values(self) * sizeof(float)),
                        .residual = calloc(patches, s->width * sizeof(float)),
                        .normed = calloc(patches, MAX(s->width, 3 * s->patch * s->patch) * sizeof(float)),
                        .mrope_positions = calloc(patches, ROPE_AXES * sizeof(int32_t))};
    if (!job->rows || !job->residual || !job->normed || !job->mrope_positions)
        return fail_memory(err);
    if (!self->device && !load(self, err))
        return false;
    patches_place(job->mrope_positions, grid);
    patches_cut(job->normed, resized, job->mrope_positions, s);
    if (!run_on_patches(self, job, job->normed, TOWER_PATCH_OP, 1, err))
        return false;
    patches_add_positions(job->residual, grid, job->mrope_positions, self->pieces.positions, s);
    return true;
}

/* Makes vector number `index` of every token from the residual as it is now. */
static bool merge(tower *self, vision_job *job, int index, error *err) {
    const merger *m = &self->pieces.mergers[index];
    size_t values = (size_t)patches_count(job->grid) * self->shape.width, width = self->shape.out_width;
    for (size_t at = 0; at < values; at += m->norm_width)
        backend_normalize_on_host(&m->before, job->residual + at, m->norm_width, job->normed + at);
    int tokens = job->grid.height * job->grid.width;
    const float *output = run_piece(
        self, (batch){.rows = tokens, .residual = job->normed, .first_op = m->op, .op_count = 1}, err);
    if (!output)
        return false;
    for (size_t i = 0; i < (size_t)tokens; i++)
        memcpy(job->rows + i * token_values(self) + index * width, output + i * width,
               width * sizeof *output);
    return quant_all_finite(output, tokens * width) ||
           fail(err, "%s: the vision tower gave values that are not finite; download or convert it again",
                self->file->path);
}

static void free_scratch(vision_job *job) {
    free(job->residual);
    free(job->normed);
    free(job->mrope_positions);
    *job = (vision_job){.grid = job->grid, .rows = job->rows, .done = true};
}

/* A layer at a time; on a GPU, where copying the residual would cost more than the layer, as many as
 * possible. */
bool tower_advance(tower *self, vision_job *job, error *err) {
    const vision_shape *s = &self->shape;
    int first = job->layers_done, last = first, taps = 0;
    while (self->on_gpu && !s->tapped[last] && last + 1 < s->layers)
        last++;
    for (int i = 0; i <= last; i++)
        taps += s->tapped[i];
    if (!run_on_patches(self, job, job->residual, TOWER_FIRST_LAYER_OP + first * TOWER_LAYER_OPS,
                        (last + 1 - first) * TOWER_LAYER_OPS, err) ||
        (s->tapped[last] && !merge(self, job, taps, err)))
        return false;
    job->layers_done = last + 1;
    if (job->layers_done < s->layers)
        return true;
    if (!merge(self, job, 0, err))
        return false;
    free_scratch(job);
    return true;
}

void vision_job_free(vision_job *job) {
    free_scratch(job);
    free(job->rows);
    *job = (vision_job){0};
}
