/* The same-bits rule: a row's logits depend on its own sequence and on nothing else. */
#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "base/cpu.h"
#include "op_builder.h"
#include "random_model.h"

enum {
    SEQUENCES = 3,
    PAGES_EACH = 6,
    LENGTH = 5 * PAGE_TOKENS + 11, /* more than a span, and than a ring */
    VOCABULARY = 45,
    ALL_ROWS = SEQUENCES * LENGTH,
};

typedef float all_logits[SEQUENCES][LENGTH][VOCABULARY];

static const int32_t pages[SEQUENCES][PAGES_EACH] = {
    {4, 0, 8, 9, 17, 12}, {7, 2, 3, 16, 10, 13}, {1, 6, 5, 11, 15, 14}};

static arena mem;
static uint64_t seed = 7;

static const float
    *image; /* NULL, or what every fifth row is given; the rows then have M-RoPE positions too */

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
    int32_t tokens[ALL_ROWS], outputs[ALL_ROWS], mrope_positions[ALL_ROWS * ROPE_AXES];
    const float *input_embeds[ALL_ROWS];
    segment parts[SEQUENCES];
    batch work = {.segments = parts,
                  .tokens = tokens,
                  .outputs = outputs,
                  .input_embeds = input_embeds,
                  .mrope_positions = image ? mrope_positions : NULL};
    for (int s = 0; s < SEQUENCES; s++) {
        if (counts[s])
            parts[work.segment_count++] = (segment){counts[s], done[s], pages[s], .state = s};
        for (int i = 0; i < counts[s]; i++, work.rows++) {
            tokens[work.rows] = (int32_t)(mix64(s * LENGTH + done[s] + i) % VOCABULARY);
            input_embeds[work.rows] = image && (done[s] + i) % 5 == 1 ? image + tokens[work.rows] : NULL;
            for (int axis = 0; axis < ROPE_AXES; axis++)
                mrope_positions[work.rows * ROPE_AXES + axis] = (done[s] + i) / (axis + 1);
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
    size_t size = self->page_bytes + self->state_bytes;
    void *bytes = memset(arena_alloc(&mem, size, 1), 0xff, size);
    assert_true(self->calls->write_page(self, 0, bytes, NULL));
    for (int page = 1; page < self->page_count; page++)
        assert_true(self->calls->copy_page(self, page, 0, NULL));
    for (int state = 0; state < self->state_count; state++)
        assert_true(self->calls->write_state(self, state, bytes, NULL));
}

static void check_program(const program *prog, cache_type cache) {
    static const int most_rows[] = {1, 9, 90, LENGTH};
    static all_logits expected, got;
    image = prog->input_embed_count
                ? random_floats(&mem, &seed, prog->input_embed_count * prog->width + VOCABULARY, 1)
                : NULL;
    setenv("INGOT_ISA", "c", 1);
    backend *self = start(prog, cache, 1);
    run_in_one_batch(self, expected);
    backend_destroy(self);
    const float *last = expected[SEQUENCES - 1][LENGTH - 1];
    assert_true(isfinite(last[0]) && last[0] != last[1]);
    for (isa tier = ISA_C + 1; tier < ISA_COUNT; tier++) {
        setenv("INGOT_ISA", isa_name(tier), 1);
        for (size_t i = 0; isa_supported(tier) && i < COUNT_OF(most_rows); i++) {
            self = start(prog, cache, (int)i + 1);
            poison_cache(self);
            run_in_random_batches(self, most_rows[i], got);
            backend_destroy(self);
            assert_memory_equal(got, expected, sizeof got);
        }
    }
    unsetenv("INGOT_ISA");
    image = NULL;
    arena_free(&mem);
}

static void check_same_bits(const program_recipe *recipe, cache_type cache) {
    check_program(random_program(&mem, &seed, recipe), cache);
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
    check_same_bits(&(program_recipe){TYPE_Q8_0, 32, 64, VOCABULARY, 2, 1, 1, 96, 0, 0}, CACHE_Q8_0);
    check_same_bits(&(program_recipe){TYPE_Q8_0, 32, 64, VOCABULARY, 2, 2, 2, 48, 33, 0}, CACHE_Q4_0);
}

static void a_mixture_of_experts(void **state) {
    (void)state;
    check_same_bits(&(program_recipe){TYPE_Q4_0, 32, 64, VOCABULARY, 3, 2, 1, 16, 0, 7}, CACHE_F16);
}

static void a_hybrid_with_every_other_op(void **state) {
    (void)state;
    const program_recipe even = {TYPE_Q8_0, 32, 32, VOCABULARY, 0, 2, 1, 32, 64, 5};
    const program_recipe awkward = {TYPE_F16, 42, 20, VOCABULARY, 0, 4, 2, 36, 9, 4};
    check_program(random_hybrid(&mem, &seed, &even, true), CACHE_F16);
    check_program(random_hybrid(&mem, &seed, &awkward, true), CACHE_Q8_0);
}

static void *saved_state(backend *self, int state, int position) {
    void *bytes = arena_alloc(&mem, self->state_bytes, 1);
    require(bytes);
    assert_true(self->calls->read_state(self, state, position, bytes, NULL));
    return bytes;
}

static void a_state_resumes_elsewhere_and_holds_nothing_of_others(void **state) {
    (void)state;
    static all_logits expected, got;
    const program *prog =
        random_hybrid(&mem, &seed, &(program_recipe){TYPE_F16, 32, 32, VOCABULARY, 0, 2, 1, 32, 64, 4}, true);
    backend *fresh = start(prog, CACHE_F16, 1), *used = start(prog, CACHE_F16, 1);
    assert_int_equal(fresh->page_bytes, 0);
    assert_int_equal(fresh->state_rewind, 0);
    run_in_one_batch(used, expected);
    static const int lengths[] = {3, 150};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        advance(fresh, (int[SEQUENCES]){0}, (int[SEQUENCES]){0, lengths[i]}, got);
        advance(used, (int[SEQUENCES]){0}, (int[SEQUENCES]){0, lengths[i]}, got);
        assert_memory_equal(saved_state(used, 1, lengths[i]), saved_state(fresh, 1, lengths[i]),
                            used->state_bytes);
    }
    poison_cache(used);
    assert_true(used->calls->write_state(used, 2, saved_state(fresh, 1, 150), NULL));
    assert_true(used->calls->copy_state(used, 1, 2, NULL));
    advance(used, (int[SEQUENCES]){0, 150}, (int[SEQUENCES]){0, LENGTH - 150}, got);
    assert_memory_equal(got[1], expected[1], sizeof got[1]);
    backend_destroy(fresh);
    backend_destroy(used);
    arena_free(&mem);
}

/* Sequence 0's last page, and then its state. */
static uint8_t *saved_end(backend *self, int length) {
    uint8_t *bytes = arena_alloc(&mem, self->page_bytes + self->state_bytes, 1);
    int last = (length - 1) / PAGE_TOKENS;
    require(bytes && self->calls->read_page(self, pages[0][last], length - last * PAGE_TOKENS, bytes, NULL) &&
            self->calls->read_state(self, 0, length, bytes + self->page_bytes, NULL));
    return bytes;
}

/* One backend starts from zeros. The other starts from poison, and runs further, as after a wrong draft. */
static void check_saved_bytes(const program *prog, cache_type cache, int length) {
    static all_logits expected, got;
    backend *fresh = start(prog, cache, 1), *used = start(prog, cache, 1);
    require(used->page_bytes && used->state_bytes);
    poison_cache(used);
    advance(fresh, (int[SEQUENCES]){0}, (int[SEQUENCES]){length}, got);
    advance(used, (int[SEQUENCES]){0}, (int[SEQUENCES]){length + RING_REWIND}, expected);
    const uint8_t *saved = saved_end(used, length);
    assert_memory_equal(saved, saved_end(fresh, length), used->page_bytes + used->state_bytes);
    require(fresh->calls->write_page(fresh, pages[0][(length - 1) / PAGE_TOKENS], saved, NULL) &&
            fresh->calls->write_state(fresh, 0, saved + used->page_bytes, NULL));
    advance(fresh, (int[SEQUENCES]){length}, (int[SEQUENCES]){RING_REWIND}, got);
    assert_memory_equal(got[0][length], expected[0][length], RING_REWIND * sizeof got[0][0]);
    backend_destroy(fresh);
    backend_destroy(used);
}

static void saved_pages_and_rings_hold_only_their_own_tokens(void **state) {
    (void)state;
    static const int lengths[] = {1, 37, 64, 65, 129, 200, 256, 267}, windows[] = {1, 33, 70};
    for (cache_type cache = CACHE_F16; cache <= CACHE_Q4_0; cache++) {
        for (size_t w = 0; w < COUNT_OF(windows); w++) {
            program_recipe recipe = {TYPE_Q8_0, 32, 32, VOCABULARY, 2, 2, 2, 48, windows[w], 0};
            const program *prog = random_program(&mem, &seed, &recipe);
            for (size_t i = 0; i < COUNT_OF(lengths); i++)
                check_saved_bytes(prog, cache, lengths[i]);
            arena_free(&mem);
        }
    }
}

static void windows_rewind_as_far_as_promised(void **state) {
    (void)state;
    static all_logits expected, got;
    const program *prog = random_hybrid(
        &mem, &seed, &(program_recipe){TYPE_F16, 32, 32, VOCABULARY, 0, 2, 1, 32, 64, 4}, false);
    backend *self = start(prog, CACHE_F16, 1);
    assert_int_equal(self->state_rewind, RING_REWIND);
    run_in_one_batch(self, expected);
    for (int reached = 3 * PAGE_TOKENS - 1; reached < LENGTH; reached += 33) {
        int back = reached - RING_REWIND;
        advance(self, (int[SEQUENCES]){0}, (int[SEQUENCES]){reached}, got);
        advance(self, (int[SEQUENCES]){back}, (int[SEQUENCES]){LENGTH - back}, got);
        assert_memory_equal(got[0], expected[0], sizeof got[0]);
    }
    backend_destroy(self);
    arena_free(&mem);
}

static void a_bad_batch_is_refused(void **state) {
    (void)state;
    backend *self =
        start(random_program(&mem, &seed, &(program_recipe){TYPE_F32, 8, 8, VOCABULARY, 1, 1, 1, 8, 4, 0}),
              CACHE_F16, 1);
    int32_t token = VOCABULARY, page = 0;
    segment part = {.rows = 1, .pages = &page};
    batch work = {.segments = &part, .segment_count = 1, .rows = 1, .tokens = &token};
    batch_result result;
    error err;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "outside the model's vocabulary");
    part.state = self->state_count;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "names state");
    batch twice = {.segments = (segment[]){{1, 0, &page, .state = 1}, {1, 0, &page, .state = 1}},
                   .segment_count = 2,
                   .rows = 2};
    assert_fails(self->calls->run(self, &twice, &result, &err), &err, "share state");
    page = self->page_count;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "names page");
    part.position = LENGTH;
    assert_fails(self->calls->run(self, &work, &result, &err), &err, "context");
    backend_destroy(self);
    arena_free(&mem);
}

static void a_slot_gives_back_what_was_written(void **state) {
    (void)state;
    op_builder built = {.seed = 1, .prog.width = 64};
    add_embedding(&built, TYPE_F32, VOCABULARY, 0);
    add_head(&built, TYPE_F16, VOCABULARY);
    backend *self = start(&built.prog, CACHE_F32, 1);
    error err;
    float written[] = {1.5f, -2, 3}, values[COUNT_OF(written)];
    assert_ok(self->calls->write_slot(self, SLOT_SIDE, written, COUNT_OF(values), &err), &err);
    assert_ok(self->calls->read_slot(self, SLOT_SIDE, values, COUNT_OF(values), &err), &err);
    assert_memory_equal(values, written, sizeof values);
    assert_fails(self->calls->read_slot(self, SLOT_SIDE, values, SIZE_MAX, &err), &err, "does not hold");
    backend_destroy(self);
    arena_free(&built.mem);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantized_weights_with_grouped_heads),
        cmocka_unit_test(float_weights_of_awkward_sizes),
        cmocka_unit_test(a_quantized_cache),
        cmocka_unit_test(a_mixture_of_experts),
        cmocka_unit_test(a_hybrid_with_every_other_op),
        cmocka_unit_test(a_state_resumes_elsewhere_and_holds_nothing_of_others),
        cmocka_unit_test(saved_pages_and_rings_hold_only_their_own_tokens),
        cmocka_unit_test(windows_rewind_as_far_as_promised),
        cmocka_unit_test(a_bad_batch_is_refused),
        cmocka_unit_test(a_slot_gives_back_what_was_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
