/* A PEFT LoRA adapter, merged into rows as they are read. */
#pragma once

#include "convert/checkpoint.h"
#include "convert/pattern.h"
#include "model/family.h"

typedef struct lora_alpha {
    pattern *modules;
    double value;
} lora_alpha;

/* A zeroed one is closed. */
typedef struct lora {
    const char *config_path;
    safetensors weights;
    double alpha;
    ARRAY(lora_alpha) alphas; /* exceptions to `alpha` */
    bool rank_stabilized;
    bool *used; /* for each of the weights */
    arena mem;
} lora;

/* What an adapter does to one tensor. Parts that it lacks have NULL `values`. */
typedef struct lora_change {
    stored_matrix replacement; /* trained in full */
    stored_matrix left, right; /* adds scale * left * right */
    float scale;
} lora_change;

/* Close the adapter whether this succeeds or not. */
bool lora_open(lora *adapter, const char *folder, error *err);
void lora_close(lora *adapter);

bool lora_bind(lora *adapter, const tensor_spec *spec, lora_change *out, error *err);
/* Fails if the adapter holds a tensor that no lora_bind() took. */
bool lora_check_all_used(const lora *adapter, error *err);

/* Adds the change to rows in GGUF's order. */
bool lora_add_rows(const lora_change *change, const tensor_spec *spec, size_t first, size_t count,
                   float *rows, read_scratch *scratch, error *err);
