/* Finding the matrices that a checkpoint stores as codes and scales, in each maker's layout. */
#pragma once

#include "base/json.h"
#include "convert/packing.h"

/* Replaces the tensors of each such matrix by one that has its `packing`, its whole shape, and the name that
 * it would have unquantized. `config` is config.json, or NULL. */
bool packed_assemble(safetensors *set, const json_t *config, error *err);
/* Whether the set, assembled or not, has matrices of integer or 4-bit codes. Reads no weights. */
bool packed_has_codes(const safetensors *set);
/* AutoGPTQ saves a bias of zeros for every matrix that has none. */
bool packed_is_empty_bias(const safetensors *set, const safe_tensor *t);
