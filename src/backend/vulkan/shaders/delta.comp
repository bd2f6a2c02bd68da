/* The gated delta rule in three stages, with a thread for each value of a padded head. A state is each value
 * head's matrix, as [i / 4][j][i % 4], and then the convolution's inputs: those of position p in row p %
 * CONV_RING_ROWS. */
#version 460
#include "common.glsl"
#include "workgroup.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int STAGE = DELTA_CONVOLVE;
layout(constant_id = 2) const int SIZE = 128; /* the workgroup's */
JOB(delta_job);

const int QUADS = SIZE / 4;
const int RUN = 8; /* rows whose keys and queries are fetched together */

shared vec4 fetched[RUN * 2 * QUADS];
shared float results[SIZE];

int thread, all_heads;

floats inputs_of(int row) {
    return floats(item_at(job.from, row, 4 * job.from_stride));
}

floats prepared_at(int row, int head) {
    return floats(item_at(job.prepared, row * all_heads + head, 4 * (SIZE + 4)));
}

floats kept_inputs(device_row row, int position, int head) {
    int lines = job.value_heads * SIZE + position % CONV_RING_ROWS * all_heads + head;
    return floats(item_at(row.state + uint(job.offset), lines, 4 * SIZE));
}

/* Near 0, log(1 + x) would lose most of x. */
float softplus(float x) {
    float grown = exp(limited(x, -80, 20));
    return x > 20 ? x : grown < 0.01 ? grown * (1 - grown * (0.5 - grown / 3)) : log(1 + grown);
}

void prepare_gates(int row, int value_head) {
    int run = job.grouped != 0 ? job.value_heads / job.key_heads : job.value_heads;
    int at = (all_heads + job.value_heads) * job.head_size + value_head / run * 2 * run + value_head % run;
    float rate = softplus(inputs_of(row).at[at + run] + floats(job.decay_bias).at[value_head]);
    floats to = prepared_at(row, 2 * job.key_heads + value_head);
    to.at[SIZE] = exp(floats(job.decay).at[value_head] * rate);
    to.at[SIZE + 1] = sigmoid(inputs_of(row).at[at]);
}

void convolve(int index, int head) {
    device_row row = row_array(job.rows).at[index];
    int channel = head * job.head_size + thread;
    float x = 0;
    for (int back = min(job.tap_count - 1, row.position); back >= 0 && thread < job.head_size; back--) {
        float earlier = row.position - back >= row.start
                            ? inputs_of(index - back).at[channel]
                            : kept_inputs(row, row.position - back, head).at[thread];
        x = fma(floats(job.taps).at[(channel + 1) * job.tap_count - 1 - back], earlier, x);
    }
    x *= sigmoid(x);
    if (head < 2 * job.key_heads)
        x *= inversesqrt(workgroup_sum(x * x) + 1e-6) *
             (head < job.key_heads ? inversesqrt(float(job.head_size)) : 1);
    else if (thread == 0)
        prepare_gates(index, head - 2 * job.key_heads);
    prepared_at(index, head).at[thread] = x;
}

/* A thread holds a column of the matrix through the whole segment. Its results take the place of v. */
void recur(int segment, int value_head) {
    int first = ints(job.first_rows).at[segment];
    device_row row = row_array(job.rows).at[first];
    int key_head =
        job.grouped != 0 ? value_head / (job.value_heads / job.key_heads) : value_head % job.key_heads;
    int end = first + row.end - row.start;
    float_quads stored = float_quads(item_at(row.state + uint(job.offset), value_head, 4 * SIZE * SIZE));
    vec4 column[QUADS];
    [[unroll]] for (int i = 0; i < QUADS; i++) {
        vec4 kept = stored.at[i * SIZE + thread];
        column[i] = row.start == 0 ? vec4(0) : kept;
    }
    [[dont_unroll]] for (int at = first; at < end; at++) {
        int slot = (at - first) % RUN * 2 * QUADS;
        floats mine = prepared_at(at, 2 * job.key_heads + value_head);
        float value = mine.at[thread], decay = mine.at[SIZE], rate = mine.at[SIZE + 1];
        if (slot == 0) {
            barrier();
            for (int i = thread; i < min(RUN, end - at) * 2 * QUADS; i += SIZE)
                fetched[i] =
                    float_quads(prepared_at(at + i / (2 * QUADS), i / QUADS % 2 * job.key_heads + key_head))
                        .at[i % QUADS];
            barrier();
        }
        vec4 recalled = vec4(0), result = vec4(0);
        [[unroll]] for (int i = 0; i < QUADS; i++) {
            column[i] *= decay;
            recalled = fma(fetched[slot + QUADS + i], column[i], recalled);
        }
        vec4 change = vec4((value - dot(recalled, vec4(1))) * rate);
        [[unroll]] for (int i = 0; i < QUADS; i++) {
            column[i] = fma(fetched[slot + QUADS + i], change, column[i]);
            result = fma(fetched[slot + i], column[i], result);
        }
        mine.at[thread] = dot(result, vec4(1));
    }
    [[unroll]] for (int i = 0; i < QUADS; i++)
        stored.at[i * SIZE + thread] = column[i];
}

/* Also keeps the last inputs, now that the convolution has read the earlier ones. */
void gate(int index, int head) {
    device_row row = row_array(job.rows).at[index];
    bool is_real = thread < job.head_size;
    if (row.position >= row.end - CONV_RING_ROWS)
        kept_inputs(row, row.position, head).at[thread] =
            is_real ? inputs_of(index).at[head * job.head_size + thread] : 0;
    int value_head = head - 2 * job.key_heads;
    if (value_head < 0)
        return;
    float x = prepared_at(index, head).at[thread];
    x *= inversesqrt(workgroup_sum(x * x) / job.head_size + job.epsilon);
    if (is_real) {
        float z = inputs_of(index).at[(all_heads + value_head) * job.head_size + thread];
        results[thread] = x * floats(job.norm).at[thread] * sigmoid(z) * (job.sigmoid_gate != 0 ? 1 : z);
    }
    barrier();
    words to = words(item_at(job.operand, index, 2 * operand_stride(job.value_heads * job.head_size)));
    if (2 * thread < job.head_size)
        to.at[value_head * job.head_size / 2 + thread] =
            to_halves(vec2(results[2 * thread], results[2 * thread + 1]));
}

void main() {
    thread = int(gl_LocalInvocationID.x);
    all_heads = 2 * job.key_heads + job.value_heads;
    if (STAGE == DELTA_CONVOLVE)
        convolve(int(gl_WorkGroupID.y), int(gl_WorkGroupID.x));
    else if (STAGE == DELTA_RECUR)
        recur(int(gl_WorkGroupID.y), int(gl_WorkGroupID.x));
    else
        gate(int(gl_WorkGroupID.y), int(gl_WorkGroupID.x));
}
