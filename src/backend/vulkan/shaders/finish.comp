/* Finishes a product from its partial sums, which are in job.operand. job.inputs counts the splits. */
#version 460
#include "common.glsl"
#include "product.glsl"

layout(local_size_x = ROW_THREADS) in;

void main() {
    int quad = int(gl_GlobalInvocationID.x), row = int(gl_WorkGroupID.y), splits = job.inputs;
    if (4 * quad >= job.outputs)
        return;
    vec4 sums = vec4(0), second = vec4(0);
    for (int split = 0; split < splits; split++) {
        sums += partial_row(job.operand, split, row).at[quad];
        if (is_gated())
            second += partial_row(job.operand, splits + split, row).at[quad];
    }
    finish(row, expert_of(row), 4 * quad, sums, second);
}
