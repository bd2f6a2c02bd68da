/* Makes an operand's row of the start of each query in latent attention, and routes it to its head's
 * matrices. */
#version 460
#include "common.glsl"

layout(local_size_x = HEAD_THREADS) in;
JOB(latent_job);

void main() {
    int head = int(gl_WorkGroupID.x), row = int(gl_WorkGroupID.y),
        index = row * int(gl_NumWorkGroups.x) + head;
    floats from = floats(item_at(job.qkv, row, 4 * job.qkv_stride) + 4 * uint(head * job.query_stride));
    words to = words(item_at(job.operand, index, 2 * operand_stride(job.width)));
    for (int i = int(gl_LocalInvocationID.x); 2 * i < job.width; i += HEAD_THREADS)
        to.at[i] = to_halves(vec2(from.at[2 * i], from.at[2 * i + 1]));
    if (gl_LocalInvocationID.x == 0)
        route_array(job.routes).at[index] = route(head, 1);
}
