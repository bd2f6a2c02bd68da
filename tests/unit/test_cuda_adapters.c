/* LoRA adapters and Hadamard-rotated weights on the CUDA backend, against the CPU's. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/op_weights.h"
#include "base/util.h"
#include "gpu_pair.h"
#include "random_model.h"
#include "support.h"

enum {
    ADAPTERS = 3,
    WORDS = 301,
};

typedef struct setting {
    const char *name;
    int width, hidden;
    bool adapted, mixture, fused_gate;
    int block; /* of the rotations, if any */
} setting;

static void *allocate(op_builder *p, size_t count, size_t size) {
    void *memory = arena_alloc(&p->mem, count, size);
    require(memory);
    return memory;
}

/* The first adapter changes every matrix, and the others leave some alone. */
static void add_change(op_builder *p, lora_adapter *adapter, int index, tensor *t, int number) {
    static const int ranks[ADAPTERS] = {16, 3, 40};
    size_t rank = (size_t)ranks[index];
    if (number % (index + 1))
        return;
    low_rank *change = (low_rank *)&adapter->changes[adapter->change_count++];
    *change = (low_rank){.name = t->name, .rank = ranks[index]};
    change->a = random_floats(&p->mem, &p->seed, rank * t->dims[0], 1 / sqrtf((float)t->dims[0]));
    change->b = random_floats(&p->mem, &p->seed, rank * t->dims[1], 1 / sqrtf((float)rank));
}

/* Matrices with equally many inputs share their signs, as in a file. */
static void rotate(op_builder *p, tensor *t, int block, bool reorders) {
    int width = (int)t->dims[0];
    uint64_t seed = t->dims[0];
    float *signs = allocate(p, t->dims[0], sizeof *signs);
    int32_t *order = allocate(p, t->dims[0], sizeof *order);
    for (int i = 0; i < width; i++) {
        signs[i] = random_unit(&seed) < 0.5f ? -1 : 1;
        order[i] = (i * 101 + 7) % width;
    }
    hadamard *how = allocate(p, 1, sizeof *how);
    *how = (hadamard){block, signs, reorders ? order : NULL};
    t->hadamard = how;
}

static void change_matrices(op_builder *p, const setting *how) {
    lora_adapter *adapters = allocate(p, ADAPTERS, sizeof *adapters);
    for (int i = 0; i < ADAPTERS; i++)
        adapters[i].changes = allocate(p, (size_t)MOST_BUILT_OPS * MATMUL_MAX_PARTS, sizeof(low_rank));
    int number = 0;
    for (op *o = p->ops; o < p->ops + p->prog.op_count; o++) {
        weight_site sites[MATMUL_MAX_PARTS];
        for (int i = 0, count = sites_of(o, sites); i < count; i++) {
            tensor *t = (tensor *)*sites[i].weight;
            if (i && t == *sites[i - 1].weight)
                continue;
            t->name = arena_printf(&p->mem, "matrix %d", number++);
            /* A matmul's second part stays as it is, between two that are rotated. */
            if (how->block && !(o->kind == OP_MATMUL && i == 1))
                rotate(p, t, how->block, o->in == SLOT_MIXED);
            for (int a = 0; how->adapted && a < ADAPTERS && (o->kind == OP_MATMUL || o->kind == OP_FFN); a++)
                add_change(p, &adapters[a], a, t, number);
        }
    }
    p->prog.adapters = adapters;
    p->prog.adapter_count = how->adapted ? ADAPTERS : 0;
}

static void build(op_builder *p, const void *context) {
    const setting *how = context;
    const tensor_type types[3] = {TYPE_F16, TYPE_F16, TYPE_F16};
    p->prog.width = how->width;
    p->scaled = true;
    add_embedding(p, TYPE_F16, WORDS, how->mixture ? 0 : CONTEXT);
    p->prog.input_embed_count = how->mixture;
    if (how->width < 1000) /* wider, its softmax is so sharp that it magnifies the rounding */
        add_attention(p, (attention_op){.heads = 4, .kv_heads = 1, .head_size = 64}, (rope_spec){0});
    add_matmul(p, types);
    if (how->mixture) {
        add_experts(p, (experts_op){.used = 4, .among_used = true}, types, 4, how->hidden);
        add_shared_expert(p, TYPE_F16, how->hidden);
    }
    add_ffn(p, types, how->hidden, ACTIVATION_SILU, !how->fused_gate);
    if (how->fused_gate) {
        ffn_op *ffn = &p->ops[p->prog.op_count - 1].ffn;
        ffn->gate = ffn->up;
        ((tensor *)ffn->down.weight)->dims[0] /= 2;
    }
    add_head(p, TYPE_F16, WORDS);
    change_matrices(p, how);
}

/* Sequence s has adapter (s + shift) % 4, where the fourth is none. */
static batch_result run_adapted(runner *r, const int counts[SEQUENCES], int stride, int shift) {
    const program *prog = &r->built.prog;
    const lora_adapter *adapters[SEQUENCES];
    batch *work = next_batch(r, counts, stride);
    for (int s = 0, segments = 0; s < SEQUENCES; s++) {
        int index = (s + shift) % SEQUENCES;
        if (counts[s])
            adapters[segments++] = index < prog->adapter_count ? &prog->adapters[index] : NULL;
    }
    work->adapters = prog->adapter_count ? adapters : NULL;
    return run_batch(r, work);
}

/* Repeated shapes replay a graph with other adapters. The rest reach each product kernel, and cuBLAS. */
static void compare_setting(const setting *how, backend_options options) {
    static const int batches[][SEQUENCES] = {
        {1},
        {1},
        {1},
        {1},
        {1, 1, 1, 1},
        {1, 1, 1, 1},
        {9, 0, 2, 5},
        {3, 17, 1, 9},
        {20, 0, 33, 8},
        {0, 0, 0, 2},
        {131, 70, 1, 65},
    };
    pair *both = start_pair(options, build, how);
    both->tolerance = 4 * TOLERANCE; /* the errors of up to seven blocks add up */
    for (int b = 0; b < (int)COUNT_OF(batches); b++) {
        snprintf(both->name, sizeof both->name, "%s%s, batch %d", how->name, options.exact ? ", exact" : "",
                 b);
        int stride = b < 7 ? 1 : 3;
        batch_result got = run_adapted(&both->gpu, batches[b], stride, b),
                     wanted = run_adapted(&both->cpu, batches[b], stride, b);
        compare(both, got.logits, wanted.logits, both->gpu.work.output_count, WORDS);
    }
    stop_pair(both);
}

static const setting small = {"small", 160, 224, .adapted = true};
static const setting everything = {"everything", 256, 384, true, .mixture = true, .block = 128};

static void adapters_match(void **state) {
    (void)state;
    need_gpu();
    compare_setting(&small, (backend_options){0});
    compare_setting(&(setting){"fused gate", 96, 256, true, .fused_gate = true}, (backend_options){0});
    compare_setting(&(setting){"shared expert", 96, 160, true, .mixture = true}, (backend_options){0});
    assert_int_equal(mismatches, 0);
}

/* Several blocks share each factor, and the last has more terms than a thread asks for at once. */
static void wide_adapters_match(void **state) {
    (void)state;
    need_gpu();
    compare_setting(&(setting){"wide", 2208, 1120, .adapted = true}, (backend_options){0});
    compare_setting(&(setting){"deep", 96, 17440, .adapted = true}, (backend_options){.exact = true});
    assert_int_equal(mismatches, 0);
}

static void rotated_weights_match(void **state) {
    (void)state;
    need_gpu();
    compare_setting(&(setting){"blocks of 32", 160, 1120, .block = 32}, (backend_options){0});
    compare_setting(&everything, (backend_options){0});
    assert_int_equal(mismatches, 0);
}

static void build_wide_ffn(op_builder *p, const void *how) {
    p->prog.width = HADAMARD_MAX_BLOCK;
    add_ffn(p, (tensor_type[]){TYPE_LIMIT, TYPE_Q8_0, TYPE_Q8_0}, 32, ACTIVATION_GELU_TANH, false);
    rotate(p, (tensor *)p->ops[1].ffn.up.weight, *(const int *)how, true);
}

static void long_rotations_match(void **state) {
    (void)state;
    need_gpu();
    for (int block = 512; block <= HADAMARD_MAX_BLOCK; block *= 2) {
        pair *both = start_pair((backend_options){0}, build_wide_ffn, &block);
        snprintf(both->name, sizeof both->name, "blocks of %d", block);
        compare_batch(both, (int[SEQUENCES]){3}, 1);
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

/* The rates send every batch to the CPU, and then over the bus. */
static void offloaded_layers_match(void **state) {
    (void)state;
    need_gpu();
    offloading.counts = (offload_counts){{1, 1, 1}};
    offloading.rates = (offload_rates){.read = 1e12, .multiply = 1e13, .bus = 1e9};
    compare_setting(&everything, (backend_options){0});
    offloading.rates = (offload_rates){.read = 1, .multiply = 1, .bus = 1e9};
    compare_setting(&everything, (backend_options){0});
    compare_setting(&everything, (backend_options){.exact = true});
    assert_int_equal(mismatches, 0);
}

/* Under --exact, each sequence runs alone, in growing chunks, and then among the others in one batch. The one
 * without an adapter runs alone on a model that has none. */
static void a_row_has_the_same_bits_among_other_adapters(void **state) {
    (void)state;
    need_gpu();
    static runner together, alone;
    static const int counts[SEQUENCES] = {70, 3, 180, 37};
    setting how = {"", 160, 1120, .adapted = true};
    start(&together, true, (backend_options){.exact = true}, build, &how);
    const float *logits = run_adapted(&together, counts, 1, 0).logits;
    for (int s = 0; s < SEQUENCES; logits += counts[s++] * WORDS) {
        how.adapted = s < ADAPTERS;
        start(&alone, true, (backend_options){.exact = true}, build, &how);
        int chunk[SEQUENCES] = {0};
        for (int done = 0; done < counts[s]; done += chunk[s]) {
            chunk[s] = MIN(done + 1, counts[s] - done);
            assert_memory_equal(run_adapted(&alone, chunk, 1, 0).logits, logits + done * WORDS,
                                (size_t)chunk[s] * WORDS * sizeof *logits);
        }
        stop(&alone);
    }
    stop(&together);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(adapters_match),
        cmocka_unit_test(wide_adapters_match),
        cmocka_unit_test(rotated_weights_match),
        cmocka_unit_test(long_rotations_match),
        cmocka_unit_test(offloaded_layers_match),
        cmocka_unit_test(a_row_has_the_same_bits_among_other_adapters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
