/* A program cut in two and chained gives the bits of the whole. */
#include <string.h>

#include "backend/chain.h"
#include "backend/cpu/cpu_backend.h"
#include "random_model.h"
#include "support.h"

enum {
    VOCABULARY = 50,
    ROWS = 70,
    FIRST_OPS = 7, /* the embedding and one layer */
};

static backend *start(const program *prog, int max_rows) {
    error err;
    backend_options options = {
        .threads = 1, .context = 4 * PAGE_TOKENS, .cache_tokens = 256, .max_rows = max_rows};
    backend *started = cpu_backend_create(prog, &options, &err);
    assert_ok(started, &err);
    return started;
}

static const float *last_logits(backend *on, segment part, const int32_t *tokens) {
    batch work = {.segments = &part,
                  .segment_count = 1,
                  .rows = part.rows,
                  .tokens = tokens + part.position,
                  .outputs = &(int32_t){part.rows - 1},
                  .output_count = 1};
    batch_result result;
    error err;
    assert_ok(on->calls->run(on, &work, &result, &err), &err);
    return result.logits;
}

/* Even layers have the window, so with two layers only the first backend has states. */
static void check_chain(int layers, int window) {
    arena mem = {0};
    uint64_t seed = 3;
    program_recipe recipe = {TYPE_Q8_0,        .width = 64, .ffn_width = 96, .vocabulary = VOCABULARY,
                             .layers = layers, .heads = 2,  .kv_heads = 1,   .head_size = 32,
                             .window = window};
    program *whole = random_program(&mem, &seed, &recipe), first = *whole, second = *whole;
    first.op_count = FIRST_OPS;
    first.has_head = second.has_embedding = false;
    second.ops += FIRST_OPS;
    second.op_count -= FIRST_OPS;
    int32_t tokens[ROWS];
    for (int i = 0; i < ROWS; i++)
        tokens[i] = (int32_t)(random_next(&seed) % VOCABULARY);

    error err;
    backend *alone = start(whole, ROWS),
            *chained = chain_create(start(&first, ROWS), start(&second, 99), &err);
    void *page = arena_alloc(&mem, alone->page_bytes + alone->state_bytes, 1);
    require(chained && page);
    assert_int_equal(chained->max_rows, ROWS);
    assert_int_equal(chained->page_bytes, alone->page_bytes);
    assert_int_equal(chained->state_bytes, alone->state_bytes);
    assert_int_equal(chained->state_count, alone->state_count);
    assert_int_equal(chained->state_rewind, alone->state_rewind);
    last_logits(chained, (segment){ROWS - 1, 0, (int32_t[]){0, 1}, .state = 0}, tokens);
    assert_ok(chained->calls->read_page(chained, 0, PAGE_TOKENS, page, &err), &err);
    assert_ok(chained->calls->write_page(chained, 3, page, &err), &err);
    assert_ok(chained->calls->copy_page(chained, 2, 1, &err), &err);
    if (window) {
        assert_ok(chained->calls->read_state(chained, 0, ROWS - 1, page, &err), &err);
        assert_ok(chained->calls->write_state(chained, 1, page, &err), &err);
        assert_ok(chained->calls->copy_state(chained, 2, 1, &err), &err);
    }
    const float *got = last_logits(chained, (segment){1, ROWS - 1, (int32_t[]){3, 2}, .state = 2}, tokens);
    const float *wanted = last_logits(alone, (segment){ROWS, 0, (int32_t[]){0, 1}, .state = 0}, tokens);
    assert_memory_equal(got, wanted, VOCABULARY * sizeof *got);
    backend_destroy(alone);
    backend_destroy(chained);
    arena_free(&mem);
}

static void a_chain_runs_and_moves_pages_and_states_as_one_backend(void **state) {
    (void)state;
    check_chain(3, 0);
    check_chain(2, 20);
    check_chain(3, 20);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chain_runs_and_moves_pages_and_states_as_one_backend)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
