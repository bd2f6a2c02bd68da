/* The kernels, as the module's C code calls them. Pointers are the device's, `half_bits` are f16, and a
 * launch reports failure through cudaGetLastError(). */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/constants.h"
#include "base/util.h"
#include "format/tensor.h"

typedef uint16_t half_bits;

enum {
    TILE_OUTPUTS = 16, /* weights are packed in tiles of this many outputs by this many inputs */
    TILE_INPUTS = 256,
    MAX_HEAD_SIZE = 512,
    MAX_SPLITS = 32,  /* the most blocks that divide one query's keys (flash decoding) */
    BLOCK_HEADS = 16, /* the query heads that one such block serves */
    TILE_ROWS = 128,
    DELTA_SIZE = 128,    /* what the delta rule's heads are padded to */
    DELTA_KEPT_ROWS = 4, /* the most taps of the delta rule's convolution */
};

/* An FFN's hidden values can pass f16's range, as Gemma's do, so they are stored divided by this. */
#define HIDDEN_SCALE 16.0f

typedef struct gpu {
    cudaStream_t stream;
    int processors;
    int block_shared, processor_shared; /* the most shared memory, in bytes */
    bool overlaps; /* a kernel may start before the last has ended (programmatic dependent launch) */
} gpu;

/* An "operand" is a matmul's input: f16 rows, with value k at this place. Whatever writes a row pads it with
 * zeros to whole tiles, since a NaN left there by another request would spread. The order lets a lane
 * multiply 64 neighbouring weights, which share their scales, while the warp's loads stay contiguous. */
HOST_AND_DEVICE int operand_place(int k) {
    return (k & ~0xf8) | (k & 0x38) << 2 | (k & 0xc0) >> 3;
}

HOST_AND_DEVICE int operand_stride(int width) {
    return (width + TILE_INPUTS - 1) / TILE_INPUTS * TILE_INPUTS;
}

typedef struct batch_row {
    int32_t token, type;
    int32_t input_embeds; /* its number among the rows that have input embeddings, or -1 */
    int32_t position, mrope_positions[ROPE_AXES];
    /* Of its segment: */
    int32_t start, end; /* the first position, and one past the last */
    int32_t length;     /* of the whole sequence */
    int32_t table;      /* where the pages start in the batch's list */
    int32_t state;
    int32_t spill; /* the first of its spilled pages */
} batch_row;

/* Weights (weights.cu) */

typedef struct packed_matrix {
    const uint8_t *tiles; /* of one expert after another, if there are any */
    const float *bias;    /* or NULL */
    const float *scales;  /* NULL, or one an expert: a factor that the tiles leave out */
    int inputs, outputs;
    int column; /* of its first output, among a product's */
    /* From choose_layout(): */
    tensor_type type; /* whose layout the tiles have */
    int tile_bytes;
    const uint32_t *codebook; /* NULL, or a table that kernels copy to shared memory */
    int codebook_bytes;
    int codebook_at; /* where a kernel's copy starts, among its codebooks; set at each launch */
} packed_matrix;

/* A tensor as its file stores it. */
typedef struct stored_matrix {
    const uint8_t *data;
    tensor_type type;
    size_t row_bytes;
} stored_matrix;

/* For any type that quant_can_decode(). */
void choose_layout(packed_matrix *matrix, tensor_type type);
/* Packs `rows` stored rows of matrix->inputs weights into the tiles that start at `tiles`, with one kernel
 * and no allocation or wait. The rows may be any run of whole bands, of one expert or many, in device or
 * pinned memory; they start a whole number of blocks after a 16-byte boundary. Products fetch their weights
 * early, so the stream's next kernel must be launched without `overlaps`. */
void launch_pack(const gpu *on, const packed_matrix *matrix, stored_matrix from, int rows, uint8_t *tiles);
/* Writes each output's weights as one row of an operand. */
void launch_unpack(const gpu *on, const packed_matrix *matrix, half_bits *out);

typedef struct input_embed_rows {
    const float *values; /* NULL, or the wanted embedding of the first row that has any */
    int stride;
} input_embed_rows;

typedef struct embedding {
    stored_matrix tokens, positions, types; /* the last two may have no data */
    float scale;
    input_embed_rows input_embeds;
} embedding;

void launch_embed(const gpu *on, const embedding *tables, const batch_row *rows, int count, int width,
                  float *out);

/* Work on single rows (rows.cu) */

typedef struct norm_weights {
    const float *weight, *bias; /* without a weight there is no norm */
    float epsilon;
    bool centered; /* LayerNorm rather than RMSNorm */
} norm_weights;

typedef struct norm_job {
    norm_weights how;
    const float *in;
    int width;
    half_bits *operand; /* or NULL */
    float *out;         /* or NULL; may be `in` */
    bool adds;          /* the result is added to `out`, and the operand gets the sum */
} norm_job;

void launch_norm(const gpu *on, const norm_job *job, int rows);
void launch_round(const gpu *on, const float *in, int rows, int width, half_bits *operand);
void launch_pick(const gpu *on, const float *in, const int32_t *picks, int count, int width, float *out);
void launch_add_bias(const gpu *on, const float *bias, int count, float *out, int rows, int stride);
void launch_scale(const gpu *on, float factor, float cap, float *values, int rows, int width);
void launch_gate(const gpu *on, activation function, const float *side, int side_stride, float *values,
                 int rows, int width);
void launch_inject(const gpu *on, input_embed_rows input_embeds, const batch_row *rows, int count, int width,
                   float *out);

/* Routing to experts (experts.cu) */

typedef struct expert_route {
    int32_t expert;
    int32_t place; /* the row of the experts' products that it takes; negative if the CPU runs it */
    float routing_weight;
} expert_route;

/* Consecutive rows of a product, which use the same weights. */
typedef struct row_group {
    int32_t expert, first, count;
    int32_t slot; /* where the expert's tiles are among the matrix's */
} row_group;

typedef struct routing {
    int rows, experts, used;
    bool among_used;     /* the softmax is over the chosen experts alone */
    const float *scales; /* NULL, or one an expert */
    const float *scores;
    int score_stride;
    int group_rows;       /* the most rows in a group */
    expert_route *routes; /* rows x used */
    int32_t *sources;     /* the row that each place belongs to */
    row_group *groups;    /* routed_groups() of them; the last may be empty */
} routing;

HOST_AND_DEVICE int routed_groups(const routing *work) {
    int routes = work->rows * work->used, firsts = MIN(routes, work->experts);
    return firsts + (routes - firsts) / work->group_rows;
}

/* Fills the routes, sources and groups. */
void launch_route(const gpu *on, const routing *work);
/* Sums the results of each row's experts, times their routing weights. */
void launch_combine(const gpu *on, const routing *work, const float *results, int width, float *out,
                    bool adds);
/* The same for a shared expert, whose weight is the sigmoid of the row's one score. */
void launch_combine_shared(const gpu *on, const float *scores, const float *results, int rows, int width,
                           float *out, bool adds);

/* Matrix products. A row's bits depend neither on the other rows nor on which of these kernels runs. */

typedef enum product_end {
    END_STORE,    /* stores the parts side by side, as f32 */
    END_ADD,      /* adds them to what is there */
    END_ACTIVATE, /* an operand: activation(part 0), times part 1 if there is one, over HIDDEN_SCALE */
} product_end;

typedef struct product {
    packed_matrix parts[MATMUL_MAX_PARTS];
    int part_count;
    float scale; /* of the input */
    product_end end;
    activation function;
    int rows;
    const half_bits *operand;
    void *out;
    int out_stride;
    routing routed; /* if it has groups, the product's rows are the routes' places */
    bool gathers;   /* the operand still has the batch's rows, found through routed.sources */
} product;

/* A few rows that share each reading of the weights (matmul.cu). */
void launch_bands(const gpu *on, const product *work);
/* Many rows (panels.cu). */
bool suits_panels(const gpu *on, const product *work);
void launch_panels(const gpu *on, const product *work);
/* Products so small that only latency counts (single.cu). Unless `before` is NULL, that norm makes the
 * operand in the same kernel; it must write nothing else. */
bool suits_single(const gpu *on, const product *work);
void launch_single(const gpu *on, const product *work, const norm_job *before);
/* END_ACTIVATE for a product that cuBLAS left in `parts`: f16 over HIDDEN_SCALE, side by side, without
 * biases. */
void launch_activate(const gpu *on, const product *work, const half_bits *parts);

/* A whole mixture of experts after its router, for rows so few that they seldom share an expert (single.cu).
 */
typedef struct mixture {
    routing routed; /* without routes, sources and groups */
    /* NULL, or one an expert: where its tiles are among the matrices'. A negative one is left out. */
    const int32_t *slots;
    bool has_shared; /* a row's last score is then the shared expert's */
    struct {
        packed_matrix gate, up, down;
    } kinds[2]; /* routed and shared */
    activation function;
    const half_bits *operand;
    half_bits *hidden; /* scratch: rows x experts in use x hidden_stride */
    int hidden_stride;
    float *out;
    bool adds;
} mixture;

bool suits_mixture(const gpu *on, const mixture *work);
void launch_mixture(const gpu *on, const mixture *work);

/* Attention (attention.cu) */

/* Up to TILE_ROWS rows of one segment. */
typedef struct row_tile {
    int32_t first, count;
} row_tile;

/* A sliding window's KV cache is a ring of pages. It has room for the page that a segment starts in and for
 * the next. Later ones are "spilled": they lie in scratch space until the batch has read them, and then the
 * last of them enter the ring. */
HOST_AND_DEVICE int first_spilled_page(int start) {
    return start / PAGE_TOKENS + 2;
}

typedef struct attention {
    int heads, kv_heads, head_size;
    float scale;
    int window;
    bool bidirectional, gated;
    bool shared_kv;        /* it reads an earlier layer's KV cache */
    norm_weights norms[3]; /* of queries, keys and values */
    int rope_pairs;
    bool rope_halves;
    const float *rope_table; /* from launch_rope_table() */

    int cache_bits; /* 16, 8 or 4 */
    int ring_pages; /* 0 if it uses the paged KV cache rather than a ring */
    uint8_t *cache; /* this layer's part of page 0, or else of state 0 */
    size_t cache_stride;
    uint8_t *spilled;

    const float *qkv;
    int qkv_stride;
    half_bits *queries; /* scratch: rows x heads x padded_head_size() */
    float *partials;    /* scratch: lone rows x heads x splits x partial_size() */
    int32_t *arrivals;  /* lone rows x heads, zero between launches */
    half_bits *operand;

    const batch_row *rows;
    const int32_t *pages;
    const int32_t *lone_rows; /* the rows that attend one at a time; tiles cover the others */
    const row_tile *tiles;
    int row_count, lone_count, tile_count;
    int splits;
    bool independent; /* every row is a lone one, and of a different sequence */
} attention;

HOST_AND_DEVICE int padded_head_size(int head_size) {
    return head_size <= 64 ? 64 : head_size <= 128 ? 128 : head_size <= 256 ? 256 : MAX_HEAD_SIZE;
}

HOST_AND_DEVICE int partial_size(int head_size) {
    return padded_head_size(head_size) + 4;
}

/* A page holds one head's keys and then its values. If they are quantized, an f16 scale for each 32 follows.
 */
HOST_AND_DEVICE int cached_head_bytes(int head_size, int bits) {
    int values = 2 * PAGE_TOKENS * padded_head_size(head_size);
    return values / 8 * bits + (bits < 16 ? values / 16 : 0);
}

/* Whether the GPU has the shared memory to take heads of this size in tiles. Lone rows always fit. */
bool attention_tiles_fit(const gpu *on, int head_size);

typedef struct rope_rule {
    int pairs;
    float scale;
    const float *frequencies;
    const uint8_t *axes;           /* or NULL */
    const float *long_frequencies; /* or NULL; for sequences longer than short_context */
    int short_context;
} rope_rule;

/* Each row's scaled cosine and sine for each pair. */
void launch_rope_table(const gpu *on, const rope_rule *rope, const batch_row *rows, int count,
                       float *rope_table);
void launch_attention(const gpu *on, const attention *work);
/* `spill_rows` has, for each spilled page, a row of its segment. */
void launch_unspill(const gpu *on, const attention *work, const int32_t *spill_rows, int count);

/* The gated delta rule (delta.cu) */

/* As backend/program.h's delta_op, but the filter lies tap by tap. */
typedef struct delta_rule {
    int key_heads, value_heads, head_size, taps;
    const float *filter, *decay, *decay_bias;
    norm_weights out_norm;
} delta_rule;

typedef struct recurrence {
    delta_rule rule;
    uint8_t *states; /* this layer's part of state 0 */
    size_t state_stride;
    /* The next such layer's, to prefetch, or NULL. */
    const uint8_t *next_states;
    const float *next_filter;

    const float *in;
    int in_stride;
    float *prepared; /* scratch: rows x delta_heads() x PREPARED_SIZE */
    half_bits *operand;

    const batch_row *rows;
    const int32_t *first_rows; /* of each segment */
    int row_count, segment_count;
} recurrence;

enum {
    PREPARED_SIZE = DELTA_SIZE + 4,
};

/* The heads of q, k and v together. */
HOST_AND_DEVICE int delta_heads(const delta_rule *rule) {
    return 2 * rule->key_heads + rule->value_heads;
}

/* A state is each value head's matrix, and then the filter's last inputs: that of position p in row p %
 * DELTA_KEPT_ROWS.
 */
HOST_AND_DEVICE size_t delta_state_bytes(const delta_rule *rule) {
    return sizeof(float) * DELTA_SIZE *
           (size_t)(rule->value_heads * DELTA_SIZE + DELTA_KEPT_ROWS * delta_heads(rule));
}

void launch_delta(const gpu *on, const recurrence *work);

/* Sampling (sample.cu) */

void launch_sample(const gpu *on, const sample_params *rules, const float *logits, int rows, int vocabulary,
                   int32_t *sampled);

/* All but the first three may be in pinned host memory, also what the requests point to. */
typedef struct requested_samples {
    const sample_params *rules;
    float *logits;    /* are edited and masked in place */
    float *originals; /* scratch: one for each of `edits` */
    const sample_request *requests;
    const logit_edit *edits; /* within which each request's lie */
    int32_t *sampled;
    token_scores *scores;
    int rows, vocabulary;
} requested_samples;

void launch_requested_samples(const gpu *on, const requested_samples *work);

/* The compute capability, times ten, that the code which this device runs was compiled for; 0 if none runs.
 */
int kernels_architecture(void);

#ifdef __cplusplus
}
#endif
