/* The CUDA backend against the CPU's, which gets the same weights as f32. Without a GPU every test is
 * skipped. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/draw.h"
#include "op_builder.h"
#include "quant/quant.h"
#include "support.h"

enum {
    SEQUENCES = 4,
    SEQUENCE_PAGES = 20,
    CONTEXT = SEQUENCE_PAGES * PAGE_TOKENS,
    PAGES = SEQUENCES * SEQUENCE_PAGES,
    MAX_ROWS = 400,
    VOCABULARY = 5003,
};

/* Relative errors. f16 weights and inputs give about 5e-4; a q8_0 cache may round the other way. */
#define TOLERANCE 3e-3
#define Q8_TOLERANCE 1.5e-2

static const cuda_module *cuda;
static int mismatches;

/* A backend, and the sequences that it has seen. Each row's input follows from its sequence and position. */
typedef struct runner {
    op_builder built;
    backend *on;
    int lengths[SEQUENCES];
    int32_t pages[SEQUENCES][SEQUENCE_PAGES];
    segment segments[SEQUENCES];
    int32_t tokens[MAX_ROWS], outputs[MAX_ROWS];
    float *stream;
    batch work;
} runner;

typedef struct pair {
    runner gpu, cpu;
    char name[96];
    double tolerance;
    int excused; /* rows that may still differ */
} pair;

typedef void program_builder(op_builder *p, const void *how);

static void need_gpu(void) {
    if (!cuda)
        skip();
    mismatches = 0;
}

static void start(runner *r, bool on_gpu, backend_options options, program_builder *build, const void *how) {
    *r = (runner){.built = {.seed = 7, .decoded = !on_gpu}};
    build(&r->built, how);
    options.context = CONTEXT;
    options.cache_tokens = (int64_t)PAGES * PAGE_TOKENS;
    options.max_rows = options.max_outputs = MAX_ROWS;
    error err;
    const program *prog = &r->built.prog;
    r->on = on_gpu ? cuda->create(prog, &options, NULL, &err) : cpu_backend_create(prog, &options, &err);
    assert_ok(r->on, &err);
    r->stream = ARENA_NEW(&r->built.mem, float, (size_t)MAX_ROWS * r->built.prog.width);
    /* Pages are scattered, and start full of NaN. */
    void *poison = arena_alloc(&r->built.mem, r->on->page_bytes + 1, 1);
    require(r->stream && poison);
    memset(poison, 0xff, r->on->page_bytes);
    for (int i = 0; i < PAGES; i++) {
        r->pages[i / SEQUENCE_PAGES][i % SEQUENCE_PAGES] = i * 37 % PAGES;
        if (on_gpu && r->on->page_bytes)
            assert_ok(r->on->calls->write_page(r->on, i, poison, &err), &err);
    }
}

static void stop(runner *r) {
    backend_destroy(r->on);
    arena_free(&r->built.mem);
}

/* Makes the batch that continues each sequence by its count of rows, with every `stride`-th row an output. */
static batch *next_batch(runner *r, const int counts[SEQUENCES], int stride) {
    int width = r->built.prog.width;
    batch *work = &r->work;
    *work = (batch){.segments = r->segments, .tokens = r->tokens, .stream = r->stream, .outputs = r->outputs};
    for (int s = 0; s < SEQUENCES; s++) {
        if (counts[s])
            r->segments[work->segment_count++] = (segment){counts[s], r->lengths[s], r->pages[s], 0};
        for (int i = 0; i < counts[s]; i++, work->rows++) {
            uint64_t seed = mix64((uint64_t)s * CONTEXT + r->lengths[s]++);
            r->tokens[work->rows] = (int32_t)(seed % (uint64_t)MAX(r->built.prog.vocabulary, 1));
            for (int k = 0; k < width; k++)
                r->stream[work->rows * width + k] = 0.02f * random_unit(&seed) - 0.009f;
            if (r->built.prog.has_head && work->rows % stride == stride - 1)
                r->outputs[work->output_count++] = work->rows;
        }
    }
    return work;
}

static batch_result run(runner *r, const batch *work) {
    batch_result result;
    error err;
    assert_ok(r->on->calls->run(r->on, work, &result, &err), &err);
    return result;
}

static pair *start_pair(backend_options options, program_builder *build, const void *how) {
    static pair both;
    start(&both.gpu, true, options, build, how);
    start(&both.cpu, false, options, build, how);
    both.excused = 0;
    both.tolerance = options.cache == CACHE_Q8_0 ? Q8_TOLERANCE : TOLERANCE;
    return &both;
}

static void stop_pair(pair *both) {
    stop(&both->gpu);
    stop(&both->cpu);
}

/* Reports the first row that differs, and goes on: a GPU's time is short, so one run should show every fault.
 */
static void compare(pair *both, const float *got, const float *wanted, int rows, int width) {
    for (int row = 0; row < rows; row++) {
        double distance = 0, size = 0;
        for (int i = row * width; i < (row + 1) * width; i++) {
            distance += pow(got[i] - wanted[i], 2);
            size += pow(wanted[i], 2);
        }
        if (sqrt(distance / size) <= both->tolerance || both->excused-- > 0)
            continue;
        print_error("%s: row %d of %d is off by %.3g\n", both->name, row, rows, sqrt(distance / size));
        mismatches++;
        return;
    }
}

static void compare_batch(pair *both, const int counts[SEQUENCES], int stride) {
    const program *prog = &both->gpu.built.prog;
    const batch *work = next_batch(&both->gpu, counts, stride);
    batch_result got = run(&both->gpu, work),
                 wanted = run(&both->cpu, next_batch(&both->cpu, counts, stride));
    if (prog->has_head)
        compare(both, got.logits, wanted.logits, work->output_count, prog->vocabulary);
    else
        compare(both, got.stream, wanted.stream, work->rows, prog->width);
}

/* These reach each kernel size, its edges, and cuBLAS. */
static void compare_row_counts(pair *both) {
    static const int counts[] = {1, 2, 7, 9, 16, 17, 33, 64, 131};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        compare_batch(both, (int[SEQUENCES]){counts[i]}, 1);
    stop_pair(both);
}

static void build_embedding(op_builder *p, const void *type) {
    p->prog.width = 512;
    add_embedding(p, *(const tensor_type *)type, 99, *(const tensor_type *)type % 2 ? CONTEXT : 0);
}

/* Where the type allows, rows end inside a tile. */
static void build_matmul(op_builder *p, const void *how) {
    tensor_type type = *(const tensor_type *)how;
    p->prog.width = ROUND_UP(536, type_layout_of(type)->block_values);
    add_matmul(p, (tensor_type[]){type, TYPE_F16, type});
}

static void every_type_embeds_and_multiplies(void **state) {
    (void)state;
    need_gpu();
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!type_layout_of(type) || !quant_can_decode(type))
            continue;
        pair *both = start_pair((backend_options){0}, build_embedding, &type);
        snprintf(both->name, sizeof both->name, "%s embedding", type_name(type));
        both->tolerance = 1e-6;
        compare_batch(both, (int[SEQUENCES]){70, 1, 30}, 1);
        stop_pair(both);
        both = start_pair((backend_options){0}, build_matmul, &type);
        snprintf(both->name, sizeof both->name, "%s matmul", type_name(type));
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

typedef struct ffn_case {
    int width, hidden;
    tensor_type types[3];
    activation function;
    bool biased;
} ffn_case;

static void build_ffn(op_builder *p, const void *how) {
    const ffn_case *c = how;
    p->prog.width = c->width;
    add_ffn(p, c->types, c->hidden, c->function, c->biased);
}

static void feed_forward_blocks_match(void **state) {
    (void)state;
    need_gpu();
    static const ffn_case cases[] = {
        {2304, 11008, {TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K}, ACTIVATION_SILU, false},
        {512, 1056, {TYPE_Q2_K, TYPE_Q8_0, TYPE_Q5_0}, ACTIVATION_GELU_TANH, true},
        {72, 19976, {TYPE_LIMIT, TYPE_F32, TYPE_BF16}, ACTIVATION_GELU_TANH, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){0}, build_ffn, &cases[i]);
        snprintf(both->name, sizeof both->name, "feed-forward case %zu", i);
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

typedef struct experts_case {
    int width, hidden, experts;
    tensor_type types[3];
    experts_op spec;
} experts_case;

static const experts_case experts_cases[] = {
    {256, 96, 70, {TYPE_Q4_K, TYPE_Q6_K, TYPE_Q8_0}, {.used = 8, .among_used = true}},
    {2304, 2560, 3, {TYPE_Q4_K, TYPE_Q4_K, TYPE_Q5_K}, {.used = 2, .among_used = true}},
    {72, 21, 12, {TYPE_F16, TYPE_F16, TYPE_F16}, {.used = 3, .function = ACTIVATION_GELU_TANH}},
};

static void build_experts(op_builder *p, const void *how) {
    const experts_case *c = how;
    p->prog.width = c->width;
    add_experts(p, c->spec, c->types, c->experts, c->hidden);
}

static void experts_match(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(experts_cases); i++) {
        pair *both = start_pair((backend_options){0}, build_experts, &experts_cases[i]);
        snprintf(both->name, sizeof both->name, "experts case %zu", i);
        both->excused =
            experts_cases[i].experts / 20; /* of 280: rounding decides a near tie between experts */
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

typedef struct attention_case {
    attention_op heads;
    rope turn;
} attention_case;

static const attention_case attention_cases[] = {
    {{.heads = 8, .kv_heads = 2, .head_size = 128}, {.pairs = 64, .scale = 1}},
    {{.heads = 9, .kv_heads = 3, .head_size = 64, .query_norm.epsilon = 1},
     {.pairs = 32, .halves = true, .scale = 1.1f}},
    {{.heads = 3, .kv_heads = 3, .head_size = 32, .window = 5}, {0}},
    {{.heads = 19, .kv_heads = 1, .head_size = 96, .window = 150}, {.pairs = 20, .halves = true, .scale = 1}},
    {{.heads = 4, .kv_heads = 2, .head_size = 256, .query_norm.epsilon = 1}, {.pairs = 128, .scale = 1}},
};

/* Prompts, single rows, short runs and all of them mixed, across the edges of pages. */
static const int ragged_batches[][SEQUENCES] = {
    {1},          {1, 1, 1, 1}, {62, 3, 0, 17}, {1},          {1, 1}, {300, 1, 63, 16}, {1, 1, 1},
    {0, 0, 0, 5}, {399},        {380, 2, 1},    {1, 1, 1, 1}, {1},    {3, 0, 16},       {0, 1},
};

static void build_attention(op_builder *p, const void *how) {
    p->prog.width = 136;
    add_attention(p, ((const attention_case *)how)->heads, ((const attention_case *)how)->turn);
}

static void attention_matches(void **state) {
    (void)state;
    need_gpu();
    static const backend_options modes[] = {{.cache = CACHE_F16}, {.cache = CACHE_Q8_0}, {.exact = true}};
    for (size_t i = 0; i < COUNT_OF(attention_cases) * COUNT_OF(modes); i++) {
        size_t which = i / COUNT_OF(modes), mode = i % COUNT_OF(modes);
        pair *both = start_pair(modes[mode], build_attention, &attention_cases[which]);
        for (size_t b = 0; b < COUNT_OF(ragged_batches); b++) {
            snprintf(both->name, sizeof both->name, "attention case %zu, mode %zu, batch %zu", which, mode,
                     b);
            compare_batch(both, ragged_batches[b], 1);
        }
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

/* `how` is NULL, or experts to add. */
static void build_model(op_builder *p, const void *how) {
    p->prog.width = 256;
    add_embedding(p, TYPE_Q6_K, VOCABULARY, 0);
    for (int layer = 0; layer < 2; layer++) {
        add_attention(p, attention_cases[1].heads, attention_cases[1].turn);
        add_ffn(p, (tensor_type[]){TYPE_Q6_K, TYPE_Q8_0, TYPE_Q3_K}, 2560, ACTIVATION_SILU, false);
    }
    if (how)
        build_experts(p, how);
    add_head(p, TYPE_Q6_K, VOCABULARY);
}

static void a_model_gives_the_logits_of_the_rows_asked_for(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_pair((backend_options){0}, build_model, NULL);
    both->tolerance = 3 * TOLERANCE;
    for (size_t b = 0; b < COUNT_OF(ragged_batches); b++) {
        snprintf(both->name, sizeof both->name, "model, batch %zu", b);
        compare_batch(both, ragged_batches[b], 1 + (int)b % 3);
    }
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

typedef struct recording {
    float values[1 << 16];
    int count;
    uint64_t experts; /* a hash */
} recording;

static void record(void *context, const tensor *weight, const float *input, int rows) {
    recording *seen = context;
    int count = rows * (int)weight->dims[0];
    require(seen->count + count <= (int)COUNT_OF(seen->values));
    memcpy(seen->values + seen->count, input, (size_t)count * sizeof *input);
    seen->count += count;
}

static void record_expert(void *context, const tensor *weight, int expert, const float *input) {
    recording *seen = context;
    record(context, weight, input, 1);
    seen->experts = fnv1a(seen->experts, &expert, sizeof expert);
}

static void taps_and_hidden_states_match(void **state) {
    (void)state;
    need_gpu();
    static recording seen[2];
    pair *both = start_pair((backend_options){0}, build_model, experts_cases);
    both->tolerance = 3 * TOLERANCE;
    strcpy(both->name, "tap and hidden states");
    const float *hidden[2];
    for (int i = 0; i < 2; i++) {
        runner *r = i ? &both->cpu : &both->gpu;
        batch *work = next_batch(r, (int[SEQUENCES]){2}, 1);
        work->tap = &(tap){.see = record, .context = &seen[i], .see_expert = record_expert};
        work->wants_hidden = true;
        hidden[i] = run(r, work).hidden;
    }
    assert_int_equal(seen[0].count, seen[1].count);
    assert_int_equal(seen[0].experts, seen[1].experts);
    compare(both, seen[0].values, seen[1].values, 1, seen[0].count);
    compare(both, hidden[0], hidden[1], 2, both->gpu.built.prog.width);
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

/* Moves sequence 0's first page through the host, and its second on the device, to sequence 3's. */
static void move_pages(runner *r) {
    error err;
    void *bytes = arena_alloc(&r->built.mem, r->on->page_bytes, 1);
    require(bytes);
    assert_ok(r->on->calls->read_page(r->on, r->pages[0][0], bytes, &err), &err);
    assert_ok(r->on->calls->write_page(r->on, r->pages[3][0], bytes, &err), &err);
    assert_ok(r->on->calls->copy_page(r->on, r->pages[3][1], r->pages[0][1], &err), &err);
    memcpy(r->pages[0], r->pages[3], 2 * sizeof(int32_t));
}

static void exact_bits_depend_on_the_sequence_alone(void **state) {
    (void)state;
    need_gpu();
    static const int batches[][SEQUENCES] = {{1},   {1, 1}, {1, 1, 1}, {7, 5}, {60, 40, 9}, {1},  {20},
                                             {200}, {1},    {1, 1},    {2},    {1, 70},     {104}};
    static runner whole, pieces;
    for (cache_type cache = CACHE_F16; cache <= CACHE_Q8_0; cache++) {
        start(&whole, true, (backend_options){.exact = true, .cache = cache}, build_model, experts_cases);
        start(&pieces, true, (backend_options){.exact = true, .cache = cache}, build_model, experts_cases);
        assert_true(whole.on->same_bits);
        const float *wanted = run(&whole, next_batch(&whole, (int[SEQUENCES]){MAX_ROWS}, 1)).logits;
        for (size_t b = 0; b < COUNT_OF(batches); b++) {
            size_t count = (size_t)batches[b][0] * VOCABULARY;
            if (b == 6)
                move_pages(&pieces);
            if (memcmp(run(&pieces, next_batch(&pieces, batches[b], 1)).logits, wanted,
                       count * sizeof *wanted) != 0)
                fail_msg("batch %zu gave other bits", b);
            wanted += count;
        }
        stop(&whole);
        stop(&pieces);
    }
}

static void draws_follow_the_definition(void **state) {
    (void)state;
    need_gpu();
    static runner r;
    static draw draws[MAX_ROWS];
    static int32_t wanted[MAX_ROWS];
    static float scratch[VOCABULARY];
    start(&r, true, (backend_options){.exact = true}, build_model, NULL);
    batch *work = next_batch(&r, (int[SEQUENCES]){MAX_ROWS}, 1);
    const float *logits = run(&r, work).logits;
    for (int i = 0; i < MAX_ROWS; i++) {
        draws[i] = (draw){
            .temperature = (float[]){0, 0.05f, 0.7f, 1, 30}[i % 5],
            .top_k = (int[]){0, 0, 1, 3, 40, 900, VOCABULARY + 1}[i % 7],
            .top_p = (float[]){1, 0.9f, 0.3f}[i % 3],
            .min_p = i % 4 ? 0 : 0.2f,
            .key = mix64((uint64_t)i),
        };
        wanted[i] = draw_token(&draws[i], logits + (size_t)i * VOCABULARY, VOCABULARY, scratch);
    }
    work->draws = draws;
    assert_memory_equal(run(&r, work).drawn, wanted, sizeof wanted);
    stop(&r);
}

static void what_the_kernels_cannot_do_is_refused(void **state) {
    (void)state;
    need_gpu();
    op_builder p = {.prog.width = 64};
    add_attention(&p, (attention_op){.heads = 1, .kv_heads = 1, .head_size = 512}, (rope){0});
    size_t bytes;
    error err;
    assert_fails(cuda->measure(&p.prog, &(backend_options){.context = 64}, &bytes, &err), &err, "not 512");
    assert_fails(cuda->create(&p.prog, &(backend_options){.context = 64, .cache = CACHE_F32}, NULL, &err),
                 &err, "f32");
    arena_free(&p.mem);
}

int main(void) {
    gpu_report card;
    error err;
    cuda = cuda_module_load(&err);
    if (!cuda || !cuda->inspect(&card, &err)) {
        printf("The GPU tests are skipped: %s\n", err.message);
        cuda = NULL;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_embeds_and_multiplies),
        cmocka_unit_test(feed_forward_blocks_match),
        cmocka_unit_test(experts_match),
        cmocka_unit_test(attention_matches),
        cmocka_unit_test(a_model_gives_the_logits_of_the_rows_asked_for),
        cmocka_unit_test(taps_and_hidden_states_match),
        cmocka_unit_test(exact_bits_depend_on_the_sequence_alone),
        cmocka_unit_test(draws_follow_the_definition),
        cmocka_unit_test(what_the_kernels_cannot_do_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
