/* Merges a query's partial results with its sink, gates them, and writes the operand. */
#version 460
#include "common.glsl"
#include "cache.glsl"
#include "rotation.glsl"

layout(local_size_x = HEAD_THREADS) in;
JOB(merge_job);

shared vec2 tops_and_totals[MOST_SPLITS];

void main() {
    int thread = int(gl_LocalInvocationID.x), head = int(gl_WorkGroupID.x), index = int(gl_WorkGroupID.y);
    int row = int_or(index, job.list, job.is_tiled != 0 ? 2 * index : index, job.partials);
    if (job.is_tiled != 0) {
        if (gl_WorkGroupID.z >= int_or(0, job.list, 2 * index + 1, job.partials))
            return;
        index = row += int(gl_WorkGroupID.z);
    }
    int first = (index * job.heads + head) * job.splits;
    if (thread < job.splits)
        tops_and_totals[thread] = partial_at(job.partials, first + thread).at[SIZE / 4].xy;
    float sink = float_or(LOWEST, job.sinks, head, job.partials), top = sink;
    barrier();
    for (int split = 0; split < job.splits; split++)
        top = max(top, tops_and_totals[split].x);
    for (int pair = thread; pair < SIZE / 2; pair += HEAD_THREADS) {
        float total = job.sinks != 0 ? exp(sink - top) : 0;
        vec2 sum = vec2(0);
        for (int split = 0; split < job.splits; split++) {
            float factor = exp(tops_and_totals[split].x - top);
            total = fma(factor, tops_and_totals[split].y, total);
            sum += factor * float_pairs(partial_at(job.partials, first + split)).at[pair];
        }
        heads[2 * pair] = sum.x / total;
        heads[2 * pair + 1] = sum.y / total;
    }
    if (BITS == 4) {
        barrier();
        rotate(0);
    }
    words to = words(item_at(job.operand, row, 2 * operand_stride(job.heads * job.head_size)));
    floats gates = floats(item_at(job.gates, row, 4 * job.qkv_stride) + 4 * uint(head * job.gate_stride));
    for (int pair = thread; pair < job.head_size / 2; pair += HEAD_THREADS) {
        vec2 x = vec2(heads[2 * pair], heads[2 * pair + 1]);
        if (job.gates != 0)
            x *= vec2(sigmoid(gates.at[2 * pair]), sigmoid(gates.at[2 * pair + 1]));
        to.at[head * job.head_size / 2 + pair] = to_halves(x);
    }
}
