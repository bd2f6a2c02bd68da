/* What the kernels' headers share. The module's C code calls the kernels through those. Pointers are the
 * device's, `half_bits` are f16, and a launch reports failure through cudaGetLastError(). */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
#define BEGIN_C extern "C" {
#define END_C }
#else
#define BEGIN_C
#define END_C
#endif

BEGIN_C

#include "backend/constants.h"
#include "backend/gpu/rows.h"
#include "base/util.h"
#include "format/tensor.h"

typedef uint16_t half_bits;

enum {
    TILE_OUTPUTS = 16, /* weights are packed in tiles of this many outputs by this many inputs */
    TILE_INPUTS = 256,
};

/* An FFN's hidden values can pass f16's range, as Gemma's do, so they are stored divided by this. */
#define HIDDEN_SCALE 16.0f

typedef struct gpu {
    cudaStream_t stream;
    int processors;
    int block_shared, processor_shared; /* the most shared memory, in bytes */
    bool overlaps;       /* a kernel may start before the last has ended (programmatic dependent launch) */
    bool has_warpgroups; /* the code for sm_90a runs, with its wgmma */
} gpu;

/* An "operand" is a matmul's input: f16 rows, with value k at this place. Whatever writes a row pads it with
 * zeros to whole tiles, since a NaN left there by another request would spread. The order lets a lane
 * multiply 64 neighbouring weights, which share their scales, while the warp's loads stay contiguous. */
HOST_AND_DEVICE int operand_place(int k) {
    return (k & ~0xf8) | (k & 0x38) << 2 | (k & 0xc0) >> 3;
}

HOST_AND_DEVICE int operand_stride(int width) {
    return (width + TILE_INPUTS - 1) / TILE_INPUTS * TILE_INPUTS;
}

typedef struct input_embed_rows {
    const float *values; /* NULL, or the wanted embedding of the first row that has any */
    int stride;
} input_embed_rows;

typedef struct norm_weights {
    const float *weight, *bias; /* without a weight there is no norm */
    float epsilon;
    bool centered; /* LayerNorm rather than RMSNorm */
} norm_weights;

typedef struct norm_job {
    norm_weights how;
    const float *in;
    int width;
    half_bits *operand; /* or NULL */
    float *out;         /* or NULL; may be `in` */
    bool adds;          /* the result is added to `out`, and the operand gets the sum */
} norm_job;

/* The compute capability, times ten, that the code which this device runs was compiled for; 0 if none runs.
 */
int kernels_architecture(void);
bool kernels_have_warpgroups(void);

END_C
