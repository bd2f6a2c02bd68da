#include "model/vision/tower.h"

#include <stdlib.h>
#include <string.h>

#include "backend/devices.h"
#include "backend/watched.h"
#include "base/report.h"
#include "base/util.h"
#include "model/vision/companion.h"
#include "model/vision/kind.h"
#include "quant/quant.h"

struct tower {
    gguf *file;
    vision_shape shape;
    tower_pieces pieces; /* without a device until the first picture */
    grid_limits limits;
    backend_options options;
    gpu_device gpu;
    arena mem;
};

static vision_layout one_fixed_view(const vision_shape *s) {
    return (vision_layout){.grid = patches_fixed_grid(s)};
}

static int most_view_tokens(const tower *self) {
    return self->shape.view_side ? vision_view_tokens(one_fixed_view(&self->shape))
                                 : self->limits.most_tokens;
}

static void set_limits(tower *self, const vision_options *wanted, bool on_gpu) {
    const vision_shape *s = &self->shape;
    self->limits =
        s->kind->limit ? s->kind->limit(s, wanted, on_gpu) : patches_limit(s, most_view_tokens(self));
    int patches = most_view_tokens(self) * s->merge * s->merge;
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
    bool tries_gpu = where->device != DEVICE_CPU && !self->shape.kind->needs_cpu;
    self->pieces.on_gpu = tries_gpu && plan_gpu(self, &plan, &why);
    if (tries_gpu && !self->pieces.on_gpu)
        log_line(LOG_WARN, "the vision tower runs on the CPU: %s%s", why.message,
                 why.kind == ERROR_MEMORY
                     ? "; lower --image-max-tokens or --pool-tokens, or give a mixture --n-cpu-moe"
                     : "");
    set_limits(self, wanted, self->pieces.on_gpu);
}

static bool check_file(tower *self, const model_shape *text, error *err) {
    return (vision_shape_from_file(&self->shape, self->file, err) &&
            vision_check_fit(&self->shape, text, err)) ||
           fail_in(err, "%s", self->file->path);
}

static bool build(tower *self, error *err) {
    assembly a = assembly_start(&self->pieces, self->file, &self->shape, &self->mem);
    if (!a.failed)
        self->pieces.parts = self->shape.kind->build(&a);
    return !a.failed || fail_memory(err);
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
        !build(self, err)) {
        tower_close(self);
        return NULL;
    }
    place(self, options, where);
    return self;
}

void tower_close(tower *self) {
    if (!self)
        return;
    backend_destroy(self->pieces.device);
    gguf_close(self->file);
    arena_free(&self->mem);
    free(self);
}

const gguf *tower_file(const tower *self) {
    return self->file;
}

const vision_shape *tower_shape(const tower *self) {
    return &self->shape;
}

bool tower_is_on_gpu(const tower *self) {
    return self->pieces.on_gpu;
}

int tower_whole_tokens(const tower *self) {
    return self->shape.attention == IMAGE_CAUSAL ? 0 : most_view_tokens(self);
}

vision_layout tower_lay_out(const tower *self, int height, int width) {
    const vision_shape *s = &self->shape;
    return s->kind->lay_out ? s->kind->lay_out(s, self->limits, height, width) : one_fixed_view(s);
}

int tower_prompt_tokens(const tower *self, vision_layout layout) {
    return vision_view_count(layout) * (vision_view_tokens(layout) + self->shape.kind->framing_tokens);
}

const vision_prompt *tower_prompt(const tower *self) {
    return &self->shape.kind->prompt;
}

void tower_write_framing(const tower *self, vision_layout layout, int view, buffer *out) {
    const vision_kind *kind = self->shape.kind;
    if (view == vision_view_count(layout))
        buffer_puts(out, kind->after);
    else if (vision_view_count(layout) > 1)
        kind->write_before(out, layout, view);
    else
        buffer_puts(out, kind->before);
}

bool tower_resize(const tower *self, image *out, const image *picture, error *err) {
    const vision_shape *s = &self->shape;
    vision_layout layout = tower_lay_out(self, picture->height, picture->width);
    if (s->kind->resize)
        return s->kind->resize(s, layout, out, picture, err);
    int side = patches_token_side(s);
    return image_resize(out, picture, s->view_side ? s->view_side : layout.grid.width * side,
                        s->view_side ? s->view_side : layout.grid.height * side, s->filter, err);
}

static bool load(tower *self, error *err) {
    tower_pieces *pieces = &self->pieces;
    int count = CEIL_DIV(self->options.context, PAGE_TOKENS);
    if (!pieces->pages)
        pieces->pages = ARENA_NEW(&self->mem, int32_t, count);
    if (!pieces->pages)
        return fail_memory(err);
    for (int i = 0; i < count; i++)
        pieces->pages[i] = i;
    gpu_plan plan;
    /* Another model may have taken the room since the tower was opened. */
    bool fits = pieces->on_gpu && plan_gpu(self, &plan, NULL);
    error why;
    backend *started = fits ? gpu_start(&self->gpu, &pieces->prog, &self->options, &plan, &why) : NULL;
    if (fits && !started)
        log_line(LOG_WARN, "the vision tower runs on the CPU: %s", why.message);
    if (!started)
        started = backend_create_on_host(&pieces->prog, &self->options, err);
    pieces->device = backend_watch_file(started, self->file, err);
    return pieces->device || fail_in(err, "%s", self->file->path);
}

static size_t token_values(const vision_shape *s) {
    return (size_t)(1 + s->taps) * s->out_width;
}

static size_t scratch_width(const vision_shape *s) {
    return s->kind->scratch_width ? s->kind->scratch_width(s) : 0;
}

static uint64_t most_bytes(const tower *self) {
    const vision_shape *s = &self->shape;
    uint64_t tokens = (uint64_t)self->limits.max_pixels / patches_token_side(s) / patches_token_side(s);
    uint64_t patches = MIN(tokens, (uint64_t)most_view_tokens(self)) * s->merge * s->merge;
    /* A patch has about twelve rows as wide as the residual: in slots, operands, the cache and the job. */
    uint64_t patch = 12 * s->width + s->ffn_width + 2 * patches_values(s) + 2 * scratch_width(s);
    uint64_t bytes = (patches * patch + tokens * token_values(s)) * sizeof(float);
    bytes += 3 * (uint64_t)self->limits.max_pixels + self->pieces.decoded_bytes;
    for (size_t i = 0; i < self->file->part_count; i++)
        bytes += self->file->parts[i].size;
    return bytes;
}

/* NULL if the model has none that can be used. */
static tower *open_on_cpu(const model *text, const vision_options *options) {
    if (options->off || !text->shape.sees_images || text->shape.pooling)
        return NULL;
    arena mem = {0};
    error ignored;
    const char *path = options->path ? options->path : companion_find(text, &mem);
    const backend_options where = {.device = DEVICE_CPU};
    tower *self = path ? tower_open(path, &text->shape, options, &where, &ignored) : NULL;
    arena_free(&mem);
    return self;
}

uint64_t tower_bytes(const model *text, const vision_options *options) {
    tower *self = open_on_cpu(text, options);
    uint64_t bytes = self ? most_bytes(self) : 0;
    tower_close(self);
    return bytes;
}

int tower_foresee_whole_tokens(const model *text, const vision_options *options) {
    tower *self = open_on_cpu(text, options);
    int tokens = self ? tower_whole_tokens(self) : 0;
    tower_close(self);
    return tokens;
}

bool tower_begin(tower *self, vision_job *job, image *resized, error *err) {
    const vision_shape *s = &self->shape;
    int views = s->view_side ? resized->height / s->view_side : 1, side = patches_token_side(s);
    vision_grid grid = {resized->height / views / side, resized->width / side};
    size_t patches = patches_count(grid, s), view_values = (size_t)grid.height * grid.width * token_values(s);
    *job = (vision_job){.views = *resized,
                        .grid = grid,
                        .view_count = views,
                        .layers_done = -1,
                        .rows = calloc(views, view_values * sizeof(float)),
                        .view_values = view_values,
                        .residual = calloc(patches, s->width * sizeof(float)),
                        .normed = calloc(patches, MAX(s->width, patches_values(s)) * sizeof(float)),
                        .scratch = calloc(patches * scratch_width(s) + 1, sizeof(float)),
                        .mrope_positions = calloc(patches, ROPE_AXES * sizeof(int32_t))};
    *resized = (image){0};
    if (!job->rows || !job->residual || !job->normed || !job->scratch || !job->mrope_positions)
        return fail_memory(err);
    patches_place(job->mrope_positions, grid, s);
    return self->pieces.device || load(self, err);
}

static void free_scratch(vision_job *job) {
    image_free(&job->views);
    free(job->residual);
    free(job->normed);
    free(job->scratch);
    free(job->mrope_positions);
    job->residual = job->normed = job->scratch = NULL;
    job->mrope_positions = NULL;
}

static bool finish_view(tower *self, vision_job *job, error *err) {
    if (!self->shape.kind->project(&self->pieces, job, err))
        return false;
    if (!quant_all_finite(job->rows + job->views_done * job->view_values, job->view_values))
        return fail(err, "%s: the vision tower gave values that are not finite; download or convert it again",
                    self->file->path);
    job->layers_done = -1;
    job->done = ++job->views_done == job->view_count;
    if (job->done)
        free_scratch(job);
    return true;
}

bool tower_advance(tower *self, vision_job *job, error *err) {
    const vision_shape *s = &self->shape;
    if (job->layers_done == s->layers)
        return finish_view(self, job, err);
    if (job->layers_done >= 0)
        return s->kind->run_layers(&self->pieces, job, err);
    patches_cut(job->normed, job, s);
    job->layers_done = 0;
    return s->kind->embed(&self->pieces, job, err);
}

void vision_job_free(vision_job *job) {
    free_scratch(job);
    free(job->rows);
    *job = (vision_job){0};
}
