/* The part of the op interface that GPU kernels need too. It is valid as C and as CUDA C++. */
#pragma once

#include <stdint.h>

enum {
    ROPE_AXES = 3, /* time, height, width */
    MATMUL_MAX_PARTS = 4,
    EXPERTS_MAX = 1024,
    EXPERTS_MAX_USED = 32,
    PAGE_TOKENS = 64,    /* positions in one KV cache page, for every layer */
    SAMPLE_DAMAGED = -1, /* sampled instead of a token from logits that are NaN */
};

typedef enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU_ERF,
} activation;

/* How to sample a token from one row of logits; backend/sample.h defines the result. */
typedef struct sample_params {
    float temperature; /* 0: the most likely token */
    float top_p, min_p;
    int top_k;    /* 0: no limit */
    uint64_t key; /* all the randomness of this one sample */
} sample_params;
