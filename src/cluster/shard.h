/* One stage's GGUF: a range of a model's layers. */
#pragma once

#include "cluster/manifest.h"
#include "model/model.h"

/* Writes the layers that the manifest names, and fills in its content hash. */
bool shard_write(const char *path, const model *whole, manifest *stage, error *err);
/* Opens a shard, once its header and all its bytes have proved to be what the manifest says. */
model *shard_open(const char *path, const manifest *stage, error *err);
/* Writes the model that a whole set of open shards was cut from. */
bool shard_join(const char *path, model *const *shards, int count, error *err);
