#include "backend/sample.h"

typedef struct row {
    const float *logits;
    int count;
    int32_t best;
    float temperature;
} row;

/* The first token from `at` on whose logit is above the bound, or `count`. Every pass goes through here, and
 * most blocks hold no such token: the fixed-size loop becomes a few vector compares. */
ALWAYS_INLINE int next_above(const row *r, int at, float bound) {
    enum {
        BLOCK = 16
    };
    while (at < r->count) {
        if (at % BLOCK == 0 && at + BLOCK <= r->count) {
            const float *block = r->logits + at;
            int found = 0;
            for (int i = 0; i < BLOCK; i++)
                found |= -(block[i] > bound);
            if (!found) {
                at += BLOCK;
                continue;
            }
        }
        if (r->logits[at] > bound)
            break;
        at++;
    }
    return at;
}

static int32_t most_likely(const row *r) {
    int32_t best = 0;
    for (int at = next_above(r, 0, -INFINITY); at < r->count; at = next_above(r, at + 1, r->logits[at]))
        best = at;
    return best;
}

static float scaled(const row *r, float logit) {
    return (logit - r->logits[r->best]) / r->temperature;
}

/* A logit below all whose s reaches `floor`, with room for rounding. */
static float logit_below(const row *r, float floor) {
    return nextafterf(r->logits[r->best] + floor * r->temperature * 1.001f, -INFINITY);
}

static void replace_least(float *heap, int size, float value) {
    int at = 0;
    for (int child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= value)
            break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

static float kth_largest(const row *r, int k, float *heap) {
    for (int i = 0; i < k; i++)
        heap[i] = -INFINITY;
    for (int at = next_above(r, 0, heap[0]); at < r->count; at = next_above(r, at + 1, heap[0]))
        replace_least(heap, k, r->logits[at]);
    return heap[0];
}

/* The sum of exp(s) over the tokens whose s reaches `floor`. */
static double mass(const row *r, float floor) {
    double sum = 0;
    float bound = logit_below(r, floor);
    for (int at = next_above(r, 0, bound); at < r->count; at = next_above(r, at + 1, bound)) {
        float s = scaled(r, r->logits[at]);
        sum += s >= floor ? expf(s) : 0;
    }
    return sum;
}

/* The token with the largest s + noise among those whose s reaches `floor`. */
static int32_t race(const row *r, uint64_t key, float floor) {
    int32_t winner = r->best;
    float record = gumbel_noise(key, winner);
    float bound = logit_below(r, fmaxf(floor, record - GUMBEL_LIMIT));
    for (int at = next_above(r, 0, bound); at < r->count; at = next_above(r, at + 1, bound)) {
        float s = scaled(r, r->logits[at]);
        if (s + gumbel_ceiling(key, at) < record || s < floor)
            continue;
        float score = s + gumbel_noise(key, at);
        if (score > record || (score == record && at < winner)) {
            winner = at;
            record = score;
        }
    }
    return winner;
}

/* top_p's threshold is never computed. The race is run without it, and its winner stands if the tokens above
 * it hold less than the share. Otherwise all from the winner down are out, and the rest race again. */
static int32_t race_in_nucleus(const row *r, const sample_params *how, float top_k_floor, float floor) {
    double total = 0;
    for (;;) {
        int32_t winner = race(r, how->key, floor);
        float s = scaled(r, r->logits[winner]);
        if (s == 0)
            return winner;
        floor = nextafterf(s, 0);
        double above = mass(r, floor);
        if (total == 0) {
            /* The winner's near neighbours mostly settle it, without the long tail. */
            if (above < how->top_p * mass(r, fmaxf(top_k_floor, s - 3)))
                return winner;
            total = mass(r, fmaxf(top_k_floor, SAMPLE_NEGLIGIBLE));
        }
        if (above < how->top_p * total)
            return winner;
    }
}

int32_t sample_token(const sample_params *how, const float *logits, int count, float *scratch) {
    if (isnan(logits[0]))
        return SAMPLE_DAMAGED;
    row r = {.logits = logits, .count = count, .temperature = how->temperature};
    r.best = most_likely(&r);
    if (how->temperature == 0 || !isfinite(logits[r.best]))
        return r.best;
    bool limited = how->top_k > 0 && how->top_k < count;
    float top_k_floor = limited ? scaled(&r, kth_largest(&r, how->top_k, scratch)) : -INFINITY;
    float floor = how->min_p > 0 ? fmaxf(top_k_floor, logf(how->min_p)) : top_k_floor;
    return how->top_p < 1 ? race_in_nucleus(&r, how, top_k_floor, floor) : race(&r, how->key, floor);
}

/* Fills `top` with logits, the largest first, and returns how many it found. */
static int find_largest(const float *logits, int count, token_logprob *top, int wanted) {
    int found = 0;
    float least = -INFINITY;
    for (int token = 0; token < count; token++) {
        if (!(logits[token] > least))
            continue;
        int at = found < wanted ? found++ : found - 1;
        for (; at > 0 && top[at - 1].logprob < logits[token]; at--)
            top[at] = top[at - 1];
        top[at] = (token_logprob){token, logits[token]};
        if (found == wanted)
            least = top[found - 1].logprob;
    }
    return found;
}

void sample_score(const float *logits, int count, int32_t token, int top_count, token_scores *out) {
    int found = find_largest(logits, count, out->top, MAX(top_count, 1));
    float largest = found ? out->top[0].logprob : 0;
    double sum = 0;
    for (int i = 0; i < count; i++)
        if (logits[i] > largest + SAMPLE_NEGLIGIBLE)
            sum += expf(logits[i] - largest);
    float log_sum = (float)log(sum);
    out->logprob = logits[token] - largest - log_sum;
    out->top_count = MIN(found, top_count);
    for (int i = 0; i < found; i++)
        out->top[i].logprob = out->top[i].logprob - largest - log_sum;
}

static const float *edit_logits(const sample_request *request, const float *logits, int count, float *out) {
    if (!request->mask && !request->edit_count)
        return logits;
    for (int i = 0; i < count; i++)
        out[i] = !request->mask || request->mask[i / 64] >> i % 64 & 1 ? logits[i] : -INFINITY;
    for (const logit_edit *edit = request->edits; edit && edit < request->edits + request->edit_count; edit++)
        out[edit->token] = edited_logit(out[edit->token], *edit);
    return out;
}

int32_t sample_as_requested(const sample_params *how, const sample_request *request, const float *logits,
                            int count, float *scratch, token_scores *scores) {
    if (isnan(logits[0]))
        return SAMPLE_DAMAGED;
    int32_t token =
        request->has_token
            ? request->token
            : sample_token(how, edit_logits(request, logits, count, scratch + count), count, scratch);
    if (request->scores && token != SAMPLE_DAMAGED)
        sample_score(logits, count, token, request->top_count, scores);
    return token;
}
