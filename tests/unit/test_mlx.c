/* The affine encoder, and writing safetensors into a folder. */
#include "support.h"

#include <math.h>

#include "base/util.h"
#include "format/safetensors_writer.h"
#include "quant/affine.h"

enum {
    GROUP = 32,
    GROUPS = 50,
    COUNT = GROUP * GROUPS,
};

static int code_at(const uint8_t *codes, int index, int bits) {
    int code = 0;
    for (int bit = 0, at = index * bits; bit < bits; bit++, at++)
        code |= (codes[at / 8] >> at % 8 & 1) << bit;
    return code;
}

static void each_value_gets_its_nearest_code(void **state) {
    (void)state;
    uint64_t seed = 1;
    float values[COUNT], scales[GROUPS], biases[GROUPS];
    uint8_t codes[COUNT];
    for (int bits = 2; bits <= 8; bits++) {
        for (int i = 0; i < COUNT; i++)
            values[i] = ldexpf(random_unit(&seed) - (float)(i / GROUP % 5) / 4, i / GROUP % 9 - 4);
        affine_encode((affine_layout){bits, GROUP}, values, GROUPS, codes, scales, biases);
        for (int i = 0; i < COUNT; i++) {
            double place = ((double)values[i] - biases[i / GROUP]) / scales[i / GROUP];
            require(fabs(fmin(fmax(place, 0), (1 << bits) - 1) - code_at(codes, i, bits)) < 0.501);
        }
    }
}

static const safe_tensor tensors[] = {
    {.name = "a", .dtype = "U32", .value_size = 4, .dim_count = 2, .shape = {2, 3}},
    {.name = "b", .dtype = "F16", .value_size = 2, .dim_count = 1, .shape = {3}},
    {.name = "c", .dtype = "F32", .value_size = 4, .dim_count = 1, .shape = {1}},
};
static const char bytes[] = "abcdefghijklmnopqrstuvwxyz";

static void write_shards(atomic_folder *folder, const char *path) {
    error err;
    safe_writer *writer = safe_writer_plan(tensors, COUNT_OF(tensors), "mlx", 10, &err);
    assert_ok(writer && atomic_folder_create(folder, path, &err) && safe_writer_start(writer, folder, &err),
              &err);
    assert_ok(safe_writer_put(writer, 2, 0, bytes + 2, 4, &err) &&
                  safe_writer_put(writer, 1, 0, bytes + 1, 6, &err) &&
                  safe_writer_put(writer, 0, 0, bytes, 24, &err),
              &err);
    assert_fails(safe_writer_put(writer, 1, 4, bytes, 3, &err), &err, "passes the end of tensor b");
    assert_ok(safe_writer_commit(writer, folder, 10, &err), &err);
    safe_writer_free(writer);
}

static void shards_read_back(void **state) {
    (void)state;
    const char *path = scratch_path("model");
    atomic_folder folder;
    error err;
    write_shards(&folder, path);
    assert_false(file_exists(path));
    assert_ok(atomic_folder_commit(&folder, &err), &err);
    atomic_folder_discard(&folder);
    safetensors set;
    assert_ok(safetensors_open_folder(&set, path, &err), &err);
    assert_int_equal(set.file_count, 2);
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        const safe_tensor *t = safetensors_find(&set, tensors[i].name);
        require(t);
        assert_memory_equal(t->file->data + t->offset, bytes + i, t->value_count * t->value_size);
    }
    safetensors_close(&set);
    assert_fails(atomic_folder_create(&folder, path, &err), &err, "already exists");
    atomic_folder_discard(&folder);
}

static void a_discarded_folder_is_gone(void **state) {
    (void)state;
    atomic_folder folder;
    write_shards(&folder, scratch_path("dropped"));
    const char *hidden = scratch_path(file_base_name(folder.temporary));
    assert_true(file_is_folder(hidden));
    atomic_folder_discard(&folder);
    assert_false(file_exists(hidden) || file_exists(scratch_path("dropped")));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_value_gets_its_nearest_code),
        cmocka_unit_test(shards_read_back),
        cmocka_unit_test(a_discarded_folder_is_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
