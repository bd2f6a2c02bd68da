/* Each op of the CUDA backend against the CPU's. Without a GPU every test is skipped. */
#include <stdio.h>
#include <string.h>

#include "gpu_pair.h"
#include "quant/quant.h"
#include "random_model.h"
#include "support.h"

static void build_embedding(op_builder *p, const void *type) {
    p->prog.width = 512;
    add_embedding(p, *(const tensor_type *)type, 99, *(const tensor_type *)type % 2 ? CONTEXT : 0);
    p->ops->embed.types = p->ops->embed.positions;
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
        {1152, 4300, {TYPE_LIMIT, TYPE_F16, TYPE_F16}, ACTIVATION_GELU_ERF, true},
        {72, 19976, {TYPE_LIMIT, TYPE_F32, TYPE_BF16}, ACTIVATION_GELU_TANH, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){0}, build_ffn, &cases[i]);
        snprintf(both->name, sizeof both->name, "feed-forward case %zu", i);
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

static void build_products(op_builder *p, const void *width) {
    p->prog.width = *(const int *)width;
    add_matmul(p, (tensor_type[]){TYPE_Q8_0, TYPE_F16, TYPE_Q4_0});
    add_ffn(p, (tensor_type[]){TYPE_Q4_0, TYPE_Q8_0, TYPE_Q4_0}, 288, ACTIVATION_SILU, true);
    add_ffn(p, (tensor_type[]){TYPE_LIMIT, TYPE_Q4_0, TYPE_Q4_0}, 544, ACTIVATION_GELU_ERF, true);
}

/* The widths have one strand, an odd number, and strands of unequal length. */
static void many_rows_have_the_bits_of_few(void **state) {
    (void)state;
    need_gpu();
    static const int widths[] = {96, 672, 2336}, counts[] = {17, 50, 100, 300};
    static runner many, few;
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        start(&many, true, (backend_options){.exact = true}, build_products, &widths[w]);
        start(&few, true, (backend_options){.exact = true}, build_products, &widths[w]);
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            const float *all = run_batch(&many, next_batch(&many, (int[SEQUENCES]){counts[i]}, 1)).residual;
            for (int row = 0; row < counts[i]; row += 12) {
                int rows = MIN(12, counts[i] - row);
                assert_memory_equal(run_batch(&few, next_batch(&few, (int[SEQUENCES]){rows}, 1)).residual,
                                    all + (size_t)row * widths[w], sizeof *all * rows * widths[w]);
            }
        }
        stop(&many);
        stop(&few);
    }
}

static void build_scaled(op_builder *p, const void *routed) {
    const tensor_type types[] = {TYPE_NVFP4, TYPE_F8_E4M3, TYPE_NVFP4};
    p->prog.width = 512;
    p->scaled = true;
    if (*(const bool *)routed) {
        add_experts(p, (experts_op){.used = 4, .among_used = true}, types, 40, 256);
        return;
    }
    add_matmul(p, types);
    add_ffn(p, types, 1024, ACTIVATION_SILU, true);
}

static void matrices_with_scales_match(void **state) {
    (void)state;
    need_gpu();
    static const bool routed[] = {false, true};
    for (size_t i = 0; i < COUNT_OF(routed); i++) {
        pair *both = start_pair((backend_options){0}, build_scaled, &routed[i]);
        snprintf(both->name, sizeof both->name, "scaled %s", routed[i] ? "experts" : "matrices");
        both->excused = routed[i] ? 7 : 0; /* rounding decides a near tie between experts */
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

/* As in a vision tower: each op runs alone, straight from the stream and at its own widths. */
static void build_pieces(op_builder *p, const void *how) {
    (void)how;
    p->prog.width = 200;
    add_matmul(p, (tensor_type[]){TYPE_F16, TYPE_F16, TYPE_F16});
    p->prog.width = 328;
    add_ffn(p, (tensor_type[]){TYPE_LIMIT, TYPE_F16, TYPE_F16}, 96, ACTIVATION_GELU_ERF, true);
    p->prog.width = 64;
    p->prog.bidirectional = true;
    for (op *o = p->ops; o < p->ops + p->prog.op_count; o++) {
        o->in = o->out = SLOT_RESIDUAL;
        o->add = false;
    }
}

static void pieces_of_a_program_match(void **state) {
    (void)state;
    need_gpu();
    pair *both = start_pair((backend_options){0}, build_pieces, NULL);
    for (int i = 0; i < both->gpu.built.prog.op_count * 2; i++) {
        const float *results[2];
        int rows = i % 2 ? 150 : 3;
        for (int side = 0; side < 2; side++) {
            runner *r = side ? &both->cpu : &both->gpu;
            batch *work = next_batch(r, (int[SEQUENCES]){rows}, 1);
            work->first_op = i / 2;
            work->op_count = 1;
            results[side] = run_batch(r, work).residual;
        }
        snprintf(both->name, sizeof both->name, "piece %d", i / 2);
        compare(both, results[0], results[1], rows, both->gpu.built.ops[i / 2].out_width);
    }
    stop_pair(both);
    assert_int_equal(mismatches, 0);
}

static void what_the_kernels_cannot_do_is_refused(void **state) {
    (void)state;
    need_gpu();
    op_builder p = {.prog.width = 64};
    add_attention(&p, (attention_op){.heads = 1, .kv_heads = 1, .head_size = 640}, (rope_spec){0});
    gpu_needs needs;
    error err;
    assert_fails(cuda.module->measure(&p.prog, &(backend_options){.context = 64}, NULL, &needs, &err), &err,
                 "not 640");
    assert_fails(gpu_start(&cuda, &p.prog, &(backend_options){.context = 64, .cache = CACHE_F32},
                           &(gpu_plan){0}, &err),
                 &err, "f32");
    p.prog.bidirectional = true;
    assert_fails(cuda.module->measure(&p.prog, &(backend_options){.context = 20000}, NULL, &needs, &err),
                 &err, "not 20000");
    arena_free(&p.mem);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_embeds_and_multiplies),
        cmocka_unit_test(feed_forward_blocks_match),
        cmocka_unit_test(many_rows_have_the_bits_of_few),
        cmocka_unit_test(matrices_with_scales_match),
        cmocka_unit_test(pieces_of_a_program_match),
        cmocka_unit_test(what_the_kernels_cannot_do_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
