/* Timing a backend on made-up tokens, without the engine. */
#pragma once

#include "model/model.h"

enum {
    SPEED_MOST_USERS = 1024,
    SPEED_MOST_RUNS = 1000,
};

typedef struct workload {
    bool is_decode;
    int tokens;    /* of the prompt, or generated for each user */
    int depth;     /* tokens already in each user's cache */
    int users;     /* 1 for a prefill */
    uint64_t seed; /* of the random tokens */
} workload;

typedef struct speed {
    double median, slowest, fastest; /* tokens a second, over all users */
    /* What one token costs at least. Operations: two for each weight of the layers that it uses. Bytes, when
     * decoding: its share of one reading of the weights in use, the cache within each layer's window, and
     * reading and writing each recurrent state. */
    double operations, bytes;
    expert_hits experts; /* in the timed runs */
} speed;

/* Raises the options' context, pool, states and outputs to what the workload needs. */
void workload_fit_options(const workload *load, backend_options *options);

/* A short warm-up, then `runs` timed runs. A decode step includes picking the most likely token. For a model
 * that gives embeddings or scores, the backend is headless and the workload is a prefill. */
bool speed_measure(model *m, backend *runner, cache_type cache, const workload *load, int runs, speed *out,
                   error *err);
