/* What runs a program over ragged batches. A backend owns its copy of the weights and the cache's memory; the
 * caller decides which page holds what. One thread uses a backend at a time. */
#pragma once

#include "backend/program.h"

enum {
    RING_REWIND = 64, /* the state_rewind of a backend whose states hold only windows */
    OVERLAP_DEPTH = 2,
};

typedef enum cache_type {
    CACHE_F16,
    CACHE_Q8_0,
    CACHE_F32, /* with f32 weights, the exact reference */
    /* A head's keys and values, padded with zeros to a multiple of 32, are rotated and then rounded, 32 at a
     * time. The rotation is Sylvester's Hadamard matrix over sqrt(32): for d = 1, 2, 4, 8, 16, each pair
     * (x[i], x[i + d]) with i & d == 0 becomes its sum and its difference; then all are scaled. It is its own
     * inverse: queries are rotated before attention, and results after it. The scale is f16(e / -8), where e
     * is the first value of the largest magnitude, and a code is x / scale rounded to the nearest, within -8
     * to 7. */
    CACHE_Q4_0,
} cache_type;

#define CACHE_TYPE_NAMES "f16|q8_0|f32|q4_0"

/* The tensor type of the same name and size. */
static inline tensor_type cache_tensor_type(cache_type type) {
    static const tensor_type types[] = {
        [CACHE_F16] = TYPE_F16, [CACHE_Q8_0] = TYPE_Q8_0, [CACHE_F32] = TYPE_F32, [CACHE_Q4_0] = TYPE_Q4_0};
    return types[type];
}

typedef enum device {
    DEVICE_AUTO,
    DEVICE_CPU,
    DEVICE_CUDA,
    DEVICE_VULKAN,
} device;

#define DEVICE_NAMES "auto|cpu|cuda|vulkan"

typedef struct backend_options {
    device device;
    int threads; /* 0: as many as the machine offers */
    cache_type cache;
    int context;          /* positions that a sequence may reach; 0: the model's own */
    int max_rows;         /* in one batch; 0: what suits the device */
    int least_rows;       /* on the CPU, max_rows is raised to this */
    int max_outputs;      /* in one batch; 0: what suits the device */
    int least_outputs;    /* what suits the device is raised to this, and on the CPU its rows too */
    int64_t cache_tokens; /* the pool's size; 0: what fits in memory. Pages cost host memory once touched. */
    uint64_t weight_memory; /* on the CPU; weights past it stay in the mapped file. 0: what fits */
    int states;             /* how many to hold, if needed; 0: a few. They cost host memory once touched. */
    int gpu_layers;         /* 0: as many as fit; negative: none */
    bool cache_is_a_guess;  /* cache_tokens suits the host; a GPU with less room may size the pool itself */
    bool exact;             /* a GPU too keeps the same-bits rule, at some cost in speed */
    bool cpu_moe;           /* routed experts stay in host memory */
    int cpu_moe_layers;     /* those of at least this many layers do */
    uint64_t gpu_memory;    /* the most that this process may hold on a GPU; 0: what is free */
    uint64_t gpu_share;     /* the most of that for this backend; 0: all */
    uint64_t gpu_reserve;   /* spare GPU memory to leave for a backend that starts later */
} backend_options;

/* Consecutive rows that continue one sequence. */
typedef struct segment {
    int rows;
    int position; /* of the first row */
    /* pages[p / PAGE_TOKENS] holds position p, for each p below position + rows. A page that is written must
     * be this segment's alone. What a page holds past the sequence's end never affects a result. */
    const int32_t *pages;
    /* If the backend has states: the one that holds what the sequence keeps outside pages (recurrent layers,
     * sliding windows) after exactly `position` tokens. The run advances it, and it must be this segment's
     * alone. At position 0 its contents do not matter. */
    int state;
    /* Of the whole sequence, if later batches bring more of it; else it may be 0. See `short_context`. */
    int length;
} segment;

static inline int segment_length(const segment *part) {
    return part->length > part->position + part->rows ? part->length : part->position + part->rows;
}

/* Positions, such as an image's, whose queries also see the later ones among them. A window still limits how
 * far back they see. The range may start before its segment, but must end within it. A zeroed one is empty.
 */
typedef struct bidirectional_range {
    int start, end;
    int windows_only; /* if not 0, attention ops without a window stay causal */
} bidirectional_range;

/* Sees the f32 input of every matmul, for an importance matrix: `rows` rows of weight->dims[0] values. */
typedef struct tap {
    void (*see)(void *context, const tensor *weight, const float *input, int rows);
    void *context;
    /* May be NULL. The same for one row that goes to one of a tensor's experts. */
    void (*see_expert)(void *context, const tensor *weight, int expert, const float *input);
} tap;

typedef struct batch {
    const segment *segments;
    int segment_count;
    int rows;
    const int32_t *tokens; /* one a row, each below the vocabulary size */
    /* For a backend that overlaps batches: some tokens are a carried_token(). SAMPLE_DAMAGED is carried as 0.
     */
    bool carries_tokens;
    const float *residual; /* instead, for a program without the embedding: rows x width */
    const uint8_t *types;  /* of the tokens, for an embedding that has them; NULL if all are 0 */
    /* NULL, or one a row: NULL for a plain token, or else what stands in for the token's embedding, such as a
     * piece of an image: `width` values for each of the program's `input_embed_count`. The
     * row's token must still be valid. */
    const float *const *input_embeds;
    /* NULL, or rows x ROPE_AXES: the positions for M-RoPE, instead of the row's position on every axis. */
    const int32_t *mrope_positions;
    /* NULL, or one a segment, for a backend that `takes_ranges`. */
    const bidirectional_range *ranges;
    const lora_adapter *const *adapters; /* NULL, or for each segment NULL or one of the program's */
    const int32_t *outputs;              /* the rows whose logits are wanted, ascending */
    int output_count;
    /* NULL, or one an output. The result then has `sampled`, and a GPU may skip copying `logits` to the host,
     * except for the rows whose request wants them. */
    const sample_params *sampling_params;
    /* With `sampling_params`, for a backend that `takes_requests`: NULL, or gives one request an output. The
     * backend calls it once, as late as it can, so that a GPU computes while it makes the masks. One that
     * overlaps batches does so in the next `submit` or in the batch's own `collect`. */
    const sample_request *(*make_requests)(void *context);
    void *requests_context;
    /* For drafts, with `sampling_params`: if not 0, a backend may take the vocabulary to end here, and so
     * read less of the output matrix. */
    int short_vocabulary;
    bool wants_hidden;
    const tap *tap; /* or NULL */
    /* Unless op_count is 0, only these ops run. For the CPU, with a program that is only layers. The
     * input and output residuals then have the widths of the first op's input and the last op's output. */
    int first_op, op_count;
} batch;

/* Valid until the next run, submit or collect. The caller may overwrite the logits. */
typedef struct batch_result {
    float *logits;              /* output_count x vocabulary */
    const int32_t *sampled;     /* output_count; each a token or SAMPLE_DAMAGED */
    const token_scores *scores; /* output_count; valid for those whose request asked */
    const float *hidden;   /* if wanted, the final norm's output: for each output, or row if `keeps_hidden` */
    const float *residual; /* for a program without the head: rows x width */
} batch_result;

/* The most that the device can do, measured. A multiply-add counts as two operations. */
typedef struct ceilings {
    double bytes_per_second, operations_per_second;
    const char *arithmetic; /* the number type that prefill multiplies */
} ceilings;

/* Of the routes to offloaded experts in small batches, those that found the expert cached on the GPU. */
typedef struct expert_hits {
    uint64_t uses, hits;
} expert_hits;

typedef struct backend backend;

typedef struct backend_calls {
    bool (*run)(backend *self, const batch *work, batch_result *result, error *err);
    bool (*copy_page)(backend *self, int to, int from, error *err);
    /* A page as page_bytes opaque bytes, which any backend with the same profile can take back. Reading
     * gives its first `filled` positions, and zeros for the rest, where another sequence's may be left. */
    bool (*read_page)(backend *self, int page, int filled, void *bytes, error *err);
    bool (*write_page)(backend *self, int page, const void *bytes, error *err);
    /* The same three for a state. May be NULL if state_count is 0. Reading gives only what the sequence needs
     * to go on from `position`, and zeros for the rest, so that copy cannot be rewound. */
    bool (*copy_state)(backend *self, int to, int from, error *err);
    bool (*read_state)(backend *self, int state, int position, void *bytes, error *err);
    bool (*write_state)(backend *self, int state, const void *bytes, error *err);
    /* NULL, or a run in two halves for a backend that works on several batches at once. `submit` has read all
     * of the batch when it returns; `collect` waits for the oldest one. Other calls take effect after the
     * batches submitted before them. */
    bool (*submit)(backend *self, const batch *work, error *err);
    bool (*collect)(backend *self, batch_result *result, error *err);
    bool overlaps; /* see backend_overlaps() */
    /* The first `count` values of a slot, between two runs. These two may be NULL. */
    bool (*read_slot)(backend *self, slot which, float *values, size_t count, error *err);
    bool (*write_slot)(backend *self, slot which, const float *values, size_t count, error *err);
    bool (*measure_ceilings)(backend *self, ceilings *out, error *err); /* may be NULL */
    void (*destroy)(backend *self);
} backend_calls;

struct backend {
    const backend_calls *calls;
    int context, max_rows, max_outputs;
    /* If not 0, a sequence that is longer than this has other RoPE frequencies at every position (LongRoPE).
     * One that grows past it must be run again from position 0. */
    int short_context;
    int page_count;
    size_t page_bytes; /* 0 if states hold everything; pages are then only numbers */
    int state_count;   /* 0 if pages hold everything */
    size_t state_bytes;
    /* A sequence may go on from up to this many positions before the furthest that it has reached, with the
     * same state. 0 with recurrent layers, which cannot be wound back. */
    int state_rewind;
    int depth; /* with `submit`: the batches that may be in flight */
    size_t weight_bytes;
    device device;         /* the kind of GPU that it runs on, if it has device_bytes */
    size_t device_bytes;   /* the memory that it holds on that GPU */
    double stream_seconds; /* that a prompt's step spends on streaming weights, whatever its rows */
    expert_hits experts;   /* so far */
    /* The backend's part of the numerical profile: with equal weights and equal text here, the same tokens
     * give the same bits, provided that `same_bits` is set. */
    char profile[128];
    bool same_bits;
    bool takes_requests;   /* see batch.make_requests */
    bool takes_ranges;     /* see batch.ranges */
    bool is_divided;       /* its layers are several programs */
    char description[128]; /* for people: "Intel Xeon, avx512, 2 threads" */
};

/* Whether it runs one batch at a time, but takes the next meanwhile, which may carry tokens over from it. The
 * host then works while the device does. */
static inline bool backend_overlaps(const backend *self) {
    return self->calls->overlaps && self->depth == OVERLAP_DEPTH;
}

/* The backend that every machine has. It multiplies f32 weights in f32, and can read and write slots.
 * `options->context` is set. The program must outlive the backend. */
backend *backend_create_on_host(const program *prog, const backend_options *options, error *err);
/* One row's norm as that backend computes it, for the little that runs outside a program. */
void backend_normalize_on_host(const norm *how, const float *row, int width, float *out);

static inline void backend_destroy(backend *self) {
    if (self)
        self->calls->destroy(self);
}

/* The `short_context` of a backend that runs this program. */
int program_short_context(const program *prog);

/* Fails unless the batch keeps to the backend's limits and names only tokens, pages and states that exist. */
bool batch_check(const backend *self, const program *prog, const batch *work, error *err);
