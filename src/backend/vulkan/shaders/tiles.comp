/* Attention for one head of a tile of rows, on cooperative matrices. Each subgroup takes M rows. */
#version 460
#include "common.glsl"
#extension GL_KHR_shader_subgroup_shuffle : require
#include "cooperative.glsl"
#include "cache.glsl"
#include "scores.glsl"

layout(local_size_x_id = 2) in; /* TILE_ROWS / M subgroups */

const int THREADS = TILE_ROWS / M * LANES, ROW_LANES = LANES / M, MY_KEYS = TILE_KEYS / ROW_LANES;
const int LOADS = TILE_KEYS * EIGHTS / THREADS;
/* In quads, with one to spare, which keeps neighbouring rows in different banks. */
const int VECTOR_PITCH = EIGHTS + 1, SCORE_PITCH = TILE_KEYS / 4 + 1, WEIGHT_PITCH = TILE_KEYS / 8 + 1;

shared uvec4 vectors[TILE_KEYS * VECTOR_PITCH]; /* keys, and then values */
shared vec4 scores[TILE_ROWS * SCORE_PITCH];
shared uvec4 weights[TILE_ROWS * WEIGHT_PITCH];
shared vec4 factors[TILE_ROWS * N / 4]; /* each row's, N times */

int thread;
uvec4 fetched[LOADS];

void fetch(device_row row, int kv_head, int kind, int start, ivec2 range) {
    address head = head_in_page(job.cache, row, start / PAGE_TOKENS, kv_head);
    [[unroll]] for (int i = 0; i < LOADS; i++)
        fetched[i] = seen_eight(head, kind, start + (i * THREADS + thread) / EIGHTS, thread % EIGHTS, range);
}

void stash() {
    [[unroll]] for (int i = 0; i < LOADS; i++)
        vectors[(i * THREADS + thread) / EIGHTS * VECTOR_PITCH + thread % EIGHTS] = fetched[i];
}

void main() {
    thread = int(gl_SubgroupID) * LANES + int(gl_SubgroupInvocationID);
    int head = job.first_head + int(gl_WorkGroupID.x), kv_head = head / (job.heads / job.cache.kv_heads);
    int corner = int(gl_SubgroupID) * M, mine = thread / ROW_LANES, first_key = thread % ROW_LANES * MY_KEYS;
    ivec2 tile = tile_at(int(gl_WorkGroupID.y));
    device_row row = row_array(job.cache.rows).at[tile.x];
    int position = row.position + min(mine, tile.y - 1);
    ivec2 seen = seen_by(row, position);
    ivec2 range = ivec2(seen_by(row, row.position).x, seen_by(row, row.position + tile.y - 1).y);

    /* Rows past the tile's end are another's or spare, and their results are dropped. */
    left_matrix queries[SIZE / K];
    word_quads from = word_quads(item_at(job.queries, (tile.x + corner) * job.heads + head, 2 * SIZE));
    [[unroll]] for (int k = 0; k < SIZE / K; k++)
        coopMatLoad(queries[k], from.at, k * K / 8, job.heads * EIGHTS, BY_ROWS);
    sum_matrix sums[SIZE / N];
    [[unroll]] for (int j = 0; j < SIZE / N; j++)
        sums[j] = sum_matrix(0);
    float top = LOWEST, total = 0;

    int start = range.x / TILE_KEYS * TILE_KEYS;
    fetch(row, kv_head, KEYS, start, range);
    [[dont_unroll]] for (; start < range.y; start += TILE_KEYS) {
        stash();
        fetch(row, kv_head, VALUES, start, range);
        barrier();
        [[unroll]] for (int j = 0; j < TILE_KEYS / N; j++) {
            sum_matrix products = sum_matrix(0);
            [[unroll]] for (int k = 0; k < SIZE / K; k++) {
                right_matrix keys;
                coopMatLoad(keys, vectors, j * N * VECTOR_PITCH + k * K / 8, VECTOR_PITCH, BY_COLUMNS);
                products = coopMatMulAdd(queries[k], keys, products);
            }
            coopMatStore(products, scores, corner * SCORE_PITCH + j * N / 4, SCORE_PITCH, BY_ROWS);
        }
        barrier();
        stash();
        fetch(row, kv_head, KEYS, start + TILE_KEYS < range.y ? start + TILE_KEYS : start, range);

        vec4 own[MY_KEYS / 4];
        float best = top;
        [[unroll]] for (int i = 0; i < MY_KEYS / 4; i++) {
            own[i] = scores[mine * SCORE_PITCH + first_key / 4 + i];
            [[unroll]] for (int j = 0; j < 4; j++) {
                int key = start + first_key + 4 * i + j;
                own[i][j] = is_within(key, seen) ? score_of(own[i][j], head, key - position) : LOWEST;
                best = max(best, own[i][j]);
            }
        }
        [[unroll]] for (int distance = 1; distance < ROW_LANES; distance *= 2)
            best = max(best, subgroupShuffleXor(best, distance));
        /* A row that has seen no key yet gives weights of 1, which its first real score wipes out. */
        float factor = exp(top - best);
        top = best;
        total *= factor;
        [[unroll]] for (int i = 0; i < MY_KEYS / 8; i++) {
            vec4 low = exp(own[2 * i] - top), high = exp(own[2 * i + 1] - top);
            total += dot(low + high, vec4(1));
            weights[mine * WEIGHT_PITCH + first_key / 8 + i] = uvec4(
                round_halves(low.xy), round_halves(low.zw), round_halves(high.xy), round_halves(high.zw));
        }
        for (int i = thread % ROW_LANES; i < N / 4; i += ROW_LANES)
            factors[mine * (N / 4) + i] = vec4(factor);
        barrier();

        sum_matrix by;
        coopMatLoad(by, factors, corner * (N / 4), N / 4, BY_ROWS);
        [[unroll]] for (int j = 0; j < SIZE / N; j++)
            sums[j] = sums[j] * by;
        [[unroll]] for (int k = 0; k < TILE_KEYS / K; k++) {
            left_matrix left;
            coopMatLoad(left, weights, corner * WEIGHT_PITCH + k * K / 8, WEIGHT_PITCH, BY_ROWS);
            [[unroll]] for (int j = 0; j < SIZE / N; j++) {
                right_matrix values;
                coopMatLoad(values, vectors, k * K * VECTOR_PITCH + j * N / 8, VECTOR_PITCH, BY_ROWS);
                sums[j] = coopMatMulAdd(left, values, sums[j]);
            }
        }
        barrier();
    }

    float_quads to = partial_at(job.partials, (tile.x + mine) * job.heads + head);
    [[unroll]] for (int first = 0; first < SIZE; first += TILE_KEYS) {
        [[unroll]] for (int j = 0; j < TILE_KEYS / N; j++)
            coopMatStore(sums[first / N + j], scores, corner * SCORE_PITCH + j * N / 4, SCORE_PITCH, BY_ROWS);
        barrier();
        for (int i = thread % ROW_LANES; i < TILE_KEYS / 4 && mine < tile.y; i += ROW_LANES)
            to.at[first / 4 + i] = scores[mine * SCORE_PITCH + i];
        barrier();
    }
    [[unroll]] for (int distance = 1; distance < ROW_LANES; distance *= 2)
        total += subgroupShuffleXor(total, distance);
    if (mine < tile.y && first_key == 0)
        to.at[SIZE / 4] = vec4(top, total, 0, 0);
}
