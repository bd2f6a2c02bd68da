/* The named quants, such as q4_k_m: a base type, and the tensors that get more bits. */
#pragma once

#include "format/tensor.h"

typedef enum tensor_role {
    ROLE_OTHER,
    ROLE_EMBEDDING,
    ROLE_OUTPUT, /* also an embedding that serves as the output matrix */
    ROLE_QUERY,
    ROLE_KEY,
    ROLE_VALUE, /* also a fused matrix that holds the values */
    ROLE_ATTENTION_OUT,
    ROLE_GATE,
    ROLE_UP,
    ROLE_DOWN,
    ROLE_COUNT,
} tensor_role;

/* All that a mix's choice for one tensor depends on. */
typedef struct mix_site {
    tensor_role role;
    int64_t position, count; /* it is number `position`, from 0, of `count` in its role */
    int64_t ordinal;         /* the same as `position`, unless that is a layer of a model with experts */
    uint64_t columns;
    bool stacked; /* it has three dimensions, as a tensor of experts does */
    int64_t layers, queries_per_key, experts;
    bool has_imatrix;
} mix_site;

typedef struct mix {
    const char *name;
    uint32_t file_type; /* GGUF's general.file_type */
    tensor_type base;
    const struct mix_rule *rules;
} mix;

/* In any letter case. Failures are ERROR_USAGE. */
const mix *mix_find(const char *name, error *err);
/* Lists them: NULL past the last. */
const mix *mix_at(size_t index);
/* What to use when no quant is named. */
const mix *mix_default(uint64_t parameter_count);

/* Whether a tensor that is quantized already gets the type that holds its codes, before any other rule. */
bool mix_keeps_codes(const mix *m);
tensor_type mix_choose(const mix *m, const mix_site *site);
/* The type itself if its blocks fit rows of this length, else the nearest that does. */
tensor_type mix_fit_rows(tensor_type type, uint64_t columns);

static inline bool type_is_quantized(tensor_type type) {
    return type_layout_of(type)->block_values > 1;
}
