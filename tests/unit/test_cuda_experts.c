/* Mixtures of experts on the CUDA backend, against the CPU's. Without a GPU every test is skipped. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "gpu_pair.h"
#include "quant/quant.h"
#include "random_model.h"
#include "support.h"

typedef struct experts_case {
    int width, hidden, experts;
    tensor_type types[3];
    experts_op spec;
    int shared;   /* the hidden width of a shared expert */
    bool ungated; /* it has no share */
    bool biased;  /* the router and the experts have biases */
    bool selects; /* the router has a selection bias, and scales */
    bool hashes;  /* tokens name the experts */
    bool attends; /* attention comes first, which makes the layer one that can be offloaded */
} experts_case;

static const experts_case cases[] = {
    {256, 96, 70, {TYPE_Q4_K, TYPE_Q6_K, TYPE_Q8_0}, .spec = {.used = 8, .among_used = true}},
    {2304, 2560, 3, {TYPE_Q4_K, TYPE_Q4_K, TYPE_Q5_K}, .spec = {.used = 2, .among_used = true}},
    {72, 21, 12, {TYPE_F16, TYPE_F16, TYPE_F16}, .spec = {.used = 3, .function = ACTIVATION_GELU_TANH}},
    {512, 256, 130, {TYPE_Q4_K, TYPE_Q4_K, TYPE_Q6_K}, {.used = 8, .among_used = true}, .shared = 288},
    {64, 32, 400, {TYPE_Q4_0, TYPE_IQ4_NL, TYPE_F16}, {.used = 20}, .shared = 32},
    /* As in gpt-oss. */
    {288,
     288,
     32,
     {TYPE_MXFP4, TYPE_MXFP4, TYPE_MXFP4},
     {.used = 4, .among_used = true, .function = ACTIVATION_CLAMPED_SWIGLU},
     .biased = true},
    /* DeepSeek V3. */
    {256,
     64,
     256,
     {TYPE_Q2_K, TYPE_Q3_K, TYPE_Q4_0},
     {.used = 8, .among_used = true, .routing = {.sigmoid = true, .groups = 8, .groups_used = 4}},
     .shared = 64,
     .ungated = true,
     .selects = true},
    /* DeepSeek V2, whose shared expert is wider than the others. */
    {128,
     32,
     160,
     {TYPE_Q8_0, TYPE_Q8_0, TYPE_Q8_0},
     {.used = 6, .routing = {.groups = 8, .groups_used = 3}},
     .shared = 800,
     .ungated = true},
    /* Groups that lie within a lane's experts or across many, and open groups that are just enough. */
    {64,
     32,
     64,
     {TYPE_F16, TYPE_F16, TYPE_F16},
     {.used = 6, .routing = {.sigmoid = true, .groups = 32, .groups_used = 3}},
     .biased = true},
    {64,
     32,
     450,
     {TYPE_F16, TYPE_F16, TYPE_F16},
     {.used = 5, .routing = {.sigmoid = true, .groups = 3, .groups_used = 1}},
     .selects = true},
    /* GLM and MiniMax. */
    {128,
     96,
     24,
     {TYPE_Q4_0, TYPE_Q4_0, TYPE_Q5_1},
     {.used = 3, .among_used = true, .routing.sigmoid = true},
     .shared = 96,
     .ungated = true,
     .selects = true},
    /* DeepSeek V4's later and first layers. */
    {128,
     64,
     48,
     {TYPE_MXFP4, TYPE_MXFP4, TYPE_MXFP4},
     {.used = 6,
      .among_used = true,
      .function = ACTIVATION_CLAMPED_SILU,
      .routing = {.sigmoid = true, .sqrt_softplus = true}},
     .shared = 64,
     .ungated = true,
     .biased = true,
     .selects = true},
    {128,
     64,
     16,
     {TYPE_IQ4_NL, TYPE_Q8_0, TYPE_Q4_1},
     {.used = 4,
      .among_used = true,
      .function = ACTIVATION_CLAMPED_SILU,
      .routing = {.sigmoid = true, .sqrt_softplus = true}},
     .shared = 64,
     .ungated = true,
     .hashes = true},
};

static const float *random_values(op_builder *p, int count, float size) {
    return random_floats(&p->mem, &p->seed, (size_t)count, size);
}

/* Some tokens name an expert twice. */
static const int32_t *random_token_experts(op_builder *p, const experts_case *c) {
    int32_t *experts = ARENA_NEW(&p->mem, int32_t, VOCABULARY * c->spec.used);
    require(experts);
    for (int i = 0; i < VOCABULARY * c->spec.used; i++)
        experts[i] = (int32_t)(mix64((uint64_t)i) % (uint64_t)c->experts);
    p->prog.vocabulary = VOCABULARY;
    p->prog.reads_tokens = true;
    return experts;
}

static void build_experts(op_builder *p, const void *how) {
    const experts_case *c = how;
    experts_op spec = c->spec;
    p->prog.width = c->width;
    if (c->attends)
        add_attention(p, (attention_op){.heads = 2, .kv_heads = 1, .head_size = 64}, (rope_spec){0});
    if (c->biased) {
        /* These are large enough for the clamped activations to clamp. */
        spec.gate_bias = random_values(p, c->hidden * c->experts, 12);
        spec.up_bias = random_values(p, c->hidden * c->experts, 12);
        spec.down_bias = random_values(p, c->width * c->experts, 3);
        spec.router_bias = random_values(p, c->experts, 1);
    }
    if (c->selects) {
        spec.routing.selection_bias = random_values(p, c->experts, 0.2f);
        spec.scales = random_values(p, c->experts, 2.5f);
    }
    if (c->hashes)
        spec.routing.token_experts = random_token_experts(p, c);
    add_experts(p, spec, c->types, c->experts, c->hidden);
    if (!c->shared)
        return;
    add_shared_expert(p, TYPE_Q8_0, c->shared);
    ffn_op *shared = &p->ops[p->prog.op_count - 1].ffn;
    shared->function = spec.function;
    shared->share = c->ungated ? NULL : shared->share;
}

static void experts_match(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){0}, build_experts, &cases[i]);
        snprintf(both->name, sizeof both->name, "experts case %zu", i);
        /* Of 684 rows: rounding decides a near tie between experts. */
        both->excused = 2 + MIN(cases[i].experts / 8, 20);
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

/* No row is excused, so that a fault of the kernels for few rows cannot pass for a near tie. */
static void a_row_has_the_same_bits_in_any_batch(void **state) {
    (void)state;
    need_gpu();
    static const int counts[] = {1, 1, 2, 3, 4, 8, 1, 20, 33, 100};
    static runner whole, pieces;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start(&whole, true, (backend_options){.exact = true}, build_experts, &cases[i]);
        start(&pieces, true, (backend_options){.exact = true}, build_experts, &cases[i]);
        const float *wanted = run_batch(&whole, next_batch(&whole, (int[SEQUENCES]){MAX_ROWS}, 1)).residual;
        for (size_t b = 0; b < COUNT_OF(counts); b++) {
            size_t values = (size_t)counts[b] * cases[i].width;
            const float *got =
                run_batch(&pieces, next_batch(&pieces, (int[SEQUENCES]){counts[b]}, 1)).residual;
            if (!isfinite(*got) || memcmp(got, wanted, values * sizeof *got) != 0) {
                print_error("experts case %zu: batch %zu gave other bits\n", i, b);
                mismatches++;
            }
            wanted += values;
        }
        stop(&whole);
        stop(&pieces);
    }
    assert_int_equal(mismatches, 0);
}

/* The second runner of the pair is on the GPU too, and holds every weight. */
static void compare_offloaded(const experts_case *c, offload_setting setting, bool exact, size_t number) {
    static pair both;
    backend_options options = {.exact = exact, .threads = 2};
    both = (pair){.tolerance = exact ? 0 : 0.06}; /* the CPU rounds its inputs to 8 bits */
    snprintf(both.name, sizeof both.name, "offloaded experts %zu", number);
    offloading = (offload_setting){0};
    start(&both.cpu, true, options, build_experts, c);
    offloading = setting;
    start(&both.gpu, true, options, build_experts, c);
    require(strstr(both.gpu.on->description, "offloading"));
    compare_row_counts(&both);
}

static void every_router_works_with_offloaded_experts(void **state) {
    (void)state;
    need_gpu();
    /* All to the CPU, a division, and all over the bus. */
    static const offload_rates steering[] = {{1e3, 1e9, 1}, {2, 20, 1}, {1, 1, 1e9}};
    for (size_t i = 0; i < COUNT_OF(cases) * COUNT_OF(steering); i++) {
        size_t which = i / COUNT_OF(steering), way = i % COUNT_OF(steering);
        experts_case c = cases[which];
        if (!c.biased && !c.ungated)
            continue;
        c.attends = true;
        /* A shared expert without a gate is an FFN that may be offloaded too. */
        offload_counts counts = {.layers = {[OFFLOAD_EXPERTS] = 1, [OFFLOAD_FFN] = which % 2}};
        compare_offloaded(&c, (offload_setting){counts, c.experts / 3, steering[way]}, way == 2, i);
    }
    assert_int_equal(mismatches, 0);
}

/* Each matrix has another type, so that several codebooks share a kernel. */
static void every_type_runs_as_experts(void **state) {
    (void)state;
    need_gpu();
    experts_case c = {256, 256, 5, {TYPE_IQ1_M, TYPE_IQ1_S, TYPE_IQ2_S}, .spec = {.used = 5}};
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!type_layout_of(type) || !quant_can_decode(type))
            continue;
        memmove(c.types + 1, c.types, 2 * sizeof *c.types);
        c.types[0] = type;
        pair *both = start_pair((backend_options){.exact = true}, build_experts, &c);
        snprintf(both->name, sizeof both->name, "%s experts", type_name(type));
        static const int counts[] = {1, 3, 30, 70};
        for (size_t i = 0; i < COUNT_OF(counts); i++)
            compare_batch(both, (int[SEQUENCES]){counts[i]}, 1);
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

static void too_many_groups_are_refused(void **state) {
    (void)state;
    need_gpu();
    op_builder p = {0};
    build_experts(&p, &(experts_case){64,
                                      32,
                                      66,
                                      {TYPE_F16, TYPE_F16, TYPE_F16},
                                      .spec = {.used = 2, .routing = {.groups = 33, .groups_used = 2}}});
    gpu_needs needs;
    error err;
    assert_fails(cuda.module->measure(&p.prog, &(backend_options){.context = 64}, NULL, &needs, &err), &err,
                 "not 33");
    arena_free(&p.mem);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(experts_match),
        cmocka_unit_test(a_row_has_the_same_bits_in_any_batch),
        cmocka_unit_test(every_router_works_with_offloaded_experts),
        cmocka_unit_test(every_type_runs_as_experts),
        cmocka_unit_test(too_many_groups_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
