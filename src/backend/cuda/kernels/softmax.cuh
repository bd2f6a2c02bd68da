/* The online softmax. Within a span of keys a query goes page by page; the spans' results are then merged in
 * order. Every kernel keeps to these steps, so that all give a query the same bits. */
#pragma once

#include "backend/cuda/kernels/cache.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f; /* finite, so that differences of it are too */

DEVICE float power_of_two(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* A weight is 2 to the power of its score less the "top". That follows the best score only when a weight
 * would pass 256, so the results seldom need scaling. */
DEVICE bool must_rise(float top, float best) {
    return best > top + 8;
}

DEVICE float raised_top(float top, float best) {
    return must_rise(top, best) ? best : top;
}

DEVICE float weight_of(float score, float scale, float top) {
    return power_of_two(fmaf(score, scale, -top));
}

DEVICE uint32_t weight_pair(float low, float high) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

/* The keys that a query sees. */
struct key_range {
    int first, last;

    DEVICE bool has(int key) const {
        return (unsigned)(key - first) <= (unsigned)(last - first);
    }
};

/* What the earlier spans' results and the next one's are multiplied by when they merge. */
struct merge_factors {
    float earlier, next;

    DEVICE float operator()(float a, float b) const {
        return fmaf(a, earlier, b * next);
    }
};

/* The sum of some spans' weights. */
struct weight_sum {
    float top = NO_SCORE, total = 0;

    DEVICE merge_factors merge(float next_top, float next_total) {
        float best = fmaxf(top, next_top);
        merge_factors factors = {power_of_two(top - best), power_of_two(next_top - best)};
        top = best, total = factors(total, next_total);
        return factors;
    }
};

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
    float top[2 * M];        /* in base 2 */
    float total[2 * M] = {}; /* this lane's part of the weights' sum */
    float shrink[2 * M];     /* what the last page's change of the top does to earlier weights */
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

    /* Calls change(key, score) for this lane's scores of query q. */
    template <class Change> DEVICE void each_score(int q, Change change) {
        UNROLL
        for (int i = 0; i < Keys / 4; i++)
            change(i / 2 * 8 + lane % 4 * 2 + i % 2, scores[q / 2][i / 2][q % 2 * 2 + i % 2]);
    }

    DEVICE void mask(int q, key_range visible, int first_key) {
        int first = visible.first - first_key, last = visible.last - first_key;
        each_score(q,
                   [&](int key, float &score) { score = key >= first && key <= last ? score : -INFINITY; });
    }

    /* Returns whether the results must shrink. `scale` is positive and includes log2(e). */
    DEVICE bool raise_tops(float scale) {
        float best[2 * M];
        bool rises = false;
        UNROLL
        for (int q = 0; q < 2 * M; q++) {
            const float *first = &scores[q / 2][0][q % 2 * 2];
            float even = first[0], odd = first[1];
            UNROLL
            for (int n = 1; n < Keys / 8; n++)
                even = fmaxf(even, scores[q / 2][n][q % 2 * 2]),
                odd = fmaxf(odd, scores[q / 2][n][q % 2 * 2 + 1]);
            best[q] = fmaxf(even, odd) * scale;
            rises |= must_rise(top[q], best[q]);
        }
        rises = __any_sync(ALL_LANES, rises);
        if (rises) {
            UNROLL
            for (int q = 0; q < 2 * M; q++) {
                float raised = raised_top(top[q], warp_reduce<4>(best[q], max_of()));
                shrink[q] = power_of_two(top[q] - raised);
                top[q] = raised, total[q] *= shrink[q];
            }
        }
        return rises;
    }

    /* Turns scores into weights. */
    DEVICE void weigh_scores(float scale) {
        UNROLL
        for (int i = 0; i < M * Keys / 4; i++) {
            int q = i % (2 * M);
            float *pair = &scores[q / 2][i / (2 * M)][q % 2 * 2];
            pair[0] = weight_of(pair[0], scale, top[q]), pair[1] = weight_of(pair[1], scale, top[q]);
            total[q] += pair[0] + pair[1];
        }
    }

    DEVICE void shrink_results() {
        UNROLL
        for (int i = 0; i < M * Dims / 2; i++)
            results[i / (Dims / 2)][i / 4 % (Dims / 8)][i % 4] *= shrink[i / (Dims / 2) * 2 + i % 4 / 2];
    }

    /* The weights of 16 queries for 16 keys, as a product's left side. */
    DEVICE void round_weights(uint32_t (&out)[4], int m, int first_key) const {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const float *pair = &scores[m][first_key / 8 + i / 2][i % 2 * 2];
            out[i] = weight_pair(pair[0], pair[1]);
        }
    }

    DEVICE void add_values(shared_rows<D> values, int first_dim) {
        UNROLL
        for (int n = 0; n < Keys / 8; n += 2) {
            uint32_t weights[M][4], value[4];
            UNROLL
            for (int m = 0; m < M; m++)
                round_weights(weights[m], m, 8 * n);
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
            butterflies_within(x);
            UNROLL
            for (int k = 0; k < 8; k++)
                results[m][unit + k / 2][side + k % 2] = x[k] * ROTATION_SCALE;
        }
    }

    DEVICE float whole_total(int q) const {
        return warp_reduce<4>(total[q], sum_of());
    }

    /* Calls change(dim, two results) for this lane's share of query q. */
    template <class Change> DEVICE void each_result(int q, Change change) {
        UNROLL
        for (int unit = 0; unit < Dims / 8; unit++) {
            float *two = &results[q / 2][unit][q % 2 * 2];
            float2 pair = {two[0], two[1]};
            change(unit * 8 + lane % 4 * 2, pair);
            two[0] = pair.x, two[1] = pair.y;
        }
    }
};

/* The spans that a running_softmax has left behind. They are seldom touched, so the compiler may spill them.
 */
template <int M, int Dims> struct merged_spans {
    float results[M][Dims / 8][4] = {};
    weight_sum sums[2 * M];
    merge_factors factors[2 * M];

    /* Ends a span in two steps, between which the next one may weigh its first page. */
    template <class Softmax> DEVICE void take_totals(Softmax &span) {
        UNROLL
        for (int q = 0; q < 2 * M; q++) {
            factors[q] = sums[q].merge(span.top[q], span.whole_total(q));
            span.top[q] = NO_SCORE, span.total[q] = 0;
        }
    }

    /* After the last span, the softmax holds the results of all. */
    template <class Softmax> DEVICE void take_results(Softmax &span, bool is_last = false) {
        UNROLL
        for (int i = 0; i < M * Dims / 2; i++) {
            int m = i / (Dims / 2), unit = i / 4 % (Dims / 8);
            float &all = results[m][unit][i % 4], &next = span.results[m][unit][i % 4];
            all = factors[2 * m + i % 4 / 2](all, next);
            next = is_last ? all : 0;
        }
    }
};

/* In memory, a span's result is D unscaled values, and then the top and the weights' sum, repeated. */
template <int D> struct partial_result : weight_sum {
    static constexpr int SIZE = D + PARTIAL_TAIL;
    float2 pair = {};

    /* A whole warp merges, in order, values k and k + 1 of `count` results in global memory. Each lane works
     * out one result's factors, which leaves the registers to have all the values in flight at once. */
    DEVICE partial_result(const float *first, int count, unsigned k) {
        int lane = threadIdx.x % WARP;
#pragma unroll 1
        for (; count > 0; count -= WARP, first += WARP * SIZE) {
            float2 tail =
                lane < count ? __ldcg((const float2 *)(first + D + lane * SIZE)) : float2{NO_SCORE, 0};
            float2 pairs[WARP];
            UNROLL
            for (int i = 0; i < WARP; i++)
                pairs[i] = i < count ? __ldcg((const float2 *)(first + k + i * SIZE)) : float2{};
            float best = fmaxf(top, tail.x);
            UNROLL
            for (int distance = 1; distance < WARP; distance *= 2)
                best = fmaxf(best, __shfl_up_sync(ALL_LANES, best, distance));
            float before = __shfl_up_sync(ALL_LANES, best, 1);
            merge_factors own = weight_sum{lane ? before : top}.merge(tail.x, tail.y);
            top = __shfl_sync(ALL_LANES, best, WARP - 1);
            UNROLL
            for (int i = 0; i < WARP; i++) {
                if (i % 4 == 0 && i >= count)
                    break;
                merge_factors factors = {__shfl_sync(ALL_LANES, own.earlier, i),
                                         __shfl_sync(ALL_LANES, own.next, i)};
                total = factors(total, __shfl_sync(ALL_LANES, tail.y, i));
                pair = {factors(pair.x, pairs[i].x), factors(pair.y, pairs[i].y)};
            }
        }
    }
};
