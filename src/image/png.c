#include "image/formats.h"

#include <errno.h>
#include <png.h>
#include <stdlib.h>
#include <string.h>

/* Kept outside the function that calls setjmp(), whose locals longjmp() may clobber. */
typedef struct reader {
    png_structp png;
    png_infop info;
    const uint8_t *data;
    size_t left;
    uint8_t *rgba; /* one row, or all of them if the file is interlaced */
    error *err;
} reader;

static void on_error(png_structp png, const char *message) {
    const reader *r = png_get_error_ptr(png);
    if (errno == ENOMEM)
        fail_memory(r->err);
    else
        error_set(r->err, ERROR_USAGE, "the PNG can't be read: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) {
    (void)png;
    (void)message;
}

static void take_bytes(png_structp png, uint8_t *out, size_t size) {
    reader *r = png_get_io_ptr(png);
    if (size > r->left)
        png_error(png, "it is cut short");
    memcpy(out, r->data, size);
    r->data += size;
    r->left -= size;
}

static void lay_on_white(uint8_t *rgb, const uint8_t *rgba, int width) {
    for (; width > 0; width--, rgba += 4)
        for (int channel = 0; channel < 3; channel++)
            *rgb++ = (uint8_t)(255 - byte_product(255 - rgba[channel], rgba[3]));
}

static bool read_pixels(reader *r, image *out) {
    png_set_expand(r->png);
    png_set_strip_16(r->png);
    png_set_gray_to_rgb(r->png);
    png_set_add_alpha(r->png, 0xff, PNG_FILLER_AFTER);
    int passes = png_set_interlace_handling(r->png);
    png_read_update_info(r->png, r->info);
    size_t stride = png_get_rowbytes(r->png, r->info);
    if (passes > 1 && !account_charge((uint64_t)out->height * stride, r->err))
        return false;
    r->rgba = calloc(passes > 1 ? out->height : 1, stride);
    if (!r->rgba)
        return fail_memory(r->err);
    for (int pass = 1; pass <= passes; pass++) {
        for (size_t y = 0; y < (size_t)out->height; y++) {
            uint8_t *row = r->rgba + (passes > 1 ? y * stride : 0);
            if (!image_continue(y, r->err))
                return false;
            png_read_row(r->png, row, NULL);
            if (pass == passes)
                lay_on_white(out->pixels + y * out->width * 3, row, out->width);
        }
    }
    return true;
}

static bool read_file(reader *r, image *out, int *orientation) {
    if (setjmp(png_jmpbuf(r->png)))
        return false;
    png_set_read_fn(r->png, r, take_bytes);
    png_set_user_limits(r->png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* image_allocate() checks the size */
    /* Text and ICC chunks are skipped: they are compressed, and could be decompression bombs. */
    png_set_keep_unknown_chunks(r->png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(r->png, PNG_HANDLE_CHUNK_AS_DEFAULT, (const uint8_t *)"eXIf", 1);
    png_read_info(r->png, r->info);
    if (!image_allocate(out, png_get_image_width(r->png, r->info), png_get_image_height(r->png, r->info),
                        r->err) ||
        !read_pixels(r, out))
        return false;
    png_read_end(r->png, r->info);
    png_uint_32 size;
    uint8_t *exif;
    if (png_get_eXIf_1(r->png, r->info, &size, &exif))
        *orientation = exif_orientation(exif, size);
    return true;
}

/* Checks each chunk's length against the file, since libpng allocates that much before reading it. */
static bool check_chunks(const uint8_t *data, size_t size, error *err) {
    enum {
        SIGNATURE = 8,
        HEAD = 8, /* a chunk's length and name */
        CHECKSUM = 4,
    };
    for (size_t at = SIGNATURE; at + HEAD <= size && memcmp(data + at + 4, "IEND", 4) != 0;) {
        at += HEAD + (size_t)png_get_uint_32(data + at) + CHECKSUM;
        if (at > size)
            return fail_as(err, ERROR_USAGE, "the PNG can't be read: it is cut short");
    }
    return true;
}

bool image_read_png(image *out, int *orientation, const uint8_t *data, size_t size, error *err) {
    if (!check_chunks(data, size, err))
        return false;
    reader r = {.data = data, .left = size, .err = err};
    errno = 0;
    r.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &r, on_error, on_warning);
    r.info = r.png ? png_create_info_struct(r.png) : NULL;
    bool ok = r.info ? read_file(&r, out, orientation) : fail_memory(err);
    png_destroy_read_struct(&r.png, &r.info, NULL);
    free(r.rgba);
    return ok;
}

bool image_encode_png(buffer *out, const image *picture, error *err) {
    png_image file = {.version = PNG_IMAGE_VERSION,
                      .width = picture->width,
                      .height = picture->height,
                      .format = PNG_FORMAT_RGB};
    png_alloc_size_t start = out->size, size = PNG_IMAGE_PNG_SIZE_MAX(file);
    void *room = buffer_extend(out, size);
    if (!room || !png_image_write_to_memory(&file, room, &size, 0, picture->pixels, 0, NULL))
        return fail_memory(err);
    buffer_truncate(out, start + size);
    return true;
}
