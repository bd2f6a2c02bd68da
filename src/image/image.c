#include "image/formats.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

bool image_allocate(image *out, uint32_t width, uint32_t height, error *err) {
    *out = (image){0};
    if (!width || !height || MAX(width, height) > IMAGE_MAX_SIDE ||
        (uint64_t)width * height > IMAGE_MAX_PIXELS)
        return fail_as(err, ERROR_USAGE,
                       "the image is %" PRIu32 " x %" PRIu32
                       " pixels, but the limits are %d in all and %d a side; scale it down",
                       width, height, IMAGE_MAX_PIXELS, IMAGE_MAX_SIDE);
    if (!account_charge((uint64_t)width * height * 3, err))
        return false;
    *out = (image){(int)width, (int)height, malloc((size_t)width * height * 3)};
    return out->pixels || fail_memory(err);
}

void image_free(image *picture) {
    free(picture->pixels);
    *picture = (image){0};
}

static bool has_at(const uint8_t *data, size_t size, size_t at, const char *magic) {
    return size >= at + strlen(magic) && memcmp(data + at, magic, strlen(magic)) == 0;
}

static bool fail_unknown(const uint8_t *data, size_t size, error *err) {
    static const struct {
        size_t at;
        const char *magic, *name;
    } others[] = {{0, "GIF8", "GIF"}, {8, "WEBP", "WebP"}, {4, "ftyp", "HEIF or AVIF"}, {0, "II*", "TIFF"},
                  {0, "BM", "BMP"},   {0, "%PDF", "PDF"},  {0, "<svg", "SVG"}};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (has_at(data, size, others[i].at, others[i].magic))
            return fail_as(err, ERROR_USAGE, "the image is %s; convert it to PNG or JPEG", others[i].name);
    return fail_as(err, ERROR_USAGE, size ? "the image is neither PNG nor JPEG" : "the image is empty");
}

bool image_decode(image *out, const void *data, size_t size, error *err) {
    *out = (image){0};
    int orientation = ORIENTATION_UPRIGHT;
    bool ok = has_at(data, size, 0, "\x89PNG")    ? image_read_png(out, &orientation, data, size, err)
              : has_at(data, size, 0, "\xff\xd8") ? image_read_jpeg(out, &orientation, data, size, err)
                                                  : fail_unknown(data, size, err);
    if (ok && exif_turn_upright(out, orientation, err))
        return true;
    free(out->pixels);
    out->pixels = NULL;
    return false;
}
