/* A sequence's images. Among its tokens, each image's placeholders are replaced by a negative number that no
 * other image ever gets, so whatever compares tokens tells images apart. */
#pragma once

#include "base/arena.h"
#include "engine/engine.h"
#include "kvcache/image_mark.h"

typedef struct image_list {
    int count;
    image_mark *marks;
    struct image_feed {
        image_source *source; /* NULL once released */
        const float *rows;    /* NULL until they are made */
        int32_t placeholder;
        bool flat, bidirectional, windows_only; /* as in image_span */
    } * feeds;
    int input_embeds_width;
} image_list;

/* The numbers of the latest images. One that was forgotten gets a new number, which is only a miss. */
typedef struct image_numbers {
    image_mark *recent; /* a ring */
    int32_t issued;
} image_numbers;

/* Checks a request's images, and retains their sources. */
bool images_copy(image_list *out, const engine_request *request, const engine_model *parts, arena *mem,
                 error *err);
void images_release(image_list *list);

/* Puts the images' numbers in `tokens`. False if there were none to give, and the state may not be shared. */
bool images_number(const image_list *list, image_numbers *numbers, int32_t *tokens);
void image_numbers_free(image_numbers *numbers);

/* The first position from `from` on whose embedding is not made yet, or INT_MAX. */
int images_ready_until(const image_list *list, int from);
/* Whether the image at that position can be worked on. If not, its source is asked to see to that. */
bool images_ask(const image_list *list, int from);
/* Does a slice of the work for that position. */
bool images_advance(image_list *list, int from, error *err);

/* The first image that ends after `from` and whose tokens see each other, or an empty range. */
bidirectional_range images_next_range(const image_list *list, int from);

/* Fills in a batch's `input_embeds` and `mrope_positions` for `rows` rows from `position`, and mends its
 * `tokens`. */
void images_describe(const image_list *list, int position, int rows, int32_t *tokens,
                     const float **input_embeds, int32_t *mrope_positions);
