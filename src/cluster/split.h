/* A whole set of stages: cutting one from a model, checking it, and joining it again. */
#pragma once

#include "cluster/cuts.h"
#include "cluster/manifest.h"

typedef struct split_request {
    const char *model;     /* as the user typed it */
    const char *reference; /* NULL, or the hf:// reference that the model is to go by */
    const char *root;      /* the folder to upload */
    const char *split_id;  /* or NULL */
    int stages;
    const uint64_t *memory; /* NULL, or the bytes that each stage may take */
    balance goal;
} split_request;

/* A zeroed one is closed. Close it whether it was made or not. */
typedef struct split_set {
    int count;
    manifest *stages;
    const char **paths; /* of the GGUFs */
    uint64_t *sizes;
    model **shards; /* only after split_open() */
    arena mem;
} split_set;

/* Replaces an earlier split only if it has the same id, model and stage count. */
bool split_write(split_set *out, const split_request *request, error *err);
/* Opens every stage with all the checks that serving makes. The arguments are place_find()'s. */
bool split_open(split_set *out, const char *operand, const char *split_id, error *err);
void split_close(split_set *set);
