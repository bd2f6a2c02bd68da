#include "session/image_inputs.h"

#include <ctype.h>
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
    int32_t placeholder;
    bool flat; /* as in image_span */
    image_memo memo;
};

/* Whoever added a picture owns its pixels until it is decoded, and from then on the engine does. */
typedef enum picture_status {
    PICTURE_UNDECODED,
    PICTURE_WANTED,
    PICTURE_DECODED,
} picture_status;

typedef struct image_input picture;

/* To the engine, each view of a picture is an image of its own. */
typedef struct view {
    image_source base;
    picture *whole;
    int index;
    digest identity;
} view;

struct image_input {
    atomic_int holders;
    tower *tower;
    _Atomic picture_status status;
    vision_layout layout;
    view *views;
    image resized;
    vision_job job;
    bool failed; /* in the tower, perhaps for another choice of the request */
    uint64_t pixels;
    size_t size;
    uint8_t file[];
};

static bool find_token(const tokenizer *tok, const char *name, int32_t *out, error *err) {
    *out = tokenizer_find(tok, name, strlen(name));
    return *out != TOKEN_NONE || fail(err, "the model's tokenizer has no %s, which images need", name);
}

static bool find_tokens(vision_encoder *self, const tokenizer *tok, error *err) {
    const vision_prompt *prompt = tower_prompt(self->tower);
    for (size_t i = 0; i < COUNT_OF(prompt->tokens); i++)
        if (!find_token(tok, prompt->tokens[i], &(int32_t){0}, err))
            return false;
    return find_token(tok, prompt->placeholder, &self->placeholder, err);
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
    self->flat = !m->shape.family->rope_sections[0];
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

static bool suits_backend(const vision_encoder *self, const model *m, const backend *compute,
                          error *why_not) {
    int rows = tower_whole_tokens(self->tower);
    if (rows && !compute->takes_ranges)
        return fail_as(
            why_not, ERROR_USAGE,
            "this model's image tokens attend to each other, which this GPU can't do; use --device cpu");
    if (rows > compute->max_rows)
        return fail_as(why_not, ERROR_USAGE,
                       "this model takes an image in one step; give every stage --batch-size %d or more",
                       rows);
    /* Each part computes its per-layer embeddings from the tokens, and only the first has an image's vectors.
     */
    return !m->shape.side_width || !compute->is_divided ||
           fail_as(why_not, ERROR_USAGE,
                   "this model takes images only when all its layers are on one device");
}

void vision_encoder_check_backend(vision_encoder **self, error *why_not, const model *m,
                                  const backend *compute) {
    if (!*self || suits_backend(*self, m, compute, why_not))
        return;
    log_line(LOG_WARN, "the model will take no images: %s", why_not->message);
    vision_encoder_close(*self);
    *self = NULL;
}

void vision_encoder_close(vision_encoder *self) {
    if (!self)
        return;
    tower_close(self->tower);
    pthread_mutex_destroy(&self->memo.lock);
    free(self);
}

/* Also fills in the pixels and the layout of *facts. */
static bool decode(picture *self, image_facts *facts, error *err) {
    uint64_t mark = account_mark();
    image whole;
    bool ok = image_decode(&whole, self->file, self->size, err) &&
              tower_resize(self->tower, &self->resized, &whole, err);
    facts->pixels = (uint64_t)whole.width * (uint64_t)whole.height;
    if (ok)
        facts->layout = tower_lay_out(self->tower, whole.height, whole.width);
    image_free(&whole);
    account_refund_to(mark);
    return ok;
}

bool image_source_is_undecoded(const image_source *source) {
    return ((const view *)source)->whole->status != PICTURE_DECODED;
}

bool image_source_decode_if_wanted(image_source *source, engine *eng, error *err) {
    picture *self = ((view *)source)->whole;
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
    atomic_compare_exchange_strong(&((view *)base)->whole->status, &found, PICTURE_WANTED);
    return found == PICTURE_DECODED;
}

/* The rows of earlier views may be in use, so a job that fails keeps them until the picture is released. */
static bool advance(image_source *base, const float **rows, error *err) {
    picture *self = ((view *)base)->whole;
    const vision_job *job = &self->job;
    int index = ((view *)base)->index;
    if (job->views_done <= index && self->failed)
        return fail(err, "the image could not be encoded");
    if (job->views_done <= index)
        self->failed = !(job->rows ? tower_advance(self->tower, &self->job, err)
                                   : tower_begin(self->tower, &self->job, &self->resized, err));
    *rows = job->views_done > index ? job->rows + index * job->view_values : NULL;
    return *rows || !self->failed;
}

static void retain(image_source *base) {
    atomic_fetch_add(&((view *)base)->whole->holders, 1);
}

static void release_picture(picture *self) {
    if (atomic_fetch_sub(&self->holders, 1) > 1)
        return;
    vision_job_free(&self->job);
    image_free(&self->resized);
    free(self->views);
    free(self);
}

static void release(image_source *base) {
    release_picture(((view *)base)->whole);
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

static size_t tokens_of(const picture *self) {
    return (size_t)vision_view_count(self->layout) * vision_view_tokens(self->layout);
}

static bool identify(digest *out, const vision_encoder *encoder, const picture *added, error *err) {
    const vision_layout *layout = &added->layout;
    int32_t settings[] = {VISION_VERSION, tower_is_on_gpu(encoder->tower), layout->grid.height,
                          layout->grid.width};
    sha256 hash = {0};
    sha256_add(&hash, settings, sizeof settings);
    if (layout->longest_edge)
        sha256_add(&hash, layout, sizeof *layout);
    sha256_add(&hash, &encoder->weights, sizeof encoder->weights);
    sha256_add(&hash, added->file, added->size);
    return sha256_finish(&hash, out, err);
}

/* Each view's identity is the hash of the one before. */
static bool make_views(const vision_encoder *encoder, picture *added, vision_layout layout, error *err) {
    int count = vision_view_count(layout);
    added->layout = layout;
    added->views = calloc(count, sizeof *added->views);
    if (!added->views)
        return fail_memory(err);
    for (int i = 0; i < count; i++) {
        view *next = &added->views[i];
        *next = (view){{ask, advance, retain, release}, added, .index = i};
        if (!(i ? sha256_bytes(&next[-1].identity, sizeof(digest), &next->identity, err)
                : identify(&next->identity, encoder, added, err)))
            return false;
    }
    return true;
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
    *kept = (picture){.holders = 1, .tower = encoder->tower, .size = size};
    memcpy(kept->file, file, size);
    image_facts facts = {0};
    if (!examine(self, encoder, kept, &facts, err) || !make_views(encoder, kept, facts.layout, err)) {
        release_picture(kept);
        return false;
    }
    if (!self->encoder)
        snprintf(self->mark, sizeof self->mark, "image%016" PRIx64 "%016" PRIx64, system_random(),
                 system_random());
    self->encoder = encoder;
    buffer_printf(text, "%s%0*zx", self->mark, INDEX_DIGITS, self->images.count);
    self->images.items[self->images.count++] = kept;
    self->tokens += tokens_of(kept);
    return buffer_ok(text, err);
}

void image_inputs_truncate(image_inputs *self, size_t count) {
    self->spans.count = 0;
    while (self->images.count > count) {
        picture *last = self->images.items[--self->images.count];
        self->tokens -= tokens_of(last);
        self->pixels -= last->pixels;
        release_picture(last);
    }
}

void image_inputs_free(image_inputs *self) {
    image_inputs_truncate(self, 0);
    free(self->images.items);
    free(self->spans.items);
    *self = (image_inputs){0};
}

/* A prompt on its way to tokens. The text around an image may join the prompt's own in one token, so text is
 * gathered up to each view before it is encoded. */
typedef struct prompt_walk {
    const chat_prompt *prompt;
    size_t at; /* how much of it is gathered */
    chat_prompt gathered;
    const tokenizer *tok;
    token_list *out;
} prompt_walk;

static bool is_from_request(const prompt_walk *walk, size_t at) {
    return walk->prompt->mask.data && walk->prompt->mask.data[at];
}

static bool is_own_space(const prompt_walk *walk, size_t at) {
    return is_from_request(walk, at) && isspace((uint8_t)walk->prompt->text.data[at]);
}

/* Whatever was gathered without a mask is the template's. */
static void pad_mask(chat_prompt *gathered) {
    while (gathered->mask.size < gathered->text.size && !gathered->mask.failed)
        buffer_putc(&gathered->mask, 0);
}

static void gather(prompt_walk *walk, size_t end) {
    pad_mask(&walk->gathered);
    buffer_append(&walk->gathered.text, buffer_text(&walk->prompt->text) + walk->at, end - walk->at);
    if (walk->prompt->mask.data)
        buffer_append(&walk->gathered.mask, walk->prompt->mask.data + walk->at, end - walk->at);
    walk->at = end;
}

static bool encode_text(const prompt_walk *walk, const chat_prompt *text, error *err) {
    encode_options how = {.parse_special = true, .literal = (const uint8_t *)text->mask.data};
    return tokenizer_encode(walk->tok, buffer_text(&text->text), text->text.size, how, walk->out, err);
}

static bool encode_gathered(prompt_walk *walk, error *err) {
    chat_prompt *gathered = &walk->gathered;
    pad_mask(gathered);
    bool ok = buffer_ok(&gathered->text, err) && buffer_ok(&gathered->mask, err) &&
              encode_text(walk, gathered, err);
    chat_prompt_free(gathered);
    return ok;
}

static bool add_view(image_inputs *self, view *added, token_list *out, error *err) {
    const vision_layout *layout = &added->whole->layout;
    image_attention attention = tower_shape(self->encoder->tower)->attention;
    size_t count = vision_view_tokens(*layout);
    if (out->count + count > MODEL_MAX_CONTEXT)
        return fail_as(err, ERROR_USAGE, "the prompt and its images are longer than any context");
    image_span span = {.start = (int)out->count,
                       .height = layout->grid.height,
                       .width = layout->grid.width,
                       .identity = added->identity,
                       .source = &added->base,
                       .flat = self->encoder->flat,
                       .bidirectional = attention != IMAGE_CAUSAL,
                       .windows_only = attention == IMAGE_BIDIRECTIONAL_IN_WINDOWS};
    if (!array_reserve(out, out->count + count) || !array_push(&self->spans, span))
        return fail_memory(err);
    for (size_t i = 0; i < count; i++)
        out->items[out->count++] = self->encoder->placeholder;
    return true;
}

/* `digits` follow a mark, in a NUL-terminated text. */
static picture *find_picture(const image_inputs *self, const char *digits, error *err) {
    char number[INDEX_DIGITS + 1], *end;
    snprintf(number, sizeof number, "%.*s", INDEX_DIGITS, digits);
    size_t index = strtoul(number, &end, 16);
    if (end == number + INDEX_DIGITS && index < self->images.count)
        return self->images.items[index];
    fail_as(err, ERROR_USAGE, "the chat template cuts a message in the middle of an image");
    return NULL;
}

/* Takes the prompt up to the mark at `start`, and the image that this stands for. */
static bool add_picture(image_inputs *self, prompt_walk *walk, size_t start, error *err) {
    const tower *vision = self->encoder->tower;
    const buffer *text = &walk->prompt->text;
    image_spacing spacing = tower_prompt(vision)->spacing;
    picture *added = find_picture(self, text->data + start + strlen(self->mark), err);
    if (!added)
        return false;
    size_t end = start;
    while (spacing == SPACING_TRIMMED && end > walk->at && is_own_space(walk, end - 1))
        end--;
    if (spacing == SPACING_NO_SEPARATOR && end > walk->at && text->data[end - 1] == ' ' &&
        !is_from_request(walk, end - 1))
        end--;
    gather(walk, end);
    int count = vision_view_count(added->layout);
    for (int i = 0; i < count; i++) {
        tower_write_framing(vision, added->layout, i, &walk->gathered.text);
        if (!encode_gathered(walk, err) || !add_view(self, &added->views[i], walk->out, err))
            return false;
    }
    tower_write_framing(vision, added->layout, count, &walk->gathered.text);
    walk->at = start + strlen(self->mark) + INDEX_DIGITS;
    while (spacing == SPACING_TRIMMED && walk->at < text->size && is_own_space(walk, walk->at))
        walk->at++;
    return true;
}

bool image_inputs_encode(image_inputs *self, const tokenizer *tok, const chat_prompt *prompt, token_list *out,
                         error *err) {
    prompt_walk walk = {.prompt = prompt, .tok = tok, .out = out};
    if (self)
        self->spans.count = 0;
    if (!self || !self->encoder)
        return encode_text(&walk, prompt, err);
    const char *text = buffer_text(&prompt->text), *mark;
    bool ok = true;
    while (ok && (mark = memmem(text + walk.at, prompt->text.size - walk.at, self->mark, strlen(self->mark))))
        ok = add_picture(self, &walk, (size_t)(mark - text), err);
    if (ok)
        gather(&walk, prompt->text.size);
    ok = ok && encode_gathered(&walk, err);
    chat_prompt_free(&walk.gathered);
    return ok;
}
