/* The images of a conversation. In its messages each is a mark: a word that nobody can guess, so no text can
 * pose as one, and that any chat template passes on like the text around it. */
#pragma once

#include "chat/chat_template.h"
#include "engine/engine.h"
#include "model/vision/tower.h"

/* The vision tower and projector of a model. Any number of threads may use one at once. */
typedef struct vision_encoder vision_encoder;

/* Leaves *out NULL if the model takes no images; `why_not` then says so, as an ERROR_USAGE. `where` has
 * the model's device. With a `cache_dir`, identities hold from one process to the next. */
bool vision_encoder_open(vision_encoder **out, error *why_not, const model *m, const tokenizer *tok,
                         const vision_options *options, const backend_options *where, const char *cache_dir,
                         error *err);
/* Closes the encoder, sets *self to NULL and says why, unless that backend can run the model with images. */
void vision_encoder_check_backend(vision_encoder **self, error *why_not, const model *m,
                                  const backend *compute);
/* After the engine that was given its images. NULL is fine. */
void vision_encoder_close(vision_encoder *self);

enum {
    IMAGE_INPUTS_MAX_PIXELS = 1 << 30, /* no further image is decoded once a conversation's have this many */
};

/* A zeroed one is empty. */
typedef struct image_inputs {
    char mark[40]; /* what each mark starts with */
    ARRAY(struct image_input *) images;
    ARRAY(image_span) spans; /* for engine_request: those of the last prompt that was encoded */
    size_t tokens;           /* of all the images */
    uint64_t pixels;         /* likewise, with those that turned out to be damaged */
    size_t decoded_bytes;    /* of the pixels that were kept for the engine */
    const char *salt; /* or NULL. Only conversations with the same one spare each other the decoding. */
    const vision_encoder *encoder;
} image_inputs;

/* Checks a PNG or JPEG file, keeps a copy, and appends its mark to `text`. */
bool image_inputs_add(image_inputs *self, vision_encoder *encoder, const void *file, size_t size,
                      buffer *text, error *err);
/* Drops all but the first `count` images. */
void image_inputs_truncate(image_inputs *self, size_t count);
/* Generations that were given its images keep them. */
void image_inputs_free(image_inputs *self);

/* Images are decoded on the thread of their request, never on the engine's. One that was seen before stays a
 * file unless the engine asks for it, since its state is mostly in the prefix cache. These two are for
 * whoever reads the replies, and take the source of one of `spans`. */
bool image_source_is_undecoded(const image_source *source);
/* Decodes the image if the engine has asked for it, and wakes the engine. */
bool image_source_decode_if_wanted(image_source *source, engine *eng, error *err);

/* Appends a rendered prompt's tokens, with those of an image for each mark, and sets `spans`. `self` may be
 * NULL. */
bool image_inputs_encode(image_inputs *self, const tokenizer *tok, const chat_prompt *prompt, token_list *out,
                         error *err);
