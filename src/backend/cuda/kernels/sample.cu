/* Sampling as backend/sample.h defines it, one block a row. Sums are of integers, so their order is free. */
#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/sample.h"
#include "backend/sample.h"

namespace {

typedef unsigned long long wide;

constexpr int THREADS = 1024, BATCH = 16;
constexpr int DIGIT_BITS = 10, DIGITS = 3, BINS = 1 << DIGIT_BITS;
/* A token's "depth" is -s in fixed point. Past s = -32 it has no weight, and no noise lifts it to the top. */
constexpr uint32_t DEEPEST = (1u << DIGIT_BITS * DIGITS) - 1;
constexpr float DEPTH_UNITS = (float)(DEEPEST + 1) / 32;
static_assert(BINS == THREADS);

struct logit_row {
    const float *logits;
    int count;

    /* Calls use(token, logit) for this thread's share. */
    template <class Use> DEVICE void each(Use use) const {
        for (int first = threadIdx.x; first < count; first += BATCH * THREADS) {
            float values[BATCH];
            UNROLL
            for (int i = 0; i < BATCH; i++)
                values[i] = first + i * THREADS < count ? logits[first + i * THREADS] : NAN;
            UNROLL
            for (int i = 0; i < BATCH; i++)
                use(first + i * THREADS, values[i]);
        }
    }
};

/* The largest value and, on a tie, the lowest token. */
struct best_token {
    float value = -INFINITY;
    int token = 0;

    DEVICE void offer(int other_token, float other) {
        if (other > value)
            value = other, token = other_token;
    }
    DEVICE best_token of_block() const {
        float top = block_reduce<THREADS>(value, max_of());
        return {top, -block_reduce<THREADS>(value == top ? -token : -INT32_MAX, max_of())};
    }
};

struct scaled_row {
    logit_row row;
    float top, temperature;

    /* Calls use(token, s, depth) for this thread's tokens that are no deeper than `limit`. */
    template <class Use> DEVICE void each(uint32_t limit, Use use) const {
        row.each([&](int token, float logit) {
            float s = __fdividef(logit - top, temperature);
            if (s > -32 && (uint32_t)(-s * DEPTH_UNITS) <= limit)
                use(token, s, (uint32_t)(-s * DEPTH_UNITS));
        });
    }
};

/* The sum of `value` over this thread and those before it. */
DEVICE wide running_sum(wide value) {
    __shared__ wide of_warp[THREADS / WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (int distance = 1; distance < WARP; distance *= 2) {
        wide before = __shfl_up_sync(ALL_LANES, value, distance);
        value += lane >= distance ? before : 0;
    }
    if (lane == WARP - 1)
        of_warp[warp] = value;
    __syncthreads();
    return value + warp_reduce(lane < warp ? of_warp[lane] : 0, sum_of());
}

/* A radix select: finds the least depth at which the tokens above reach a total weight of goal(total), where
 * `total` is the weight of all tokens down to `limit`. Top-k and top-p differ only in weigh() and goal(). */
template <class Weigh, class Goal>
DEVICE uint32_t depth_that_holds(scaled_row row, uint32_t limit, Weigh weigh, Goal goal) {
    __shared__ wide bins[BINS];
    uint32_t found = 0;
    wide missing = 0;
#pragma unroll 1
    for (int digit = 0; digit < DIGITS; digit++) {
        int shift = (DIGITS - 1 - digit) * DIGIT_BITS;
        bins[threadIdx.x] = 0;
        __syncthreads();
        row.each(limit, [&](int, float s, uint32_t depth) {
            if (depth >> shift >> DIGIT_BITS == found)
                atomicAdd(&bins[depth >> shift & (BINS - 1)], weigh(s));
        });
        __syncthreads();
        wide mine = bins[threadIdx.x], through = running_sum(mine);
        if (digit == 0)
            missing = goal(block_reduce<THREADS>(mine, sum_of()));
        int short_bins = __syncthreads_count(through < missing);
        if (short_bins == BINS)
            return limit;
        missing -= block_reduce<THREADS>(through < missing ? mine : 0, sum_of());
        found = found << DIGIT_BITS | short_bins;
    }
    return found;
}

DEVICE int sample(sample_params rule, scaled_row row) {
    uint32_t limit = DEEPEST;
    if (rule.top_k > 0)
        limit = depth_that_holds(
            row, limit, [](float) { return (wide)1; }, [&](wide) { return (wide)rule.top_k; });
    if (rule.top_p < 1)
        limit = depth_that_holds(
            row, limit, [](float s) { return (wide)(__expf(s) * 0x1p40f); },
            [&](wide all) { return max((wide)((double)all * rule.top_p), (wide)1); });
    float least = rule.min_p > 0 ? fminf(logf(rule.min_p), 0) : -INFINITY;
    best_token best;
    row.each(limit, [&](int token, float s, uint32_t) {
        if (s >= least)
            best.offer(token, s + gumbel_noise(rule.key, token));
    });
    return best.of_block().token;
}

DEVICE best_token best_of(logit_row row) {
    best_token best;
    row.each([&](int token, float logit) { best.offer(token, logit); });
    return best.of_block();
}

DEVICE int sample_row(sample_params rule, logit_row row) {
    best_token best = best_of(row);
    if (rule.temperature >= 0x1p-126f && isfinite(best.value))
        best.token = sample(rule, {row, best.value, rule.temperature});
    return isnan(row.logits[0]) ? SAMPLE_DAMAGED : best.token;
}

__global__ void __launch_bounds__(THREADS)
    sample_tokens(const sample_params *rules, const float *logits, int count, int32_t *sampled) {
    sample_params rule = rules[blockIdx.x];
    await_earlier_kernels();
    int token = sample_row(rule, {logits + (size_t)blockIdx.x * count, count});
    if (threadIdx.x == 0)
        sampled[blockIdx.x] = token;
}

/* Subtracting both from a logit gives its log probability. */
struct normalizer {
    float largest, log_sum;

    DEVICE float logprob(float logit) const {
        return logit - largest - log_sum;
    }
};

/* Each thread keeps the best of its tokens that is not listed yet. When that one is listed, the whole block
 * looks for the thread's next. */
DEVICE normalizer list_top(logit_row row, int wanted, token_scores *out) {
    best_token mine;
    row.each([&](int token, float logit) { mine.offer(token, logit); });
    best_token top = mine.of_block();
    float sum = 0;
    row.each([&](int, float logit) { sum += logit > top.value - 32 ? expf(logit - top.value) : 0; });
    normalizer all = {top.value, logf(block_reduce<THREADS>(sum, sum_of()))};
    int found = 0;
#pragma unroll 1
    for (; found < wanted && top.value > -INFINITY; found++) {
        if (threadIdx.x == 0)
            out->top[found] = {top.token, all.logprob(top.value)};
        best_token next;
        int owner = top.token % THREADS;
        for (int token = owner + threadIdx.x * THREADS; token < row.count; token += THREADS * THREADS) {
            float logit = row.logits[token];
            if (logit < top.value || (logit == top.value && token > top.token))
                next.offer(token, logit);
        }
        next = next.of_block();
        if (threadIdx.x == owner)
            mine = next;
        top = mine.of_block();
    }
    if (threadIdx.x == 0)
        out->top_count = found;
    return all;
}

/* A warp takes 64 tokens for each word, which it has read together with 31 others. */
DEVICE void apply_mask(const uint64_t *mask, float *logits, int count) {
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

__global__ void __launch_bounds__(THREADS) sample_requests(const __grid_constant__ requested_samples work) {
    __shared__ sample_request request;
    __shared__ float chosen_logit;
    if (threadIdx.x == 0)
        request = work.requests[blockIdx.x];
    await_earlier_kernels();
    __syncthreads();
    if (request.wants_logits)
        return;
    float *logits = work.logits + (size_t)blockIdx.x * work.vocabulary;
    float *originals = work.originals + (request.edits - work.edits), first_logit = logits[0];
    logit_row row = {logits, work.vocabulary};
    token_scores *scores = &work.scores[blockIdx.x];
    normalizer all = request.scores ? list_top(row, request.top_count, scores) : normalizer{};
    __syncthreads();
    for (int i = threadIdx.x; i < request.edit_count; i += THREADS) {
        logit_edit edit = request.edits[i];
        originals[i] = logits[edit.token];
        logits[edit.token] = edited_logit(originals[i], edit);
    }
    __syncthreads();
    if (request.mask)
        apply_mask(request.mask, logits, work.vocabulary);
    __syncthreads();
    int token = request.has_token ? request.token : sample_row(work.rules[blockIdx.x], row);
    if (threadIdx.x == 0)
        work.sampled[blockIdx.x] = isnan(first_logit) ? SAMPLE_DAMAGED : token;
    if (!request.scores || token == SAMPLE_DAMAGED)
        return;
    if (threadIdx.x == 0)
        chosen_logit = logits[token];
    __syncthreads();
    for (int i = threadIdx.x; i < request.edit_count; i += THREADS)
        if (request.edits[i].token == token)
            chosen_logit = originals[i];
    __syncthreads();
    if (threadIdx.x == 0)
        scores->logprob = all.logprob(chosen_logit);
}

} // namespace

void launch_sample(const gpu *on, const sample_params *rules, const float *logits, int rows, int vocabulary,
                   int32_t *sampled) {
    launch<sample_tokens>(on, rows, THREADS, 0, rules, logits, vocabulary, sampled);
}

void launch_requested_samples(const gpu *on, const requested_samples *work) {
    launch<sample_requests>(on, work->rows, THREADS, 0, *work);
}
