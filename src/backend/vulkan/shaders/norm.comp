/* RMSNorm and LayerNorm, into values or an operand or both. A workgroup takes one run of a row. */
#version 460
#include "common.glsl"
#include "workgroup.glsl"

layout(local_size_x = ROW_THREADS) in;
JOB(norm_job);

/* A thread's first quads stay in registers, and their loads overlap. */
const int KEPT = 4;

int row, first, quads;
float_quads from;

vec4 weight_at(int i) {
    return float_quads(job.weight).at[(job.weight_spans_groups != 0 ? first : 0) + i];
}

void leave(int i, vec4 x) {
    if (job.bias != 0)
        x += float_quads(job.bias).at[(job.weight_spans_groups != 0 ? first : 0) + i];
    if (job.to != 0) {
        float_quads to = float_quads(item_at(job.to, row, 4 * job.width * job.groups));
        x = job.adds != 0 ? x + to.at[first + i] : x;
        to.at[first + i] = x;
    }
    if (job.operand != 0)
        word_pairs(item_at(job.operand, row, 2 * operand_stride(job.width * job.groups))).at[first + i] =
            to_halves(x);
}

void main() {
    int thread = int(gl_LocalInvocationID.x);
    row = int(gl_WorkGroupID.x);
    quads = job.width / 4;
    first = int(gl_WorkGroupID.y) * quads;
    from = float_quads(item_at(job.from, row, 4 * job.width * job.groups) + 16 * uint(first));
    if (job.weight == 0) {
        for (int i = thread; i < quads; i += ROW_THREADS)
            leave(i, from.at[i]);
        return;
    }
    float mean = 0, squares = 0;
    if (job.centered != 0) {
        for (int i = thread; i < quads; i += ROW_THREADS)
            mean += dot(from.at[i], vec4(1));
        mean = workgroup_sum(mean) / job.width;
    }
    vec4 kept[KEPT];
    [[unroll]] for (int j = 0; j < KEPT; j++) {
        int i = min(thread + j * ROW_THREADS, quads - 1);
        vec4 x = from.at[i] - mean;
        kept[j] = x * weight_at(i);
        squares += thread + j * ROW_THREADS < quads ? dot(x, x) : 0;
    }
    for (int i = thread + KEPT * ROW_THREADS; i < quads; i += ROW_THREADS)
        squares += dot(from.at[i] - mean, from.at[i] - mean);
    float factor = inversesqrt(workgroup_sum(squares) / job.width + job.epsilon);
    [[unroll]] for (int j = 0; j < KEPT; j++)
        if (thread + j * ROW_THREADS < quads)
            leave(thread + j * ROW_THREADS, kept[j] * factor);
    for (int i = thread + KEPT * ROW_THREADS; i < quads; i += ROW_THREADS)
        leave(i, (from.at[i] - mean) * weight_at(i) * factor);
}
