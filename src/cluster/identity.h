/* The names that machines agree on without talking: a model's digest, and the id of a split of it. */
#pragma once

#include "base/error.h"

enum {
    MODEL_DIGEST_SIZE = 17,
    SPLIT_ID_SIZE = 129,
};

/* `model` is a canonical hf:// reference or, for a local file, its SHA-256 in hex. */
void identity_model_digest(const char *model, char out[MODEL_DIGEST_SIZE]);
void identity_split_id(const char *model, char out[SPLIT_ID_SIZE]);
/* Failures are ERROR_USAGE. */
bool identity_check_split_id(const char *id, error *err);
