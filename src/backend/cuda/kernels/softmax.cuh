/* One warp's attention over keys that arrive a page at a time, with an online softmax. */
#pragma once

#include "backend/cuda/kernels/cache.cuh"

constexpr float NO_SCORE = -1e30f; /* finite, so that differences of it are too */

DEVICE float power_of_two(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* Four 8 x 8 matrices; each eight lanes give the rows of one. */
DEVICE void load_matrices(uint32_t (&out)[4], const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_transposed(uint32_t (&out)[4], const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* 16 * M queries against `Keys` keys at a time, giving `Dims` of each result's D values. A lane has queries
 * lane / 4 + 8 * q, for q below 2 * M, as multiply_add() lays them out. */
template <int D, int M, int Keys, int Dims> struct running_softmax {
    float results[M][Dims / 8][4] = {};
    float top[2 * M];        /* the largest score so far, in base 2 */
    float total[2 * M] = {}; /* this lane's part of the weights' sum */
    float scores[M][Keys / 8][4];
    int lane = threadIdx.x % WARP;

    DEVICE running_softmax() {
        UNROLL
        for (int q = 0; q < 2 * M; q++)
            top[q] = NO_SCORE;
    }

    DEVICE void score(shared_rows<D> queries, shared_rows<D> keys) {
        UNROLL
        for (int i = 0; i < M * Keys / 2; i++)
            scores[i / (Keys / 2)][i / 4 % (Keys / 8)][i % 4] = 0;
        UNROLL
        for (int unit = 0; unit < D / 8; unit += 2) {
            uint32_t query[M][4], key[4];
            UNROLL
            for (int m = 0; m < M; m++)
                load_matrices(query[m], queries.after(16 * m).unit(lane % 16, unit + lane / 16));
            UNROLL
            for (int n = 0; n < Keys / 8; n += 2) {
                load_matrices(key, keys.after(8 * n).unit(lane % 8 + lane / 16 * 8, unit + lane / 8 % 2));
                UNROLL
                for (int m = 0; m < M; m++) {
                    multiply_add(scores[m][n], query[m], key[0], key[1]);
                    multiply_add(scores[m][n + 1], query[m], key[2], key[3]);
                }
            }
        }
    }

    /* Hides from query q, which is `distance` positions after the first key, the keys that it may not see. */
    DEVICE void mask(int q, int distance, unsigned window) {
        UNROLL
        for (int i = 0; i < Keys / 4; i++)
            if ((unsigned)(distance - (i / 2 * 8 + lane % 4 * 2 + i % 2)) >= window)
                scores[q / 2][i / 2][q % 2 * 2 + i % 2] = -INFINITY;
    }

    /* Turns scores into weights. `scale` is positive and includes log2(e). */
    DEVICE void weigh(float scale) {
        UNROLL
        for (int q = 0; q < 2 * M; q++) {
            float best = -INFINITY, sum = 0;
            UNROLL
            for (int i = 0; i < Keys / 4; i++)
                best = fmaxf(best, scores[q / 2][i / 2][q % 2 * 2 + i % 2]);
            best = fmaxf(top[q], warp_reduce<4>(best, max_of()) * scale);
            UNROLL
            for (int i = 0; i < Keys / 4; i++) {
                float &score = scores[q / 2][i / 2][q % 2 * 2 + i % 2];
                sum += score = power_of_two(fmaf(score, scale, -best));
            }
            float shrink = power_of_two(top[q] - best);
            top[q] = best;
            total[q] = fmaf(total[q], shrink, sum);
            UNROLL
            for (int i = 0; i < Dims / 4; i++)
                results[q / 2][i / 2][q % 2 * 2 + i % 2] *= shrink;
        }
    }

    DEVICE void add_values(shared_rows<D> values, int first_dim) {
        UNROLL
        for (int n = 0; n < Keys / 8; n += 2) {
            uint32_t weights[M][4], value[4];
            UNROLL
            for (int i = 0; i < 4 * M; i++) {
                const float *pair = &scores[i / 4][n + i / 2 % 2][i % 2 * 2];
                weights[i / 4][i % 4] = bits_as<uint32_t>(__floats2half2_rn(pair[0], pair[1]));
            }
            UNROLL
            for (int unit = 0; unit < Dims / 8; unit += 2) {
                load_transposed(value, values.after(8 * n).unit(lane % 16, first_dim / 8 + unit + lane / 16));
                UNROLL
                for (int m = 0; m < M; m++) {
                    multiply_add(results[m][unit], weights[m], value[0], value[1]);
                    multiply_add(results[m][unit + 1], weights[m], value[2], value[3]);
                }
            }
        }
    }

    /* Undoes the 4-bit cache's Hadamard rotation. Of each 32 values a lane has two neighbours in each of four
     * units.
     */
    DEVICE void rotate() {
        UNROLL
        for (int i = 0; i < M * Dims / 32 * 2; i++) {
            int m = i / (Dims / 16), unit = i % (Dims / 16) / 2 * 4, side = i % 2 * 2;
            float x[8];
            UNROLL
            for (int k = 0; k < 8; k++)
                x[k] = butterfly(butterfly(results[m][unit + k / 2][side + k % 2], 1), 2);
            UNROLL
            for (int round = 0; round < 3 * 8; round++) {
                int distance = 1 << round / 8, k = round % 8;
                float low = x[k & ~distance], high = x[k | distance];
                if (!(k & distance))
                    x[k] = low + high, x[k | distance] = low - high;
            }
            UNROLL
            for (int k = 0; k < 8; k++)
                results[m][unit + k / 2][side + k % 2] = x[k] * ROTATION_SCALE;
        }
    }

    DEVICE float whole_total(int q) const {
        return warp_reduce<4>(total[q], sum_of());
    }

    /* Calls put(dim, two results) for this lane's share of query q. */
    template <class Put> DEVICE void each_result(int q, Put put) const {
        UNROLL
        for (int unit = 0; unit < Dims / 8; unit++)
            put(unit * 8 + lane % 4 * 2,
                float2{results[q / 2][unit][q % 2 * 2], results[q / 2][unit][q % 2 * 2 + 1]});
    }
};

/* Attention over some of a query's keys is kept as D unscaled results, the top score and the weights' sum. */
template <int D> struct partial_result {
    static constexpr int SIZE = D + 4;
    float2 pair = {};
    float top = NO_SCORE, total = 0;

    /* Merges, in order, values k and k + 1 of `count` partial results that lie `stride` floats apart. */
    DEVICE partial_result(const float *first, int count, int stride, int k) {
        constexpr int BATCH = 8;
        for (int start = 0; start < count; start += BATCH) {
            float2 pairs[BATCH], tails[BATCH];
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                const float *from = first + min(start + i, count - 1) * stride;
                pairs[i] = *(const float2 *)(from + k), tails[i] = *(const float2 *)(from + D);
            }
            UNROLL
            for (int i = 0; i < BATCH; i++)
                if (start + i < count)
                    merge(pairs[i], tails[i].x, tails[i].y);
        }
    }

    DEVICE void merge(float2 other, float other_top, float other_total) {
        float best = fmaxf(top, other_top), mine = power_of_two(top - best),
              theirs = power_of_two(other_top - best);
        pair = {fmaf(pair.x, mine, other.x * theirs), fmaf(pair.y, mine, other.y * theirs)};
        total = fmaf(total, mine, other_total * theirs);
        top = best;
    }

    DEVICE void store(float *to, int k) const {
        *(float2 *)(to + k) = pair;
        if (k == 0)
            *(float2 *)(to + D) = {top, total};
    }
};
