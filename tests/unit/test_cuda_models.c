/* Small whole models on the CUDA backend. Without a GPU every test is skipped. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backend/sample.h"
#include "gpu_bits.h"
#include "random_model.h"
#include "support.h"

/* `how` is NULL, or asks for experts too. */
static void build_model(op_builder *p, const void *how) {
    p->prog.width = 256;
    add_embedding(p, TYPE_Q6_K, VOCABULARY, 0);
    for (int layer = 0; layer < 2; layer++) {
        add_attention(p, (attention_op){.heads = 9, .kv_heads = 3, .head_size = 64, .query_norm.epsilon = 1},
                      (rope_spec){.pairs = 32, .halves = true, .scale = 1.1f});
        add_ffn(p, (tensor_type[]){TYPE_Q6_K, TYPE_Q8_0, TYPE_Q3_K}, 2560, ACTIVATION_SILU, false);
    }
    if (how) {
        add_experts(p, (experts_op){.used = 8, .among_used = true},
                    (tensor_type[]){TYPE_Q4_K, TYPE_Q6_K, TYPE_Q8_0}, 70, 96);
        add_shared_expert(p, TYPE_Q5_0, 2304);
    }
    add_head(p, TYPE_Q6_K, VOCABULARY);
}

static const program_recipe hybrids[] = {
    {TYPE_F16, 128, 64, 301, .heads = 4, .kv_heads = 2, .head_size = 128, .window = 70, .experts = 4},
    {TYPE_F16, 72, 40, 301, .heads = 6, .kv_heads = 2, .head_size = 24, .window = 20, .experts = 7},
};

static void build_hybrid(op_builder *p, const void *recipe) {
    p->prog = *random_hybrid(&p->mem, &p->seed, recipe, true);
}

static void a_model_gives_the_logits_of_the_rows_asked_for(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_pair((backend_options){0}, build_model, NULL);
    both->tolerance = 3 * TOLERANCE;
    strcpy(both->name, "model");
    compare_ragged_batches(both);
    assert_int_equal(mismatches, 0);
}

static void hybrids_match(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(hybrids); i++) {
        pair *both = start_pair((backend_options){0}, build_hybrid, &hybrids[i]);
        assert_int_equal(both->gpu.on->state_rewind, 0);
        both->tolerance = 3 * TOLERANCE;
        both->excused = 3; /* near ties between experts */
        snprintf(both->name, sizeof both->name, "hybrid %zu", i);
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

/* Reaches every kernel that uses shared memory, and not cuBLAS: what racecheck can do in seconds. */
static void small_batches_match(void **state) {
    (void)state;
    need_gpu();
    static const int batches[][SEQUENCES] = {{1}, {60, 3}, {1, 1}, {64}, {12}, {1}};
    for (int i = 0; i < 2; i++) {
        pair *both = start_pair((backend_options){0}, i ? build_hybrid : build_model, &hybrids[0]);
        both->tolerance = 3 * TOLERANCE;
        both->excused = 3;
        snprintf(both->name, sizeof both->name, "small batches %d", i);
        for (size_t b = 0; b < COUNT_OF(batches); b++)
            compare_batch(both, batches[b], 1);
        stop_pair(both);
    }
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
    pair *both = start_pair((backend_options){0}, build_model, "experts");
    both->tolerance = 3 * TOLERANCE;
    strcpy(both->name, "tap and hidden states");
    const float *hidden[2];
    for (int i = 0; i < 2; i++) {
        runner *r = i ? &both->cpu : &both->gpu;
        batch *work = next_batch(r, (int[SEQUENCES]){2}, 1);
        work->tap = &(tap){.see = record, .context = &seen[i], .see_expert = record_expert};
        work->wants_hidden = true;
        hidden[i] = run_batch(r, work).hidden;
    }
    assert_int_equal(seen[0].count, seen[1].count);
    assert_int_equal(seen[0].experts, seen[1].experts);
    compare(both, seen[0].values, seen[1].values, 1, seen[0].count);
    compare(both, hidden[0], hidden[1], 2, both->gpu.built.prog.width);
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

static void exact_bits_depend_on_the_sequence_alone(void **state) {
    (void)state;
    need_gpu();
    static const cache_type caches[] = {CACHE_F16, CACHE_Q8_0, CACHE_Q4_0};
    for (size_t i = 0; i < COUNT_OF(caches); i++) {
        check_same_bits(caches[i], build_model, "experts");
        check_same_bits(caches[i], build_hybrid, &hybrids[i % 2]);
    }
    assert_int_equal(mismatches, 0);
}

static void saved_pages_and_states_hold_only_their_own_tokens(void **state) {
    (void)state;
    need_gpu();
    static const cache_type caches[] = {CACHE_F16, CACHE_Q8_0, CACHE_Q4_0};
    for (size_t i = 0; i < COUNT_OF(caches); i++) {
        check_saved_bytes(caches[i], build_model, NULL);
        check_saved_bytes(caches[i], build_hybrid, &hybrids[i % 2]);
    }
    assert_int_equal(mismatches, 0);
}

static void build_damaged(op_builder *p, const void *how) {
    build_model(p, how);
    memset((void *)p->ops[p->prog.op_count - 4].ffn.down.weight->data, 0xff, 256); /* a whole block */
}

static void damaged_weights_sample_no_token(void **state) {
    (void)state;
    need_gpu();
    static runner r;
    start(&r, true, (backend_options){0}, build_damaged, NULL);
    batch *work = next_batch(&r, (int[SEQUENCES]){1}, 1);
    work->sampling_params = &(sample_params){.temperature = 1, .top_p = 1};
    assert_int_equal(run_batch(&r, work).sampled[0], SAMPLE_DAMAGED);
    stop(&r);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_gives_the_logits_of_the_rows_asked_for),
        cmocka_unit_test(hybrids_match),
        cmocka_unit_test(small_batches_match),
        cmocka_unit_test(taps_and_hidden_states_match),
        cmocka_unit_test(exact_bits_depend_on_the_sequence_alone),
        cmocka_unit_test(saved_pages_and_states_hold_only_their_own_tokens),
        cmocka_unit_test(damaged_weights_sample_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
