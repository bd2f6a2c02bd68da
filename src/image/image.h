/* Pictures as 8-bit RGB: reading PNG and JPEG, and resizing. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum {
    IMAGE_MAX_PIXELS = 1 << 26,
    IMAGE_MAX_SIDE = 65500, /* JPEG's own limit */
};

/* Rows from the top, three bytes a pixel. A zeroed one is empty. */
typedef struct image {
    int width, height;
    uint8_t *pixels;
} image;

typedef enum image_filter {
    IMAGE_BICUBIC,
    IMAGE_BILINEAR,
    IMAGE_LANCZOS,
} image_filter;

/* The functions here charge what they allocate to the current account, and stop when that is cancelled. */

/* The pixels are uninitialised. A size past the limits is an ERROR_USAGE. */
bool image_allocate(image *out, uint32_t width, uint32_t height, error *err);
void image_free(image *picture);

/* Reads a PNG or a JPEG, applies its EXIF orientation, and composites any transparency over white. The
 * bytes are not trusted; whatever is wrong with them is an ERROR_USAGE. A failure leaves no pixels, but
 * the size as far as it was read. */
bool image_decode(image *out, const void *data, size_t size, error *err);
/* With antialiasing when it shrinks. Each pass gives the same bytes as Pillow's. */
bool image_resize(image *out, const image *from, int width, int height, image_filter filter, error *err);
/* Appends a PNG file. */
bool image_encode_png(buffer *out, const image *picture, error *err);
