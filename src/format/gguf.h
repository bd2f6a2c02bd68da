/* Reading GGUF. Every count, shape and offset is checked against the file at open. */
#pragma once

#include "format/metadata.h"
#include "format/tensor.h"

enum {
    GGUF_DEFAULT_ALIGNMENT = 32,
    GGUF_MAX_PARTS = 65535,
};

typedef struct gguf {
    const char *path;
    metadata meta;   /* of the first part, if the model is split */
    tensor *tensors; /* of all parts, in file order */
    size_t tensor_count;
    mapped_file *parts;
    size_t part_count;
    const tensor **by_name; /* sorted, for gguf_find_tensor() */
    arena mem;
} gguf;

/* `path` is a whole file or the first part of a split one. No weights are read. */
gguf *gguf_open(const char *path, error *err);
/* A file that is only in memory. It copies the metadata and takes over `tensors`, which came from malloc(),
 * even on failure. `label` names it in messages and must outlive it. */
gguf *gguf_adopt(const char *label, const metadata *meta, tensor *tensors, size_t count, error *err);
void gguf_close(gguf *file);
const tensor *gguf_find_tensor(const gguf *file, const char *name);

/* Fails if a part was written to or truncated since it was opened. Whoever reads a tensor's `data` must call
 * this before using the result; tensor_read() checks by itself. See base/file_watch.h. */
bool gguf_check_unchanged(const gguf *file, error *err);
/* Samples every tensor, once, so that the check also sees a write that restores the modification time. */
bool gguf_probe_tensors(const gguf *file, error *err);

/* Whether a path is a readable file that begins as a GGUF does. */
bool gguf_has_magic(const char *path);
/* The alignment of tensor data that this metadata asks for. */
bool gguf_alignment(const metadata *meta, uint64_t *out, error *err);
/* Whether a key only says how a model is divided among files. */
bool gguf_is_split_key(const char *key);
