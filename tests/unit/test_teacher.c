#include "support.h"

#include <stdlib.h>
#include <string.h>

#include "base/quantile.h"
#include "base/util.h"
#include "corpus/overlap.h"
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
};

static void fill(int32_t *tokens, uint64_t *seed) {
    for (int i = 0; i < TEXT; i++)
        tokens[i] = (int32_t)(random_next(seed) % 1000000);
}

static window_list windows_of(const int32_t *tokens) {
    error err;
    window_list list = {0};
    assert_ok(windows_add(&list, tokens, TEXT, &err), &err);
    windows_sort(&list);
    return list;
}

static void exactly_the_shared_run_is_left_out_at_any_offset(void **state) {
    (void)state;
    error err;
    arena mem = {0};
    uint64_t seed = 1;
    int32_t calibration[TEXT], texts[2][TEXT];
    const passage list[] = {{texts[0], TEXT, 1}, {texts[1], TEXT, 1}};
    fill(calibration, &seed);
    window_list known = windows_of(calibration);
    for (size_t run = WINDOW_TOKENS - 1; run < 2 * (size_t)LEAK_TOKENS; run++) {
        size_t from = random_next(&seed) % 100, to = 1 + random_next(&seed) % 100;
        size_t found = run < WINDOW_TOKENS ? 0 : run;
        overlap points;
        fill(texts[0], &seed);
        fill(texts[1], &seed);
        memcpy(texts[1] + to, calibration + from, run * sizeof(int32_t));
        assert_ok(overlap_find(&points, list, 2, &known, &mem, &err), &err);
        assert_true(points.calibrated == found && !points.repeated);
        assert_true(!points.leaked[0] && points.leaked[1] == (run < LEAK_TOKENS ? 0 : run));
        for (size_t i = 1; i < TEXT; i++)
            assert_int_equal(points.counts[TEXT - 2 + i], i < to || i >= to + found);

        /* In two passages it is a repeat, which is left out of both and is no leak. */
        memcpy(texts[0] + 7, calibration + from, run * sizeof(int32_t));
        assert_ok(overlap_find(&points, list, 2, &known, &mem, &err), &err);
        assert_true(points.repeated == 2 * found && !points.calibrated && !points.leaked[1]);
        assert_int_equal(points.counted, 2 * (TEXT - 1 - found));
    }
    free(known.items);
    arena_free(&mem);
}

static void a_short_passage_leaks_whole_and_a_short_opening_repeats(void **state) {
    (void)state;
    error err;
    arena mem = {0};
    uint64_t seed = 2;
    int32_t calibration[TEXT], texts[2][TEXT];
    overlap points;
    fill(calibration, &seed);
    window_list known = windows_of(calibration);
    for (int length = WINDOW_TOKENS; length <= 2 * LEAK_TOKENS; length++) {
        const passage whole = {calibration + random_next(&seed) % 100, length, 1};
        assert_ok(overlap_find(&points, &whole, 1, &known, &mem, &err), &err);
        assert_true(!points.counted && points.leaked[0] == (size_t)length - 1);
    }
    const passage list[] = {{texts[0], TEXT, 1}, {texts[1], TEXT, 1}};
    for (size_t opening = WINDOW_TOKENS / 2; opening <= TEXT; opening++) {
        fill(texts[0], &seed);
        fill(texts[1], &seed);
        memcpy(texts[1], texts[0], opening * sizeof(int32_t));
        assert_ok(overlap_find(&points, list, 2, &known, &mem, &err), &err);
        /* If the two are equal, the first counts. */
        assert_int_equal(points.counted, opening < TEXT ? 2 * (TEXT - opening) : TEXT - 1);
    }
    free(known.items);
    arena_free(&mem);
}

static void overlapping_passages_leave_the_plan(void **state) {
    (void)state;
    error err;
    uint64_t seed = 2;
    int32_t texts[2][TEXT];
    fill(texts[0], &seed);
    fill(texts[1], &seed);
    window_list first = windows_of(texts[0]), second = windows_of(texts[1]);
    teacher_plan plan = {.passages = (passage[]){{texts[0], TEXT, 1}, {texts[1], TEXT, 1}}, .count = 2};
    size_t dropped;
    assert_ok(teacher_plan_exclude(&plan, &first, &dropped, &err), &err);
    assert_true(dropped == 1 && plan.count == 1 && plan.passages[0].tokens == texts[1]);
    assert_fails(teacher_plan_exclude(&plan, &second, &dropped, &err), &err, "more varied");
    teacher_plan_free(&plan);
    free(first.items);
    free(second.items);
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
        cmocka_unit_test(exactly_the_shared_run_is_left_out_at_any_offset),
        cmocka_unit_test(a_short_passage_leaks_whole_and_a_short_opening_repeats),
        cmocka_unit_test(overlapping_passages_leave_the_plan),
        cmocka_unit_test(quantiles_interpolate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
