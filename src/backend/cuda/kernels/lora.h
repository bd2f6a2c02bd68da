/* LoRA adapters beside a product (lora.cu). A row's bits depend on its own input and adapter alone. */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

enum {
    LORA_RANKS = 16,      /* ranks are padded to a multiple of this */
    LORA_WARP_SPAN = 128, /* the inputs or the outputs that one warp takes */
    LORA_BLOCK_SPAN = 1024,
    LORA_GROUP_ROWS = 32,
};

/* Where a factor's value for one rank and one input or output lies. `span` is the count of those, padded to a
 * multiple of LORA_WARP_SPAN. Each warp's share is in the order that the tensor cores take. */
HOST_AND_DEVICE size_t lora_place(int span, int rank, int at, int tile, int lane, int word, int half) {
    return ((size_t)(rank / LORA_RANKS) * span + at - at % LORA_WARP_SPAN) * LORA_RANKS +
           ((tile * 32 + lane) * 4 + word) * 2 + half;
}

HOST_AND_DEVICE size_t lora_a_place(int span, int rank, int input) {
    int k = operand_place(input);
    return lora_place(span, rank, k, k / 32 % 4 * 2 + k / 4 % 2, rank % 8 * 4 + k / 8 % 4,
                      (k & 2) + rank / 8 % 2, k % 2);
}

/* A lane's results are runs of four outputs. */
HOST_AND_DEVICE size_t lora_b_place(int span, int rank, int output) {
    return lora_place(span, rank, output, output / 32 % 4 * 2 + output / 2 % 2,
                      output / 4 % 8 * 4 + rank / 2 % 4, rank / 8 % 2 * 2 + output % 2, rank % 2);
}

/* What one adapter adds to one part of a product: b (a x). */
typedef struct lora_factors {
    const half_bits *a; /* b follows it */
    int ranks;          /* 0 if the adapter leaves the part alone */
    int bytes;
} lora_factors;

typedef struct lora_part {
    int outputs, column;
    int ranks, first_rank; /* the most of any adapter, and where they start among all the parts' */
} lora_part;

/* All adapters of one product. */
typedef struct lora_site {
    /* For no adapter, and then for each: MATMUL_MAX_PARTS factors. NULL if no adapter changes the product. */
    const lora_factors *factors;
    const lora_factors *following; /* the next site's, or NULL */
    int number;                    /* from 1; no two sites share one */
    int inputs, ranks;
    int part_count;
    lora_part parts[MATMUL_MAX_PARTS];
} lora_site;

/* Rows that have one adapter. */
typedef struct lora_group {
    int32_t adapter, count;
    uint32_t epoch; /* of the grouping that made it */
    int32_t rows[LORA_GROUP_ROWS];
} lora_group;

/* A term of a x. One block passes it to others within a kernel, which know by the tag that it has arrived. */
typedef uint64_t lora_term;

typedef struct lora_memory {
    int adapter_count, site_count;
    lora_group *groups; /* one for each row */
    lora_term *terms;   /* zeroed at the start */
    size_t term_count;
    uint32_t *epoch; /* likewise */
} lora_memory;

/* A row's terms. */
HOST_AND_DEVICE int lora_terms(const lora_site *site) {
    return CEIL_DIV(site->inputs, LORA_BLOCK_SPAN) * site->ranks;
}

typedef struct lora_job {
    lora_site site;
    int rows;
    const half_bits *operand;
    bool is_staged; /* for wgmma: see product.h */
    float scale;    /* of the operand */
    void *out;
    bool stores_halves; /* instead of f32. It then does not add, and the parts have multiples of 4 outputs. */
    int out_stride;
    bool adds;  /* to `out`, where rows without an adapter are left alone. Otherwise those become zeros. */
    bool early; /* the operand is complete before the kernel in front of this one lets it start */
} lora_job;

/* Groups rows by their adapters, where -1 is none. Launch the next kernel without `overlaps`. */
void launch_lora_groups(const gpu *on, const lora_memory *memory, const int32_t *adapters, int rows);
/* Each site may run once for each grouping. */
void launch_lora(const gpu *on, const lora_memory *memory, const lora_job *job);

END_C
