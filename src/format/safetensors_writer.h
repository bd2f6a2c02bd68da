/* Writing a model's safetensors shards and their index. The layout is fixed first, so tensors can be written
 * in any order, from any thread. */
#pragma once

#include "base/atomic_folder.h"
#include "format/safetensors.h"

typedef struct safe_writer safe_writer;

/* Lays the shards out without touching the disk. Of each tensor it reads the name, dtype, value size and
 * shape; the tensors and `format`, which goes in each header, must outlive the writer. A tensor is never cut,
 * so one larger than `shard_bytes` gets a shard of its own. */
safe_writer *safe_writer_plan(const safe_tensor *tensors, size_t count, const char *format,
                              uint64_t shard_bytes, error *err);
/* The exact size of all shards together. */
uint64_t safe_writer_size(const safe_writer *writer);
size_t safe_writer_shard_count(const safe_writer *writer);

/* Reserves the space. */
bool safe_writer_start(safe_writer *writer, const atomic_folder *folder, error *err);
/* Writes a range of one tensor's bytes. Safe from several threads at once. */
bool safe_writer_put(const safe_writer *writer, size_t tensor_index, uint64_t offset, const void *data,
                     size_t size, error *err);
/* Completes the shards and adds the index, which also states the model's `parameters`. */
bool safe_writer_commit(safe_writer *writer, atomic_folder *folder, uint64_t parameters, error *err);
/* Drops whatever was not committed. */
void safe_writer_free(safe_writer *writer);
