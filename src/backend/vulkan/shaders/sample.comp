/* Sampling as backend/sample.h defines it, one workgroup a row. Integer sums make their order free. */
#version 460
#include "common.glsl"

layout(local_size_x_id = 0) in; /* at least BINS */
JOB(sample_job);

/* As sample_params. */
struct rule {
    float temperature, top_p, min_p;
    int top_k;
    uint64_t key;
};
ARRAY_OF(rule_array, rule, 8);

const int BINS = 256, BATCH = 8;
/* A token's "depth" is -s in fixed point. Past s = -32 it has no weight, and no noise lifts it to the top. */
const uint TOO_DEEP = 0xffffffffu;
const float DEPTH_UNITS = 134217728.0;

shared uint lows[BINS], highs[BINS], best_order;
shared int best_token;

int thread, threads;
floats logits;
rule how;
float top;

/* Several loads at once, since one workgroup reads the whole row. Past its end come the lowest values. */
float[BATCH] batch_at(int first) {
    float values[BATCH];
    [[unroll]] for (int i = 0; i < BATCH; i++) {
        float logit = logits.at[min(first + i * threads, job.vocabulary - 1)];
        values[i] = first + i * threads < job.vocabulary && !is_nan(logit) ? logit : LOWEST;
    }
    return values;
}

/* The token of the largest value and, on a tie, the lowest. That value is left in best_order. */
int winner(float value, int token) {
    barrier();
    if (thread == 0) {
        best_order = 0;
        best_token = job.vocabulary;
    }
    barrier();
    uint order = subgroupMax(order_of(value));
    if (subgroupElect())
        atomicMax(best_order, order);
    barrier();
    if (order_of(value) == best_order)
        atomicMin(best_token, token);
    barrier();
    return best_token;
}

uint depth_of(float s) {
    return s > -32 ? uint(-s * DEPTH_UNITS) : TOO_DEEP;
}

/* Counts the tokens, or weighs them, by the byte of their depth that follows `found`. */
void fill_bins(bool weighs, uint limit, uint found, int shift) {
    barrier();
    if (thread < BINS)
        lows[thread] = highs[thread] = 0;
    barrier();
    for (int first = thread; first < job.vocabulary; first += BATCH * threads) {
        float values[BATCH] = batch_at(first);
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            float s = (values[i] - top) / how.temperature;
            uint depth = depth_of(s), bin = depth >> shift & BINS - 1;
            if (depth > limit || depth >> shift >> 8 != found)
                continue;
            uint weight = weighs ? uint(exp(s) * 2147483648.0) : 1;
            if (atomicAdd(lows[bin], weight) + weight < weight)
                atomicAdd(highs[bin], 1);
        }
    }
    barrier();
}

uint64_t bin_at(int bin) {
    return uint64_t(highs[bin]) << 32 | lows[bin];
}

/* A radix select: the least depth at which the tokens above reach top_k, or top_p of the weight. */
uint depth_that_holds(bool weighs, uint limit) {
    uint found = 0;
    uint64_t missing = uint64_t(how.top_k);
    [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
        fill_bins(weighs, limit, found, shift);
        if (weighs && shift == 24) {
            uint64_t mass = 0;
            for (int bin = 0; bin < BINS; bin++)
                mass += bin_at(bin);
            missing = max(uint64_t(float(mass) * how.top_p), uint64_t(1));
        }
        int bin = 0;
        for (; bin < BINS && bin_at(bin) < missing; bin++)
            missing -= bin_at(bin);
        if (bin == BINS)
            return limit;
        found = found << 8 | bin;
    }
    return found;
}

/* Near 1, where the winners lie, log() may be off by more than its result. */
float gumbel_noise(int token) {
    uint64_t x = how.key + 0x9e3779b97f4a7c15ul * uint64_t(token);
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ul;
    x = (x ^ x >> 27) * 0x94d049bb133111ebul;
    float unit = (float(uint((x ^ x >> 31) >> 41)) + 0.5) / 8388608.0, z = (1 - unit) / (1 + unit),
          square = z * z;
    return -log(unit > 0.75 ? 2 * z * (1 + square * (1.0 / 3 + square * (0.2 + square / 7))) : -log(unit));
}

int race() {
    uint limit = TOO_DEEP - 1;
    [[dont_unroll]] for (int weighs = 0; weighs < 2; weighs++)
        if (weighs == 1 ? how.top_p < 1 : how.top_k > 0)
            limit = depth_that_holds(weighs == 1, limit);
    float least = how.min_p > 0 ? min(log(how.min_p), 0) : LOWEST, record = LOWEST;
    int token = 0;
    for (int first = thread; first < job.vocabulary; first += BATCH * threads) {
        float values[BATCH] = batch_at(first);
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            float s = (values[i] - top) / how.temperature;
            if (depth_of(s) > limit || s < least)
                continue;
            s += gumbel_noise(first + i * threads);
            token = s > record ? first + i * threads : token;
            record = max(record, s);
        }
    }
    return winner(record, token);
}

void main() {
    int row = int(gl_WorkGroupID.x), token = 0;
    thread = int(gl_LocalInvocationID.x);
    threads = int(gl_WorkGroupSize.x);
    logits = floats(item_at(job.logits, row, 4 * job.vocabulary));
    how = rule_array(job.rules).at[row];
    top = LOWEST;
    for (int first = thread; first < job.vocabulary; first += BATCH * threads) {
        float values[BATCH] = batch_at(first);
        [[unroll]] for (int i = 0; i < BATCH; i++) {
            token = values[i] > top ? first + i * threads : token;
            top = max(top, values[i]);
        }
    }
    token = winner(top, token);
    top = value_of(best_order);
    if (how.temperature >= 1.2e-38 && abs(top) < -LOWEST)
        token = race();
    if (thread == 0)
        ints(job.sampled).at[row] = is_nan(logits.at[0]) ? SAMPLE_DAMAGED : token;
}
