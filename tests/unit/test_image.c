#include "support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include "base/util.h"
#include "image/formats.h"
#include "model/vision/companion.h"
#include "model/vision/patches.h"

static const uint8_t exif[] = "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0";

static void encode_jpeg(buffer *out, const image *picture) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    unsigned char *bytes = NULL;
    unsigned long size = 0;
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = picture->width;
    jpeg.image_height = picture->height;
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    jpeg_start_compress(&jpeg, TRUE);
    jpeg_write_marker(&jpeg, JPEG_APP0 + 1, exif, sizeof exif);
    for (size_t y = 0; y < (size_t)picture->height; y++)
        jpeg_write_scanlines(&jpeg, (uint8_t *[]){picture->pixels + y * picture->width * 3}, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    buffer_append(out, bytes, size);
    free(bytes);
}

/* Each copy is exactly as long as the file, so that a sanitizer sees a read past its end. */
static int count_refusals(const buffer *file, uint64_t *state) {
    int refused = 0;
    for (int round = 0; round < 400; round++) {
        size_t size = round % 2 ? file->size : 1 + random_next(state) % (file->size - 3);
        uint8_t *copy = memcpy(malloc(size), file->data, size);
        if (round % 2)
            copy[random_next(state) % size] ^= 1 << random_next(state) % 8;
        image decoded;
        error err;
        bool ok = image_decode(&decoded, copy, size, &err);
        assert_true(ok ? round % 2 : err.kind == ERROR_USAGE && !decoded.pixels);
        refused += !ok;
        image_free(&decoded);
        free(copy);
    }
    return refused;
}

static void damaged_files_are_the_senders_fault(void **unused) {
    (void)unused;
    uint64_t state = 1;
    image picture, decoded;
    buffer png = {0}, jpeg = {0};
    assert_true(image_allocate(&picture, 20, 12, NULL));
    for (int i = 0; i < 20 * 12 * 3; i++)
        picture.pixels[i] = (uint8_t)random_next(&state);
    assert_true(image_encode_png(&png, &picture, NULL) && image_decode(&decoded, png.data, png.size, NULL));
    assert_memory_equal(decoded.pixels, picture.pixels, 20 * 12 * 3);
    image_free(&decoded);
    encode_jpeg(&jpeg, &picture);
    assert_true(image_decode(&decoded, jpeg.data, jpeg.size, NULL) && decoded.width == 12);
    assert_in_range(count_refusals(&png, &state), 390, 400); /* all but damage to chunks that aren't read */
    assert_in_range(count_refusals(&jpeg, &state), 201, 399);
    image_free(&decoded);
    image_free(&picture);
    buffer_free(&png);
    buffer_free(&jpeg);
}

static void exif_that_is_cut_short_counts_as_upright(void **unused) {
    (void)unused;
    for (size_t size = 1; size <= 22; size++) {
        uint8_t *copy = memcpy(malloc(size), exif + 6, size);
        assert_int_equal(exif_orientation(copy, size), size == 22 ? 6 : ORIENTATION_UPRIGHT);
        free(copy);
    }
}

static void any_picture_fits_the_token_limit(void **unused) {
    (void)unused;
    uint64_t state = 2;
    for (int round = 0; round < 20000; round++) {
        int height = (int)powf(IMAGE_MAX_SIDE, random_unit(&state)),
            width = (int)powf(IMAGE_MAX_SIDE, random_unit(&state)),
            most = (int)powf(VISION_MOST_TOKENS, random_unit(&state));
        double area = most * 32.0 * 32;
        vision_grid grid = patches_fit(height, width, 32, (grid_limits){round % 2 ? area : 1, area, most});
        assert_true(grid.height >= 1 && grid.width >= 1 && grid.height * grid.width <= most);
        assert_true(MAX(grid.height, grid.width) * 32 <= IMAGE_MAX_SIDE);
    }
}

static void a_projector_goes_with_the_model_that_it_is_named_for(void **unused) {
    (void)unused;
    const char *name = "Eye-VL-2B-Q4_K_M.gguf";
    const char *worst_first[] = {"mmproj-Q8_0.gguf",           "mmproj-model-f16.gguf",
                                 "mmproj-eye-vl.gguf",         "Eye-VL-2B.mmproj-Q8_0.gguf",
                                 "mmproj-Eye-VL-2B-BF16.gguf", "mmproj-Eye-VL-2B-F16.gguf"};
    for (size_t i = 0; i < COUNT_OF(worst_first); i++)
        assert_true(companion_rank(worst_first[i], name) >
                    (i ? companion_rank(worst_first[i - 1], name) : 0));
    const char *others[] = {name, "mmproj-Eye-VL-2-F16.gguf", "mmproj-Eye-VL-8B-F16.gguf",
                            "mmproj-F16.gguf.part", ""};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_int_equal(companion_rank(others[i], name), 0);
    assert_true(companion_rank("mmproj-a-f32.gguf", "a-f32.gguf") >
                companion_rank("mmproj-a-f16.gguf", "a-f32.gguf"));
    assert_int_equal(companion_outer_folder("d/Q8_0/a-q8_0-00001-of-00003.gguf"), strlen("d/"));
    assert_int_equal(companion_outer_folder("a-Q8_0/a-Q8_0.gguf"), 0);
    assert_int_equal(companion_outer_folder("d/a/a-Q8_0.gguf"), strlen("d/a/"));
    assert_int_equal(companion_outer_folder("/a.gguf"), strlen("/"));
    arena mem = {0};
    const char *written[] = {"d/a.gguf", "d/a-Q8_0.gguf", "d/a-q8_0-00001-of-00003.gguf", "d/a"};
    for (size_t i = 0; i < COUNT_OF(written); i++) {
        assert_string_equal(companion_path(written[i], "q8_0", TYPE_F16, &mem), "d/mmproj-a-f16.gguf");
        assert_true(companion_rank("mmproj-a-f16.gguf", written[i] + 2) > 0);
    }
    arena_free(&mem);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(damaged_files_are_the_senders_fault),
        cmocka_unit_test(exif_that_is_cut_short_counts_as_upright),
        cmocka_unit_test(any_picture_fits_the_token_limit),
        cmocka_unit_test(a_projector_goes_with_the_model_that_it_is_named_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
