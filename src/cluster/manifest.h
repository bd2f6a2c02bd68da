/* What a stage says about itself. It stands in a JSON file beside the stage's GGUF and, less the GGUF's own
 * hash, in the GGUF too. */
#pragma once

#include "base/json.h"
#include "base/sha256.h"
#include "cluster/identity.h"

enum {
    MODEL_NAME_SIZE = 2048,
};

/* Free of pointers, so that it can be sent as it is. */
typedef struct manifest {
    char model[MODEL_NAME_SIZE];
    char model_digest[MODEL_DIGEST_SIZE], split_id[SPLIT_ID_SIZE];
    int index, count;
    int first, end;         /* the stage's layers, half-open */
    int layers, vocabulary; /* of the whole model */
    char source[DIGEST_HEX_SIZE], content[DIGEST_HEX_SIZE];
} manifest;

/* What a whole set of stages is expected to be. An empty string means whatever stage 0 says. */
typedef struct assignment {
    char model_digest[MODEL_DIGEST_SIZE], split_id[SPLIT_ID_SIZE];
    int count;
} assignment;

/* NULL when memory runs out. */
json_t *manifest_to_json(const manifest *stage);
/* Checks everything but the content hash, which is absent inside a GGUF. */
bool manifest_from_json(manifest *out, const json_t *value, error *err);
bool manifest_read(manifest *out, const char *path, error *err);

/* Fails, naming the first difference, unless the two agree in all but the content hash. */
bool manifest_compare(const manifest *found, const manifest *assigned, error *err);
/* Whether set[index] is the stage that the assignment calls for after those before it. */
bool manifest_check_in_set(const manifest *set, int index, const assignment *wanted, error *err);
