#include "image/formats.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

enum {
    MOST_SCANS = 100, /* encoders write about ten; a scan of a few bytes can cost a pass over the image */
};

/* Kept outside the function that calls setjmp(), whose locals longjmp() may clobber. */
typedef struct reader {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    size_t ticks;
    jmp_buf escape;
    error *err;
} reader;

static _Noreturn void give_up(j_common_ptr jpeg, const char *reason) {
    reader *r = jpeg->client_data;
    error_set(r->err, ERROR_USAGE, "the JPEG can't be read: %s", reason);
    longjmp(r->escape, 1);
}

static void on_error(j_common_ptr jpeg) {
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    reader *r = jpeg->client_data;
    if (jpeg->err->msg_code != JERR_OUT_OF_MEMORY)
        give_up(jpeg, message);
    fail_memory(r->err);
    longjmp(r->escape, 1);
}

/* A warning about corrupt data is an error here: libjpeg would fill the missing part with grey. */
static void on_warning(j_common_ptr jpeg, int level) {
    if (level < 0 && (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER))
        give_up(jpeg, "it is cut short");
}

static void on_progress(j_common_ptr jpeg) {
    reader *r = jpeg->client_data;
    if (!image_continue(r->ticks++, r->err))
        longjmp(r->escape, 1);
    if (r->jpeg.input_scan_number > MOST_SCANS)
        give_up(jpeg, "it has too many scans");
}

static int find_orientation(const struct jpeg_marker_struct *marker) {
    static const char prefix[6] = "Exif";
    for (; marker; marker = marker->next)
        if (marker->data_length >= sizeof prefix && memcmp(marker->data, prefix, sizeof prefix) == 0)
            return exif_orientation(marker->data + sizeof prefix, marker->data_length - sizeof prefix);
    return ORIENTATION_UPRIGHT;
}

/* CMYK is stored inverted, as Adobe writes it: 255 is no ink. */
static void inks_to_rgb(uint8_t *rgb, const uint8_t *inks, int width) {
    for (; width > 0; width--, inks += 4)
        for (int channel = 0; channel < 3; channel++)
            *rgb++ = (uint8_t)byte_product(inks[channel], inks[3]);
}

static void read_pixels(j_decompress_ptr jpeg, image *out) {
    bool has_inks = jpeg->out_color_space == JCS_CMYK;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * jpeg->output_width, 1);
    for (size_t y = 0; y < (size_t)out->height; y++) {
        uint8_t *row = out->pixels + y * out->width * 3;
        jpeg_read_scanlines(jpeg, has_inks ? inks : &row, 1);
        if (has_inks)
            inks_to_rgb(row, inks[0], out->width);
    }
}

static bool read_file(reader *r, image *out, int *orientation, const uint8_t *data, size_t size) {
    if (setjmp(r->escape))
        return false;
    jpeg_create_decompress(&r->jpeg);
    r->jpeg.progress = &r->progress;
    jpeg_mem_src(&r->jpeg, data, size);
    jpeg_save_markers(&r->jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&r->jpeg, TRUE);
    *orientation = find_orientation(r->jpeg.marker_list);
    if (!image_allocate(out, r->jpeg.image_width, r->jpeg.image_height, r->err))
        return false;
    /* A file of several scans is held whole, as 16-bit coefficients. */
    for (int i = 0; jpeg_has_multiple_scans(&r->jpeg) && i < r->jpeg.num_components; i++) {
        const jpeg_component_info *plane = &r->jpeg.comp_info[i];
        if (!account_charge((uint64_t)plane->width_in_blocks * plane->height_in_blocks * sizeof(JBLOCK),
                            r->err))
            return false;
    }
    read_pixels(&r->jpeg, out);
    return true;
}

bool image_read_jpeg(image *out, int *orientation, const uint8_t *data, size_t size, error *err) {
    reader r = {.progress.progress_monitor = on_progress, .err = err};
    r.jpeg.err = jpeg_std_error(&r.errors);
    r.jpeg.client_data = &r;
    r.errors.error_exit = on_error;
    r.errors.emit_message = on_warning;
    bool ok = read_file(&r, out, orientation, data, size);
    jpeg_destroy_decompress(&r.jpeg);
    return ok;
}
