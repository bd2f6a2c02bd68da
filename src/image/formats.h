/* The readers behind image_decode(). On failure they may leave *out for the caller to free. */
#pragma once

#include "base/account.h"
#include "image/image.h"

enum {
    ORIENTATION_UPRIGHT = 1,
};

bool image_read_png(image *out, int *orientation, const uint8_t *data, size_t size, error *err);
bool image_read_jpeg(image *out, int *orientation, const uint8_t *data, size_t size, error *err);

/* 1 to 8, from EXIF data that starts at its TIFF header. Damaged data counts as upright. */
int exif_orientation(const uint8_t *data, size_t size);
/* Replaces the picture by what a viewer shows for that orientation. */
bool exif_turn_upright(image *picture, int orientation, error *err);

/* Call for each row of a long pass. */
static inline bool image_continue(size_t row, error *err) {
    return row % 64 != 63 || account_continue(err);
}

/* a * b / 255, rounded. */
static inline int byte_product(int a, int b) {
    return (a * b + 127) / 255;
}
