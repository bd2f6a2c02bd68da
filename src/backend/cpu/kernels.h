/* The CPU's kernels: one table an instruction set. kernels_c.c defines each result, and every other table
 * gives the same bits. That works because a vector lane always owns one output, so that no sum crosses lanes
 * (the norm's is the exception, and fixes its order). Only kernels_use_pairs() changes a result. */
#pragma once

#include "backend/backend.h"
#include "base/cpu.h"

enum {
    KERNEL_VERSION = 6, /* part of the numerical profile: raise it when any result changes */
    BLOCK = 32,         /* inputs that a matmul takes at a time */
    PANEL = 32, /* outputs that one tile computes; as many as BLOCK, so they can feed the next matmul */
    BAND = 16,  /* rows of weights that are interleaved; a panel is two bands */
    STRIP = 64, /* most batch rows in one tile: their sums stay in the L1 cache */
    NORM_PARTIALS = 16, /* a norm adds value i to partial sum i % 16, then adds those pairwise */
};

/* IQ2's levels reach 43, so eight products could overflow AVX2's 16-bit sums. Its inputs are therefore
 * bounded, on every tier: in each half of a block, the magnitudes of the first two codes of every four add up
 * to at most BOUNDED_SUM, and so do those of the last two. The rare block that breaks this is quantized
 * again, with codes up to BOUNDED_CODE. */
enum {
    BOUNDED_CENTER = 48,
    BOUNDED_SUM = INT16_MAX / BOUNDED_CENTER,
    BOUNDED_CODE = BOUNDED_SUM / 8,
};

/* BLOCK activations as scale * code, in one cache line. */
typedef struct int8_block {
    int8_t codes[BLOCK];
    float scale;
    union {
        /* For weights with offsets: scale * the sum of the codes, of the block and of each half. */
        struct {
            float total, half_totals[2];
        };
        /* In a bounded block instead: -BOUNDED_CENTER * the same sums. */
        struct {
            int32_t bounded_origin, bounded_half_origins[2];
        };
    };
    /* Weights are multiplied as unsigned codes, level + center, so a dot product starts from an origin that
     * takes the center off again. An origin is two 16-bit numbers: -center * the sum of the first two codes
     * of every four, and the same for the last two. The center is 8, 16 or, for the halves, 32
     * (BOUNDED_CENTER in a bounded block). */
    int32_t origin_8, origin_16, half_origins[2];
} int8_block;

typedef struct float_block {
    float values[BLOCK];
} float_block;

/* BLOCK activations as bf16, with the two of each pair swapped. */
typedef struct pair_block {
    int32_t pairs[BLOCK / 2];
} pair_block;

/* The form of input that a tile reads. */
typedef enum input_form {
    FORM_INT8,
    FORM_BOUNDED, /* an int8_block too */
    FORM_FLOAT,
    FORM_PAIRS,
    FORM_COUNT,
} input_form;

static inline size_t form_bytes(input_form form) {
    return form == FORM_FLOAT   ? sizeof(float_block)
           : form == FORM_PAIRS ? sizeof(pair_block)
                                : sizeof(int8_block);
}

/* Packed, a band holds its rows' blocks one after the other, each interleaved: what lay at byte b of a row's
 * block is at BAND * b, beside the same field of the other rows (see pack.c). All first bands come before all
 * second bands, so consecutive panels are read as two unbroken streams. Padding is zero. */
typedef struct matrix {
    const tensor *source;
    int rows, blocks, panels; /* outputs; inputs in BLOCKs; outputs in PANELs */
    uint8_t *packed;          /* NULL if the weights stay in the source */
    size_t band_bytes;
    input_form form;
    bool is_expert;
} matrix;

/* The bytes that follow a stored block's codes. Packing moves them to its front, since they are read first.
 */
enum {
    TAIL_q2_k = 4,
    TAIL_q3_k = 14,
    TAIL_q6_k = 18,
    TAIL_tq1_0 = 2,
    TAIL_tq2_0 = 2,
};

static inline uint8_t *matrix_band(const matrix *m, int panel, int half) {
    return m->packed + ((size_t)half * (size_t)m->panels + (size_t)panel) * m->band_bytes;
}

/* sums[row][output] += a panel of weights times `rows` batch rows. `input` is [block][row] in the
 * matrix's form. */
typedef void tile_kernel(const matrix *weights, int panel, const void *input, int rows, float (*sums)[PANEL]);

/* A product of attention: out[query][0..width) = the sum over k from `first` to before `end` of a[query][k] *
 * b[k], with k ascending. `b` is f16 or f32, and `width` is a multiple of BLOCK and the distance between its
 * rows. */
typedef struct product {
    const float *a;
    int a_stride, queries;
    const void *b;
    bool b_is_f16;
    int first, end, width;
    bool adds; /* the sum starts from what `out` holds */
    float *out;
    int out_stride;
    const void *next; /* what to prefetch */
    size_t next_bytes;
} product;

/* An indexer's scores for PAGE_TOKENS keys: the sum, from the first head on, of its weight times the ReLU of
 * its row of `products`. That product has a query a head, is PAGE_TOKENS wide, and is not stored. */
typedef struct indexing {
    product products;
    const float *weights;
    float *scores;
} indexing;

/* The largest of some scores, and the sum of 2^(score - max). */
typedef struct softmax_total {
    float max, sum;
} softmax_total;

/* A page's quantized keys or values, for one head; see cache.h. */
typedef struct coded_array {
    const uint8_t *codes;
    const uint16_t *scales;
    int blocks; /* of a head */
    bool nibbles, is_keys;
} coded_array;

/* base + height / (1 + exp(-slope * x)) */
typedef struct logistic_activation {
    float slope, height, base;
} logistic_activation;

typedef struct delta_gates {
    float decay, rate;
} delta_gates;

/* The delta rule on BLOCK columns of a head's state, for one row after another. */
typedef struct recurrence {
    float *state; /* [size][BLOCK] */
    int size, rows;
    int stride; /* between the rows of the next three */
    const float *queries, *keys;
    float *values;            /* replaced by the results */
    const delta_gates *gates; /* one a row */
} recurrence;

typedef struct kernels {
    /* The last step of packing a band; NULL if `tiles` read the weights as the file holds them. */
    void (*recode)(uint8_t *band, size_t size, tensor_type type);
    tile_kernel *tiles[TYPE_LIMIT];
    /* Block i of `in` goes to out[i * stride]. */
    void (*quantize)(const float *in, int blocks, int8_block *out, size_t stride, bool bounded);
    /* The same for pair_blocks; NULL unless the bf16 tile reads this form. */
    void (*pair)(const float *in, int blocks, pair_block *out, size_t stride);
    void (*normalize)(const float *in, float *out, int count, const norm *how);
    /* values = function(values) * gates; `gates` may be NULL. `count` is a multiple of BLOCK. */
    void (*activate)(float *values, const float *gates, int count, activation function);
    void (*multiply)(const product *job);
    void (*score_keys)(const indexing *job);
    /* Turns scores into 2^(score - max), and sums those as a norm does. For these four, `count` is a multiple
     * of BLOCK. */
    softmax_total (*softmax)(float *scores, int count);
    void (*logistic)(float *values, int count, const logistic_activation *function);
    void (*widen_f16)(const uint16_t *in, float *out, int count);
    void (*narrow_f16)(const float *in, uint16_t *out, int count); /* as finite_half() */
    void (*widen_codes)(const coded_array *in, float *out);
    void (*recur)(const recurrence *job);
    /* For `ingot bench`'s ceilings. read_memory reads `size` bytes, a multiple of 4096. multiply_add runs
     * only the tier's int8 multiply-add and returns the number of products; *sink keeps the compiler from
     * dropping them. */
    uint32_t (*read_memory)(const void *data, size_t size, int streams, bool prefetch);
    uint64_t (*multiply_add)(uint64_t rounds, uint32_t *sink);
} kernels;

extern const kernels kernels_c, kernels_avx2, kernels_avxvnni, kernels_avx512, kernels_avx512vnni,
    kernels_amx, kernels_dotprod, kernels_i8mm;

const kernels *kernels_for(isa tier);

/* The one departure from kernels_c.c: makes an AVX-512 table round the inputs of bf16 weights to bf16. Needs
 * cpu_has_fast_bf16(). */
void kernels_use_pairs(kernels *table);
