#include "support.h"

#include <string.h>

#include "base/quantile.h"
#include "base/util.h"
#include "corpus/leakage.h"
#include "eval/teacher/file.h"

enum {
    VOCABULARY = 5,
    WIDTH = 2,
    ROWS = 4,
};

typedef struct sample {
    int32_t tokens[7];
    passage passages[2];
    teacher_plan plan;
} sample;

static const teacher_limits limits = TEACHER_DEFAULT_LIMITS;
static const teacher_origin origin = {.name = "sample"};
static const int32_t continuations[2 * CONTINUATION_TOKENS] = {1, 2, 3};
static const float values[ROWS + VOCABULARY + WIDTH] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

static void make_sample(sample *s) {
    *s = (sample){.tokens = {0, 1, 2, 3, 4, 3, 2}};
    s->passages[0] = (passage){s->tokens, 4, 1};
    s->passages[1] = (passage){s->tokens + 4, 3, 2};
    s->plan = (teacher_plan){.passages = s->passages, .count = 2, .vocabulary = VOCABULARY, .width = WIDTH};
}

static void write_rows(teacher_writer *w, const char *path, int rows) {
    error err;
    sample s;
    make_sample(&s);
    assert_ok(teacher_reserve(w, path, &s.plan, limits, &err), &err);
    assert_ok(teacher_begin(w, &s.plan, &origin, &err), &err);
    for (int i = 0; i < rows; i++)
        assert_ok(teacher_put_row(w, values + i, values + i + VOCABULARY, &err), &err);
}

static void only_the_reserved_plan_can_write(void **state) {
    (void)state;
    error err;
    sample s, other;
    teacher_writer w;
    make_sample(&s);
    assert_ok(teacher_reserve(&w, scratch_path("bound"), &s.plan, limits, &err), &err);
    assert_fails(teacher_put_row(&w, values, values, &err), &err, "not in its plan");
    int *const changes[] = {&other.tokens[5], &other.passages[0].prompt, &other.plan.vocabulary,
                            &other.plan.width};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        make_sample(&other);
        ++*changes[i];
        assert_fails(teacher_begin(&w, &other.plan, &origin, &err), &err, "another plan");
    }
    assert_ok(teacher_begin(&w, &s.plan, &origin, &err), &err);
    teacher_discard(&w);
    assert_false(file_exists(scratch_path("bound")));
}

static void only_a_whole_verified_file_is_published(void **state) {
    (void)state;
    error err;
    digest identity;
    teacher_writer w;
    const char *path = scratch_path("whole");
    write_rows(&w, path, ROWS - 1);
    assert_fails(teacher_publish(&w, continuations, false, &identity, &err), &err, "3 of its 4 rows");
    teacher_discard(&w);

    write_rows(&w, path, ROWS);
    assert_fails(teacher_put_row(&w, values, values, &err), &err, "not in its plan");
    assert_ok(atomic_file_write_at(&w.file, w.file.end - 1, "x", 1, &err), &err);
    assert_fails(teacher_publish(&w, continuations, false, &identity, &err), &err, "checksum");
    teacher_discard(&w);
    assert_false(file_exists(path));

    write_rows(&w, path, ROWS);
    scratch_file("whole", "late", 4);
    assert_fails(teacher_publish(&w, continuations, false, &identity, &err), &err, "already exists");
    teacher_discard(&w);
}

static void read_sample(buffer *bytes) {
    error err;
    digest identity;
    teacher_writer w;
    write_rows(&w, scratch_path("good"), ROWS);
    assert_ok(teacher_publish(&w, continuations, true, &identity, &err), &err);
    teacher_discard(&w);
    assert_ok(file_read(bytes, scratch_path("good"), 1 << 20, &err), &err);
}

static void every_changed_byte_is_refused(void **state) {
    (void)state;
    error err;
    teacher t;
    buffer bytes = {0};
    float row[VOCABULARY + WIDTH];
    read_sample(&bytes);
    assert_ok(teacher_open(&t, scratch_path("good"), &err), &err);
    assert_ok(teacher_read_row(&t, ROWS - 1, row, &err), &err);
    assert_memory_equal(row, values + ROWS - 1, sizeof row);
    assert_memory_equal(t.continuations, continuations, sizeof continuations);
    teacher_close(&t);
    for (size_t i = 0; i < bytes.size; i++) {
        bytes.data[i] ^= 0x10;
        assert_fails(teacher_open(&t, scratch_file("bad", bytes.data, bytes.size), &err), &err,
                     "ingot teacher");
        teacher_close(&t);
        bytes.data[i] ^= 0x10;
    }
    buffer_free(&bytes);
}

/* With the checksum mended, the header's counts and the plan reach the parser. */
static void a_forged_header_or_plan_is_refused(void **state) {
    (void)state;
    error err;
    buffer bytes = {0};
    read_sample(&bytes);
    size_t body = bytes.size - sizeof(digest);
    for (size_t i = 0; i < sizeof(teacher_header) + 11 * sizeof(int32_t); i++) {
        if (i >= offsetof(teacher_header, origin) && i < sizeof(teacher_header))
            continue;
        teacher t;
        bytes.data[i] ^= 0x41;
        assert_ok(sha256_bytes(bytes.data, body, (digest *)(bytes.data + body), &err), &err);
        assert_fails(teacher_open(&t, scratch_file("bad", bytes.data, bytes.size), &err), &err,
                     "ingot teacher");
        teacher_close(&t);
        bytes.data[i] ^= 0x41;
    }
    buffer_free(&bytes);
}

enum {
    TEXT = 200,
    SURE_RUN = 2 * LEAKAGE_SPAN - 1,
};

static void fill(int32_t *tokens, uint64_t *seed) {
    for (int i = 0; i < TEXT; i++)
        tokens[i] = (int32_t)(random_next(seed) % 1000);
}

static void a_shared_run_is_found_at_any_offset_unless_it_is_boilerplate(void **state) {
    (void)state;
    error err;
    uint64_t seed = 1;
    int32_t calibration[TEXT], texts[3][TEXT];
    const passage list[] = {{texts[0], TEXT, 1}, {texts[1], TEXT, 1}, {texts[2], TEXT, 1}};
    int leaked[3];
    metadata meta = {0};
    fill(calibration, &seed);
    leakage_record(&meta, calibration, TEXT);
    for (int offset = 0; offset < 2 * LEAKAGE_SPAN; offset++) {
        for (int i = 0; i < 3; i++)
            fill(texts[i], &seed);
        memcpy(texts[1] + 7, calibration + offset, SURE_RUN * sizeof(int32_t));
        assert_ok(leakage_count(&meta, list, 3, leaked, &err), &err);
        assert_memory_equal(leaked, ((int[]){0, LEAKAGE_SPAN, 0}), sizeof leaked);
    }
    for (int i = 0; i < 3; i++)
        memcpy(texts[i] + 7, calibration, SURE_RUN * sizeof(int32_t));
    assert_ok(leakage_count(&meta, list, 3, leaked, &err), &err);
    assert_memory_equal(leaked, ((int[]){0, 0, 0}), sizeof leaked);
    meta_free(&meta);
}

static void a_short_passage_is_found_at_any_offset_but_a_shared_opening_is_not(void **state) {
    (void)state;
    error err;
    uint64_t seed = 2;
    int32_t calibration[TEXT], whole[TEXT], opening[TEXT];
    metadata meta = {0};
    fill(calibration, &seed);
    leakage_record(&meta, calibration, TEXT);
    for (int length = LEAKAGE_LEAST_LENGTH; length <= SURE_RUN; length++) {
        for (int offset = 0; offset < LEAKAGE_SPAN; offset++) {
            fill(whole, &seed);
            fill(opening, &seed);
            memcpy(whole + 1, calibration + offset, (size_t)(length - 1) * sizeof(int32_t));
            memcpy(opening, calibration + offset,
                   (size_t)MIN(length - LEAKAGE_SHORT_SPAN, LEAKAGE_SPAN) * sizeof(int32_t));
            int leaked[2];
            assert_ok(
                leakage_count(&meta, (passage[]){{whole, length, 1}, {opening, length, 1}}, 2, leaked, &err),
                &err);
            assert_memory_equal(leaked, ((int[]){length - 1, 0}), sizeof leaked);
        }
    }
    meta_free(&meta);
}

static void overlapping_passages_leave_the_plan(void **state) {
    (void)state;
    error err;
    uint64_t seed = 2;
    int32_t texts[2][TEXT];
    fill(texts[0], &seed);
    fill(texts[1], &seed);
    teacher_plan plan = {.passages = (passage[]){{texts[0], TEXT, 1}, {texts[1], TEXT, 1}}, .count = 2};
    size_t dropped;
    assert_ok(teacher_plan_exclude(&plan, texts[0], TEXT, &dropped, &err), &err);
    assert_true(dropped == 1 && plan.count == 1 && plan.passages[0].tokens == texts[1]);
    assert_fails(teacher_plan_exclude(&plan, texts[1], TEXT, &dropped, &err), &err, "more varied");
    teacher_plan_free(&plan);
}

static void quantiles_interpolate(void **state) {
    (void)state;
    assert_true(quantile((double[]){7}, 1, 0.95) == 7);
    assert_true(quantile((double[]){9, 1, 2}, 3, 0.5) == 2);
    assert_true(quantile((double[]){9, 1, 4, 2}, 4, 0.5) == 3);
    assert_true(quantile((double[]){8, 0}, 2, 0.75) == 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_reserved_plan_can_write),
        cmocka_unit_test(only_a_whole_verified_file_is_published),
        cmocka_unit_test(every_changed_byte_is_refused),
        cmocka_unit_test(a_forged_header_or_plan_is_refused),
        cmocka_unit_test(a_shared_run_is_found_at_any_offset_unless_it_is_boilerplate),
        cmocka_unit_test(a_short_passage_is_found_at_any_offset_but_a_shared_opening_is_not),
        cmocka_unit_test(overlapping_passages_leave_the_plan),
        cmocka_unit_test(quantiles_interpolate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
