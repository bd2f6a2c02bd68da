#include "image/formats.h"

#include <string.h>

enum {
    HEADER_SIZE = 8,
    ENTRY_SIZE = 12,
    TAG_ORIENTATION = 0x112,
    TYPE_SHORT = 3,
};

static uint32_t number_at(const uint8_t *at, int bytes, bool big_endian) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; i++)
        value = value << 8 | at[big_endian ? i : bytes - 1 - i];
    return value;
}

int exif_orientation(const uint8_t *data, size_t size) {
    if (size < HEADER_SIZE)
        return ORIENTATION_UPRIGHT;
    bool big = data[0] == 'M';
    size_t at = number_at(data + 4, 4, big);
    if (at > size - 2)
        return ORIENTATION_UPRIGHT;
    uint32_t entries = number_at(data + at, 2, big);
    for (at += 2; entries > 0 && size - at >= ENTRY_SIZE; entries--, at += ENTRY_SIZE) {
        uint32_t value =
            number_at(data + at + 8, number_at(data + at + 2, 2, big) == TYPE_SHORT ? 2 : 4, big);
        if (number_at(data + at, 2, big) == TAG_ORIENTATION && value >= 1 && value <= 8)
            return (int)value;
    }
    return ORIENTATION_UPRIGHT;
}

bool exif_turn_upright(image *picture, int orientation, error *err) {
    if (orientation == ORIENTATION_UPRIGHT)
        return true;
    /* An orientation is a transpose or none, combined with a flip of either axis or both. */
    bool swaps = orientation >= 5;
    bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
    bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    int width = picture->width, height = picture->height;
    image shown;
    if (!image_allocate(&shown, swaps ? height : width, swaps ? width : height, err))
        return false;
    const uint8_t *stored = picture->pixels;
    for (int row = 0; row < height; row++) {
        for (int column = 0; column < width; column++, stored += 3) {
            size_t x = from_right ? width - 1 - column : column, y = from_bottom ? height - 1 - row : row;
            memcpy(shown.pixels + 3 * (swaps ? x * height + y : y * width + x), stored, 3);
        }
    }
    image_free(picture);
    *picture = shown;
    return true;
}
