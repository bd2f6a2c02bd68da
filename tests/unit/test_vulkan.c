/* Each op of the Vulkan backend against the CPU's, at sizes that Mesa's software device runs in moments. On a
 * GPU, INGOT_TEST_DEVICE=vulkan also gives it the larger test_cuda programs. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/sample.h"
#include "base/half.h"
#include "gpu_pair.h"
#include "quant/quant.h"
#include "random_model.h"
#include "support.h"

enum {
    WIDTH = 72,
    TOKENS = 1301,
};

#define INT8_TOLERANCE 0.04 /* the CPU rounds its inputs to 8 bits */

static const tensor_type halves[] = {TYPE_F16, TYPE_F16, TYPE_F16};

static bool is_weight_type(tensor_type type) {
    return type_layout_of(type) && quant_can_decode(type);
}

static float *random_values(op_builder *p, int count, float size) {
    return random_floats(&p->mem, &p->seed, (size_t)count, size);
}

static op *last_op(op_builder *p, int back) {
    return &p->ops[p->prog.op_count - 1 - back];
}

/* Reaches the shaders for one row, for a few, and for panels of two sizes. */
static void compare_products(pair *both) {
    static const int counts[] = {1, 7, 9, 70};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        compare_batch(both, (int[SEQUENCES]){counts[i]}, 1);
    stop_pair(both);
}

/* Prompts, single rows and both together, across the edges of tiles and pages, and far enough to wrap a ring.
 */
static void compare_sequences(pair *both) {
    static const int batches[][SEQUENCES] = {{1},      {62, 3, 0, 9}, {1, 1, 1}, {1, 1, 1},
                                             {270, 1}, {2, 0, 1},     {1}};
    size_t length = strlen(both->name);
    for (size_t b = 0; b < COUNT_OF(batches); b++) {
        snprintf(both->name + length, sizeof both->name - length, ", batch %zu", b);
        compare_batch(both, batches[b], 1 + (int)b % 3);
    }
    stop_pair(both);
}

/* Where the type allows, rows end inside a group. */
static void build_matmul(op_builder *p, const void *how) {
    tensor_type type = *(const tensor_type *)how;
    p->prog.width = ROUND_UP(268, type_layout_of(type)->block_values);
    p->scaled = type % 2;
    add_embedding(p, type, 9, type % 2 ? 0 : CONTEXT);
    add_matmul(p, (tensor_type[]){type, type, type});
}

/* Naming the device spares a GPU the compiling of each type's shaders for every size of batch. */
static void every_type_embeds_and_multiplies(void **state) {
    (void)state;
    need_gpu();
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!is_weight_type(type))
            continue;
        pair *both = start_pair((backend_options){.device = DEVICE_VULKAN}, build_matmul, &type);
        strcpy(both->name, type_name(type));
        compare_batch(both, (int[SEQUENCES]){1}, 1);
        compare_batch(both, (int[SEQUENCES]){9}, 1);
        stop_pair(both);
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

static void panels_of_feed_forward_blocks_match(void **state) {
    (void)state;
    need_gpu();
    static const ffn_case cases[] = {
        {WIDTH, 1131, {TYPE_F16, TYPE_F16, TYPE_F16}, ACTIVATION_SILU, false},
        {256, 75, {TYPE_Q4_K, TYPE_F16, TYPE_F16}, ACTIVATION_GELU_TANH, true},
        {4100, 21, {TYPE_LIMIT, TYPE_F16, TYPE_F16}, ACTIVATION_GELU_ERF, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){0}, build_ffn, &cases[i]);
        snprintf(both->name, sizeof both->name, "feed-forward case %zu", i);
        compare_products(both);
    }
    assert_int_equal(mismatches, 0);
}

typedef struct experts_case {
    experts_op spec;
    int experts;
    bool biased, shared;
} experts_case;

static void build_experts(op_builder *p, const void *how) {
    const experts_case *c = how;
    const int hidden = 21;
    p->prog.width = WIDTH;
    p->scaled = c->shared;
    add_experts(p, c->spec, halves, c->experts, hidden);
    experts_op *e = &last_op(p, 0)->experts;
    if (e->routing.sigmoid) {
        e->routing.selection_bias = random_values(p, c->experts, 0.1f);
        e->scales = random_values(p, c->experts, 2);
    }
    if (c->biased) {
        e->router_bias = random_values(p, c->experts, 1);
        e->gate_bias = random_values(p, c->experts * hidden, 9);
        e->up_bias = random_values(p, c->experts * hidden, 9);
        e->down_bias = random_values(p, c->experts * WIDTH, 1);
    }
    if (c->shared)
        add_shared_expert(p, TYPE_F16, 40);
}

static void panels_of_experts_match(void **state) {
    (void)state;
    need_gpu();
    static const experts_case cases[] = {
        {{.used = 2, .among_used = true}, 3, false, true},
        {{.used = 3, .function = ACTIVATION_GELU_TANH}, 300, false, false},
        {{.used = 4, .among_used = true, .function = ACTIVATION_CLAMPED_SWIGLU}, 7, true, false},
        {{.used = 3, .among_used = true, .routing = {true, .groups = 4, .groups_used = 2}}, 12, false, false},
        {{.used = 2, .routing = {.groups = 3, .groups_used = 1}}, 12, false, false},
        {{.used = 1, .routing.sigmoid = true}, 5, false, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){0}, build_experts, &cases[i]);
        snprintf(both->name, sizeof both->name, "experts case %zu", i);
        both->excused = 1; /* of 87: rounding decides a near tie between experts */
        compare_products(both);
    }
    assert_int_equal(mismatches, 0);
}

typedef struct attention_case {
    attention_op heads;
    rope_spec rope;
    cache_type cache;
    bool bidirectional, has_sinks;
} attention_case;

static void build_attention(op_builder *p, const void *how) {
    const attention_case *c = how;
    p->prog.width = WIDTH;
    p->prog.bidirectional = c->bidirectional;
    add_attention(p, c->heads, c->rope);
    attention_op *a = &last_op(p, 1)->attention;
    a->sinks = c->has_sinks ? random_values(p, a->heads, 3) : NULL;
    a->relative_bias = a->bias_reach ? random_values(p, a->heads * (2 * a->bias_reach + 1), 2) : NULL;
    if (a->norms_span_heads) {
        a->query_norm.weight = random_values(p, a->heads * a->head_size, 2);
        a->key_norm.weight = random_values(p, a->kv_heads * a->head_size, 2);
    }
}

static void compare_attention(const attention_case *cases, size_t count) {
    for (const attention_case *c = cases; c < cases + count; c++) {
        pair *both = start_pair((backend_options){.cache = c->cache}, build_attention, c);
        snprintf(both->name, sizeof both->name, "attention case %td", c - cases);
        compare_sequences(both);
    }
    assert_int_equal(mismatches, 0);
}

static void tiles_of_attention_match(void **state) {
    (void)state;
    need_gpu();
    static const attention_case cases[] = {
        {{.heads = 2, .kv_heads = 2, .head_size = 32, .window = 5}, .has_sinks = true},
        {{.heads = 3, .kv_heads = 1, .head_size = 64, .growth = 0.3f, .growth_step = 50},
         .rope = {.pairs = 32, .scale = 1}},
        {{.heads = 2, .kv_heads = 2, .head_size = 18, .window = 40, .bias_reach = 9}, .bidirectional = true},
    };
    compare_attention(cases, COUNT_OF(cases));
}

/* Ranges cross tiles and pages, outreach the window, and start before their segments. Short segments, and all
 * under `exact`, attend a row at a time. */
static void tiles_and_lone_rows_in_a_range_see_each_other(void **state) {
    (void)state;
    need_gpu();
    static const ranged_batch batches[] = {
        {{150, 7, 20}, {{30, 140, 0}, {2, 6, 0}, {0, 20, 1}}},
        {{12, 5, 1}, {{145, 160, 1}, {8, 12, 1}}},
        {{1, 1, 1}, {{155, 163, 0}}},
    };
    static const attention_case cases[] = {
        {.heads = {.heads = 2, .kv_heads = 1, .head_size = 32}},
        {.heads = {.heads = 2, .kv_heads = 1, .head_size = 32, .window = 20}},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){.exact = i % 2}, build_attention, &cases[i / 2]);
        for (size_t b = 0; b < COUNT_OF(batches); b++) {
            snprintf(both->name, sizeof both->name, "ranges in run %zu, batch %zu", i, b);
            compare_ranged_batch(both, &batches[b], WIDTH);
        }
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

static void other_heads_and_caches_match(void **state) {
    (void)state;
    need_gpu();
    static const attention_case cases[] = {
        {{.heads = 11, .kv_heads = 1, .head_size = 24, .window = 100, .query_norm.epsilon = 1},
         .rope = {.pairs = 10, .halves = true, .scale = 1.1f, .short_context = 100}},
        {{.heads = 4, .kv_heads = 2, .head_size = 40, .query_norm.epsilon = 1, .norms_span_heads = true},
         .cache = CACHE_Q8_0},
        {{.heads = 2, .kv_heads = 1, .head_size = 96}, {.pairs = 48, .scale = 1}, .cache = CACHE_Q4_0},
        {{.heads = 1, .kv_heads = 1, .head_size = 512}, .rope = {.pairs = 256, .halves = true, .scale = 1}},
    };
    compare_attention(cases, COUNT_OF(cases));
}

static const tensor *as_heads(const tensor *t, int heads) {
    tensor *stack = (tensor *)t;
    stack->dim_count = 3;
    stack->dims[1] /= (uint64_t)heads;
    stack->dims[2] = (uint64_t)heads;
    return stack;
}

/* The op's input and its result are as wide as those of plain attention with other heads. */
static void build_latent(op_builder *p, const void *how) {
    const int rank = *(const int *)how, heads = 2, rotated = 64, width = rank / 2 + 24;
    p->prog.width = WIDTH;
    add_attention(p, (attention_op){.heads = heads, .kv_heads = 1, .head_size = width},
                  (rope_spec){.pairs = rotated / 2, .scale = 1});
    attention_op *a = &last_op(p, 1)->attention;
    int absorbed = (4 * width - rank - rotated) / heads - rotated;
    a->head_size = rank + rotated;
    a->key_norm = (norm){random_values(p, rank, 2), .epsilon = 1e-5f};
    a->latent = (latent_spec){
        rank, as_heads(random_tensor(&p->mem, &p->seed, TYPE_F32, absorbed, rank * heads), heads),
        as_heads(random_tensor(&p->mem, &p->seed, TYPE_F32, rank, width * heads), heads)};
}

static void latent_attention_matches(void **state) {
    (void)state;
    need_gpu();
    static const int ranks[] = {512, 128};
    for (size_t i = 0; i < COUNT_OF(ranks); i++) {
        pair *both =
            start_pair((backend_options){.cache = i ? CACHE_Q4_0 : CACHE_F16}, build_latent, &ranks[i]);
        snprintf(both->name, sizeof both->name, "rank %d", ranks[i]);
        compare_sequences(both);
    }
    assert_int_equal(mismatches, 0);
}

/* `how` is NULL, or asks for the delta rule's other forms. */
static void build_hybrid(op_builder *p, const void *how) {
    program_recipe recipe = {TYPE_F16,      WIDTH,           40,           101,         .heads = 4,
                             .kv_heads = 2, .head_size = 24, .window = 20, .experts = 5};
    p->prog = *random_hybrid(&p->mem, &p->seed, &recipe, true);
    for (op *o = p->prog.ops; how && o < p->prog.ops + p->prog.op_count; o++)
        if (o->kind == OP_DELTA)
            o->delta.grouped = o->delta.sigmoid_gate = true;
}

static void hybrids_match(void **state) {
    (void)state;
    need_gpu();
    for (int i = 0; i < 2; i++) {
        pair *both = start_pair((backend_options){0}, build_hybrid, i ? "grouped" : NULL);
        both->tolerance = 3 * TOLERANCE;
        both->excused = 2; /* near ties between experts */
        snprintf(both->name, sizeof both->name, "hybrid %d", i);
        compare_sequences(both);
    }
    assert_int_equal(mismatches, 0);
}

/* Moves sequence 0's first page and its state through the host, and its second page and then the state on the
 * device. */
static void move_sequence(runner *r) {
    backend *on = r->on;
    void *bytes = arena_alloc(&r->built.mem, MAX(on->page_bytes, on->state_bytes), 1);
    require(bytes);
    assert_true(on->calls->read_page(on, r->pages[0][0], PAGE_TOKENS, bytes, NULL) &&
                on->calls->write_page(on, r->pages[3][0], bytes, NULL) &&
                on->calls->copy_page(on, r->pages[3][1], r->pages[0][1], NULL));
    memcpy(r->pages[0], r->pages[3], 2 * sizeof(int32_t));
    assert_true(on->calls->read_state(on, r->states[0], r->lengths[0], bytes, NULL) &&
                on->calls->write_state(on, r->states[3], bytes, NULL) &&
                on->calls->copy_state(on, r->states[2], r->states[3], NULL));
    r->states[0] = r->states[2];
}

static const offload_counts everything = {{99, 99, 99}};

static void exact_bits_outlast_batching_checkpoints_and_offloading(void **state) {
    (void)state;
    need_gpu();
    static const int batches[][SEQUENCES] = {{1}, {1, 1}, {66, 5}, {1}, {11}};
    static runner whole, pieces;
    start(&whole, true, (backend_options){.exact = true}, build_hybrid, NULL);
    offloading = (offload_setting){everything, 2, {1, 1, 1}};
    start(&pieces, true, (backend_options){.exact = true, .threads = 2}, build_hybrid, NULL);
    assert_string_equal(whole.on->profile, pieces.on->profile);
    const float *wanted = run_batch(&whole, next_batch(&whole, (int[SEQUENCES]){80}, 1)).logits;
    for (size_t b = 0; b < COUNT_OF(batches); b++) {
        size_t count = (size_t)batches[b][0] * whole.built.prog.vocabulary;
        if (b == 3)
            move_sequence(&pieces);
        assert_true(isfinite(*wanted));
        assert_memory_equal(run_batch(&pieces, next_batch(&pieces, batches[b], 1)).logits, wanted,
                            count * sizeof *wanted);
        wanted += count;
    }
    stop(&whole);
    stop(&pieces);
}

/* Only a program with a mixer has layers to offload. */
static void add_mixer(op_builder *p) {
    add_attention(p, (attention_op){.heads = 1, .kv_heads = 1, .head_size = 32}, (rope_spec){0});
}

static void build_streamed(op_builder *p, const void *how) {
    tensor_type type = *(const tensor_type *)how;
    p->prog.width = ROUND_UP(268, type_layout_of(type)->block_values);
    add_mixer(p);
    add_matmul(p, (tensor_type[]){type, type, type});
}

static void every_type_crosses_the_bus(void **state) {
    (void)state;
    need_gpu();
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!is_weight_type(type))
            continue;
        offloading = (offload_setting){everything, 0, {1, 1, 1e9}};
        /* Every third is read from where the file would be, and not from the CPU's packed bands. */
        pair *both =
            start_pair((backend_options){DEVICE_VULKAN, .threads = 1, .weight_memory = type % 3 ? 0 : 1},
                       build_streamed, &type);
        snprintf(both->name, sizeof both->name, "%s streamed", type_name(type));
        compare_batch(both, (int[SEQUENCES]){1}, 1);
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

static void build_mixture(op_builder *p, const void *how) {
    (void)how;
    p->prog.width = WIDTH;
    add_mixer(p);
    add_ffn(p, halves, 40, ACTIVATION_SILU, true);
    add_experts(p, (experts_op){.used = 2, .among_used = true}, halves, 9, 21);
}

static void matrices_match_wherever_they_run(void **state) {
    (void)state;
    need_gpu();
    /* These send everything to the CPU, divide it, and send everything over the bus. */
    static const offload_rates steering[] = {{1e3, 1e9, 1}, {2, 15, 1}, {1, 1, 1e9}};
    for (size_t i = 0; i < 2 * COUNT_OF(steering); i++) {
        offloading = (offload_setting){everything, i % 2 ? 4 : 0, steering[i / 2]};
        pair *both = start_pair((backend_options){.threads = 2}, build_mixture, NULL);
        snprintf(both->name, sizeof both->name, "offloading %zu", i);
        both->tolerance = INT8_TOLERANCE;
        both->excused = 1;
        compare_products(both);
    }
    assert_int_equal(mismatches, 0);
}

/* One token, again and again, so that its experts earn their slots. */
static void the_expert_cache_learns(void **state) {
    (void)state;
    need_gpu();
    offloading = (offload_setting){{.layers[OFFLOAD_EXPERTS] = 1}, 2, {1e3, 1e9, 1}};
    pair *both = start_pair((backend_options){.threads = 1}, build_mixture, NULL);
    both->tolerance = INT8_TOLERANCE;
    const expert_hits *seen = &both->gpu.on->experts;
    uint64_t before = 0;
    for (int i = 0; i < 12; i++) {
        before = seen->hits;
        both->gpu.lengths[0] = both->cpu.lengths[0] = 0;
        compare_batch(both, (int[SEQUENCES]){1}, 1);
    }
    assert_int_equal(seen->hits - before, 2);
    assert_in_range(seen->hits, 2, seen->uses - 1);
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

static void sum_inputs(void *context, const tensor *weight, const float *input, int rows) {
    for (size_t i = 0; i < rows * weight->dims[0]; i++)
        *(double *)context += fabsf(input[i]) * (double)(1 + i % 3);
}

static void sum_expert_input(void *context, const tensor *weight, int expert, const float *input) {
    *(double *)context += expert;
    sum_inputs(context, weight, input, 1);
}

static void a_tap_sees_the_cpus_inputs(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_pair((backend_options){0}, build_mixture, NULL);
    double sums[2] = {0};
    for (int i = 0; i < 2; i++) {
        runner *r = i ? &both->cpu : &both->gpu;
        batch *work = next_batch(r, (int[SEQUENCES]){3}, 1);
        work->tap = &(tap){.see = sum_inputs, .context = &sums[i], .see_expert = sum_expert_input};
        run_batch(r, work);
    }
    assert_float_equal(sums[0] / sums[1], 1, 1e-3);
    stop_pair(both);
}

/* Without its weights a norm only rounds the rows to f16. */
static void build_rounding(op_builder *p, const void *how) {
    (void)how;
    p->prog.width = WIDTH;
    add_matmul(p, halves);
    p->ops->norm.weight = NULL;
}

static void keep_inputs(void *context, const tensor *weight, const float *input, int rows) {
    memcpy(context, input, rows * weight->dims[0] * sizeof *input);
}

/* At each exponent: ties that go down and up, their neighbours, and a carry into the next exponent. */
static void operands_round_to_the_nearest_even(void **state) {
    (void)state;
    need_gpu();
    enum {
        ROWS = 8,
        COUNT = ROWS * WIDTH
    };
    static const uint32_t fractions[] = {0, 0x1000, 0x1001, 0x2fff, 0x3000, 0x400000, 0x7ff000};
    static runner r;
    static float seen[COUNT];
    start(&r, true, (backend_options){0}, build_rounding, NULL);
    batch *work = next_batch(&r, (int[SEQUENCES]){ROWS}, 1);
    for (uint32_t i = 0; i < COUNT; i++) {
        uint32_t bits = i % 2 << 31 | (101 + i / 14 % 41) << 23 | fractions[i / 2 % 7];
        memcpy(&r.residual[i], &bits, sizeof bits);
    }
    r.residual[COUNT - 3] = 65504;
    r.residual[COUNT - 1] = 65536;
    work->tap = &(tap){.see = keep_inputs, .context = seen};
    run_batch(&r, work);
    for (int i = 0; i < COUNT - 2; i++)
        if (seen[i] != f16_to_f32(f32_to_f16(r.residual[i])))
            fail_msg("%a became %a", r.residual[i], seen[i]);
    assert_true(isnan(seen[COUNT - 1]));
    stop(&r);
}

/* The first budget divides tiles by heads and lone rows into runs. The second takes up to two tiles at once.
 */
static void tiles_and_lone_rows_keep_their_bits_in_short_submissions(void **state) {
    (void)state;
    need_gpu();
    static const attention_case heads = {.heads = {.heads = 3, .kv_heads = 1, .head_size = 64}};
    static const int batches[][SEQUENCES] = {{66, 3, 9}, {2, 2, 1}};
    static const char *const budgets[] = {"3e3", "1.66e6"};
    static runner whole, parts;
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        start(&whole, true, (backend_options){0}, build_attention, &heads);
        setenv("INGOT_VULKAN_SUBMISSION", budgets[i], 1);
        start(&parts, true, (backend_options){0}, build_attention, &heads);
        unsetenv("INGOT_VULKAN_SUBMISSION");
        for (size_t b = 0; b < COUNT_OF(batches); b++) {
            const batch *work = next_batch(&whole, batches[b], 1);
            const float *wanted = run_batch(&whole, work).residual;
            assert_true(isfinite(*wanted));
            assert_memory_equal(run_batch(&parts, next_batch(&parts, batches[b], 1)).residual, wanted,
                                sizeof *wanted * work->rows * WIDTH);
        }
        stop(&whole);
        stop(&parts);
    }
}

static void build_head(op_builder *p, const void *how) {
    p->prog.width = WIDTH;
    add_embedding(p, TYPE_F16, TOKENS, 0);
    add_head(p, TYPE_F16, TOKENS);
    if (how)
        memset((void *)last_op(p, 1)->norm.weight, 0xff, sizeof(float));
}

static const sample_request *give_requests(void *requests) {
    return requests;
}

static void samples_follow_the_definition(void **state) {
    (void)state;
    need_gpu();
    enum {
        ROWS = 60
    };
    static runner r;
    static sample_params params[ROWS];
    static sample_request requests[ROWS];
    static float logits[ROWS][TOKENS], scratch[2 * TOKENS];
    start(&r, true, (backend_options){0}, build_head, NULL);
    batch *work = next_batch(&r, (int[SEQUENCES]){ROWS}, 1);
    memcpy(logits, run_batch(&r, work).logits, sizeof logits);
    for (int i = 0; i < ROWS; i++) {
        params[i] = (sample_params){.temperature = (float[]){0, 0.05f, 0.7f, 1, 30}[i % 5],
                                    .top_k = (int[]){0, 0, 1, 3, 40, 900, TOKENS + 1}[i % 7],
                                    .top_p = (float[]){1, 0.9f, 0.3f}[i % 3],
                                    .min_p = i % 4 ? 0 : 0.2f,
                                    .key = mix64((uint64_t)i)};
        static const logit_edit favour = {77, 50, 1, 0};
        requests[i] = (sample_request){&favour, .edit_count = i % 11 == 0, .scores = i % 13 == 0};
    }
    work->sampling_params = params;
    work->make_requests = give_requests;
    work->requests_context = requests;
    batch_result got = run_batch(&r, work);
    for (int i = 0; i < ROWS; i++) {
        token_scores scores;
        assert_int_equal(got.sampled[i],
                         sample_as_requested(&params[i], &requests[i], logits[i], TOKENS, scratch, &scores));
        if (requests[i].scores)
            assert_float_equal(got.scores[i].logprob, scores.logprob, 1e-4);
    }
    stop(&r);
    start(&r, true, (backend_options){0}, build_head, "damaged");
    work = next_batch(&r, (int[SEQUENCES]){1}, 1);
    work->sampling_params = &params[2];
    assert_int_equal(run_batch(&r, work).sampled[0], SAMPLE_DAMAGED);
    stop(&r);
}

/* Only a row with a spike in its first input feels the weight that takes a value past f16's range. */
static void build_spiked(op_builder *p, const void *how) {
    (void)how;
    p->prog.width = WIDTH;
    add_mixer(p);
    ((float *)p->ops->norm.weight)[0] = 1;
    const tensor *qkv = p->ops[1].matmul.parts[0].weight;
    if (!p->decoded)
        ((uint16_t *)qkv->data)[(qkv->dims[1] - 1) * WIDTH] = 0x7b00;
}

static void tiles_keep_an_overflow_from_other_rows(void **state) {
    (void)state;
    need_gpu();
    const size_t spike = 9, other = 20;
    pair *both = start_pair((backend_options){0}, build_spiked, NULL);
    const float *results[2];
    for (int side = 0; side < 2; side++) {
        runner *r = side ? &both->cpu : &both->gpu;
        batch *work = next_batch(r, (int[SEQUENCES]){(int)other, 10}, 1);
        for (size_t row = 0; row < (size_t)work->rows; row++)
            r->residual[row * WIDTH] = row == spike;
        results[side] = run_batch(r, work).residual;
    }
    assert_true(isnan(results[0][spike * WIDTH]));
    compare(both, results[0], results[1], (int)spike, WIDTH);
    compare(both, results[0] + other * WIDTH, results[1] + other * WIDTH, 10, WIDTH);
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

static void what_the_shaders_cannot_do_is_refused(void **state) {
    (void)state;
    need_gpu();
    op_builder p = {.prog.width = WIDTH};
    add_mixer(&p);
    attention_op *heads = &last_op(&p, 1)->attention;
    backend_options options = {.context = 64};
    gpu_needs needs;
    error err;
    heads->head_size = 640;
    assert_fails(gpu_measure(&cuda, &p.prog, &options, NULL, &needs, &err), &err, "not 640");
    heads->indexer.top_k = 32;
    assert_fails(gpu_measure(&cuda, &p.prog, &options, NULL, &needs, &err), &err, "lack sparse attention");
    *heads = (attention_op){.heads = 1, .kv_heads = 1, .head_size = 32};
    ((tensor *)last_op(&p, 0)->matmul.parts[0].weight)->dims[1] = 1 << 27;
    assert_fails(gpu_measure(&cuda, &p.prog, &options, NULL, &needs, &err), &err, "needs a buffer of 8.");
    arena_free(&p.mem);
}

/* An argument is a pattern for the tests to run. Those named for panels or tiles reach cooperative matrices.
 */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    setenv("INGOT_TEST_DEVICE", "vulkan", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_embeds_and_multiplies),
        cmocka_unit_test(panels_of_feed_forward_blocks_match),
        cmocka_unit_test(panels_of_experts_match),
        cmocka_unit_test(tiles_of_attention_match),
        cmocka_unit_test(tiles_and_lone_rows_in_a_range_see_each_other),
        cmocka_unit_test(tiles_keep_an_overflow_from_other_rows),
        cmocka_unit_test(other_heads_and_caches_match),
        cmocka_unit_test(latent_attention_matches),
        cmocka_unit_test(hybrids_match),
        cmocka_unit_test(exact_bits_outlast_batching_checkpoints_and_offloading),
        cmocka_unit_test(every_type_crosses_the_bus),
        cmocka_unit_test(matrices_match_wherever_they_run),
        cmocka_unit_test(the_expert_cache_learns),
        cmocka_unit_test(a_tap_sees_the_cpus_inputs),
        cmocka_unit_test(operands_round_to_the_nearest_even),
        cmocka_unit_test(tiles_and_lone_rows_keep_their_bits_in_short_submissions),
        cmocka_unit_test(samples_follow_the_definition),
        cmocka_unit_test(what_the_shaders_cannot_do_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
