#include "support.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "format/gguf_writer.h"

static const uint8_t payload[256] = {1, 2, 3, 4, 5, 6, 7, 8, [33] = 9, [135] = 10};
static const tensor samples[] = {
    {"b.weight", TYPE_Q8_0, 2, {64, 2, 1, 1}, .data = payload},
    {"a.weight", TYPE_F32, 1, {3, 1, 1, 1}, .data = payload + 4},
    {"c.weight", TYPE_F16, 3, {2, 4, 2, 1}, .data = payload + 2},
};

static const char *save_sample(const char *name, uint32_t alignment) {
    error err;
    metadata meta = {0};
    meta_set_string(&meta, "name", "sample");
    meta_set_u32(&meta, "general.alignment", alignment);
    meta_set_bool(&meta, "flag", true);
    meta_set_array(&meta, "numbers", META_I16, (int16_t[]){-1, 2, -3}, 3);
    meta_set_array(&meta, "words", META_STRING, (meta_string[]){{"a\0b", 3}, {"", 0}}, 2);
    meta_set_array(&meta, "nothing", META_F64, NULL, 0);
    const char *path = scratch_path(name);
    assert_ok(gguf_save(path, &meta, samples, COUNT_OF(samples), &err), &err);
    meta_free(&meta);
    return path;
}

static void read_sample(buffer *out) {
    error err;
    assert_ok(file_read(out, save_sample("sample.gguf", 32), 1 << 20, &err), &err);
}

static void assert_sample_tensors(const gguf *file) {
    assert_int_equal(file->tensor_count, COUNT_OF(samples));
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        const tensor *t = gguf_find_tensor(file, samples[i].name);
        require(t == &file->tensors[i]);
        assert_int_equal(t->type, samples[i].type);
        assert_memory_equal(t->dims, samples[i].dims, sizeof t->dims);
        assert_memory_equal(t->data, samples[i].data, t->size);
        uint8_t copy[sizeof payload];
        require(tensor_read(t, 0, copy, t->size, NULL));
        assert_memory_equal(copy, samples[i].data, t->size);
    }
    assert_null(gguf_find_tensor(file, "d.weight"));
}

static void metadata_keeps_order_and_types(void **state) {
    (void)state;
    metadata meta = {0};
    int64_t whole = 0;
    double real = 0;
    assert_null(meta_find(&meta, "a"));
    meta_set_string(&meta, "a", "text");
    meta_set_scalar(&meta, "b", META_U64, &(uint64_t){UINT64_MAX});
    meta_set_f32(&meta, "c", 0.5f);
    assert_false(meta_get_int(&meta, "a", &whole) || meta_get_int(&meta, "b", &whole) ||
                 meta_get_int(&meta, "c", &whole));
    meta_set_scalar(&meta, "a", META_I8, &(int8_t){-7});
    assert_true(meta_get_real(&meta, "a", &real) && real == -7);
    assert_null(meta_get_string(&meta, "a"));
    assert_true(meta_remove(&meta, "b"));
    assert_false(meta_remove(&meta, "b"));
    assert_int_equal(meta.entries.count, 2);
    assert_ptr_equal(meta_find(&meta, "a"), &meta.entries.items[0]);
    assert_ptr_equal(meta_find(&meta, "c"), &meta.entries.items[1]);
    meta_free(&meta);
}

static void what_is_written_is_read(void **state) {
    (void)state;
    for (uint32_t alignment = 8; alignment <= 512; alignment *= 4) {
        error err;
        gguf *file = gguf_open(save_sample("round.gguf", alignment), &err);
        assert_ok(file, &err);
        assert_sample_tensors(file);
        assert_int_equal(file->tensors[2].offset % alignment, 0);
        assert_string_equal(meta_get_string(&file->meta, "name"), "sample");
        const meta_entry *words = meta_find_array(&file->meta, "words", META_STRING);
        const meta_entry *numbers = meta_find_array(&file->meta, "numbers", META_I16);
        require(words && numbers);
        assert_memory_equal(((const meta_string *)words->values)->data, "a\0b", 4);
        int64_t last = 0;
        assert_true(meta_int_at(numbers, 2, &last) && last == -3 && !meta_int_at(numbers, 3, &last));
        gguf_close(file);
    }
}

static void a_file_of_many_keys_and_no_tensors(void **state) {
    (void)state;
    error err;
    metadata meta = {0};
    char key[32];
    for (uint32_t i = 0; i < 200000; i++) {
        snprintf(key, sizeof key, "key.%u", i);
        meta_set_u32(&meta, key, i);
    }
    assert_ok(gguf_save(scratch_path("keys.gguf"), &meta, NULL, 0, &err), &err);
    meta_free(&meta);
    gguf *file = gguf_open(scratch_path("keys.gguf"), &err);
    assert_ok(file, &err);
    int64_t value = 0;
    assert_true(meta_get_int(&file->meta, "key.123456", &value) && value == 123456);
    assert_null(gguf_find_tensor(file, "any"));
    gguf_close(file);
}

static void every_truncation_is_refused(void **state) {
    (void)state;
    error err;
    buffer bytes = {0};
    read_sample(&bytes);
    const char *path = scratch_file("cut.gguf", bytes.data, bytes.size);
    for (size_t size = bytes.size; size-- > 0;) {
        require(truncate(path, (off_t)size) == 0);
        assert_fails(gguf_open(path, &err), &err, size < 4 ? "not a GGUF" : "download it again");
    }
    buffer_free(&bytes);
}

static void a_damaged_byte_never_points_outside_the_file(void **state) {
    (void)state;
    buffer bytes = {0};
    read_sample(&bytes);
    FILE *stream = fopen(scratch_file("damaged.gguf", bytes.data, bytes.size), "r+b");
    const char *path = scratch_path("damaged.gguf");
    require(stream);
    for (size_t at = 0; at < bytes.size; at++) {
        const char values[] = {0, 1, 0x40, -1, bytes.data[at]};
        for (size_t v = 0; v < COUNT_OF(values); v++) {
            require(pwrite(fileno(stream), &values[v], 1, (off_t)at) == 1);
            gguf *file = gguf_open(path, NULL);
            for (size_t i = 0; file && i < file->tensor_count; i++)
                assert_true(file->tensors[i].size <= bytes.size &&
                            file->tensors[i].offset <= bytes.size - file->tensors[i].size);
            gguf_close(file);
        }
    }
    fclose(stream);
    buffer_free(&bytes);
}

/* Opens the sample with one byte changed, `offset` bytes after the start of `checkpoint_position`. */
static gguf *open_changed(const char *checkpoint_position, size_t offset, char value, error *err) {
    buffer bytes = {0};
    read_sample(&bytes);
    char *found = memmem(bytes.data, bytes.size, checkpoint_position, strlen(checkpoint_position));
    require(found);
    found[offset] = value;
    const char *path = scratch_file("changed.gguf", bytes.data, bytes.size);
    buffer_free(&bytes);
    return gguf_open(path, err);
}

static void errors_name_the_cause(void **state) {
    (void)state;
    error err;
    gguf *older = open_changed("GGUF", 4, 2, &err);
    assert_ok(older, &err);
    gguf_close(older);
    assert_fails(open_changed("GGUF", 4, 1, &err), &err, "version 1");
    assert_fails(open_changed("a.weight", 8 + 4 + 8, 99, &err), &err, "tensor a.weight has unknown type 99");
    assert_fails(open_changed("b.weight", 8 + 4, 63, &err), &err, "multiple of 32");
    assert_fails(open_changed("a.weight", 0, 'b', &err), &err, "b.weight appears twice");
    assert_fails(open_changed("general.alignment", 17 + 4, 24, &err), &err, "power of two");
    static const char pointer[] = "version https://git-lfs.github.com/spec/v1\n";
    assert_fails(gguf_open(scratch_file("lfs.gguf", pointer, sizeof pointer), &err), &err, "git lfs pull");
}

static void a_split_model_opens_from_its_first_part(void **state) {
    (void)state;
    error err;
    metadata meta = {0};
    meta_set_u32(&meta, "general.alignment", 256);
    gguf_writer *writer = gguf_writer_plan(scratch_path("split.gguf"), &meta, samples, COUNT_OF(samples),
                                           (gguf_split){.max_tensors = 2}, &err);
    meta_free(&meta);
    assert_ok(writer && gguf_writer_start(writer, &err), &err);
    static const size_t sizes[] = {136, 12, 32};
    for (size_t i = COUNT_OF(samples); i-- > 0;)
        assert_ok(gguf_writer_put(writer, i, 0, samples[i].data, sizes[i], &err), &err);
    assert_fails(gguf_writer_put(writer, 1, 1, payload, 12, &err), &err, "a.weight");
    const char *first = scratch_path("split-00001-of-00002.gguf"),
               *second = scratch_path("split-00002-of-00002.gguf");
    assert_false(file_exists(first) || file_exists(second));
    assert_ok(gguf_writer_commit(writer, &err), &err);

    gguf *file = gguf_open(first, &err);
    assert_ok(file, &err);
    assert_sample_tensors(file);
    assert_int_equal(file->parts[0].size + file->parts[1].size, gguf_writer_size(writer));
    gguf_close(file);
    gguf_writer_free(writer);
    assert_fails(gguf_open(second, &err), &err, "-00001-of-00002.gguf");
    require(unlink(second) == 0);
    assert_fails(gguf_open(first, &err), &err, "split-00002-of-00002.gguf: is missing");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(metadata_keeps_order_and_types),
        cmocka_unit_test(what_is_written_is_read),
        cmocka_unit_test(a_file_of_many_keys_and_no_tensors),
        cmocka_unit_test(every_truncation_is_refused),
        cmocka_unit_test(a_damaged_byte_never_points_outside_the_file),
        cmocka_unit_test(errors_name_the_cause),
        cmocka_unit_test(a_split_model_opens_from_its_first_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
