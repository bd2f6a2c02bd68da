/* One step: the planned rows go to the backend, and its results become tokens and events. */
#pragma once

#include "engine/sampler.h"
#include "engine/sequence.h"

/* Holds a batch at its largest, so that a step allocates nothing. */
typedef struct runner {
    backend *device;
    sampler sampler;
    segment *segments;
    int32_t *tokens, *outputs;
    draw *draws;
    float *allowed;     /* a row of logits, as a grammar leaves it */
    uint64_t generated; /* tokens, in all */
} runner;

bool runner_init(runner *r, backend *compute, int vocabulary, error *err);
void runner_free(runner *r);
/* Runs seq->rows rows of each sequence in the list. Only the backend can fail. */
bool runner_step(runner *r, sequence *list, page_pool *pool, error *err);
