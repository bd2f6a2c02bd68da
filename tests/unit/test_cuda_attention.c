/* Attention on the CUDA backend, against the CPU's and against itself. Without a GPU every test is skipped.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "gpu_pair.h"
#include "random_model.h"
#include "support.h"

enum {
    WIDTH = 136,
    LONG_PAGES = 196, /* past two changes of the spans' size */
    LONG_CONTEXT = LONG_PAGES * PAGE_TOKENS,
};

/* Stands for values that build_attention() makes. */
static const float RANDOM[1];

typedef struct attention_case {
    attention_op heads;
    rope_spec rope;
    bool bidirectional;
} attention_case;

static const attention_case attention_cases[] = {
    {{.heads = 8, .kv_heads = 2, .head_size = 128}, {.pairs = 64, .scale = 1}, false},
    {{.heads = 9, .kv_heads = 3, .head_size = 64, .query_norm.epsilon = 1},
     {.pairs = 32, .halves = true, .scale = 1.1f},
     false},
    {{.heads = 3, .kv_heads = 3, .head_size = 32, .window = 5}, {0}, false},
    {{.heads = 19, .kv_heads = 1, .head_size = 96, .window = 150},
     {.pairs = 20, .halves = true, .scale = 1},
     false},
    {{.heads = 4, .kv_heads = 2, .head_size = 256, .query_norm.epsilon = 1},
     {.pairs = 128, .scale = 1},
     false},
    {{.heads = 2, .kv_heads = 1, .head_size = 512, .query_norm.epsilon = 1},
     {.pairs = 256, .halves = true, .scale = 1},
     false},
    {{.heads = 3, .kv_heads = 3, .head_size = 72}, {.pairs = 36, .halves = true, .scale = 1}, true},
    {{.heads = 4, .kv_heads = 4, .head_size = 32}, {0}, true},
    /* LongRoPE. Batches mix sequences that say that they are long with others that are still short. */
    {{.heads = 4, .kv_heads = 2, .head_size = 96},
     {.pairs = 48, .halves = true, .scale = 1.2f, .short_context = 100},
     false},
    {{.heads = 16, .kv_heads = 2, .head_size = 64, .window = 128, .sinks = RANDOM},
     {.pairs = 32, .scale = 1},
     false},
    {{.heads = 4, .kv_heads = 2, .head_size = 128, .sinks = RANDOM, .gates_last = true}, {0}, false},
    {{.heads = 6, .kv_heads = 2, .head_size = 128, .query_norm.epsilon = 1, .norms_span_heads = true},
     {.pairs = 32, .halves = true, .scale = 1},
     false},
    {{.heads = 4,
      .kv_heads = 1,
      .head_size = 256,
      .window = 600,
      .gated = true,
      .growth = 0.4f,
      .growth_step = 50},
     {.pairs = 32, .scale = 1},
     false},
    {{.heads = 4, .kv_heads = 2, .head_size = 64, .relative_bias = RANDOM, .bias_reach = 40}, {0}, false},
    {{.heads = 3, .kv_heads = 3, .head_size = 64, .relative_bias = RANDOM, .bias_reach = 90}, {0}, true},
    {{.heads = 3, .kv_heads = 1, .head_size = 256, .window = 70}, {.pairs = 128, .scale = 1}, true},
    {{.heads = 2, .kv_heads = 2, .head_size = 64, .window = 3}, {0}, true},
};

static const cache_type caches[] = {CACHE_F16, CACHE_Q8_0, CACHE_Q4_0};

static void build_attention(op_builder *p, const void *how) {
    const attention_case *c = how;
    p->prog.width = WIDTH;
    p->prog.bidirectional = c->bidirectional;
    add_attention(p, c->heads, c->rope);
    op *o = &p->ops[p->prog.op_count - 2], *projection = o - 1;
    attention_op *a = &o->attention;
    if (a->sinks)
        a->sinks = random_floats(&p->mem, &p->seed, (size_t)a->heads, 6);
    if (a->relative_bias)
        a->relative_bias = random_floats(&p->mem, &p->seed, (size_t)a->heads * (2 * a->bias_reach + 1), 3);
    if (a->norms_span_heads) {
        a->query_norm.weight = random_floats(&p->mem, &p->seed, (size_t)a->heads * a->head_size, 2);
        a->key_norm.weight = random_floats(&p->mem, &p->seed, (size_t)a->kv_heads * a->head_size, 2);
    }
    if (a->gated || a->gates_last) {
        p->prog.slot_widths[SLOT_QKV] = projection->out_width = o->in_width += o->out_width;
        projection->matmul.parts[0].weight = random_tensor(&p->mem, &p->seed, TYPE_F32, WIDTH, o->in_width);
    }
}

static void attention_matches(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(attention_cases) * COUNT_OF(caches); i++) {
        size_t which = i / COUNT_OF(caches);
        backend_options options = {.cache = caches[i % COUNT_OF(caches)], .exact = i % 2};
        if (attention_cases[which].bidirectional && options.cache != CACHE_F16)
            continue;
        pair *both = start_pair(options, build_attention, &attention_cases[which]);
        snprintf(both->name, sizeof both->name, "attention case %zu, %s", which,
                 type_name(cache_tensor_type(options.cache)));
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

static void a_window_goes_on_from_an_earlier_position(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_pair((backend_options){0}, build_attention, &attention_cases[3]);
    strcpy(both->name, "rewound window");
    assert_int_equal(both->gpu.on->page_bytes, 0);
    assert_int_equal(both->gpu.on->state_rewind, RING_REWIND);
    static const int counts[] = {385, 65, 200, 64, 1};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        both->gpu.lengths[0] = both->cpu.lengths[0] -= i ? RING_REWIND : 0;
        compare_batch(both, (int[SEQUENCES]){counts[i]}, 1);
    }
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

static void rows_in_a_range_see_each_other(void **state) {
    (void)state;
    need_gpu();
    static const ranged_batch batches[] = {
        {{330, 9, 40}, {{30, 300, 0}, {2, 7, 0}, {0, 40, 1}}},
        {{100, 12, 1}, {{320, 400, 1}, {10, 21, 1}}},
        {{1, 1, 1}, {{420, 431, 0}}},
        {{16, 3, 300}, {{431, 447, 0}, {0}, {50, 341, 0}}},
    };
    static const int cases[] = {0, 3, 5, 12};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        pair *both =
            start_pair((backend_options){.exact = i % 2}, build_attention, &attention_cases[cases[i / 2]]);
        assert_true(both->gpu.on->takes_ranges);
        for (size_t b = 0; b < COUNT_OF(batches); b++) {
            snprintf(both->name, sizeof both->name, "ranges in case %d, batch %zu", cases[i / 2], b);
            compare_ranged_batch(both, &batches[b], WIDTH);
        }
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

/* One long sequence, and the results of its rows. */
typedef struct long_run {
    op_builder built;
    backend *on;
    int32_t pages[LONG_PAGES];
    const float *inputs;
    float *results;
} long_run;

/* Scores are made larger, so that the softmax's top often has to rise. */
static void start_long(long_run *r, bool on_gpu, cache_type cache, const attention_case *c, float sharpness) {
    *r = (long_run){.built = {.seed = 7, .decoded = !on_gpu}};
    build_attention(&r->built, c);
    const program *prog = &r->built.prog;
    r->built.ops[prog->op_count - 2].attention.scale *= sharpness;
    backend_options options = {.cache = cache,
                               .context = LONG_CONTEXT,
                               .cache_tokens = LONG_CONTEXT,
                               .max_rows = MAX_ROWS,
                               .exact = true};
    error err;
    r->on = on_gpu ? gpu_start(&cuda, prog, &options, &(gpu_plan){0}, &err)
                   : cpu_backend_create(prog, &options, &err);
    assert_ok(r->on, &err);
    for (int i = 0; i < LONG_PAGES; i++)
        r->pages[i] = i * 37 % LONG_PAGES;
    r->inputs = random_floats(&r->built.mem, &r->built.seed, (size_t)LONG_CONTEXT * WIDTH, 0.01f);
    r->results = ARENA_NEW(&r->built.mem, float, (size_t)LONG_CONTEXT *WIDTH);
    require(r->results);
}

/* Runs the first `length` rows, in batches of each of `counts` in turn. */
static void run_long(long_run *r, int length, const int *counts, size_t count_count) {
    for (int position = 0, turn = 0; position < length; turn++) {
        segment part = {MIN(counts[turn % count_count], length - position), position, r->pages,
                        .length = length};
        batch work = {&part, 1, part.rows, .residual = r->inputs + (size_t)position * WIDTH};
        batch_result result;
        error err;
        assert_ok(r->on->calls->run(r->on, &work, &result, &err), &err);
        memcpy(r->results + (size_t)position * WIDTH, result.residual, sizeof(float) * part.rows * WIDTH);
        position += part.rows;
    }
}

static void stop_long(long_run *r) {
    backend_destroy(r->on);
    arena_free(&r->built.mem);
}

/* Prompts, single rows and short runs go through different kernels, and the cuts fall on either side of the
 * positions where the spans change their size. */
static void check_same_bits(int which, cache_type cache, int length) {
    static const int cuts[][8] = {{1, 397, 2, 16, 1, 150, 5, 17}, {13, 16, 15, 1, 16, 40, 7, 16}};
    static long_run whole, pieces;
    size_t row_bytes = sizeof(float) * WIDTH;
    start_long(&whole, true, cache, &attention_cases[which], 6);
    start_long(&pieces, true, cache, &attention_cases[which], 6);
    run_long(&whole, length, (int[]){4 * PAGE_TOKENS}, 1);
    for (size_t i = 0; i < COUNT_OF(cuts); i++) {
        run_long(&pieces, length, cuts[i], COUNT_OF(cuts[i]));
        int differing = 0, first = 0;
        for (int row = length - 1; row >= 0; row--) {
            const float *got = pieces.results + (size_t)row * WIDTH;
            if (!isfinite(*got) || memcmp(got, whole.results + (size_t)row * WIDTH, row_bytes) != 0)
                differing++, first = row;
        }
        if (differing)
            print_error("case %d, %s, cuts %zu: %d rows from %d on have other bits\n", which,
                        type_name(cache_tensor_type(cache)), i, differing, first);
        mismatches += differing;
    }
    stop_long(&whole);
    stop_long(&pieces);
}

static void bits_do_not_depend_on_the_cuts(void **state) {
    (void)state;
    need_gpu();
    for (int which = 0; which < (int)COUNT_OF(attention_cases); which++)
        for (size_t i = 0; i < COUNT_OF(caches) && !attention_cases[which].bidirectional; i++)
            check_same_bits(which, caches[i], which == 0 && i == 0 ? LONG_CONTEXT : 600);
    assert_int_equal(mismatches, 0);
}

static void a_long_sequence_matches(void **state) {
    (void)state;
    need_gpu();
    static const attention_case narrow = {
        {.heads = 2, .kv_heads = 1, .head_size = 128}, {.pairs = 64, .scale = 1}, false};
    static long_run sides[2];
    for (int i = 0; i < 2; i++) {
        start_long(&sides[i], i, CACHE_F16, &narrow, 3);
        run_long(&sides[i], LONG_CONTEXT, (int[]){MAX_ROWS, 1, 390, 7}, 4);
    }
    static pair both = {.name = "long sequence", .tolerance = 3 * TOLERANCE};
    compare(&both, sides[1].results, sides[0].results, LONG_CONTEXT, WIDTH);
    stop_long(&sides[0]);
    stop_long(&sides[1]);
    assert_int_equal(mismatches, 0);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_matches),
        cmocka_unit_test(a_window_goes_on_from_an_earlier_position),
        cmocka_unit_test(rows_in_a_range_see_each_other),
        cmocka_unit_test(bits_do_not_depend_on_the_cuts),
        cmocka_unit_test(a_long_sequence_matches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
