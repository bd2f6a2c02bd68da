/* Residual streams, n-gram embeddings, matmuls into parts of a row and the delta rule's other forms, on CUDA
 * against the CPU. Without a GPU every test is skipped. */
#include <math.h>
#include <stdio.h>

#include "gpu_bits.h"
#include "random_model.h"
#include "support.h"

typedef struct streams_case streams_case;
typedef void layer_builder(op_builder *p, const streams_case *c);

struct streams_case {
    layer_builder *add;
    int streams, size;
    int variant; /* as each builder says */
};

enum {
    TOKENS = 12, /* so few that n-grams meet their boundary */
    RANK = 20,
};

static op *add_gate(op_builder *p, const streams_case *c, gate_form form, slot in, int in_width, slot out,
                    int out_width) {
    op *o = add_op(p, OP_GATE, in, in_width, out, out_width);
    o->gate = (gate_op){.form = form, .streams = c->streams, .column = RANK};
    return o;
}

static void add_stream_norm(op_builder *p, const streams_case *c, slot out) {
    norm *how = &add_op(p, OP_NORM, SLOT_RESIDUAL, p->prog.width, out, p->prog.width)->norm;
    *how = random_norm(p, p->prog.width, false);
    how->group = c->size;
    how->weight_spans_groups = true;
}

static void add_gated(op_builder *p, const streams_case *c) {
    int width = p->prog.width;
    add_stream_norm(p, c, SLOT_QKV);
    add_linear(p, TYPE_F16, SLOT_QKV, width, SLOT_GATES, RANK + c->streams);
    add_gate(p, c, GATE_LOW_RANK, SLOT_GATES, RANK + c->streams, SLOT_BRANCH, RANK);
    add_linear(p, TYPE_F16, SLOT_BRANCH, RANK, SLOT_MIXED, width);
    add_gate(p, c, GATE_READ, SLOT_QKV, width, SLOT_NORMED, c->size);
    add_linear(p, TYPE_F16, SLOT_NORMED, c->size, SLOT_BRANCH, c->size);
    add_gate(p, c, GATE_WRITE, SLOT_BRANCH, c->size, SLOT_RESIDUAL, width);
}

static void add_mixed_read(op_builder *p, const streams_case *c, int gates) {
    int width = p->prog.width;
    float *ones = random_vector(p, width, 1);
    for (int i = 0; i < width; i++)
        ones[i] = 1;
    stream_mix *mix = &add_gate(p, c, GATE_MIX_READ, SLOT_RESIDUAL, width, SLOT_MIXED, c->size)->gate.mix;
    *mix = (stream_mix){{ones, .epsilon = 1e-6f}, .iterations = c->variant, .epsilon = 1e-3f};
    mix->weight = random_matrix(p, TYPE_F32, width, gates);
    mix->scales = random_vector(p, 3, 2);
    mix->bias = random_vector(p, gates, 1);
    p->prog.slot_widths[SLOT_GATES] = MAX(p->prog.slot_widths[SLOT_GATES], gates);
    add_op(p, OP_NORM, SLOT_MIXED, c->size, SLOT_NORMED, c->size)->norm = random_norm(p, c->size, false);
}

/* The variant is the number of Sinkhorn iterations. A read without a write follows, as before the head. */
static void add_mixed(op_builder *p, const streams_case *c) {
    for (int i = 0; i < 2; i++) {
        add_mixed_read(p, c, (2 + c->streams) * c->streams);
        add_linear(p, TYPE_F16, SLOT_NORMED, c->size, SLOT_BRANCH, c->size);
        add_gate(p, c, GATE_MIX_WRITE, SLOT_BRANCH, c->size, SLOT_RESIDUAL, p->prog.width);
    }
    add_op(p, OP_SCALE, SLOT_RESIDUAL, p->prog.width, SLOT_RESIDUAL, p->prog.width)->scale.factor = 0.5f;
    add_mixed_read(p, c, c->streams);
    add_linear(p, TYPE_F16, SLOT_NORMED, c->size, SLOT_RESIDUAL, p->prog.width);
}

/* The variant is the number of taps. */
static void add_ngrams(op_builder *p, const streams_case *c) {
    enum {
        HEAD = 32,
        ROWS = 101
    };
    static const ngram_hash hash = {
        3, 2, 5, {1234567891234567, 7654321987, 99991}, {0, 23, 52, 83}, {23, 29, 31, 18}};
    int width = p->prog.width, found = ngram_heads(&hash) * HEAD;
    for (const op *o = p->ops; o < p->ops + p->prog.op_count; o++)
        if (o->kind == OP_EMBED && o->embed.ngrams) {
            add_gated(p, c);
            return;
        }
    add_stream_norm(p, c, SLOT_MIXED);
    add_op(p, OP_EMBED, SLOT_NORMED, found, SLOT_NORMED, found)->embed =
        (embed_op){random_matrix(p, TYPE_Q8_0, HEAD, ROWS), .scale = 3, .ngrams = &hash};
    add_linear(p, TYPE_F16, SLOT_NORMED, found, SLOT_QKV, width + c->size);
    ngram_gate *spec =
        &add_gate(p, c, GATE_NGRAMS, SLOT_QKV, width + c->size, SLOT_RESIDUAL, width)->gate.ngrams;
    *spec = (ngram_gate){.filter = random_vector(p, c->variant * width, 1), c->variant, hash.size};
    spec->key_norm = random_norm(p, width, false);
    spec->value_norm = random_norm(p, width, false);
}

/* One matrix for every stream. */
static void add_grouped(op_builder *p, const streams_case *c) {
    add_stream_norm(p, c, SLOT_QKV);
    linear each = random_linear(p, TYPE_F16, c->size, c->size, false);
    add_op(p, OP_MATMUL, SLOT_QKV, p->prog.width, SLOT_RESIDUAL, p->prog.width)->matmul =
        (matmul_op){.parts = {each}, 1, .groups = c->streams};
}

/* The input comes from two matmuls, its end first. The variant's bits are `grouped` and `sigmoid_gate`. */
static void add_delta(op_builder *p, const streams_case *c) {
    delta_op spec = {2, 6, 20, 4, .grouped = c->variant & 1, .sigmoid_gate = c->variant & 2};
    int width = p->prog.width, values = spec.value_heads * spec.head_size;
    int filtered = 2 * spec.key_heads * spec.head_size + values,
        inputs = filtered + values + 2 * spec.value_heads;
    float *decay = random_vector(p, spec.value_heads, 0.5f);
    for (int i = 0; i < spec.value_heads; i++)
        decay[i] = -fabsf(decay[i]);
    spec.decay = decay;
    spec.decay_bias = random_vector(p, spec.value_heads, 1);
    spec.filter = random_vector(p, filtered * spec.taps, 1);
    spec.out_norm = random_norm(p, spec.head_size, false);
    add_norm(p, false);
    for (int column = 132, end = inputs; end; end = column, column = 0) {
        linear part = random_linear(p, TYPE_F16, width, end - column, true);
        add_op(p, OP_MATMUL, SLOT_NORMED, width, SLOT_QKV, inputs)->matmul =
            (matmul_op){{part}, 1, .column = column};
    }
    add_op(p, OP_DELTA, SLOT_QKV, inputs, SLOT_MIXED, values)->delta = spec;
    add_linear(p, TYPE_F16, SLOT_MIXED, values, SLOT_RESIDUAL, width);
}

static const streams_case cases[] = {
    {add_delta, 1, 72, 1},   {add_delta, 1, 72, 2},    {add_gated, 3, 44, 0},   {add_gated, 4, 256, 0},
    {add_ngrams, 3, 20, 4},  {add_ngrams, 2, 1028, 1}, {add_mixed, 3, 44, 1},   {add_mixed, 4, 256, 20},
    {add_grouped, 3, 44, 0}, {add_grouped, 2, 256, 0}, {add_mixed, 2, 4100, 3},
};

/* The embedding gives every stream a copy. */
static void build_streams(op_builder *p, const void *how) {
    const streams_case *c = how;
    p->prog.width = c->size;
    add_embedding(p, TYPE_F16, TOKENS, 0);
    p->ops->in_width = p->ops->out_width = p->prog.width = c->streams * c->size;
    c->add(p, c);
    if (c->size < 4096)
        c->add(p, c);
    add_head(p, TYPE_F16, TOKENS);
}

static void streams_match(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pair *both = start_pair((backend_options){0}, build_streams, &cases[i]);
        snprintf(both->name, sizeof both->name, "case %zu", i);
        both->tolerance = 2 * TOLERANCE; /* there are up to a dozen products in a row */
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

/* On the CPU, and streamed over the bus. */
static void offloaded_parts_of_a_row_match(void **state) {
    (void)state;
    need_gpu();
    for (int i = 0; i < 2; i++) {
        offloading.counts.layers[OFFLOAD_PROJECTIONS] = 2;
        offloading.rates = i ? (offload_rates){1, 1, 1e9} : (offload_rates){1e3, 1e9, 1};
        pair *both = start_pair((backend_options){0}, build_streams, &cases[0]);
        snprintf(both->name, sizeof both->name, "offloaded %d", i);
        both->tolerance = 2 * TOLERANCE;
        compare_ragged_batches(both);
    }
    assert_int_equal(mismatches, 0);
}

static void exact_bits_depend_on_the_sequence_alone(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_same_bits(CACHE_F16, build_streams, &cases[i]);
    assert_int_equal(mismatches, 0);
}

static void saved_states_hold_only_their_own_tokens(void **state) {
    (void)state;
    need_gpu();
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (cases[i].add == add_delta || cases[i].add == add_ngrams)
            check_saved_bytes(CACHE_F16, build_streams, &cases[i]);
    assert_int_equal(mismatches, 0);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_match),
        cmocka_unit_test(offloaded_parts_of_a_row_match),
        cmocka_unit_test(exact_bits_depend_on_the_sequence_alone),
        cmocka_unit_test(saved_states_hold_only_their_own_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
