/* The same-bits rule: a row's logits depend on its own sequence and on nothing else. */
#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "base/cpu.h"
#include "random_model.h"

enum {
    SEQUENCES = 3,
    PAGES_EACH = 3,
    LENGTH = 2 * PAGE_TOKENS + 11,
    VOCABULARY = 45,
    ALL_ROWS = SEQUENCES * LENGTH,
};

typedef float all_logits[SEQUENCES][LENGTH][VOCABULARY];

static arena mem;
static uint64_t seed = 7;

static backend *start(const program *prog, cache_type cache, int threads) {
    backend_options options = {.threads = threads,
                               .cache = cache,
                               .context = LENGTH,
                               .max_rows = ALL_ROWS,
                               .max_outputs = ALL_ROWS,
                               .cache_tokens = SEQUENCES * PAGES_EACH * PAGE_TOKENS};
    error err;
    backend *self = cpu_backend_create(prog, &options, &err);
    assert_ok(self, &err);
    return self;
}

/* Runs the next counts[i] tokens of each sequence as one batch. */
static void advance(backend *self, int done[SEQUENCES], const int counts[SEQUENCES], all_logits out) {
    static const int32_t pages[SEQUENCES][PAGES_EACH] = {{4, 0, 8}, {7, 2, 3}, {1, 6, 5}};
    int32_t tokens[ALL_ROWS], outputs[ALL_ROWS];
    segment parts[SEQUENCES];
    batch work = {.segments = parts, .tokens = tokens, .outputs = outputs};
    for (int s = 0; s < SEQUENCES; s++) {
        if (counts[s])
            parts[work.segment_count++] = (segment){counts[s], done[s], pages[s], 0};
        for (int i = 0; i < counts[s]; i++, work.rows++) {
            tokens[work.rows] = (int32_t)(mix64(s * LENGTH + done[s] + i) % VOCABULARY);
            outputs[work.output_count++] = work.rows;
        }
    }
    batch_result result = {0};
    error err;
    assert_ok(!work.rows || self->calls->run(self, &work, &result, &err), &err);
    for (int s = 0, row = 0; s < SEQUENCES; done[s] += counts[s], row += counts[s], s++)
        if (counts[s] && result.logits)
            memcpy(out[s][done[s]], result.logits + row * VOCABULARY, counts[s] * sizeof out[0][0]);
}

static void run_in_one_batch(backend *self, all_logits out) {
    advance(self, (int[SEQUENCES]){0}, (int[SEQUENCES]){LENGTH, LENGTH, LENGTH}, out);
}

static void run_in_random_batches(backend *self, int most, all_logits out) {
    for (int done[SEQUENCES] = {0}; done[0] + done[1] + done[2] < ALL_ROWS;) {
        int counts[SEQUENCES];
        for (int s = 0; s < SEQUENCES; s++) {
            int wanted = (int)(random_next(&seed) % (most + 1));
            counts[s] = MIN(wanted, LENGTH - done[s]);
        }
        advance(self, done, counts, out);
    }
}

/* All bits set is NaN in every cache type. */
static void poison_cache(backend *self) {
    void *bytes = memset(arena_alloc(&mem, self->page_bytes, 1), 0xff, self->page_bytes);
    assert_true(self->calls->write_page(self, 0, bytes, NULL));
    for (int page = 1; page < self->page_count; page++)
        assert_true(self->calls->copy_page(self, page, 0, NULL));
}

static void check_same_bits(const program_recipe *recipe, cache_type cache) {
    static all_logits expected, got;
    const program *prog = random_program(&mem, &seed, recipe);
    setenv("INGOT_ISA", "c", 1);
    backend *self = start(prog, cache, 2);
    run_in_one_batch(self, expected);
    backend_destroy(self);
    const float *last = expected[SEQUENCES - 1][LENGTH - 1];
    assert_true(isfinite(last[0]) && last[0] != last[1]);
    for (isa tier = ISA_C + 1; tier < ISA_COUNT; tier++) {
        setenv("INGOT_ISA", isa_name(tier), 1);
        for (int threads = 1; isa_supported(tier) && threads <= 3; threads++) {
            self = start(prog, cache, threads);
            poison_cache(self);
            run_in_random_batches(self, threads == 1 ? 1 : threads == 2 ? 9 : 90, got);
            backend_destroy(self);
            assert_memory_equal(got, expected, sizeof got);
        }
    }
    arena_free(&mem);
}

static void quantized_weights_with_grouped_heads(void **state) {
    (void)state;
    check_same_bits(&(program_recipe){TYPE_Q5_0, 64, 96, VOCABULARY, 2, 4, 1, 64, 70, 0}, CACHE_F16);
}

static void float_weights_of_awkward_sizes(void **state) {
    (void)state;
    check_same_bits(&(program_recipe){TYPE_BF16, 42, 50, VOCABULARY, 2, 6, 2, 10, 5, 0}, CACHE_F32);
}

static void a_quantized_cache(void **state) {
    (void)state;
    check_same_bits(&(program_recipe){TYPE_Q8_0, 32, 64, VOCABULARY, 2, 2, 2, 96, 0, 0}, CACHE_Q8_0);
}

static void a_mixture_of_experts(void **state) {
    (void)state;
    check_same_bits(&(program_recipe){TYPE_Q4_0, 32, 64, VOCABULARY, 3, 2, 1, 16, 0, 7}, CACHE_F16);
}

static void a_bad_batch_is_refused(void **state) {
    (void)state;
    backend *self =
        start(random_program(&mem, &seed, &(program_recipe){TYPE_F32, 8, 8, VOCABULARY, 1, 1, 1, 8, 0, 0}),
              CACHE_F16, 1);
    int32_t token = VOCABULARY, page = 0;
    segment part = {1, 0, &page, 0};
    batch work = {.segments = &part, .segment_count = 1, .rows = 1, .tokens = &token};
    batch_result result;
    error err;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "outside the model's vocabulary");
    page = self->page_count;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "names page");
    part.position = LENGTH;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "context");
    backend_destroy(self);
    arena_free(&mem);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantized_weights_with_grouped_heads),
        cmocka_unit_test(float_weights_of_awkward_sizes),
        cmocka_unit_test(a_quantized_cache),
        cmocka_unit_test(a_mixture_of_experts),
        cmocka_unit_test(a_bad_batch_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
