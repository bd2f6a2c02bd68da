/* A block taken apart into what integer kernels multiply: value = step * level + offset. */
#pragma once

#include "format/tensor.h"
#include "quant/blocks.h"

typedef struct coded_block {
    int count;        /* of levels */
    int group;        /* levels that share a step and an offset: 16 or 32 */
    bool has_offsets; /* otherwise `offsets` is not filled */
    int8_t levels[SUPER_BLOCK];
    float steps[SUPER_BLOCK / 16], offsets[SUPER_BLOCK / 16];
} coded_block;

typedef void block_unpacker(const void *restrict block, coded_block *restrict out);

/* NULL for the types that have no blocks. */
block_unpacker *quant_unpacker(tensor_type type);
