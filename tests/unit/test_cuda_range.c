/* Values past f16's range, and NaN, on the CUDA backend: a row gets the right result or NaN, which fails its
 * request, and no other request suffers. Without a GPU every test is skipped. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/half.h"
#include "gpu_pair.h"
#include "random_model.h"
#include "support.h"

enum {
    WIDTH = 136,
    HIDDEN = 328,
    EXPERTS = 4,
};

/* These reach the kernels for one row, for bands and for panels, and cuBLAS. */
static const int row_counts[] = {1, 2, 12, 30, 64, 300};

static void add_mlp(op_builder *p, bool routed) {
    static const tensor_type types[] = {TYPE_F32, TYPE_F32, TYPE_F32};
    p->prog.width = WIDTH;
    if (routed)
        add_experts(p, (experts_op){.used = EXPERTS}, types, EXPERTS, HIDDEN);
    else
        add_ffn(p, types, HIDDEN, ACTIVATION_GELU_TANH, false);
}

static const tensor *gate_of(const op *o) {
    return o->kind == OP_FFN ? o->ffn.gate.weight : o->experts.gate;
}

static const tensor *up_of(const op *o) {
    return o->kind == OP_FFN ? o->ffn.up.weight : o->experts.up;
}

static void scale_weights(const tensor *t, float factor) {
    for (size_t i = 0; i < t->size / sizeof(float); i++)
        ((float *)t->data)[i] *= factor;
}

typedef struct large_case {
    bool routed;
    float gate, up; /* factors for their weights */
} large_case;

static void build_large(op_builder *p, const void *how) {
    const large_case *c = how;
    add_mlp(p, c->routed);
    scale_weights(gate_of(&p->ops[1]), c->gate);
    scale_weights(up_of(&p->ops[1]), c->up);
}

static void see_largest(void *context, const tensor *weight, const float *input, int rows) {
    for (size_t i = 0; i < rows * weight->dims[0]; i++)
        *(float *)context = fmaxf(*(float *)context, fabsf(input[i]));
}

static void see_largest_in_expert(void *context, const tensor *weight, int expert, const float *input) {
    (void)expert;
    see_largest(context, weight, input, 1);
}

/* As in Gemma. In some cases the gate alone passes f16's range. */
static void large_hidden_values_give_the_right_result(void **state) {
    (void)state;
    need_gpu();
    static const large_case cases[] = {{false, 170, 170}, {false, 4e4f, 0.7f}, {true, 170, 170}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){.exact = i % 2}, build_large, &cases[i / 2]);
        snprintf(both->name, sizeof both->name, "large hidden values, case %zu", i);
        float largest = 0;
        batch *work = next_batch(&both->cpu, (int[SEQUENCES]){0, 1}, 1);
        work->tap = &(tap){.see = see_largest, .context = &largest, .see_expert = see_largest_in_expert};
        run_batch(&both->cpu, work);
        assert_true(largest > 65504);
        compare_row_counts(both);
    }
    assert_int_equal(mismatches, 0);
}

static void expect_nan(pair *both, const float *row, int width) {
    for (int i = 0; i < width; i++) {
        if (!isnan(row[i])) {
            print_error("%s: got %g instead of NaN\n", both->name, row[i]);
            mismatches++;
            return;
        }
    }
}

/* Only a row with a spike in its first input feels this weight, which takes that output past f16's range. */
static void add_spike(op_builder *p, const tensor *t, size_t output) {
    ((float *)p->ops->norm.weight)[0] = 1;
    for (size_t at = output * WIDTH; at < tensor_rows(t) * WIDTH; at += t->dims[1] * WIDTH) {
        if (t->type == TYPE_F16)
            ((uint16_t *)t->data)[at] = f32_to_f16(60000);
        else
            ((float *)t->data)[at] = 60000;
    }
}

/* Runs a batch in which one row has a spike, unless that is negative. Rows of other sequences must be right,
 * and so must those before it, whose KV cache another request may share. The spike's sequence starts anew. */
static void compare_around_spike(pair *both, const int counts[SEQUENCES], int spike) {
    const float *results[2];
    int rows = 0;
    for (int side = 0; side < 2; side++) {
        runner *r = side ? &both->cpu : &both->gpu;
        batch *work = next_batch(r, counts, 1);
        rows = work->rows;
        for (int row = 0; row < rows; row++)
            r->residual[(size_t)row * WIDTH] = row == spike && !side;
        results[side] = run_batch(r, work).residual;
        r->lengths[0] = spike < 0 ? r->lengths[0] : 0;
    }
    size_t others = spike < 0 ? 0 : (size_t)counts[0];
    compare(both, results[0] + others * WIDTH, results[1] + others * WIDTH, rows - (int)others, WIDTH);
    if (spike >= 0)
        expect_nan(both, results[0] + (size_t)spike * WIDTH, WIDTH);
    if (spike >= 0 && !both->gpu.built.prog.bidirectional)
        compare(both, results[0], results[1], spike, WIDTH);
}

static void compare_spikes(pair *both) {
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        compare_around_spike(both, (int[SEQUENCES]){row_counts[i], i > 0}, row_counts[i] / 2);
        compare_around_spike(both, (int[SEQUENCES]){1, 1}, 0);
        compare_around_spike(both, (int[SEQUENCES]){0, 0, row_counts[i]}, -1);
    }
    stop_pair(both);
}

static void build_spiked_mlp(op_builder *p, const void *routed) {
    add_mlp(p, *(const bool *)routed);
    add_spike(p, gate_of(&p->ops[1]), 5);
    add_spike(p, up_of(&p->ops[1]), 5);
}

static void overflow_in_an_ffn_fails_only_its_row(void **state) {
    (void)state;
    need_gpu();
    for (int i = 0; i < 4; i++) {
        pair *both = start_pair((backend_options){.exact = i % 2}, build_spiked_mlp, &(bool){i / 2});
        snprintf(both->name, sizeof both->name, "spiked FFN %d", i);
        compare_spikes(both);
    }
    assert_int_equal(mismatches, 0);
}

typedef struct spiked_attention {
    int output; /* of q, k and v */
    bool bidirectional;
} spiked_attention;

static void build_spiked_attention(op_builder *p, const void *how) {
    const spiked_attention *c = how;
    p->prog.width = WIDTH;
    p->prog.bidirectional = c->bidirectional;
    add_attention(p, (attention_op){.heads = 5, .kv_heads = 5, .head_size = 32}, (rope_spec){0});
    add_spike(p, p->ops[1].matmul.parts[0].weight, (size_t)c->output);
}

static void overflow_in_attention_fails_only_its_sequence(void **state) {
    (void)state;
    need_gpu();
    static const backend_options modes[] = {
        {.cache = CACHE_F16}, {.exact = true}, {.cache = CACHE_Q8_0}, {.cache = CACHE_Q4_0}};
    for (size_t mode = 0; mode <= COUNT_OF(modes); mode++) {
        for (int which = 0; which < 3; which++) {
            spiked_attention c = {which * 160 + 150, mode == COUNT_OF(modes)};
            pair *both = start_pair(modes[mode % COUNT_OF(modes)], build_spiked_attention, &c);
            snprintf(both->name, sizeof both->name, "spiked %c, mode %zu", "qkv"[which], mode);
            compare_spikes(both);
        }
    }
    assert_int_equal(mismatches, 0);
}

static void build_hybrid(op_builder *p, const void *how) {
    static const program_recipe recipe = {
        TYPE_F16, 72, 40, 301, .heads = 6, .kv_heads = 2, .head_size = 24, .window = 20, .experts = 7};
    (void)how;
    p->prog = *random_hybrid(&p->mem, &p->seed, &recipe, true);
}

static void build_blocks(op_builder *p, const void *how) {
    (void)how;
    p->prog.width = WIDTH;
    for (int heads = 8; heads > 0; heads -= 5) {
        static const tensor_type types[] = {TYPE_F16, TYPE_F16, TYPE_F16};
        add_attention(p, (attention_op){.heads = heads, .kv_heads = 1, .head_size = 32}, (rope_spec){0});
        add_ffn(p, types, 64 * heads, ACTIVATION_SILU, false);
        add_experts(p, (experts_op){.used = EXPERTS}, types, EXPERTS, 32 * heads);
    }
}

/* Where one layer's operand has padding, a wider layer's has values. */
static void nan_does_not_outlive_its_request(void **state) {
    (void)state;
    need_gpu();
    for (int exact = 0; exact < 2; exact++) {
        pair *both = start_pair((backend_options){.exact = exact}, build_blocks, NULL);
        both->tolerance = 3 * TOLERANCE;
        for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
            snprintf(both->name, sizeof both->name, "%d rows after NaN, exact %d", row_counts[i], exact);
            both->gpu.lengths[0] = 0;
            batch *work = next_batch(&both->gpu, (int[SEQUENCES]){MAX_ROWS}, 1);
            memset(both->gpu.residual, 0xff, sizeof(float) * MAX_ROWS * WIDTH);
            expect_nan(both, run_batch(&both->gpu, work).residual, MAX_ROWS * WIDTH);
            compare_batch(both, (int[SEQUENCES]){0, row_counts[i]}, 1);
        }
        stop_pair(both);
    }
    assert_int_equal(mismatches, 0);
}

/* The first output of a matrix, for each expert. */
static void damage(const tensor *t) {
    size_t each = t->size / t->dims[2];
    for (size_t at = 0; at < t->size; at += each)
        memset((uint8_t *)t->data + at, 0xff, each / t->dims[1]);
}

static void build_damaged(op_builder *p, const void *index) {
    build_hybrid(p, NULL);
    const op *o = &p->prog.ops[*(const int *)index];
    if (o->kind == OP_MATMUL)
        damage(o->matmul.parts[o->matmul.part_count - 1].weight);
    else if (o->kind == OP_DELTA)
        ((float *)o->delta.decay)[0] = NAN;
    else
        damage(up_of(o));
}

static void damage_in_any_op_reaches_the_logits(void **state) {
    (void)state;
    need_gpu();
    static pair both;
    op_builder whole = {0};
    build_hybrid(&whole, NULL);
    for (int index = 0; index < whole.prog.op_count; index++) {
        const op *o = &whole.prog.ops[index];
        if (o->kind != OP_DELTA && o->kind != OP_FFN && o->kind != OP_EXPERTS && o->out != SLOT_QKV)
            continue;
        start(&both.gpu, true, (backend_options){0}, build_damaged, &index);
        for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
            snprintf(both.name, sizeof both.name, "damaged op %d, %d rows", index, row_counts[i]);
            both.gpu.lengths[0] = 0;
            batch *work = next_batch(&both.gpu, (int[SEQUENCES]){row_counts[i]}, 1);
            expect_nan(&both, run_batch(&both.gpu, work).logits, row_counts[i] * whole.prog.vocabulary);
        }
        stop(&both.gpu);
    }
    arena_free(&whole.mem);
    assert_int_equal(mismatches, 0);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(large_hidden_values_give_the_right_result),
        cmocka_unit_test(overflow_in_an_ffn_fails_only_its_row),
        cmocka_unit_test(overflow_in_attention_fails_only_its_sequence),
        cmocka_unit_test(nan_does_not_outlive_its_request),
        cmocka_unit_test(damage_in_any_op_reaches_the_logits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
