/* The arithmetic that every kernel for packed weights shares, and which gives a row the same bits in each.
 *
 * A "band" is the tiles of 16 outputs, and its tiles w, w + 8, ... are its "strand" w. A strand is summed
 * from zero on the tensor cores, in the order of its inputs. The strands' sums are then added in order. */
#pragma once

#include "backend/cuda/kernels/bulk.cuh"
#include "backend/cuda/kernels/layouts.cuh"

constexpr int STRANDS = 8;
constexpr int OCTET = 8;            /* rows in one tensor-core product */
constexpr int SYSTEM_SHARED = 1024; /* bytes that the driver adds to a block's shared memory */

struct band_place {
    int part, band;
};

HOST_AND_DEVICE int bands_of(const packed_matrix &matrix) {
    return CEIL_DIV(matrix.outputs, TILE_OUTPUTS);
}

/* Tiles in a band. */
HOST_AND_DEVICE int chunks_of(const packed_matrix &matrix) {
    return CEIL_DIV(matrix.inputs, TILE_INPUTS);
}

/* Whether the two parts meet in the activation. */
HOST_AND_DEVICE bool is_paired(const product &work) {
    return work.end == END_ACTIVATE && work.part_count == 2;
}

static inline int largest_tile_of(const product &work) {
    int bytes = 0;
    for (int i = 0; i < work.part_count; i++)
        bytes = MAX(bytes, work.parts[i].tile_bytes);
    return bytes;
}

DEVICE const uint8_t *band_at(const packed_matrix &matrix, int expert, int band) {
    return matrix.tiles +
           ((size_t)expert * bands_of(matrix) + band) * (chunks_of(matrix) * matrix.tile_bytes);
}

/* The tile after `chunk` for one who takes every `step`-th strand; `chunks` after the last. */
DEVICE int next_chunk(int chunk, int chunks, int step) {
    int strand = chunk % STRANDS + step;
    return chunk + STRANDS < chunks ? chunk + STRANDS : strand < min(chunks, STRANDS) ? strand : chunks;
}

/* The weights of a lane's inputs k to k + 7. */
struct eight_weights {
    uint32_t first[4], second[4];

    template <class Weights>
    DEVICE eight_weights(const Weights &w, int k)
        : first{w.pair(k, 0), w.pair(k, 1), w.pair(k + 2, 0), w.pair(k + 2, 1)}, second{w.pair(k + 4, 0),
                                                                                        w.pair(k + 4, 1),
                                                                                        w.pair(k + 6, 0),
                                                                                        w.pair(k + 6, 1)} {
    }

    DEVICE void multiply(float (&strand)[4], uint4 inputs) const {
        multiply_add(strand, first, inputs.x, inputs.y);
        multiply_add(strand, second, inputs.z, inputs.w);
    }
};

DEVICE float add_strands(const float *sums, int stride, int chunks) {
    float total = 0;
    UNROLL
    for (int strand = 0; strand < STRANDS; strand++)
        total += strand < chunks ? sums[strand * stride] : 0;
    return total;
}

DEVICE float output_value(const packed_matrix &matrix, int expert, int output, float total, float scale) {
    return fmaf(total, matrix.scales ? scale * matrix.scales[expert] : scale,
                matrix.bias ? matrix.bias[output] : 0);
}

DEVICE float hidden_value(activation function, float value, float up) {
    return activate(value, function) * up * (1 / HIDDEN_SCALE);
}

DEVICE void put_hidden(half_bits *row, int output, activation function, float value, float up) {
    row[operand_place(output)] = finite_half(hidden_value(function, value, up));
}

DEVICE void put_sum(const product &work, int part, int row, int output, float value) {
    float *out = (float *)work.out + (size_t)row * work.out_stride + work.parts[part].column + output;
    if (work.end == END_ADD)
        atomicAdd(out, value); /* the only addition to it, and one that need not wait for a load */
    else
        *out = value;
}

/* `up` is the value of a paired product's second part, or else 1. */
DEVICE void put_output(const product &work, int part, int row, int output, float value, float up) {
    if (work.end == END_ACTIVATE)
        put_hidden((half_bits *)work.out + (size_t)row * work.out_stride, output, work.function, value, up);
    else
        put_sum(work, part, row, output, value);
}

/* The part and the band that a block starts at, if each takes `block_bands` of one part. */
DEVICE band_place place_of_block(const product &work, int block, int block_bands) {
    int part = 0;
    for (int blocks; block >= (blocks = CEIL_DIV(bands_of(work.parts[part]), block_bands)); part++)
        block -= blocks;
    return {part, block * block_bands};
}

/* Paired parts share their blocks. */
static inline int blocks_for(const product &work, int block_bands) {
    int blocks = 0;
    for (int i = 0; i < (is_paired(work) ? 1 : work.part_count); i++)
        blocks += CEIL_DIV(bands_of(work.parts[i]), block_bands);
    return blocks;
}
