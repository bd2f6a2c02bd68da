/* Where an op names its matrices. */
#pragma once

#include "backend/program.h"

/* Two sites may name the same matrix. */
typedef struct weight_site {
    const tensor **weight;
    bool new_input;        /* it multiplies other values than the site before; never for tables and stacks */
    bool adds_to_residual; /* the product does, as it is */
} weight_site;

/* Returns how many. Routers and tables of positions or n-grams are left out. */
int sites_of(op *o, weight_site out[MATMUL_MAX_PARTS]);
/* What the adapter adds to the matrix, or NULL. */
const low_rank *adapter_change(const lora_adapter *adapter, const tensor *weight);
/* Whether any matrix or table has a `hadamard`. */
bool program_has_hadamard(const program *prog);
