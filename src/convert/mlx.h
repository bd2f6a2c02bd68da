/* From a Hugging Face source to a folder that mlx-lm loads, in one pass. */
#pragma once

#include "convert/source.h"
#include "quant/affine.h"

typedef struct mlx_options {
    affine_layout layout; /* 0 bits is 4, and a group size of 0 is 64 */
    uint64_t shard_bytes; /* 0 is mlx-lm's 5 GiB */
    int threads;          /* 0 is all */
    bool dry_run;
} mlx_options;

typedef struct mlx_result {
    uint64_t bytes; /* of the shards */
    size_t shards;
} mlx_result;

/* Fills in the defaults. A width or group size that MLX lacks is ERROR_USAGE. */
bool mlx_settle_options(mlx_options *options, error *err);
/* `options` are settled. The folder appears whole or not at all, and never replaces one that holds files. */
bool mlx_convert(const source *src, const mlx_options *options, const char *folder, mlx_result *result,
                 error *err);
