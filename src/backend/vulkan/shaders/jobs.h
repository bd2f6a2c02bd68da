/* What a dispatch tells its shader, as push constants of at most 128 bytes. It is valid as C and as GLSL.
 *
 * An "operand" is a product's input: f16 rows, each padded to whole groups. What the padding holds does not
 * matter. An address of 0 stands for an absent array. */
#ifdef VULKAN
#define address uint64_t
#define SHARED_STRUCT(name) struct name
#else
#pragma once
#include <stdint.h>
typedef uint64_t address;
#define SHARED_STRUCT(name)                                                                                  \
    typedef struct name name;                                                                                \
    struct name
#endif

#define GROUP_VALUES 32 /* weights that a thread unpacks at a time */
#define PANEL_OUTPUTS 128
#define PANEL_THREADS 128
#define MOST_VECTOR_THREADS 64
#define ROW_THREADS 256
#define HEAD_THREADS 64
#define ATTEND_THREADS 128
#define TILE_ROWS 64
#define TILE_KEYS 32
#define MOST_SPLITS 64   /* workgroups that divide one query's keys */
#define CONV_RING_ROWS 8 /* of the delta rule */
#define HIDDEN_SCALE                                                                                         \
    16.0 /* an FFN's hidden values can pass f16's range, so they are stored divided by this */

/* What becomes of a product's sums. */
#define END_STORE 0
#define END_ADD 1
#define END_ACTIVATE 2 /* into an operand */
#define END_PARTIAL 3  /* as they are, for finish.comp: [matrix][split][row][output] */

SHARED_STRUCT(product_job) {
    address weights[2]; /* the second is for a gated product, and has the first's type */
    address biases[2], scales[2], codebook;
    address operand, to;
    /* For experts. vectors.comp and finish.comp take a route a row, and panels.comp a list a workgroup. */
    address routes;
    address places; /* one an expert: where its matrices are, or negative to leave it out */
    int heads_at;   /* see weights.glsl */
    int inputs, outputs, rows, to_stride;
    int routes_a_row; /* of the operand */
    float factor;
    int end;
    int function; /* an activation */
};

SHARED_STRUCT(norm_job) {
    address from, weight, bias; /* without a weight, rows pass as they are */
    address to, operand;
    int width, groups; /* a row is so many runs of that width, each normed alone */
    int weight_spans_groups, centered, adds;
    float epsilon;
};

#define MAP_SCALE 0
#define MAP_GATE 1
#define MAP_COPY 2
#define MAP_COMBINE 3 /* the routes' results, each times its routing weight */

SHARED_STRUCT(map_job) {
    address from, to;
    address picks; /* the row of `from` that each row reads */
    address routes, places;
    int kind, width, from_stride, to_stride, function, used, adds;
    float factor, cap;
};

SHARED_STRUCT(route_job) {
    address scores, routes, selection_bias, scales;
    int experts, used, among_used, sigmoid, groups, groups_used;
};

/* A list is an expert, a count, and room for `list_rows` of the routes that go to that expert. */
SHARED_STRUCT(list_job) {
    address routes, lists;
    int route_count, experts, list_rows, list_count;
};

SHARED_STRUCT(device_row) {
    address state;
    int position;
    int start, end, table, spill, range_start, range_end, range_needs_window; /* as in batch_row */
};

/* One op's keys and values. */
SHARED_STRUCT(cache_view) {
    address rows;
    address pages; /* the address of each in the batch's list */
    address spilled;
    int offset; /* within a page, or within a state if it has a ring */
    int ring_pages, kv_heads, head_size;
};

SHARED_STRUCT(latent_job) {
    address qkv, operand, routes;
    int qkv_stride, query_stride, width;
};

SHARED_STRUCT(heads_job) {
    cache_view cache;
    address qkv, queries;
    address rope;     /* each row's scaled cosines, and then its sines */
    address norms[3]; /* of queries, keys and values; in latent attention the first is the absorbed queries */
    float epsilons[3];
    int heads, qkv_stride, query_stride;
    int rope_pairs; /* negative if a pair's values lie in different halves */
    int norms_span_heads;
    float growth;
    int growth_step;
};

/* Each query and split leaves a partial result: the padded head's weighted sums, then the largest score and
 * the sum of the weights, and two unused values. */
SHARED_STRUCT(attend_job) {
    cache_view cache;
    address list; /* of tiles, or of lone rows; 0 if every row is a lone one */
    address queries, partials, relative_bias;
    int heads, window, bidirectional, bias_reach;
    float scale;
    int first_head; /* of a dispatch of tiles */
};

SHARED_STRUCT(merge_job) {
    address list, partials, sinks, operand;
    address gates; /* the first head's, of row 0 */
    int is_tiled, heads, head_size, splits, qkv_stride, gate_stride;
};

#define DELTA_CONVOLVE 0
#define DELTA_RECUR 1
#define DELTA_GATE 2

SHARED_STRUCT(delta_job) {
    address rows, first_rows, from, operand;
    address prepared; /* for each row and each head of q, k and v: the padded head and four more values */
    address taps, decay, decay_bias, norm;
    int offset; /* within a state */
    int key_heads, value_heads, head_size, tap_count, from_stride, grouped, sigmoid_gate;
    float epsilon;
};

SHARED_STRUCT(sample_job) {
    address rules, logits, sampled;
    int vocabulary;
};

/* Rows as a host_matrix has them, into the layout of weights.glsl. */
SHARED_STRUCT(restore_job) {
    address from, bodies, heads;
    address code; /* a band_code, or 0 for rows as the file holds them */
    int rows, from_row_bytes, row_blocks, body_at, body_bytes, head_bytes;
};
