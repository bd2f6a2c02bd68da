#include "calibrate/divergence.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

double kl_mean(const kl_sums *sums) {
    return sums->sum / sums->count;
}

double kl_error(const kl_sums *sums) {
    double mean = kl_mean(sums);
    return sqrt(MAX(sums->squares / sums->count - mean * mean, 0) / sums->count);
}

static float largest(const float *values, size_t count) {
    float most = -INFINITY;
    for (size_t i = 0; i < count; i++)
        most = MAX(most, values[i]);
    return most;
}

/* Returns their entropy. */
static double to_probabilities(float *logits, size_t count) {
    float most = largest(logits, count);
    double sum = 0, weighted = 0;
    for (size_t i = 0; i < count; i++) {
        float shifted = logits[i] - most;
        logits[i] = expf(shifted);
        sum += logits[i];
        weighted += (double)logits[i] * shifted;
    }
    for (size_t i = 0; i < count; i++)
        logits[i] = (float)(logits[i] / sum);
    return log(sum) - weighted / sum;
}

static double divergence(const float *p, double entropy, const float *logits, size_t count) {
    float most = largest(logits, count);
    double sum = 0, expected = 0;
    for (size_t i = 0; i < count; i++) {
        sum += expf(logits[i] - most);
        expected += (double)p[i] * (logits[i] - most);
    }
    double kl = log(sum) - expected - entropy;
    return kl < 0 ? 0 : kl;
}

bool kl_base_open(kl_base *r, sublayer_run *head, float *residual, int rows, error *err) {
    *r = (kl_base){.rows = (size_t)rows, .vocabulary = head->weights[0].dims[1]};
    r->probabilities = calloc(r->rows * r->vocabulary, sizeof *r->probabilities);
    r->entropies = calloc(r->rows, sizeof *r->entropies);
    r->divergences = calloc(r->rows, sizeof *r->divergences);
    if (!r->probabilities || !r->entropies || !r->divergences)
        return fail_memory(err);
    const float *logits = sublayer_apply(head, &(sublayer_work){.rows = rows, .in.residual = residual}, err);
    if (!logits)
        return false;
    memcpy(r->probabilities, logits, r->rows * r->vocabulary * sizeof *logits);
    for (size_t row = 0; row < r->rows; row++)
        r->entropies[row] = to_probabilities(r->probabilities + row * r->vocabulary, r->vocabulary);
    return true;
}

void kl_base_close(kl_base *r) {
    free(r->probabilities);
    free(r->entropies);
    free(r->divergences);
    *r = (kl_base){0};
}

typedef struct comparison {
    kl_base *exact;
    const float *logits;
} comparison;

static void compare_row(void *context, size_t row, int worker) {
    (void)worker;
    const comparison *c = context;
    kl_base *r = c->exact;
    size_t at = row * r->vocabulary;
    r->divergences[row] = divergence(r->probabilities + at, r->entropies[row], c->logits + at, r->vocabulary);
}

bool kl_base_compare(kl_base *r, sublayer_run *head, float *residual, const bool *counts, kl_sums *sums,
                     pool *workers, error *err) {
    const float *logits =
        sublayer_apply(head, &(sublayer_work){.rows = (int)r->rows, .in.residual = residual}, err);
    if (!logits)
        return false;
    pool_run(workers, r->rows, compare_row, &(comparison){r, logits});
    bool is_finite = true;
    for (size_t row = 0; row < r->rows; row++) {
        is_finite &= isfinite(r->divergences[row]) != 0;
        if (!counts || counts[row])
            kl_add(sums, r->divergences[row]);
    }
    return is_finite ||
           fail(err, "%s: the model's predictions hold NaN or infinity, so it is damaged; download it again",
                head->owner->src->origin.path);
}
