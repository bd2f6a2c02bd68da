/* Offloaded weights against the same weights on the GPU. Without a GPU every test is skipped. */
#include <stdio.h>
#include <string.h>

#include "gpu_pair.h"
#include "quant/quant.h"
#include "random_model.h"
#include "support.h"

enum {
    EXPERTS = 40,
};

#define INT8_TOLERANCE 0.04 /* the CPU rounds its inputs to 8 bits */

static const offload_counts everything = {{99, 99, 99}};

/* These send everything to the CPU, divide it, and send everything over the bus. */
static const offload_rates steering[] = {{1e3, 1e9, 1}, {2, 20, 1}, {1, 1, 1e9}};

/* Its second runner is on the GPU too, and holds every weight. */
static pair *start_offloaded(offload_setting setting, backend_options options, program_builder *build,
                             const void *how) {
    static pair both;
    both = (pair){.tolerance = options.exact ? 0 : INT8_TOLERANCE};
    offloading = (offload_setting){0};
    start(&both.cpu, true, options, build, how);
    offloading = setting;
    start(&both.gpu, true, options, build, how);
    require(strstr(both.gpu.on->description, "offloading"));
    return &both;
}

/* Only a program with a mixer has layers to offload. */
static void add_mixer(op_builder *p) {
    add_attention(p, (attention_op){.heads = 2, .kv_heads = 1, .head_size = 64}, (rope_spec){0});
}

static void build_of_type(op_builder *p, const void *how) {
    tensor_type type = *(const tensor_type *)how, types[] = {type, type, type};
    int block = type_layout_of(type)->block_values;
    p->prog.width = ROUND_UP(264, block);
    p->scaled = type % 2;
    add_mixer(p);
    add_matmul(p, types);
    add_ffn(p, types, ROUND_UP(72, block), ACTIVATION_SILU, true);
    add_experts(p, (experts_op){.used = 2}, types, 7, ROUND_UP(40, block));
}

static void every_type_streams_to_the_same_bits(void **state) {
    (void)state;
    need_gpu();
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!type_layout_of(type) || !quant_can_decode(type))
            continue;
        /* Every third is partly read from where the file would be. */
        backend_options options = {.exact = true, .threads = 2, .weight_memory = type % 3 ? 0 : 200000};
        pair *both =
            start_offloaded((offload_setting){everything, 2, steering[1]}, options, build_of_type, &type);
        snprintf(both->name, sizeof both->name, "%s streamed", type_name(type));
        compare_batch(both, (int[SEQUENCES]){1}, 1);
        compare_batch(both, (int[SEQUENCES]){70, 20}, 1);
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

/* `how` is NULL, or asks for a shared expert. */
static void build_mixture(op_builder *p, const void *how) {
    p->prog.width = 512;
    p->scaled = true;
    add_mixer(p);
    add_experts(p, (experts_op){.used = 4, .among_used = true},
                (tensor_type[]){TYPE_Q4_K, TYPE_Q6_K, TYPE_Q5_0}, EXPERTS, 160);
    if (how)
        add_shared_expert(p, TYPE_Q8_0, 64);
}

static void experts_match_wherever_they_run(void **state) {
    (void)state;
    need_gpu();
    static const int slots[] = {0, 15, EXPERTS};
    for (size_t i = 0; i < 2 * COUNT_OF(steering) * COUNT_OF(slots); i++) {
        offload_setting setting = {{.layers[OFFLOAD_EXPERTS] = 1}, slots[i / 2 % 3], steering[i / 6]};
        pair *both =
            start_offloaded(setting, (backend_options){.threads = 3}, build_mixture, i % 2 ? "shared" : NULL);
        snprintf(both->name, sizeof both->name, "experts %zu", i);
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

static void build_dense(op_builder *p, const void *how) {
    (void)how;
    p->prog.width = 512;
    add_embedding(p, TYPE_Q6_K, VOCABULARY, 0);
    for (int layer = 0; layer < 2; layer++) {
        add_mixer(p);
        add_ffn(p, (tensor_type[]){layer ? TYPE_LIMIT : TYPE_Q4_K, TYPE_Q8_0, TYPE_Q3_K}, 2560,
                ACTIVATION_SILU, layer);
    }
    add_head(p, TYPE_Q6_K, VOCABULARY);
}

static void dense_layers_match_wherever_they_run(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < 2 * COUNT_OF(steering); i++) {
        offload_setting setting = {i % 2 ? everything : (offload_counts){.layers[OFFLOAD_FFN] = 1}, 0,
                                   steering[i / 2]};
        pair *both = start_offloaded(setting, (backend_options){.threads = 3}, build_dense, NULL);
        both->tolerance *= 2; /* for two layers */
        snprintf(both->name, sizeof both->name, "dense %zu", i);
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

static void build_hybrid(op_builder *p, const void *how) {
    (void)how;
    program_recipe recipe = {TYPE_F16,        72,           40,          301, .heads = 6, .kv_heads = 2,
                             .head_size = 24, .window = 20, .experts = 7};
    p->prog = *random_hybrid(&p->mem, &p->seed, &recipe, true);
}

static void a_hybrid_matches_wherever_it_runs(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i <= COUNT_OF(steering); i++) {
        backend_options options = {.exact = i == COUNT_OF(steering), .threads = 2};
        pair *both =
            start_offloaded((offload_setting){everything, 3, steering[i % 3]}, options, build_hybrid, NULL);
        both->excused = options.exact ? 0 : 3; /* near ties between experts */
        snprintf(both->name, sizeof both->name, "hybrid %zu", i);
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

/* Each sequence's first token, again and again, so that its experts earn their slots. */
static void the_cache_learns_without_changing_results(void **state) {
    (void)state;
    need_gpu();
    for (int exact = 0; exact < 2; exact++) {
        offload_setting setting = {{.layers[OFFLOAD_EXPERTS] = 1}, 4, steering[0]};
        pair *both =
            start_offloaded(setting, (backend_options){.exact = exact, .threads = 2}, build_mixture, NULL);
        snprintf(both->name, sizeof both->name, "cache %d", exact);
        const expert_hits *seen = &both->gpu.on->experts;
        for (int s = 0; s < SEQUENCES; s++) {
            int counts[SEQUENCES] = {0};
            counts[s] = 1;
            uint64_t before = 0;
            for (int i = 0; i < 100; i++) {
                before = seen->hits;
                both->gpu.lengths[s] = both->cpu.lengths[s] = 0;
                compare_batch(both, counts, 1);
            }
            assert_int_equal(seen->hits - before, 4);
        }
        assert_in_range(seen->hits, 1, seen->uses - 4 * SEQUENCES);
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

static void hash_rows(void *context, const tensor *weight, const float *input, int rows) {
    *(uint64_t *)context = fnv1a(*(uint64_t *)context, input, rows * weight->dims[0] * sizeof *input);
}

static void hash_expert(void *context, const tensor *weight, int expert, const float *input) {
    *(uint64_t *)context += (uint64_t)expert;
    hash_rows(context, weight, input, 1);
}

static void a_tap_sees_the_same_inputs(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_offloaded((offload_setting){everything, 9, steering[0]},
                                 (backend_options){.threads = 2}, build_mixture, "shared");
    /* With more rows, only the matrices that stay on the GPU would go through cuBLAS. */
    for (int rows = 2; rows < MAX_ROWS; rows *= 10) {
        uint64_t hashes[2] = {0};
        for (int i = 0; i < 2; i++) {
            runner *r = i ? &both->cpu : &both->gpu;
            batch *work = next_batch(r, (int[SEQUENCES]){rows}, 1);
            work->tap = &(tap){.see = hash_rows, .context = &hashes[i], .see_expert = hash_expert};
            run_batch(r, work);
        }
        assert_true(hashes[0] && hashes[0] == hashes[1]);
    }
    stop_pair(both);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_streams_to_the_same_bits),
        cmocka_unit_test(experts_match_wherever_they_run),
        cmocka_unit_test(dense_layers_match_wherever_they_run),
        cmocka_unit_test(a_hybrid_matches_wherever_it_runs),
        cmocka_unit_test(the_cache_learns_without_changing_results),
        cmocka_unit_test(a_tap_sees_the_same_inputs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
