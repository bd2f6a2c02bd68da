/* Attention and the delta rule against their definitions in program.h, worked out naively in doubles. */
#include "support.h"

#include <math.h>

#include "backend/cpu/cpu_backend.h"
#include "random_model.h"

enum {
    ROWS = 600,
    HEADS = 4,
    FEWER_HEADS = 2,
    SIZE = 40,
    OUTPUTS = HEADS * SIZE,
    TAPS = 4,
    FILTERED = (2 * FEWER_HEADS + HEADS) * SIZE,
};

static arena mem;
static uint64_t seed = 11;

/* The root of the mean squared error, over that of the expected values. */
static double relative_error(op only, const float *in, cache_type cache, const double *expected) {
    static const int32_t pages[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    only.out = SLOT_MIXED;
    only.out_width = OUTPUTS;
    float *identity = ARENA_NEW(&mem, float, OUTPUTS *OUTPUTS);
    require(identity);
    for (int i = 0; i < OUTPUTS; i++)
        identity[i * OUTPUTS + i] = 1;
    tensor copy = {.type = TYPE_F32,
                   .dims = {OUTPUTS, OUTPUTS, 1, 1},
                   .size = sizeof(float) * OUTPUTS * OUTPUTS,
                   .data = identity};
    op ops[] = {
        only,
        {OP_MATMUL, SLOT_MIXED, SLOT_RESIDUAL, OUTPUTS, OUTPUTS, .matmul = {.parts = {{&copy, NULL}}, 1}}};
    program prog = {ops, 2, .width = only.in_width};
    error err;
    backend_options options = {
        .threads = 1, .cache = cache, .context = ROWS, .max_rows = ROWS, .cache_tokens = ROWS};
    backend *self = cpu_backend_create(&prog, &options, &err);
    assert_ok(self, &err);
    batch work = {&(segment){.rows = ROWS, .pages = pages}, 1, ROWS, .residual = in};
    batch_result result;
    assert_ok(self->calls->run(self, &work, &result, &err), &err);
    double errors = 0, squares = 0;
    for (int i = 0; i < ROWS * OUTPUTS; i++) {
        errors += pow(result.residual[i] - expected[i], 2);
        squares += pow(expected[i], 2);
    }
    backend_destroy(self);
    return sqrt(errors / squares);
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static void attend(const op *o, const float *in, int row, int head, double out[SIZE]) {
    const float *query = in + row * o->in_width + 2 * head * SIZE;
    double total = 0;
    for (int seen = o->attention.window ? MAX(row + 1 - o->attention.window, 0) : 0; seen <= row; seen++) {
        const float *key = in + seen * o->in_width + (2 * HEADS + head / (HEADS / FEWER_HEADS)) * SIZE;
        double score = 0;
        for (int i = 0; i < SIZE; i++)
            score += (double)query[i] * key[i];
        double weight = exp(score * o->attention.scale);
        total += weight;
        for (int i = 0; i < SIZE; i++)
            out[i] += weight * key[FEWER_HEADS * SIZE + i];
    }
    for (int i = 0; i < SIZE; i++)
        out[i] *= sigmoid(query[SIZE + i]) / total;
}

static void gated_attention_in_pages_and_in_a_ring(void **state) {
    (void)state;
    static const double limits[] = {
        [CACHE_F32] = 2e-6, [CACHE_F16] = 1e-3, [CACHE_Q8_0] = 0.015, [CACHE_Q4_0] = 0.17};
    for (int window = 0; window <= 300; window += 300) {
        op o = {OP_ATTENTION, .in_width = 2 * (HEADS + FEWER_HEADS) * SIZE,
                .attention = {HEADS, FEWER_HEADS, SIZE, 0.5f, window, .gated = true}};
        const float *in = random_floats(&mem, &seed, (size_t)ROWS * o.in_width, 1);
        double *expected = ARENA_NEW(&mem, double, ROWS *OUTPUTS);
        require(expected);
        for (int i = 0; i < ROWS * HEADS; i++)
            attend(&o, in, i / HEADS, i % HEADS, expected + i * SIZE);
        for (size_t cache = 0; cache < COUNT_OF(limits); cache++) {
            double off = relative_error(o, in, (cache_type)cache, expected);
            if (!(off < limits[cache]))
                fail_msg("with a cache of %s the error is %g", type_name(cache_tensor_type(cache)), off);
        }
    }
    arena_free(&mem);
}

static void scale_to_length(double x[SIZE], double epsilon, double length) {
    double squares = epsilon;
    for (int i = 0; i < SIZE; i++)
        squares += x[i] * x[i];
    for (int i = 0; i < SIZE; i++)
        x[i] *= length / sqrt(squares);
}

static void filter_row(const op *o, const float *in, int row, double x[FILTERED]) {
    for (int c = 0; c < FILTERED; c++) {
        x[c] = 0;
        for (int j = MAX(TAPS - 1 - row, 0); j < TAPS; j++)
            x[c] += (double)o->delta.filter[c * TAPS + j] * in[(row - (TAPS - 1) + j) * o->in_width + c];
        x[c] *= sigmoid(x[c]);
    }
    for (int head = 0; head < 2 * FEWER_HEADS; head++)
        scale_to_length(x + head * SIZE, 1e-6, head < FEWER_HEADS ? 1 / sqrt(SIZE) : 1);
}

static void step_head(const delta_op *d, const float *row, const double *x, int head, double s[SIZE][SIZE],
                      double *out) {
    const double *q = x + head % FEWER_HEADS * SIZE, *k = q + FEWER_HEADS * SIZE,
                 *v = x + (2 * FEWER_HEADS + head) * SIZE;
    const float *z = row + FILTERED + head * SIZE, *b = row + FILTERED + OUTPUTS + head;
    double decay = exp(d->decay[head] * log1p(exp((double)b[HEADS] + d->decay_bias[head])));
    for (int j = 0; j < SIZE; j++) {
        double change = v[j];
        for (int i = 0; i < SIZE; i++) {
            s[i][j] *= decay;
            change -= k[i] * s[i][j];
        }
        for (int i = 0; i < SIZE; i++) {
            s[i][j] += k[i] * change * sigmoid(*b);
            out[j] += q[i] * s[i][j];
        }
    }
    scale_to_length(out, d->out_norm.epsilon * SIZE, sqrt(SIZE));
    for (int j = 0; j < SIZE; j++)
        out[j] *= d->out_norm.weight[j] * z[j] * sigmoid(z[j]);
}

static void the_delta_rule(void **state) {
    (void)state;
    static const float decay[HEADS] = {-0.001f, -0.1f, -2, -90};
    static double states[HEADS][SIZE][SIZE], expected[ROWS * OUTPUTS];
    op o = {OP_DELTA, .in_width = FILTERED + OUTPUTS + 2 * HEADS,
            .delta = {FEWER_HEADS, HEADS, SIZE, TAPS, .decay = decay}};
    o.delta.filter = random_floats(&mem, &seed, FILTERED * TAPS, 1);
    o.delta.decay_bias = random_floats(&mem, &seed, HEADS, 1);
    o.delta.out_norm = (norm){.weight = random_floats(&mem, &seed, SIZE, 1), .epsilon = 1e-6f};
    const float *in = random_floats(&mem, &seed, (size_t)ROWS * o.in_width, 2);
    for (int row = 0; row < ROWS; row++) {
        double x[FILTERED];
        filter_row(&o, in, row, x);
        for (int head = 0; head < HEADS; head++)
            step_head(&o.delta, in + row * o.in_width, x, head, states[head],
                      expected + row * OUTPUTS + head * SIZE);
    }
    assert_true(relative_error(o, in, CACHE_F16, expected) < 1e-5);
    arena_free(&mem);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gated_attention_in_pages_and_in_a_ring),
        cmocka_unit_test(the_delta_rule),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
