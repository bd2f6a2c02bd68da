/* image_driver pixels IMAGE OUT [WIDTH HEIGHT [FILTER]]: writes the decoded, and perhaps resized, RGB bytes.
 * image_driver tower IMAGE OUT MODEL MMPROJ [cuda]: writes the f32 vectors of the image's tokens.
 * Both print the result's height and width. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"
#include "device_named.h"
#include "model/vision/tower.h"

static bool write_pixels(const image *picture, const char *path, error *err) {
    printf("%d %d\n", picture->height, picture->width);
    return atomic_file_save(path, picture->pixels, (size_t)picture->width * picture->height * 3, 0600, err);
}

static bool write_resized(const image *picture, char **words, error *err) {
    image resized;
    image_filter filter = words[3] ? (image_filter)strtol(words[3], NULL, 10) : IMAGE_BICUBIC;
    bool ok = image_resize(&resized, picture, (int)strtol(words[1], NULL, 10),
                           (int)strtol(words[2], NULL, 10), filter, err) &&
              write_pixels(&resized, words[0], err);
    image_free(&resized);
    return ok;
}

static bool write_vectors(const image *picture, char **words, error *err) {
    backend_options where = {.device = device_named(words[3])};
    model *m = model_open(words[1], err);
    tower *t = m ? tower_open(words[2], &m->shape, &(vision_options){0}, &where, err) : NULL;
    vision_job job = {0};
    image resized = {0};
    bool ok = t && (tower_is_on_gpu(t) == (words[3] != NULL) || fail(err, "the tower is not on the GPU")) &&
              tower_resize(t, &resized, picture, err) && tower_begin(t, &job, &resized, err);
    image_free(&resized);
    while (ok && !job.done)
        ok = tower_advance(t, &job, err);
    if (ok) {
        size_t values = job.view_count * job.view_values;
        printf("%d %d\n", job.view_count * job.grid.height, job.grid.width);
        ok = atomic_file_save(words[0], job.rows, values * sizeof *job.rows, 0600, err);
    }
    vision_job_free(&job);
    tower_close(t);
    model_close(m);
    return ok;
}

int main(int argc, char **argv) {
    if (argc < 4 || argc == 5)
        return 2;
    error err;
    buffer file = {0};
    image picture = {0};
    bool ok =
        file_read(&file, argv[2], SIZE_MAX / 2, &err) && image_decode(&picture, file.data, file.size, &err) &&
        (argc == 4
             ? write_pixels(&picture, argv[3], &err)
             : (strcmp(argv[1], "tower") == 0 ? write_vectors : write_resized)(&picture, argv + 3, &err));
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    image_free(&picture);
    buffer_free(&file);
    return !ok;
}
