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
    json_t *config;
    bool *used; /* for each of the weights */
    arena mem;
} lora;

/* What an adapter does to one tensor, in this order. Parts that it lacks have NULL `values`. */
typedef struct lora_change {
    stored_matrix replacement; /* the whole tensor */
    bool frozen;               /* the replacement is the base model's tensor, perhaps resized */
    size_t added_rows;         /* at the end, which only `tokens` has */
    stored_matrix tokens;      /* trainable tokens: row i replaces row token_ids[i] */
    const size_t *token_ids;
    stored_matrix left, right; /* adds scale * left * right */
    float scale;
} lora_change;

/* Whether the folder has an adapter_config.json. */
bool lora_in_folder(const char *folder);
/* Fails unless the folder's adapter_config.json describes an adapter that can be merged. */
bool lora_check_folder(const char *folder, error *err);

/* Close the adapter whether this succeeds or not. */
bool lora_open(lora *adapter, const char *folder, error *err);
void lora_close(lora *adapter);

/* Finds the adapter's parts for a tensor. Their shapes are left to lora_check_change(). */
bool lora_bind(lora *adapter, const tensor_spec *spec, lora_change *out, error *err);
bool lora_check_change(const lora_change *change, const tensor_spec *spec, error *err);
/* Fails if the adapter holds a tensor that no lora_bind() took. */
bool lora_check_all_used(const lora *adapter, error *err);

/* Applies the trainable tokens and the low-rank product to rows in GGUF's order. */
bool lora_change_rows(const lora_change *change, const tensor_spec *spec, size_t first, size_t count,
                      float *rows, read_scratch *scratch, error *err);
