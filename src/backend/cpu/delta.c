/* Heads are padded with zeros to a multiple of BLOCK, and numbered as they lie in the input: q, k, v, z. A
 * state is each filtered head's last inputs, [head][taps - 1][padded], and then the matrices, [value
 * head][BLOCK of columns][row][BLOCK]. Columns do not affect each other, so one BLOCK of them stays in the L1
 * cache while a run of rows passes. */
#include "backend/cpu/delta.h"

#include <math.h>
#include <string.h>

#include "backend/cpu/scalar.h"
#include "base/util.h"

enum {
    RUN_ROWS = 32,
};

static int padded_size(const delta_op *spec) {
    return ROUND_UP(spec->head_size, BLOCK);
}

static int filtered_heads(const delta_op *spec) {
    return 2 * spec->key_heads + spec->value_heads;
}

static size_t history_floats(const delta_op *spec) {
    return (size_t)filtered_heads(spec) * (spec->taps - 1) * padded_size(spec);
}

static size_t filter_floats(const delta_op *spec) {
    return (size_t)filtered_heads(spec) * spec->taps * padded_size(spec);
}

size_t delta_scratch_floats(const delta_op *spec) {
    return (size_t)(4 * RUN_ROWS + spec->taps - 1) * padded_size(spec);
}

size_t delta_constant_floats(const delta_op *spec) {
    return filter_floats(spec) + 2 * (size_t)spec->head_size;
}

/* Writes the convolution's weights as [head][tap][padded], then the RMSNorm weights that normalize and scale
 * q and k. */
void delta_prepare(const delta_op *spec, float *constants) {
    const int size = spec->head_size;
    for (int channel = 0; channel < filtered_heads(spec) * size; channel++)
        for (int j = 0; j < spec->taps; j++)
            constants[(channel / size * spec->taps + j) * padded_size(spec) + channel % size] =
                spec->filter[channel * spec->taps + j];
    for (int i = 0; i < 2 * size; i++)
        constants[filter_floats(spec) + i] = i < size ? 1 / (float)size : 1 / sqrtf((float)size);
}

/* A run of one segment's rows. */
typedef struct run {
    const delta_job *job;
    const kernels *tier;
    float *state;
    int first_row, rows;
    float *queries, *keys, *values, *inputs; /* each [row][padded] */
} run;

static const float *input_head(const run *r, int row, int head) {
    return r->job->in + (size_t)(r->first_row + row) * r->job->in_width + head * r->job->spec->head_size;
}

static void read_rows(const run *r, int head, float *out) {
    const int size = r->job->spec->head_size, padded = padded_size(r->job->spec);
    for (int row = 0; row < r->rows; row++, out += padded) {
        memcpy(out, input_head(r, row, head), size * sizeof *out);
        for (int i = size; i < padded; i++)
            out[i] = 0;
    }
}

/* The fixed count lets the compiler use vectors. */
static void filter_block(float *restrict out, const float *restrict in, const float *restrict filter,
                         int taps, int stride) {
    for (int i = 0; i < BLOCK; i++)
        out[i] = filter[i] * in[i];
    for (int at = stride; at < taps * stride; at += stride)
        for (int i = 0; i < BLOCK; i++)
            out[i] += filter[at + i] * in[at + i];
}

static void filter_head(const run *r, int head, float *out) {
    const delta_op *spec = r->job->spec;
    const int padded = padded_size(spec), kept = (spec->taps - 1) * padded;
    const float *filter = r->job->constants + head * spec->taps * padded;
    float *history = r->state + head * kept;
    memcpy(r->inputs, history, kept * sizeof(float));
    read_rows(r, head, r->inputs + kept);
    memcpy(history, r->inputs + r->rows * padded, kept * sizeof(float));
    for (int row = 0; row < r->rows * padded; row += padded)
        for (int at = 0; at < padded; at += BLOCK)
            filter_block(out + row + at, r->inputs + row + at, filter + at, spec->taps, padded);
    r->tier->activate(out, NULL, r->rows * padded, ACTIVATION_SILU);
}

static void normalize_rows(const run *r, float *rows, const norm *how) {
    for (int row = 0; row < r->rows; row++, rows += padded_size(r->job->spec))
        r->tier->normalize(rows, rows, r->job->spec->head_size, how);
}

static delta_gates gates_of(const run *r, int row, int head) {
    const delta_op *spec = r->job->spec;
    const float *b = input_head(r, row, filtered_heads(spec) + spec->value_heads);
    int together = spec->grouped ? spec->value_heads / spec->key_heads : spec->value_heads;
    b += head / together * together; /* past the a of earlier runs */
    float a = b[together + head] + spec->decay_bias[head];
    float exponent = spec->decay[head] * softplus(a);
    /* A decay factor below e^-40 is rounded to zero, or the state would fill with slow subnormal numbers. */
    return (delta_gates){exponent < -40 ? 0 : expf(exponent), sigmoid(b[head])};
}

/* From z in `inputs` to the head's result there. */
static void gate_outputs(const run *r) {
    const int count = r->rows * padded_size(r->job->spec);
    if (!r->job->spec->sigmoid_gate) {
        r->tier->activate(r->inputs, r->values, count, ACTIVATION_SILU);
        return;
    }
    r->tier->logistic(r->inputs, count, &(logistic_activation){1, 1, 0});
    multiply_values(r->inputs, r->values, (size_t)count);
}

static void run_value_head(const run *r, int head) {
    const delta_op *spec = r->job->spec;
    const int size = spec->head_size, padded = padded_size(spec);
    delta_gates gates[RUN_ROWS];
    for (int row = 0; row < r->rows; row++)
        gates[row] = gates_of(r, row, head);
    filter_head(r, 2 * spec->key_heads + head, r->values);
    for (int at = 0; at < padded; at += BLOCK)
        r->tier->recur(
            &(recurrence){.state = r->state + history_floats(spec) + ((size_t)head * padded + at) * size,
                          .size = size,
                          .rows = r->rows,
                          .stride = padded,
                          .queries = r->queries,
                          .keys = r->keys,
                          .values = r->values + at,
                          .gates = gates});
    normalize_rows(r, r->values, &spec->out_norm);
    read_rows(r, filtered_heads(spec) + head, r->inputs);
    gate_outputs(r);
    for (int row = 0; row < r->rows; row++)
        memcpy(r->job->out + ((size_t)(r->first_row + row) * spec->value_heads + head) * size,
               r->inputs + row * padded, size * sizeof(float));
}

typedef struct loop {
    const delta_job *job;
    const kernels *tier;
    const segment *segments;
} loop;

static void run_task(void *context, size_t index, int worker) {
    const loop *all = context;
    const delta_job *job = all->job;
    const delta_op *spec = job->spec;
    const segment *part = &all->segments[index / spec->key_heads];
    const int key_head = (int)(index % spec->key_heads), each = RUN_ROWS * padded_size(spec);
    const float *weights = job->constants + filter_floats(spec), epsilon = 1e-6f / (float)spec->head_size;
    float *scratch = job->scratch + worker * delta_scratch_floats(spec);
    run r = {job,
             all->tier,
             (float *)(job->states + part->state * job->state_stride),
             .queries = scratch,
             .keys = scratch + each,
             .values = scratch + 2 * each,
             .inputs = scratch + 3 * each};
    for (const segment *before = all->segments; before < part; before++)
        r.first_row += before->rows;
    for (int left = part->rows; left > 0; left -= r.rows, r.first_row += r.rows) {
        r.rows = MIN(left, RUN_ROWS);
        filter_head(&r, key_head, r.queries);
        filter_head(&r, spec->key_heads + key_head, r.keys);
        normalize_rows(&r, r.queries, &(norm){.weight = weights, .epsilon = epsilon});
        normalize_rows(&r, r.keys, &(norm){.weight = weights + spec->head_size, .epsilon = epsilon});
        for (int i = 0, served = spec->value_heads / spec->key_heads; i < served; i++)
            run_value_head(&r, spec->grouped ? key_head * served + i : key_head + i * spec->key_heads);
    }
}

void delta_run(const cpu_context *cpu, const delta_job *job, const batch *work) {
    pool_run(cpu->workers, (size_t)work->segment_count * job->spec->key_heads, run_task,
             &(loop){job, cpu->tier, work->segments});
}
