#include "session/image_inputs.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "kvcache/cache_folder.h"
#include "model/vision/companion.h"
#include "session/image_memo.h"

enum {
    INDEX_DIGITS = 8,              /* hex, at a mark's end */
    MOST_DECODED_BYTES = 64 << 20, /* that a conversation keeps before the engine asks */
};

struct vision_encoder {
    tower *tower;
    digest weights; /* zeros if no state outlives the process */
    int32_t before, piece, after;
    image_memo memo;
};

/* Whoever added a picture owns its pixels until it is decoded, and from then on the engine does. */
typedef enum picture_status {
    PICTURE_UNDECODED,
    PICTURE_WANTED,
    PICTURE_DECODED,
} picture_status;

typedef struct picture {
    image_source base;
    atomic_int holders;
    tower *tower;
    _Atomic picture_status status;
    image resized;
    vision_job job;
    uint64_t pixels;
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
    vision_encoder *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    pthread_mutex_init(&self->memo.lock, NULL);
    self->tower = tower_open(path, &m->shape, options, where, err);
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
    pthread_mutex_destroy(&self->memo.lock);
    free(self);
}

/* Also fills in the pixels and the grid of *facts. */
static bool decode(picture *self, image_facts *facts, error *err) {
    uint64_t mark = account_mark();
    image whole;
    bool ok = image_decode(&whole, self->file, self->size, err) &&
              tower_resize(self->tower, &self->resized, &whole, err);
    facts->pixels = (uint64_t)whole.width * (uint64_t)whole.height;
    if (ok)
        facts->grid = tower_grid(self->tower, whole.height, whole.width);
    image_free(&whole);
    account_refund_to(mark);
    return ok;
}

bool image_source_is_undecoded(const image_source *source) {
    return ((const picture *)source)->status != PICTURE_DECODED;
}

bool image_source_decode_if_wanted(image_source *source, engine *eng, error *err) {
    picture *self = (picture *)source;
    if (self->status != PICTURE_WANTED)
        return true;
    if (!decode(self, &(image_facts){0}, err))
        return false;
    self->status = PICTURE_DECODED;
    engine_wake(eng);
    return true;
}

static bool ask(image_source *base) {
    picture_status found = PICTURE_UNDECODED;
    atomic_compare_exchange_strong(&((picture *)base)->status, &found, PICTURE_WANTED);
    return found == PICTURE_DECODED;
}

/* The pixels are gone if another choice of the request has already failed on this image. */
static bool begin(picture *self, error *err) {
    if (!self->resized.pixels)
        return fail(err, "the image could not be encoded");
    bool ok = tower_begin(self->tower, &self->job, &self->resized, err);
    if (ok)
        image_free(&self->resized);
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
    image_free(&self->resized);
    free(self);
}

/* Decodes a file unless it is remembered, and keeps the pixels while the conversation has few. */
static bool examine(image_inputs *self, vision_encoder *encoder, picture *added, image_facts *facts,
                    error *err) {
    const char *salt = self->salt ? self->salt : "";
    sha256 hash = {0};
    sha256_add(&hash, salt, strlen(salt) + 1);
    sha256_add(&hash, added->file, added->size);
    if (!sha256_finish(&hash, &facts->key, err))
        return false;
    if (!image_memo_recall(&encoder->memo, facts)) {
        error why;
        bool ok = decode(added, facts, &why);
        if (!ok && why.kind != ERROR_USAGE)
            return fail_as(err, why.kind, "%s", why.message);
        if (!ok)
            snprintf(facts->damage, sizeof facts->damage, "%.*s", (int)sizeof facts->damage - 1, why.message);
        image_memo_remember(&encoder->memo, facts);
    }
    self->pixels += added->pixels = facts->pixels;
    if (facts->damage[0])
        return fail_as(err, ERROR_USAGE, "%s", facts->damage);
    size_t bytes = (size_t)added->resized.width * (size_t)added->resized.height * 3;
    if (!bytes || self->decoded_bytes + bytes > MOST_DECODED_BYTES) {
        image_free(&added->resized);
        return true;
    }
    self->decoded_bytes += bytes;
    added->status = PICTURE_DECODED;
    return account_charge(bytes, err);
}

static bool describe(image_span *out, const vision_encoder *encoder, picture *added, vision_grid grid,
                     error *err) {
    *out = (image_span){.height = grid.height, .width = grid.width, .source = &added->base};
    int32_t settings[] = {VISION_VERSION, tower_is_on_gpu(encoder->tower), grid.height, grid.width};
    sha256 hash = {0};
    sha256_add(&hash, settings, sizeof settings);
    sha256_add(&hash, &encoder->weights, sizeof encoder->weights);
    sha256_add(&hash, added->file, added->size);
    return sha256_finish(&hash, &out->identity, err);
}

bool image_inputs_add(image_inputs *self, vision_encoder *encoder, const void *file, size_t size,
                      buffer *text, error *err) {
    if (self->pixels >= IMAGE_INPUTS_MAX_PIXELS)
        return fail_as(err, ERROR_USAGE,
                       "the images before it reach the limit of %d pixels in all; scale them down",
                       IMAGE_INPUTS_MAX_PIXELS);
    if (!account_charge(sizeof(picture) + size, err))
        return false;
    picture *kept = array_reserve(&self->images, self->images.count + 1) ? malloc(sizeof *kept + size) : NULL;
    if (!kept)
        return fail_memory(err);
    *kept = (picture){
        .base = {ask, advance, retain, release}, .holders = 1, .tower = encoder->tower, .size = size};
    memcpy(kept->file, file, size);
    image_facts facts = {0};
    image_span added;
    if (!examine(self, encoder, kept, &facts, err) || !describe(&added, encoder, kept, facts.grid, err)) {
        release(&kept->base);
        return false;
    }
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
        self->pixels -= ((const picture *)last->source)->pixels;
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
