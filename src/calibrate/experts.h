/* Rounding routed experts. Each is rounded by itself, on the rows that the router sends it, so memory holds
 * one expert's Hessian however many experts there are. */
#pragma once

#include "calibrate/hessian.h"
#include "calibrate/sublayers.h"

/* The inputs and routes of a sublayer's routed experts on some text. A zeroed one is closed. */
typedef struct routed_text {
    const sublayer_run *exact; /* the sublayer with the source's weights */
    size_t rows, width, used;
    route_copy seen;     /* in the model that is being rounded */
    float *exact_inputs; /* in the source model; NULL if that is the same one */
    arena mem;
} routed_text;

/* Close it whether this succeeds or not. */
bool routed_open(routed_text *r, const sublayer_run *exact, size_t rows, bool has_drift, error *err);
void routed_close(routed_text *r);

/* Runs `count` sequences through the sublayer and notes their routes. The residual is left as it is. */
bool routed_observe(routed_text *r, sublayer_run *run, activations in, int length, int count, error *err);
/* Notes the experts' inputs in the source model. It needs `has_drift`, which means that the model being
 * rounded differs from the source. */
bool routed_observe_exact(routed_text *r, sublayer_run *run, activations in, int length, int count,
                          error *err);
/* Adds to counts[e] the rows that go to expert e. */
void routed_count(const routed_text *r, uint32_t *counts);

/* The arrays go by the sublayer's weights, and only those of `routed` are used. */
typedef struct experts_job {
    tensor_type types[SUBLAYER_MAX_WEIGHTS]; /* one that quant_grid() does not know leaves its weight alone */
    void *blocks[SUBLAYER_MAX_WEIGHTS]; /* the results, from malloc(); the caller's even after a failure */
    /* NULL, or sees the Hessian of each matrix that is rounded. */
    bool (*inspect)(void *context, int weight, size_t expert, hessian *H, error *err);
    void *context;
} experts_job;

bool experts_round(const routed_text *r, experts_job *job, pool *workers, error *err);
