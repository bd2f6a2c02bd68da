/* KL divergence from the source model on held-out text, and whether one version of a model beats another. */
#pragma once

#include "calibrate/sublayers.h"

/* A model's head, and the residual that reaches it. */
typedef struct prediction {
    sublayer_run *head;
    activations rows;
    float *divergences; /* one for each held-out row */
} prediction;

/* Fills the divergences of each of `others`. */
void divergence_measure(prediction exact, const prediction *others, int count, calibration_text text);

typedef struct kl_estimate {
    int count; /* if it is 0, so are the others */
    double mean, error;
} kl_estimate;

/* Over a kind's held-out rows that count, of `divergences` less `base`, which may be NULL. */
kl_estimate divergence_of_kind(const float *divergences, const float *base, const bool *counts,
                               calibration_text text, text_kind kind);
