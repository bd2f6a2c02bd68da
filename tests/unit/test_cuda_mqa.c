/* Latent, sparse and compressed attention on CUDA against the CPU. Without a GPU every test is skipped. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "gpu_bits.h"
#include "random_model.h"
#include "support.h"

typedef struct mqa_case {
    attention_op spec; /* without weights */
    rope_spec rope;
    int unrotated, value_size; /* of latent attention's heads */
    int groups;                /* of the product that follows */
    bool shares;               /* a second op takes the first one's selection */
    bool ties;                 /* all the indexer's scores are zero */
    bool has_head;
} mqa_case;

#define LATENT(count, latents, rotated)                                                                      \
    .heads = (count), .kv_heads = 1, .head_size = (latents) + (rotated), .latent.rank = (latents)
#define COMPRESSED(count, size, positions)                                                                   \
    .heads = (count), .kv_heads = 1, .head_size = (size), .window = (positions), .compressed.enabled = true

static const mqa_case cases[] = {
    {{LATENT(5, 64, 16)}, .rope = {.pairs = 8, .scale = 1.1f}, .unrotated = 20, .value_size = 36},
    {{LATENT(3, 96, 40), .indexer = {70, 12, 44, .rope_halves = true}},
     .rope = {.pairs = 20, .scale = 1},
     .unrotated = 32,
     .value_size = 16,
     .shares = true},
    {{.heads = 6,
      .kv_heads = 2,
      .head_size = 40,
      .gated = true,
      .indexer = {68, 5, 40, .rope_halves = true, .pool = 4}},
     .rope = {.pairs = 6, .halves = true, .scale = 1}},
    {{COMPRESSED(6, 40, 37), .compressed.ratio = 4, .compressed.overlaps = true,
      .indexer = {52, 4, 24, .pool = 4}},
     .rope = {.pairs = 6, .scale = 1},
     .groups = 3},
    {{COMPRESSED(2, 64, 128), .compressed.ratio = 128}, .rope = {.pairs = 8, .scale = 1}},
    {{COMPRESSED(4, 32, 5)}, .rope = {.pairs = 4, .scale = 1}, .groups = 2},
    {{LATENT(2, 32, 8), .indexer = {.top_k = 33, .heads = 4, .head_size = 32}},
     .rope = {.pairs = 4, .scale = 1},
     .unrotated = 8,
     .value_size = 8,
     .ties = true},
    /* The sizes of published models. */
    {{LATENT(20, 512, 64)}, .rope = {.pairs = 32, .scale = 1}, .unrotated = 192, .value_size = 256},
    {{LATENT(128, 512, 64), .indexer = {.top_k = 512, .heads = 64, .head_size = 128}},
     .rope = {.pairs = 32, .scale = 1},
     .unrotated = 128,
     .value_size = 128},
    {{LATENT(72, 512, 64)}, .rope = {.pairs = 32, .scale = 1}, .unrotated = 128, .value_size = 128},
    {{.heads = 24,
      .kv_heads = 2,
      .head_size = 256,
      .gated = true,
      .indexer = {512, 4, 256, .rope_halves = true, .pool = 4}},
     .rope = {.pairs = 32, .halves = true, .scale = 1}},
    {{COMPRESSED(64, 512, 128), .compressed.ratio = 4, .compressed.overlaps = true,
      .indexer = {512, 64, 128, .pool = 4}},
     .rope = {.pairs = 32, .scale = 1},
     .groups = 8},
};

static int input_width(const mqa_case *c, const attention_op *spec) {
    const indexer_spec *indexer = &spec->indexer;
    int indexed = indexer->heads * indexer->head_size;
    if (spec->latent.rank)
        return spec->heads * (c->unrotated + 2 * c->rope.pairs) + spec->head_size + indexed +
               indexer->head_size + indexer->heads;
    if (spec->compressed.enabled)
        return (spec->heads + 1) * spec->head_size + indexed +
               compressor_width(&spec->compressed, spec->head_size + indexer->head_size) + indexer->heads;
    return (spec->heads * (1 + spec->gated) + 2 * spec->kv_heads) * spec->head_size + indexed +
           indexer->head_size;
}

static compressor random_compressor(op_builder *p, const compressed_spec *spec, int size) {
    const float *bias = random_vector(p, spec->ratio * compressor_width(spec, size) / 2 + 1, 1);
    return (compressor){bias, random_norm(p, size + 1, false)};
}

static void add_weights(op_builder *p, const mqa_case *c, attention_op *spec) {
    int rank = spec->latent.rank, indexed = spec->indexer.head_size;
    spec->scale = 1 / sqrtf((float)spec->head_size);
    spec->key_norm = random_norm(p, rank ? rank : spec->head_size, false);
    spec->query_norm = rank ? (norm){0} : random_norm(p, spec->head_size, false);
    if (rank) {
        spec->latent.key_up = random_experts(p, TYPE_F16, c->unrotated, rank, spec->heads);
        spec->latent.value_up = random_experts(p, TYPE_Q8_0, rank, c->value_size, spec->heads);
    }
    if (spec->compressed.enabled) {
        spec->sinks = random_vector(p, spec->heads, 3);
        spec->compressed.keys = random_compressor(p, &spec->compressed, spec->head_size);
        spec->compressed.indexer_keys = random_compressor(p, &spec->compressed, indexed);
    } else if (indexed) {
        spec->indexer.key_norm = random_norm(p, indexed, rank);
        spec->indexer.query_norm = rank ? (norm){0} : random_norm(p, indexed, false);
    }
}

enum {
    NARROW = 24,
};

/* Leaves NARROW values in SLOT_NORMED. */
static void add_mqa(op_builder *p, const mqa_case *c, attention_op spec, int width) {
    int mixed = spec.heads * (spec.latent.rank ? c->value_size : spec.head_size);
    add_weights(p, c, &spec);
    add_op(p, OP_ATTENTION, SLOT_QKV, width, SLOT_MIXED, mixed)->attention = spec;
    if (!c->groups) {
        add_linear(p, TYPE_F16, SLOT_MIXED, mixed, SLOT_NORMED, NARROW);
    } else {
        linear each = {random_experts(p, TYPE_F16, mixed / c->groups, NARROW / c->groups, c->groups), NULL};
        add_op(p, OP_MATMUL, SLOT_MIXED, mixed, SLOT_NORMED, NARROW)->matmul =
            (matmul_op){.parts = {each}, 1, .groups = c->groups};
    }
}

/* The op's input comes from a norm, which both backends make alike, so that they seldom select differently.
 */
static void build_mqa(op_builder *p, const void *how) {
    const mqa_case *c = how;
    attention_op spec = c->spec;
    int width = p->prog.width = input_width(c, &spec);
    norm entering = random_norm(p, width, false);
    if (c->ties)
        memset((float *)entering.weight + width - spec.indexer.heads, 0, spec.indexer.heads * sizeof(float));
    add_op(p, OP_NORM, SLOT_RESIDUAL, width, SLOT_QKV, width)->norm = entering;
    spec.rope = make_rope(p, c->rope);
    add_mqa(p, c, spec, width);
    if (c->shares) {
        spec.indexer = (indexer_spec){.top_k = spec.indexer.top_k};
        add_op(p, OP_NORM, SLOT_RESIDUAL, width, SLOT_BRANCH, width)->norm = entering;
        add_linear(p, TYPE_F16, SLOT_BRANCH, width, SLOT_QKV, input_width(c, &spec));
        add_linear(p, TYPE_F16, SLOT_NORMED, NARROW, SLOT_RESIDUAL, width);
        add_mqa(p, c, spec, input_width(c, &spec));
    }
    add_linear(p, TYPE_F16, SLOT_NORMED, NARROW, SLOT_RESIDUAL, width);
    if (c->has_head)
        add_head(p, TYPE_F16, 32);
}

static const backend_options modes[] = {
    {.cache = CACHE_F16}, {.cache = CACHE_Q8_0}, {.cache = CACHE_Q4_0}, {.exact = true}};

enum {
    CACHE_TYPES = 3, /* the first modes */
    SMALL_CASES = 7,
};

static void compare_cases(size_t first, size_t end) {
    for (const mqa_case *c = cases + first; c < cases + end; c++) {
        for (size_t mode = 0; mode < COUNT_OF(modes); mode++) {
            if (first && mode && mode != 1 + (size_t)(c - cases) % 3)
                continue; /* the large cases are slow on the CPU, so they take turns */
            pair *both = start_pair(modes[mode], build_mqa, c);
            snprintf(both->name, sizeof both->name, "case %td, mode %zu", c - cases, mode);
            /* Of 1,283 rows. Rounding the indexer's queries decides near ties. */
            both->excused = c->spec.indexer.top_k && !c->ties ? 60 : 0;
            compare_ragged_batches(both);
        }
    }
    assert_int_equal(mismatches, 0);
}

static void awkward_sizes_match(void **state) {
    (void)state;
    need_gpu();
    compare_cases(0, SMALL_CASES);
}

static void published_sizes_match(void **state) {
    (void)state;
    need_gpu();
    compare_cases(SMALL_CASES, COUNT_OF(cases));
}

static void check_each_case(void check(cache_type, program_builder *, const void *), size_t count) {
    for (size_t i = 0; i < count; i++) {
        mqa_case c = cases[i];
        c.has_head = true;
        for (size_t mode = 0; mode < (i < SMALL_CASES ? CACHE_TYPES : 1); mode++)
            check(modes[mode].cache, build_mqa, &c);
    }
    assert_int_equal(mismatches, 0);
}

static void exact_bits_depend_on_the_sequence_alone(void **state) {
    (void)state;
    need_gpu();
    check_each_case(check_same_bits, COUNT_OF(cases));
}

static void saved_pages_and_states_hold_only_their_own_tokens(void **state) {
    (void)state;
    need_gpu();
    check_each_case(check_saved_bytes, SMALL_CASES);
}

static void compressed_attention_goes_on_from_an_earlier_position(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_pair((backend_options){0}, build_mqa, &cases[4]);
    strcpy(both->name, "rewound");
    static const int counts[] = {385, 65, 200, 64, 1};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        both->gpu.lengths[0] = both->cpu.lengths[0] -= i ? RING_REWIND : 0;
        compare_batch(both, (int[SEQUENCES]){counts[i]}, 1);
    }
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

/* Far enough for every loop of the indexer and the merge to go round. */
static void long_sequences_match(void **state) {
    (void)state;
    need_gpu();
    enum {
        ROWS = 1000,
        LENGTH = 18003
    };
    static const mqa_case deep[] = {
        {{LATENT(2, 32, 8), .indexer = {.top_k = 40, .heads = 4, .head_size = 32}},
         .rope = {.pairs = 4, .scale = 1},
         .unrotated = 8,
         .value_size = 8},
        {{LATENT(2, 32, 8)}, .rope = {.pairs = 4, .scale = 1}, .unrotated = 8, .value_size = 8}};
    static int32_t pages[CEIL_DIV(LENGTH, PAGE_TOKENS)];
    for (size_t i = 0; i < COUNT_OF(pages); i++)
        pages[i] = (int32_t)(COUNT_OF(pages) - 1 - i);
    for (size_t i = 0; i < COUNT_OF(deep); i++) {
        static op_builder on_gpu, on_cpu;
        on_gpu = (op_builder){.seed = 7}, on_cpu = (op_builder){.seed = 7, .decoded = true};
        build_mqa(&on_gpu, &deep[i]);
        build_mqa(&on_cpu, &deep[i]);
        backend_options options = {.context = LENGTH, .cache_tokens = LENGTH, .max_rows = ROWS};
        error err;
        runner *r = &(runner){.on = gpu_start(&cuda, &on_gpu.prog, &options, &(gpu_plan){0}, &err)};
        assert_ok(r->on, &err);
        runner *reference = &(runner){.on = cpu_backend_create(&on_cpu.prog, &options, &err)};
        assert_ok(reference->on, &err);
        pair *both = &(pair){.name = "long sequence", .tolerance = TOLERANCE};
        for (int position = 0, rows; position < LENGTH; position += rows) {
            rows = LENGTH - position < ROWS ? 1 : ROWS;
            batch work = {&(segment){rows, position, pages, 0, 0}, 1, rows,
                          .residual = random_vector(&on_gpu, rows * on_gpu.prog.width, 0.01f)};
            both->excused = deep[i].spec.indexer.top_k ? rows / 20 : 0;
            const float *got = run_batch(r, &work).residual;
            compare(both, got, run_batch(reference, &work).residual, rows, on_gpu.prog.width);
        }
        stop(r), stop(reference);
        arena_free(&on_gpu.mem), arena_free(&on_cpu.mem);
    }
    assert_int_equal(mismatches, 0);
}

/* The sum of the squares of each input of each matrix of the tensors with several. */
typedef struct seen_squares {
    const tensor *weights[2];
    float sums[2][8 * 128];
} seen_squares;

static void see_nothing(void *context, const tensor *weight, const float *input, int rows) {
    (void)context, (void)weight, (void)input, (void)rows;
}

static void add_squares(void *context, const tensor *weight, int matrix, const float *input) {
    seen_squares *seen = context;
    int which = seen->weights[0] && seen->weights[0] != weight;
    seen->weights[which] = weight;
    for (size_t k = 0; k < weight->dims[0]; k++)
        seen->sums[which][matrix * weight->dims[0] + k] += input[k] * input[k];
}

static void taps_see_each_matrix_of_a_head_or_group(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < 2 * COUNT_OF(modes); i++) {
        pair *both = start_pair(modes[i / 2], build_mqa, &cases[i % 2 ? 5 : 0]);
        snprintf(both->name, sizeof both->name, "tap %zu", i);
        seen_squares seen[2] = {0};
        for (int side = 0; side < 2; side++) {
            runner *r = side ? &both->cpu : &both->gpu;
            batch *work = next_batch(r, (int[SEQUENCES]){150, 1, 9}, 1);
            work->tap = &(tap){see_nothing, &seen[side], add_squares};
            run_batch(r, work);
        }
        compare(both, seen[0].sums[0], seen[1].sums[0], i % 2 ? 1 : 2, COUNT_OF(seen->sums[0]));
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

/* A later row's latent that f16 cannot hold must not reach the earlier rows of its block. */
static void an_overflow_stays_in_its_own_and_later_rows(void **state) {
    (void)state;
    need_gpu();
    enum {
        ROWS = 9,
        DAMAGED = 5
    };
    static runner r;
    for (size_t mode = 0; mode < CACHE_TYPES; mode++) {
        start(&r, true, modes[mode], build_mqa, &cases[0]);
        int width = r.built.prog.width;
        batch *work = next_batch(&r, (int[SEQUENCES]){ROWS}, 1);
        r.residual[DAMAGED * width] = NAN;
        const float *got = run_batch(&r, work).residual;
        for (int row = 0; row < ROWS; row++)
            assert_int_equal(isnan(got[row * width + 1]) != 0, row >= DAMAGED);
        stop(&r);
    }
}

static void what_the_kernels_cannot_do_is_refused(void **state) {
    (void)state;
    need_gpu();
    static op_builder p;
    build_mqa(
        &p,
        &(mqa_case){{LATENT(2, 544, 16)}, .rope = {.pairs = 8, .scale = 1}, .unrotated = 8, .value_size = 8});
    gpu_needs needs;
    error err;
    assert_fails(cuda.module->measure(&p.prog, &(backend_options){.context = 64}, NULL, &needs, &err), &err,
                 "not 544");
    arena_free(&p.mem);
}

static void a_position_takes_one_latent_key(void **state) {
    (void)state;
    need_gpu();
    static runner r;
    start(&r, true, (backend_options){0}, build_mqa, &cases[SMALL_CASES]);
    assert_int_equal(r.on->page_bytes, PAGE_TOKENS * 576 * 2);
    stop(&r);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(awkward_sizes_match),
        cmocka_unit_test(published_sizes_match),
        cmocka_unit_test(exact_bits_depend_on_the_sequence_alone),
        cmocka_unit_test(saved_pages_and_states_hold_only_their_own_tokens),
        cmocka_unit_test(compressed_attention_goes_on_from_an_earlier_position),
        cmocka_unit_test(long_sequences_match),
        cmocka_unit_test(taps_see_each_matrix_of_a_head_or_group),
        cmocka_unit_test(an_overflow_stays_in_its_own_and_later_rows),
        cmocka_unit_test(what_the_kernels_cannot_do_is_refused),
        cmocka_unit_test(a_position_takes_one_latent_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
