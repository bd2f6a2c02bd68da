/* The images of a conversation. In its messages each is a mark: a word that nobody can guess, so no text can
 * pose as one, and that any chat template passes on like the text around it. */
#pragma once

#include "engine/request.h"
#include "model/vision/tower.h"
#include "chat/chat_template.h"

/* A model's means to take images. Any number of threads may use one at once. */
typedef struct eyes eyes;

/* Leaves *out NULL if the model takes no images; `why_not` then says so, as an ERROR_USAGE. `where` has
 * the model's device. With a `cache_dir`, identities hold from one process to the next. */
bool eyes_open(eyes **out, error *why_not, const model *m, const tokenizer *tok,
               const vision_options *options, const backend_options *where, const char *cache_dir,
               error *err);
/* After the engine that was given its images. NULL is fine. */
void eyes_close(eyes *self);

/* A zeroed one is empty. */
typedef struct album {
    char mark[40]; /* what each mark starts with */
    ARRAY(image_span) images;
    ARRAY(image_span) spans; /* for engine_request: those of the last prompt that was encoded */
    size_t tokens;           /* of all the images */
    const eyes *viewer;
} album;

/* Checks a PNG or JPEG file, keeps a copy, and appends its mark to `text`. */
bool album_add(album *self, eyes *viewer, const void *file, size_t size, buffer *text, error *err);
/* Drops all but the first `count` images. */
void album_truncate(album *self, size_t count);
/* Generations that were given its images keep them. */
void album_free(album *self);

/* Appends a rendered prompt's tokens, with those of an image for each mark, and sets `spans`. `self` may be
 * NULL. */
bool album_encode(album *self, const tokenizer *tok, const chat_prompt *prompt, token_list *out, error *err);
