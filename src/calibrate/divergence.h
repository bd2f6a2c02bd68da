/* KL divergence between the predictions that heads make from rows of the residual. */
#pragma once

#include "calibrate/sublayers.h"

/* The source model's predictions for some rows. */
typedef struct kl_base {
    size_t rows, vocabulary;
    float *probabilities;
    double *entropies, *divergences;
} kl_base;

typedef struct kl_sums {
    double sum, squares;
    int count;
} kl_sums;

static inline void kl_add(kl_sums *sums, double value) {
    sums->sum += value;
    sums->squares += value * value;
    sums->count++;
}

/* The mean of at least one value, and its standard error. */
double kl_mean(const kl_sums *sums);
double kl_error(const kl_sums *sums);

/* Close it whether this succeeds or not. */
bool kl_base_open(kl_base *r, sublayer_run *head, float *residual, int rows, error *err);
void kl_base_close(kl_base *r);
/* Sets `divergences` to the KL of each row of another residual, through this or another head, and adds them
 * up. `counts` is NULL, or says for each row whether to add it. */
bool kl_base_compare(kl_base *r, sublayer_run *head, float *residual, const bool *counts, kl_sums *sums,
                     pool *workers, error *err);
