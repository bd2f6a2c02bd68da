/* Comparing and patching GGUF files. */
#include "support.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "convert/diff.h"
#include "convert/patch.h"
#include "format/gguf_writer.h"

static gguf *file_of_bytes(const char *name, const uint8_t *bytes, size_t size) {
    error err;
    tensor t = {"x", TYPE_I8, 1, {size, 1, 1, 1}, .size = size, .data = bytes};
    assert_ok(gguf_save(scratch_path(name), &(metadata){0}, &t, 1, &err), &err);
    gguf *file = gguf_open(scratch_path(name), &err);
    assert_ok(file, &err);
    return file;
}

static void every_differing_byte_counts_once(void **state) {
    (void)state;
    static const size_t sizes[] = {1, 7, 8, 9, 32768, 32769, 70001};
    static uint8_t a[70001], b[sizeof a];
    uint64_t seed = 1;
    for (size_t round = 0; round < COUNT_OF(sizes); round++) {
        uint64_t expected = 0;
        for (size_t i = 0; i < sizes[round]; i++) {
            a[i] = (uint8_t)random_next(&seed);
            b[i] = a[i] ^ (uint8_t)(1u << random_next(&seed) % 16);
            expected += a[i] != b[i];
        }
        gguf *x = file_of_bytes("a.gguf", a, sizes[round]), *y = file_of_bytes("b.gguf", b, sizes[round]);
        gguf_diff diff;
        error err;
        assert_ok(diff_files(&diff, x, y, true, &err), &err);
        assert_int_equal(diff.overall.differing, expected);
        assert_int_equal(diff.by_type[TYPE_I8].total, sizes[round]);
        assert_int_equal(diff.same_tensors, expected == 0);
        diff_free(&diff);
        gguf_close(x);
        gguf_close(y);
    }
}

static void check_number(metadata *meta, const char *type, int64_t value, bool fits) {
    char text[64];
    error err;
    snprintf(text, sizeof text, "key=%s:%" PRId64, type, value);
    if (!fits) {
        assert_fails(patch_set(meta, text, &err), &err, "is not a valid");
        return;
    }
    int64_t stored = 0;
    assert_ok(patch_set(meta, text, &err), &err);
    require(meta_get_int(meta, "key", &stored) && stored == value);
    assert_string_equal(meta_type_name(meta_find(meta, "key")->type), type);
}

static void integers_are_set_up_to_their_limits(void **state) {
    (void)state;
    static const struct {
        const char *type;
        int64_t least, most;
    } limits[] = {
        {"u8", 0, UINT8_MAX},          {"i8", INT8_MIN, INT8_MAX}, {"u16", 0, UINT16_MAX},
        {"i16", INT16_MIN, INT16_MAX}, {"u32", 0, UINT32_MAX},     {"i32", INT32_MIN, INT32_MAX},
    };
    metadata meta = {0};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        check_number(&meta, limits[i].type, limits[i].least, true);
        check_number(&meta, limits[i].type, limits[i].most, true);
        check_number(&meta, limits[i].type, limits[i].least - 1, false);
        check_number(&meta, limits[i].type, limits[i].most + 1, false);
    }
    check_number(&meta, "i64", INT64_MIN, true);
    meta_free(&meta);
}

static void a_value_may_look_like_a_type(void **state) {
    (void)state;
    metadata meta = {0};
    error err;
    assert_ok(patch_set(&meta, "key=string:u8:1", &err), &err);
    assert_string_equal(meta_get_string(&meta, "key"), "u8:1");
    assert_ok(patch_set(&meta, "key=note: a=b", &err), &err);
    assert_string_equal(meta_get_string(&meta, "key"), "note: a=b");
    assert_ok(patch_set(&meta, "key=f64[]:[]", &err), &err);
    require(meta_find_array(&meta, "key", META_F64));
    assert_fails(patch_set(&meta, "key=string[]:[\"a\",1]", &err), &err, "double quotes");
    meta_free(&meta);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_differing_byte_counts_once),
        cmocka_unit_test(integers_are_set_up_to_their_limits),
        cmocka_unit_test(a_value_may_look_like_a_type),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
