/* Reading safetensors, single or sharded. Every shape and offset is checked against the file at open. */
#pragma once

#include "base/arena.h"
#include "base/file.h"

enum {
    SAFE_MAX_DIMS = 8,
    SAFE_MAX_MODULES = 2,
};

typedef struct safe_tensor {
    const char *name;
    const char *dtype; /* as the file spells it: "BF16", "F8_E4M3" */
    size_t value_size; /* 0 for a dtype that we don't know, whose shape is then unchecked */
    int dim_count;
    uint64_t shape[SAFE_MAX_DIMS]; /* outermost first, as PyTorch lists them */
    uint64_t value_count;
    const mapped_file *file;
    uint64_t offset; /* from the start of that file */
    /* NULL, unless the converter made this of codes and scales. Then its dtype and bytes are the codes'. */
    const struct packing *packing;
} safe_tensor;

/* In the file's mapping: see file_watch.h for when they can be trusted. */
static inline const uint8_t *safe_tensor_bytes(const safe_tensor *t) {
    return t->file->data + t->offset;
}

/* A zeroed one is closed. */
typedef struct safetensors {
    ARRAY(safe_tensor) tensors; /* sorted by name */
    mapped_file *files;         /* sorted by name, and then the modules' */
    size_t file_count;
    bool saved_by_mlx; /* a header's metadata gives "mlx" as the format */
    arena mem;
} safetensors;

/* Neither reads any weights. Close the set whether they succeed or not. */
bool safetensors_open_file(safetensors *set, const char *path, error *err);
/* Opens a folder's model.safetensors, or else the shards that its index lists. */
bool safetensors_open_folder(safetensors *set, const char *folder, error *err);
/* Adds MODULE/model.safetensors to that folder's set, at most SAFE_MAX_MODULES times. Its tensors' names get
 * "MODULE/" in front. */
bool safetensors_add_module(safetensors *set, const char *folder, const char *module, error *err);
void safetensors_close(safetensors *set);

/* For whoever changes the list of tensors. Fails if two have one name. */
bool safetensors_sort(safetensors *set, error *err);
const safe_tensor *safetensors_find(const safetensors *set, const char *name);
