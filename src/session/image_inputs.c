#include "session/image_inputs.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "kvcache/cache_folder.h"
#include "model/vision/companion.h"

enum {
    INDEX_DIGITS = 8, /* hex, at a mark's end */
};

struct vision_encoder {
    tower *tower;
    digest weights; /* zeros if no state outlives the process */
    int32_t before, piece, after;
    pthread_mutex_t checking; /* a small file can hold a large picture, so only one is unpacked at a time */
};

/* An image stays undecoded until the engine asks for its embeddings. Most never need that: a chat sends them
 * again with every turn, so the prefix cache covers them. */
typedef struct picture {
    image_source base;
    atomic_int holders;
    tower *tower;
    vision_job job;
    size_t size;
    uint8_t file[];
} picture;

static bool find_tokens(vision_encoder *self, const tokenizer *tok, error *err) {
    int32_t *ids[] = {&self->before, &self->piece, &self->after};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        *ids[i] = tokenizer_find(tok, vision_token_names[i], strlen(vision_token_names[i]));
        if (*ids[i] == TOKEN_NONE)
            return fail(err, "the model's tokenizer has no %s, which images need", vision_token_names[i]);
    }
    return true;
}

static vision_encoder *open_file(const char *path, const model *m, const tokenizer *tok,
                                 const vision_options *options, const backend_options *where,
                                 const char *cache_dir, error *err) {
    vision_encoder *self = malloc(sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    *self = (vision_encoder){.tower = tower_open(path, &m->shape, options, where, err),
                             .checking = PTHREAD_MUTEX_INITIALIZER};
    cache_folder folder;
    if (!self->tower || !find_tokens(self, tok, err) ||
        (cache_dir && !(cache_folder_open(&folder, cache_dir, 0, err) &&
                        cache_folder_identify(&folder, tower_file(self->tower), &self->weights, err)))) {
        vision_encoder_close(self);
        return NULL;
    }
    log_line(LOG_NOTE, "images go through %s", file_base_name(path));
    return self;
}

bool vision_encoder_open(vision_encoder **out, error *why_not, const model *m, const tokenizer *tok,
                         const vision_options *options, const backend_options *where, const char *cache_dir,
                         error *err) {
    *out = NULL;
    if (options->max_tokens && options->min_tokens > options->max_tokens)
        return fail_as(err, ERROR_USAGE, "--image-min-tokens is more than --image-max-tokens");
    fail_as(why_not, ERROR_USAGE, "%s",
            !m->shape.sees_images ? "this model takes only text"
            : options->off
                ? "images are turned off by --no-mmproj"
                : "the model's mmproj file, which images need, is not beside it; name it with --mmproj");
    if (options->off || !(options->path || m->shape.sees_images))
        return true;
    arena mem = {0};
    const char *path = options->path ? options->path : companion_find(m, &mem);
    error why;
    if (path)
        *out = open_file(path, m, tok, options, where, cache_dir, options->path ? err : &why);
    if (path && !*out && !options->path) {
        log_line(LOG_WARN, "the model will take no images: %s", why.message);
        fail_as(why_not, ERROR_USAGE, "the model's mmproj file could not be loaded; the log says why");
    }
    arena_free(&mem);
    return *out || !options->path;
}

void vision_encoder_close(vision_encoder *self) {
    if (!self)
        return;
    tower_close(self->tower);
    pthread_mutex_destroy(&self->checking);
    free(self);
}

static bool begin(picture *self, error *err) {
    image pixels;
    bool ok = image_decode(&pixels, self->file, self->size, err) &&
              tower_begin(self->tower, &self->job, &pixels, err);
    image_free(&pixels);
    return ok;
}

static bool advance(image_source *base, const float **rows, error *err) {
    picture *self = (picture *)base;
    bool ok =
        self->job.done || (self->job.rows ? tower_advance(self->tower, &self->job, err) : begin(self, err));
    if (!ok)
        vision_job_free(&self->job);
    *rows = self->job.done ? self->job.rows : NULL;
    return ok;
}

static void retain(image_source *base) {
    atomic_fetch_add(&((picture *)base)->holders, 1);
}

static void release(image_source *base) {
    picture *self = (picture *)base;
    if (atomic_fetch_sub(&self->holders, 1) > 1)
        return;
    vision_job_free(&self->job);
    free(self);
}

static bool describe(image_span *out, vision_encoder *encoder, const void *file, size_t size, error *err) {
    image pixels;
    pthread_mutex_lock(&encoder->checking);
    bool ok = image_decode(&pixels, file, size, err);
    vision_grid grid = ok ? tower_grid(encoder->tower, pixels.height, pixels.width) : (vision_grid){0};
    image_free(&pixels);
    pthread_mutex_unlock(&encoder->checking);
    if (!ok)
        return false;
    *out = (image_span){.height = grid.height, .width = grid.width};
    int32_t settings[] = {VISION_VERSION, tower_is_on_gpu(encoder->tower), grid.height, grid.width};
    sha256 hash = {0};
    sha256_add(&hash, settings, sizeof settings);
    sha256_add(&hash, &encoder->weights, sizeof encoder->weights);
    sha256_add(&hash, file, size);
    return sha256_finish(&hash, &out->identity, err);
}

bool image_inputs_add(image_inputs *self, vision_encoder *encoder, const void *file, size_t size,
                      buffer *text, error *err) {
    image_span added;
    if (!describe(&added, encoder, file, size, err))
        return false;
    picture *kept = array_reserve(&self->images, self->images.count + 1) ? malloc(sizeof *kept + size) : NULL;
    if (!kept)
        return fail_memory(err);
    *kept =
        (picture){.base = {advance, retain, release}, .holders = 1, .tower = encoder->tower, .size = size};
    memcpy(kept->file, file, size);
    added.source = &kept->base;
    if (!self->encoder)
        snprintf(self->mark, sizeof self->mark, "image%016" PRIx64 "%016" PRIx64, system_random(),
                 system_random());
    self->encoder = encoder;
    buffer_printf(text, "%s%0*zx", self->mark, INDEX_DIGITS, self->images.count);
    self->images.items[self->images.count++] = added;
    self->tokens += (size_t)added.height * added.width;
    return buffer_ok(text, err);
}

void image_inputs_truncate(image_inputs *self, size_t count) {
    self->spans.count = 0;
    while (self->images.count > count) {
        const image_span *last = &self->images.items[--self->images.count];
        self->tokens -= (size_t)last->height * last->width;
        release(last->source);
    }
}

void image_inputs_free(image_inputs *self) {
    image_inputs_truncate(self, 0);
    free(self->images.items);
    free(self->spans.items);
    *self = (image_inputs){0};
}

/* `digits` follow a mark, in a NUL-terminated text. */
static bool add_image_tokens(image_inputs *self, const char *digits, token_list *out, error *err) {
    char number[INDEX_DIGITS + 1], *end;
    snprintf(number, sizeof number, "%s", digits);
    size_t index = strtoul(number, &end, 16);
    if (end != number + INDEX_DIGITS || index >= self->images.count)
        return fail_as(err, ERROR_USAGE, "the chat template cuts a message in the middle of an image");
    image_span span = self->images.items[index];
    size_t count = (size_t)span.height * span.width;
    if (out->count + count > MODEL_MAX_CONTEXT)
        return fail_as(err, ERROR_USAGE, "the prompt and its images are longer than any context");
    span.start = (int)out->count + 1;
    if (!array_reserve(out, out->count + count + 2) || !array_push(&self->spans, span))
        return fail_memory(err);
    out->items[out->count++] = self->encoder->before;
    for (size_t i = 0; i < count; i++)
        out->items[out->count++] = self->encoder->piece;
    out->items[out->count++] = self->encoder->after;
    return true;
}

bool image_inputs_encode(image_inputs *self, const tokenizer *tok, const chat_prompt *prompt, token_list *out,
                         error *err) {
    const char *text = buffer_text(&prompt->text);
    size_t mark_size = self ? strlen(self->mark) : 0;
    if (self)
        self->spans.count = 0;
    for (size_t at = 0;;) {
        size_t left = prompt->text.size - at;
        const char *mark = mark_size ? memmem(text + at, left, self->mark, mark_size) : NULL;
        encode_options how = {.parse_special = true,
                              .literal = prompt->mask.data ? (const uint8_t *)prompt->mask.data + at : NULL};
        if (!tokenizer_encode(tok, text + at, mark ? (size_t)(mark - text) - at : left, how, out, err))
            return false;
        if (!mark || !add_image_tokens(self, mark + mark_size, out, err))
            return !mark;
        at = (size_t)(mark - text) + mark_size + INDEX_DIGITS;
    }
}
