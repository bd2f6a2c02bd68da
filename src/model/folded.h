/* Matrices that have a Hadamard rotation folded into them, as a GGUF's prism.hadamard.* keys describe. */
#pragma once

#include "model/model.h"

#define FOLDED_PREFIX "prism.hadamard."
#define FOLDED_TRANSFORM "normalized-sylvester-walsh-hadamard"
#define FOLDED_AXIS "input-last-dimension"

typedef enum folded_head {
    HEAD_ELSEWHERE, /* in a later stage of a split */
    HEAD_OWN,
    HEAD_TIED,
} folded_head;

/* Checks the keys against a model's tensors. Returns each spec's rotation, which is NULL for one that has
 * none, in `mem`. NULL on failure. */
const hadamard **folded_read(const metadata *meta, const tensor_specs *specs, folded_head head, arena *mem,
                             error *err);
/* Gives each rotated tensor of the model's file its `hadamard`. */
bool folded_attach(model *m, const tensor_specs *specs, error *err);
