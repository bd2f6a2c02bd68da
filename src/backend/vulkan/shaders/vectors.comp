/* A matrix times a few rows. A workgroup takes four outputs, and its threads divide the inputs. */
#version 460
#include "common.glsl"
#include "product.glsl"
#include "weights.glsl"

layout(local_size_x_id = 4) in;
layout(constant_id = 5) const int ROWS = 1; /* 1 for experts */

/* One for each subgroup. Metal cannot size an array by a workgroup's size. */
shared vec4 parts[2][ROWS][MOST_VECTOR_THREADS / 4];

address rows[ROWS];
vec4 sums[ROWS];

void add_group(address matrix, ivec4 weight_rows, int group) {
    weight_group w[4];
    [[unroll]] for (int o = 0; o < 4; o++)
        w[o] = read_group(matrix, weight_rows[o], group);
    [[unroll]] for (int side = 0; side < 2; side++) {
        vec4 scales = vec4(w[0].scale[side], w[1].scale[side], w[2].scale[side], w[3].scale[side]);
        vec4 offsets = vec4(w[0].offset[side], w[1].offset[side], w[2].offset[side], w[3].offset[side]);
        [[unroll]] for (int r = 0; r < ROWS; r++) {
            vec4 products = vec4(0), totals = vec4(0);
            [[unroll]] for (int eight = 2 * side; eight < 2 * side + 2; eight++) {
                uvec4 bits = operand_eight(rows[r], 4 * group + eight);
                vec4 low = from_halves(bits.xy), high = from_halves(bits.zw);
                totals += low + high;
                [[unroll]] for (int o = 0; o < 4; o++)
                    products[o] = add_products(add_products(products[o], four_weights(w[o], 2 * eight), low),
                                               four_weights(w[o], 2 * eight + 1), high);
            }
            float total = totals.x + totals.y + (totals.z + totals.w);
            sums[r] += IS_FLOAT ? products : fma(products, scales, offsets * total);
        }
    }
}

void main() {
    int first_row = int(gl_WorkGroupID.x) * ROWS, thread = int(gl_LocalInvocationID.x);
    int first = 4 * int(gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y);
    int expert = expert_of(first_row), place = place_of(expert);
    if (place < 0)
        return;
    [[unroll]] for (int r = 0; r < ROWS; r++)
        rows[r] = operand_row(min(first_row + r, job.rows - 1));
    ivec4 weight_rows;
    [[unroll]] for (int o = 0; o < 4; o++)
        weight_rows[o] = weight_row(place, first + o);
    [[dont_unroll]] for (int which = 0; which < (is_gated() ? 2 : 1); which++) {
        [[unroll]] for (int r = 0; r < ROWS; r++)
            sums[r] = vec4(0);
        [[dont_unroll]] for (int g = thread; g * GROUP_VALUES < job.inputs; g += int(gl_WorkGroupSize.x))
            add_group(which == 1 ? job.weights[1] : job.weights[0], weight_rows, g);
        [[unroll]] for (int r = 0; r < ROWS; r++) {
            vec4 sum = subgroupAdd(sums[r]);
            if (subgroupElect())
                parts[which][r][gl_SubgroupID] = sum;
        }
    }
    barrier();
    if (thread >= min(ROWS, job.rows - first_row))
        return;
    vec4 sum = vec4(0), second = vec4(0);
    for (uint i = 0; i < gl_NumSubgroups; i++) {
        sum += parts[0][thread][i];
        second += parts[is_gated() ? 1 : 0][thread][i];
    }
    leave_sums(first_row + thread, expert, first, sum, second, 0, 1);
}
