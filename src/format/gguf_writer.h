/* Writing GGUF version 3. The layout is fixed first, so the size is known before any work and tensors can be
 * written in any order, from any thread. */
#pragma once

#include "format/gguf.h"

typedef struct gguf_writer gguf_writer;

/* What one part may hold; 0 is no limit. A tensor is never cut, and bytes count tensor data only. */
typedef struct gguf_split {
    uint64_t max_bytes;
    size_t max_tensors;
} gguf_split;

/* Lays a file out without touching the disk. Only the names, types and shapes of `tensors` are read, and
 * nothing given has to outlive the call. The split.* keys are the writer's own. If there is more than one
 * part, OUT.gguf becomes OUT-00001-of-0000N.gguf and so on. */
gguf_writer *gguf_writer_plan(const char *path, const metadata *meta, const tensor *tensors, size_t count,
                              gguf_split split, error *err);
/* The exact size of all parts together. */
uint64_t gguf_writer_size(const gguf_writer *writer);
size_t gguf_writer_part_count(const gguf_writer *writer);
const char *gguf_writer_part_path(const gguf_writer *writer, size_t index);

/* Reserves the space. Several files can't be replaced in one step, so an existing split model is an error. */
bool gguf_writer_start(gguf_writer *writer, error *err);
/* Writes a range of one tensor's bytes. Safe from several threads at once. */
bool gguf_writer_put(const gguf_writer *writer, size_t tensor_index, uint64_t offset, const void *data,
                     size_t size, error *err);
/* Overwrites keys with values of the same length, for hashes that are known only at the end. */
void gguf_writer_amend(gguf_writer *writer, const metadata *changes);
/* Writes the headers and publishes the parts, the first one last. */
bool gguf_writer_commit(gguf_writer *writer, error *err);
/* Drops whatever was not committed. */
void gguf_writer_free(gguf_writer *writer);

/* Writes one file from tensors that have their data, in memory or in a file (which may be the one replaced).
 */
bool gguf_save(const char *path, const metadata *meta, const tensor *tensors, size_t count, error *err);
/* The same, but the split.* keys are kept: the file may be one part of a model whose others stay as they are.
 */
bool gguf_save_part(const char *path, const metadata *meta, const tensor *tensors, size_t count, error *err);
