/* An image, as far as the KV cache depends on it. Wherever tokens are compared, an image's placeholder tokens
 * are replaced by a negative number that stands for that image. */
#pragma once

#include "base/sha256.h"

/* It has no padding, and is stored in files. */
typedef struct image_mark {
    int32_t start, height, width;
    digest identity;
} image_mark;

static inline int image_mark_end(const image_mark *mark) {
    return mark->start + mark->height * mark->width;
}

/* Sets those of the first `count` tokens that the image covers to -1 - number. */
void image_mark_fill(const image_mark *mark, int32_t number, int32_t *tokens, int count);
/* Copies `count` tokens, with a hash as each image's number. Hashes are the same in every process, but may
 * collide. */
void image_marks_hash_tokens(const image_mark *marks, int mark_count, const int32_t *tokens, int count,
                             int32_t *out);
