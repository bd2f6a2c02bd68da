/* A matrix times many rows. A workgroup unpacks a group of each of its outputs into shared memory as f16,
 * while it multiplies the groups before. Its outputs are two sides of 64: the gate and up, or two runs. */
#version 460
#include "common.glsl"
#ifdef COOPERATIVE
#include "cooperative.glsl"
#endif
#include "product.glsl"
#include "weights.glsl"

layout(local_size_x = PANEL_THREADS) in;
layout(constant_id = 4) const int ROWS = 64;

const int SIDE = PANEL_OUTPUTS / 2;
const int PITCH = 5; /* a group is four quads; the fifth keeps neighbouring lines in different banks */
const int STAGE = (PANEL_OUTPUTS + ROWS) * PITCH;
const int ROW_LOADS = ROWS * 4 / PANEL_THREADS;

shared uvec4 lines[2 * STAGE]; /* each stage has the weights, and then the rows */

int thread, expert, row_count, first_output;
address list;

int row_of(int index) {
    return int_or(int(gl_WorkGroupID.x) * ROWS + index, list, 2 + index, job.operand);
}

/* `column` counts within a side. */
void leave_sides(int index, int column, vec4 sums, vec4 second) {
    if (index >= row_count)
        return;
    int row = row_of(index);
    [[dont_unroll]] for (int side = 0; side < (is_gated() ? 1 : 2); side++)
        leave_sums(row, expert, first_output + side * SIDE + column, side == 0 ? sums : second, second,
                   int(gl_WorkGroupID.z), int(gl_NumWorkGroups.z));
}

#ifdef COOPERATIVE

/* Subgroups lie in a grid, and each takes runs of N outputs from the two sides in turn. */
const int SUBGROUPS = PANEL_THREADS / LANES;
const int DOWN = ROWS / M < SUBGROUPS / 2 ? ROWS / M : SUBGROUPS / 2, ACROSS = SUBGROUPS / DOWN;
const int TALL = ROWS / DOWN / M, WIDE = PANEL_OUTPUTS / ACROSS / N;

sum_matrix sums[TALL * WIDE];

ivec2 side_and_column(int line) {
    return ivec2(line / N % 2, line / (2 * N) * N + line % N);
}

ivec2 corner() {
    return ivec2(int(gl_SubgroupID) / ACROSS * TALL * M, int(gl_SubgroupID) % ACROSS * WIDE * N);
}

void clear_sums() {
    [[unroll]] for (int i = 0; i < TALL * WIDE; i++)
        sums[i] = sum_matrix(0);
}

void multiply(int stage) {
    int rows = stage + (PANEL_OUTPUTS + corner().x) * PITCH, weights = stage + corner().y * PITCH;
    [[unroll]] for (int k = 0; k < GROUP_VALUES / 8; k += K / 8) {
        left_matrix left[TALL];
        [[unroll]] for (int i = 0; i < TALL; i++)
            coopMatLoad(left[i], lines, rows + i * M * PITCH + k, PITCH, BY_ROWS);
        [[unroll]] for (int j = 0; j < WIDE; j++) {
            right_matrix right;
            coopMatLoad(right, lines, weights + j * N * PITCH + k, PITCH, BY_COLUMNS);
            [[unroll]] for (int i = 0; i < TALL; i++)
                sums[i * WIDE + j] = coopMatMulAdd(left[i], right, sums[i * WIDE + j]);
        }
    }
}

/* Which lane holds which sum is unknown, so they pass through shared memory, two matrices at a time. */
void leave_all() {
    const int QUADS = M * N / 4;
    int mine = int(gl_SubgroupID) * 2 * QUADS;
    [[dont_unroll]] for (int at = 0; at < TALL * WIDE; at += 2) {
        [[unroll]] for (int i = 0; i < TALL * WIDE; i += 2) {
            if (i == at) {
                coopMatStore(sums[i], lines, mine, N / 4, BY_ROWS);
                coopMatStore(sums[i + 1], lines, mine + QUADS, N / 4, BY_ROWS);
            }
        }
        barrier();
        [[dont_unroll]] for (int i = int(gl_SubgroupInvocationID); i < QUADS; i += LANES)
            leave_sides(corner().x + at / WIDE * M + i / (N / 4),
                        (corner().y + at % WIDE * N) / 2 + i % (N / 4) * 4, uintBitsToFloat(lines[mine + i]),
                        uintBitsToFloat(lines[mine + QUADS + i]));
        barrier();
    }
}

#else

/* Threads lie in a grid, and each takes four outputs of each side. */
const int ACROSS = SIDE / 4, DOWN = PANEL_THREADS / ACROSS, TALL = ROWS / DOWN;

vec4 sums[TALL][2];

ivec2 side_and_column(int line) {
    return ivec2(line / SIDE, line % ACROSS * 4 + line / ACROSS % 4);
}

void clear_sums() {
    [[unroll]] for (int i = 0; i < TALL; i++)
        sums[i][0] = sums[i][1] = vec4(0);
}

void multiply(int stage) {
    int rows = stage + (PANEL_OUTPUTS + thread / ACROSS) * PITCH, weights = stage + thread % ACROSS * PITCH;
    [[dont_unroll]] for (int k = 0; k < GROUP_VALUES / 8; k++) {
        uvec4 w[8];
        [[unroll]] for (int j = 0; j < 8; j++)
            w[j] = lines[weights + j * ACROSS * PITCH + k];
        [[unroll]] for (int i = 0; i < TALL; i++) {
            uvec4 x = lines[rows + i * DOWN * PITCH + k];
            [[unroll]] for (int j = 0; j < 8; j++)
                sums[i][j / 4][j % 4] =
                    add_products(add_products(sums[i][j / 4][j % 4], from_halves(w[j].xy), from_halves(x.xy)),
                                 from_halves(w[j].zw), from_halves(x.zw));
        }
    }
}

void leave_all() {
    [[dont_unroll]] for (int at = 0; at < TALL; at++) {
        leave_sides(thread / ACROSS + at * DOWN, thread % ACROSS * 4, sums[0][0], sums[0][1]);
        [[unroll]] for (int i = 1; i < TALL; i++)
            sums[i - 1] = sums[i];
    }
}

#endif

uvec2 halves_of(weight_group w, int i) {
    vec4 x = four_weights(w, i);
    if (!IS_FLOAT)
        x = fma(x, vec4(w.scale[i / 4]), vec4(w.offset[i / 4]));
    return uvec2(round_halves(x.xy), round_halves(x.zw));
}

address matrix, rows[ROW_LOADS];
int my_row;
weight_group next_weights;
uvec4 next_values[ROW_LOADS];

void fetch(int group) {
    [[unroll]] for (int i = 0; i < ROW_LOADS; i++)
        next_values[i] = operand_eight(rows[i], 4 * group + thread % 4);
    next_weights = read_group(matrix, my_row, group);
}

void stash(int stage) {
    [[unroll]] for (int i = 0; i < ROW_LOADS; i++)
        lines[stage + (PANEL_OUTPUTS + (i * PANEL_THREADS + thread) / 4) * PITCH + thread % 4] =
            next_values[i];
    [[unroll]] for (int i = 0; i < 4; i++)
        lines[stage + thread * PITCH + i] =
            TYPE == F16 ? next_weights.codes[i]
                        : uvec4(halves_of(next_weights, 2 * i), halves_of(next_weights, 2 * i + 1));
    barrier();
}

void main() {
    thread = int(gl_LocalInvocationID.x);
    list = job.routes != 0 ? item_at(job.routes, int(gl_WorkGroupID.x), 4 * (2 + ROWS)) : 0;
    expert = int_or(0, list, 0, job.operand);
    row_count = int_or(min(ROWS, job.rows - int(gl_WorkGroupID.x) * ROWS), list, 1, job.operand);
    int place = place_of(expert);
    if (row_count == 0 || place < 0)
        return;
    first_output = int(gl_WorkGroupID.y) * (is_gated() ? SIDE : PANEL_OUTPUTS);
    ivec2 mine = side_and_column(thread);
    matrix = is_gated() && mine.x == 1 ? job.weights[1] : job.weights[0];
    my_row = weight_row(place, first_output + mine.y + (is_gated() ? 0 : mine.x * SIDE));
    [[unroll]] for (int i = 0; i < ROW_LOADS; i++)
        rows[i] = operand_row(row_of(min((i * PANEL_THREADS + thread) / 4, row_count - 1)));

    int groups = ceil_div(job.inputs, GROUP_VALUES), split = int(gl_WorkGroupID.z);
    int first = groups * split / int(gl_NumWorkGroups.z),
        end = groups * (split + 1) / int(gl_NumWorkGroups.z);
    clear_sums();
    fetch(first);
    stash(0);
    /* The last turn fetches its own group again, which keeps the loop free of branches. */
    [[dont_unroll]] for (int group = first, stage = 0; group < end; group++, stage = STAGE - stage) {
        fetch(min(group + 1, end - 1));
        multiply(stage);
        stash(STAGE - stage);
    }
    leave_all();
}
