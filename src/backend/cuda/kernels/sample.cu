/* Sampling as backend/sample.h defines it, one block a row, so a row's results do not depend on its batch.
 *
 * Each thread keeps the peak of one group of tokens. Every pass but the first reads only the groups whose
 * peak is high enough to matter, which after top-k are hardly more than k. */
#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/sample.h"
#include "backend/sample.h"

namespace {

constexpr int THREADS = 1024, WARPS = THREADS / WARP;
/* A group is a chunk of neighbouring tokens from each round. A warp reads several groups at once. */
constexpr int LANE_TOKENS = 4, CHUNK = LANE_TOKENS * WARP, ROUND = CHUNK * THREADS, AT_ONCE = 4;
constexpr int DIGIT_BITS = 8, BINS = 1 << DIGIT_BITS;

/* Compares as its float does, if that is no NaN. */
DEVICE uint32_t ordered(float value) {
    uint32_t bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_ordered(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

/* The largest value and, on a tie, the lowest token. */
struct best_token {
    float value = -INFINITY;
    int token = 0;

    DEVICE void offer(int other_token, float other) {
        if (other > value || (other == value && other_token < token))
            value = other, token = other_token;
    }
    DEVICE best_token of_warp() const {
        uint32_t key = ordered(value), top = __reduce_max_sync(ALL_LANES, key);
        return {from_ordered(top), __reduce_min_sync(ALL_LANES, key == top ? token : INT32_MAX)};
    }
    DEVICE best_token of_block() const {
        __shared__ float values[WARPS];
        __shared__ int tokens[WARPS];
        best_token own = of_warp();
        __syncthreads();
        if (threadIdx.x % WARP == 0)
            values[threadIdx.x / WARP] = own.value, tokens[threadIdx.x / WARP] = own.token;
        __syncthreads();
        return best_token{values[threadIdx.x % WARP], tokens[threadIdx.x % WARP]}.of_warp();
    }
};

struct logit_row {
    const float *logits;
    int count;
    best_token peak; /* of this thread's group */

    /* Reads the groups of the first few `lanes`, which it names in `owners` and removes. Calls
     * use(which of them, token, logit), with NaN past the end. Neighbouring chunks belong to different warps,
     * because a vocabulary's likely tokens lie together. */
    template <class Use> DEVICE void read(unsigned &lanes, int (&owners)[AT_ONCE], Use use) const {
        int starts[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; i++, lanes &= lanes - 1) {
            owners[i] = __ffs(lanes) - 1;
            starts[i] = lanes ? (owners[i] * WARPS + threadIdx.x / WARP) * CHUNK + threadIdx.x % WARP : count;
        }
#pragma unroll 1
        for (int round = 0; round + starts[0] < count; round += ROUND) {
            float values[AT_ONCE][LANE_TOKENS];
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                UNROLL
                for (int k = 0, token = round + starts[i]; k < LANE_TOKENS; k++, token += WARP)
                    values[i][k] = token < count ? logits[token] : NAN;
            }
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                UNROLL
                for (int k = 0; k < LANE_TOKENS; k++)
                    use(i, round + starts[i] + k * WARP, values[i][k]);
            }
        }
    }

    /* Calls use(token, logit) for the groups whose threads pass `wanted`. */
    template <class Use> DEVICE void each(bool wanted, Use use) const {
        int owners[AT_ONCE];
        for (unsigned lanes = __ballot_sync(ALL_LANES, wanted); lanes;)
            read(lanes, owners, [&](int, int token, float logit) { use(token, logit); });
    }

    /* Sets the peak of those groups, from the tokens for which counts(token, logit) holds. */
    template <class Counts> DEVICE void find_peaks(bool wanted, Counts counts) {
        int owners[AT_ONCE];
        for (unsigned lanes = __ballot_sync(ALL_LANES, wanted); lanes;) {
            best_token best[AT_ONCE];
            read(lanes, owners, [&](int i, int token, float logit) {
                if (logit > best[i].value && counts(token, logit))
                    best[i] = {logit, token};
            });
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                best_token found = best[i].of_warp();
                if (owners[i] == threadIdx.x % WARP)
                    peak = found;
            }
        }
    }

    DEVICE void find_peaks() {
        find_peaks(true, [](int, float) { return true; });
    }
};

/* A radix select. each(use) calls use(value) for this thread's share of the values. If there are fewer than k
 * above -infinity, that is the result. */
template <class Each> DEVICE float kth_largest(int k, Each each) {
    __shared__ int bins[BINS], chosen, skipped;
    uint32_t found = 0;
#pragma unroll 1
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        __syncthreads();
        if (threadIdx.x < BINS)
            bins[threadIdx.x] = 0;
        if (threadIdx.x == 0)
            chosen = -1;
        __syncthreads();
        each([&](float value) {
            uint32_t digits = ordered(value) >> shift;
            if (value > -INFINITY && digits >> DIGIT_BITS == found)
                atomicAdd(&bins[digits % BINS], 1);
        });
        __syncthreads();
        if (threadIdx.x < WARP) {
            constexpr int SHARE = BINS / WARP;
            int first = BINS - 1 - threadIdx.x * SHARE, own = 0;
            for (int i = 0; i < SHARE; i++)
                own += bins[first - i];
            int through = own;
            for (int distance = 1; distance < WARP; distance *= 2) {
                int before = __shfl_up_sync(ALL_LANES, through, distance);
                through += (int)threadIdx.x >= distance ? before : 0;
            }
            for (int i = 0, above = through - own; i < SHARE; above += bins[first - i++])
                if (above < k && above + bins[first - i] >= k)
                    chosen = first - i, skipped = above;
        }
        __syncthreads();
        if (chosen < 0)
            return -INFINITY;
        found = found << DIGIT_BITS | chosen;
        k -= skipped;
    }
    return from_ordered(found);
}

struct scaled_row {
    logit_row row;
    best_token top;
    float temperature;

    DEVICE float scaled(float logit) const {
        return __fdividef(logit - top.value, temperature);
    }

    /* Calls use(token, s) for the tokens whose s reaches `floor`. */
    template <class Use> DEVICE void each(float floor, Use use) const {
        row.each(scaled(row.peak.value) >= floor, [&](int token, float logit) {
            if (scaled(logit) >= floor)
                use(token, scaled(logit));
        });
    }

    /* At least k tokens reach the k-th largest peak, so no group below that has any of the largest k. */
    DEVICE float top_k_floor(int k) const {
        float bound = kth_largest(k, [&](auto use) { use(row.peak.value); });
        return scaled(kth_largest(k, [&](auto use) {
            row.each(row.peak.value >= bound, [&](int, float logit) {
                if (logit >= bound)
                    use(logit);
            });
        }));
    }

    /* The token with the largest s + noise among those whose s reaches `floor`. */
    DEVICE int race(uint64_t key, float floor) const {
        best_token best = {gumbel_noise(key, top.token), top.token};
        each(fmaxf(floor, best.value - GUMBEL_LIMIT), [&](int token, float s) {
            if (s + gumbel_ceiling(key, token) >= best.value)
                best.offer(token, s + gumbel_noise(key, token));
        });
        return best.of_block().token;
    }

    /* Whether the tokens above `s` hold less than a share of the mass of those that reach `floor`. */
    DEVICE bool is_in_nucleus(float s, float floor, float share) const {
        float above = 0, total = 0;
        each(fmaxf(floor, SAMPLE_NEGLIGIBLE), [&](int, float other) {
            total += __expf(other);
            above += other > s ? __expf(other) : 0;
        });
        return block_reduce<THREADS>(above, sum_of()) < share * block_reduce<THREADS>(total, sum_of());
    }
};

/* As on the host, a winner outside top-p's nucleus is out with all below it, and the rest race again. */
DEVICE int sample_row(sample_params rule, logit_row row) {
    scaled_row all = {row, row.peak.of_block(), rule.temperature};
    if (rule.temperature < 0x1p-126f || !isfinite(all.top.value))
        return all.top.token;
    float top_k_floor = rule.top_k > 0 && rule.top_k < row.count ? all.top_k_floor(rule.top_k) : -INFINITY;
    float floor = rule.min_p > 0 ? fmaxf(top_k_floor, logf(rule.min_p)) : top_k_floor;
    for (;;) {
        int winner = all.race(rule.key, floor);
        float s = all.scaled(row.logits[winner]);
        if (rule.top_p >= 1 || s == 0 || all.is_in_nucleus(s, top_k_floor, rule.top_p))
            return winner;
        floor = nextafterf(s, 0);
    }
}

/* Subtracting both from a logit gives its log probability. */
struct normalizer {
    float largest, log_sum;

    DEVICE float logprob(float logit) const {
        return logit - largest - log_sum;
    }
};

/* When a group's peak is listed, the group's next token takes its place. */
DEVICE normalizer list_top(logit_row row, int wanted, token_scores *out) {
    best_token top = row.peak.of_block();
    float sum = 0, least = top.value + SAMPLE_NEGLIGIBLE;
    row.each(row.peak.value > least,
             [&](int, float logit) { sum += logit > least ? __expf(logit - top.value) : 0; });
    normalizer all = {top.value, logf(block_reduce<THREADS>(sum, sum_of()))};
    int found = 0;
#pragma unroll 1
    for (; found < wanted && top.value > -INFINITY; found++) {
        if (threadIdx.x == 0)
            out->top[found] = {top.token, all.logprob(top.value)};
        row.find_peaks(row.peak.value == top.value && row.peak.token == top.token,
                       [&](int token, float logit) {
                           return logit < top.value || (logit == top.value && token > top.token);
                       });
        top = row.peak.of_block();
    }
    if (threadIdx.x == 0)
        out->top_count = found;
    return all;
}

/* A warp takes 64 tokens for each word, which it has read together with 31 others. */
DEVICE void apply_mask(const uint64_t *mask, float *logits, int count) {
    typedef unsigned long long wide;
    int lane = threadIdx.x % WARP, words = CEIL_DIV(count, 64);
    for (int first = threadIdx.x - lane; first < words; first += THREADS) {
        wide held = first + lane < words ? __ldcv((const wide *)mask + first + lane) : 0;
        for (int i = 0; i < min(WARP, words - first); i++) {
            wide word = __shfl_sync(ALL_LANES, held, i);
            for (int bit = lane; bit < 64; bit += WARP)
                if ((first + i) * 64 + bit < count && !(word >> bit & 1))
                    logits[(first + i) * 64 + bit] = -INFINITY;
        }
    }
}

DEVICE void edit_logits(const sample_request &request, float *logits, int count, float *originals) {
    __syncthreads();
    for (int i = threadIdx.x; i < request.edit_count; i += THREADS) {
        logit_edit edit = request.edits[i];
        originals[i] = logits[edit.token];
        logits[edit.token] = edited_logit(originals[i], edit);
    }
    __syncthreads();
    if (request.mask)
        apply_mask(request.mask, logits, count);
    __syncthreads();
}

/* A token's logit as it was before the edits. A masked one is never asked for. */
DEVICE float original_logit(const sample_request &request, const float *logits, const float *originals,
                            int token) {
    __shared__ float logit;
    if (threadIdx.x == 0)
        logit = logits[token];
    __syncthreads();
    for (int i = threadIdx.x; i < request.edit_count; i += THREADS)
        if (request.edits[i].token == token)
            logit = originals[i];
    __syncthreads();
    return logit;
}

__global__ void __launch_bounds__(THREADS) sample_rows(const __grid_constant__ sample_job job) {
    __shared__ sample_request request;
    int index = job.first_row + blockIdx.x;
    sample_params rule = job.rules[index];
    if (threadIdx.x == 0)
        request = job.requests ? job.requests[index] : sample_request{};
    await_earlier_kernels();
    __syncthreads();
    if (request.wants_logits)
        return;
    float *logits = job.logits + (size_t)index * job.stride;
    float *originals = job.originals + (request.edit_count ? request.edits - job.edits : 0);
    bool is_damaged = isnan(logits[0]), changes = request.edit_count || request.mask;
    logit_row row = {logits, job.vocabulary};
    if (request.scores || !changes)
        row.find_peaks();
    normalizer all = request.scores ? list_top(row, request.top_count, &job.scores[index]) : normalizer{};
    if (changes) {
        edit_logits(request, logits, job.vocabulary, originals);
        row.find_peaks();
    }
    /* An edit can make a NaN too, of an infinite logit. */
    is_damaged = is_damaged || (!request.has_token && isnan(logits[0]));
    int token = is_damaged ? SAMPLE_DAMAGED : request.has_token ? request.token : sample_row(rule, row);
    if (threadIdx.x == 0)
        job.sampled[index] = token;
    if (!request.scores || is_damaged)
        return;
    float logit = original_logit(request, logits, originals, token);
    if (threadIdx.x == 0)
        job.scores[index].logprob = all.logprob(logit);
}

/* Kernels read the rows before they wait, so this one lets none start until it has written them. */
__global__ void __launch_bounds__(THREADS) carry_tokens(const int32_t *sampled, batch_row *rows, int count) {
    for (int i = threadIdx.x; i < count; i += THREADS)
        if (rows[i].token < 0)
            rows[i].token = max(__ldcv(sampled + carried_output(rows[i].token)), 0);
    __threadfence();
    __syncthreads();
    await_earlier_kernels();
}

} // namespace

void launch_sample(const gpu *on, const sample_job *job) {
    launch<sample_rows>(on, job->rows, THREADS, 0, *job);
}

void launch_carry(const gpu *on, const int32_t *sampled, batch_row *rows, int count) {
    gpu in_turn = *on;
    in_turn.overlaps = false;
    launch<carry_tokens>(&in_turn, 1, THREADS, 0, sampled, rows, count);
}
