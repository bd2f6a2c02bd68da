/* The part of the op interface that GPU kernels need too. It is valid as C and as CUDA C++. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    ROPE_AXES = 3, /* time, height, width */
    MATMUL_MAX_PARTS = 4,
    EXPERTS_MAX = 1024,
    EXPERTS_MAX_USED = 32,
    PAGE_TOKENS = 64,    /* positions in one KV cache page, for every layer */
    SAMPLE_DAMAGED = -1, /* sampled instead of a token from logits that are NaN */
    SAMPLE_MAX_TOP = 20,
};

typedef enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU_ERF,
    /* gpt-oss's SwiGLU, only for a gated FFN: g * sigmoid(1.702 * g) * (u + 1), where g is the gate limited
     * to at most 7, and u is up limited to -7 to 7. */
    ACTIVATION_CLAMPED_SWIGLU,
    /* DeepSeek V4's, likewise: silu(g) * u, with SILU_LIMIT in place of 7. */
    ACTIVATION_CLAMPED_SILU,
} activation;

#define SILU_LIMIT 10.0f

/* How to sample a token from one row of logits; backend/sample.h defines the result. */
typedef struct sample_params {
    float temperature; /* 0: the most likely token */
    float top_p, min_p;
    int top_k;    /* 0: no limit */
    uint64_t key; /* all the randomness of this one sample */
} sample_params;

/* What a request's bias and penalties do to one token's logit. */
typedef struct logit_edit {
    int32_t token;
    float bias, repetition, penalty;
} logit_edit;

/* What a row needs beyond its sample_params. Zero asks for nothing more. */
typedef struct sample_request {
    const logit_edit *edits; /* each of a different token */
    const uint64_t *mask;    /* NULL, or one bit a token: whether it may be sampled */
    int edit_count;
    int32_t token;
    int top_count;
    bool has_token;    /* `token` is known, and only scored */
    bool scores;       /* it wants token_scores, with `top_count` alternatives */
    bool wants_logits; /* instead of all this, because its caller samples */
} sample_request;

typedef struct token_logprob {
    int32_t token;
    float logprob;
} token_logprob;

typedef struct token_scores {
    float logprob;
    int top_count;
    token_logprob top[SAMPLE_MAX_TOP]; /* the most likely first, and on a tie the lowest */
} token_scores;
