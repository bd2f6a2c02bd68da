/* The arithmetic that every kernel for packed weights shares, and which gives a row the same bits in each.
 *
 * A "band" is the tiles of 16 outputs, and its tiles w, w + 8, ... are its "strand" w. A strand is summed
 * from zero on the tensor cores, in the order of its inputs. The strands' sums are then added in order. */
#pragma once

#include "backend/cuda/kernels/bulk.cuh"
#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/product.h"

constexpr int STRANDS = 8;
constexpr int OCTET = 8;            /* rows in one tensor-core product */
constexpr int SYSTEM_SHARED = 1024; /* bytes that the driver adds to a block's shared memory */

struct band_place {
    int part, band;
};

HOST_AND_DEVICE int bands_of(const packed_matrix &matrix) {
    return CEIL_DIV(matrix.outputs, TILE_OUTPUTS);
}

/* The tiles in a band, which are its "chunks" of inputs. */
HOST_AND_DEVICE int chunks_of(const packed_matrix &matrix) {
    return CEIL_DIV(matrix.inputs, TILE_INPUTS);
}

/* Whether the two parts are a gated FFN's gate and up. */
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

/* The tile that follows `chunk` in a walk over every `step`-th strand, or `chunks` after the last. */
DEVICE int next_chunk(int chunk, int chunks, int step) {
    int strand = chunk % STRANDS + step;
    return chunk + STRANDS < chunks ? chunk + STRANDS : strand < min(chunks, STRANDS) ? strand : chunks;
}

/* Gives a kernel's matrices their places among its codebooks, and returns the size of those. */
static inline int place_codebooks(packed_matrix *const *matrices, int count) {
    int bytes = 0;
    for (int i = 0; i < count; i++) {
        int same = 0;
        while (matrices[same]->codebook != matrices[i]->codebook)
            same++;
        matrices[i]->codebook_at = same < i ? matrices[same]->codebook_at : bytes;
        bytes += same < i ? 0 : matrices[i]->codebook_bytes;
    }
    return bytes;
}

static inline int place_codebooks(product *work) {
    packed_matrix *parts[MATMUL_MAX_PARTS];
    for (int i = 0; i < work->part_count; i++)
        parts[i] = &work->parts[i];
    return place_codebooks(parts, work->part_count);
}

/* The whole block starts copying a matrix's codebook to its place among `codebooks`, in shared memory. */
DEVICE void fetch_codebook(const packed_matrix &matrix, const void *codebooks) {
    if (!matrix.codebook_bytes)
        return;
#pragma unroll 1
    for (int at = threadIdx.x * 16; at < matrix.codebook_bytes; at += blockDim.x * 16)
        copy_async(shared_address(codebooks) + matrix.codebook_at + at, matrix.codebook + at / 4);
    end_copy_group();
}

DEVICE void fetch_codebooks(const packed_matrix &first, const packed_matrix &second, const void *codebooks) {
    fetch_codebook(first, codebooks);
    if (second.codebook != first.codebook)
        fetch_codebook(second, codebooks);
}

/* This lane's share of a tile, for the decoder that with_decoder() chose. */
template <class Weights>
DEVICE Weights read_tile(decoder_tag<Weights>, const packed_matrix &matrix, const uint8_t *tile,
                         const void *codebooks) {
    return {matrix.type, tile, shared_address(codebooks) + matrix.codebook_at, (int)(threadIdx.x % WARP)};
}

/* The weights of a lane's inputs k to k + 7, for both sides, as two tensor-core products take them. */
struct eight_weights {
    uint32_t first[4], second[4];

    template <class Weights> DEVICE eight_weights(const Weights &w, int k) {
        UNROLL
        for (int side = 0; side < 2; side++) {
            octet_pairs octet = w.octet(k, side);
            first[side] = octet.pairs[0], first[side + 2] = octet.pairs[1];
            second[side] = octet.pairs[2], second[side + 2] = octet.pairs[3];
        }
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

DEVICE float scale_of(const packed_matrix &matrix, int expert, float input_scale) {
    return matrix.scales ? input_scale * matrix.scales[expert] : input_scale;
}

DEVICE float bias_of(const packed_matrix &matrix, int expert, int output) {
    return matrix.bias ? matrix.bias[expert * matrix.outputs + output] : 0;
}

/* `scale` is from scale_of(). */
DEVICE float output_value(const packed_matrix &matrix, int expert, int output, float total, float scale) {
    return fmaf(total, scale, bias_of(matrix, expert, output));
}

DEVICE float with_addend(const product &work, int part, int row, int output, float value) {
    return work.addends
               ? value + work.addends[(size_t)row * work.addend_stride + work.parts[part].column + output]
               : value;
}

DEVICE void put_hidden(half_bits *row, int output, activation function, float value, float up) {
    row[operand_place(output)] = to_half(hidden_value(function, value, up));
}

DEVICE void put_sum(const product &work, int part, int row, int output, float value) {
    float *out = (float *)work.out + (size_t)row * work.out_stride + work.parts[part].column + output;
    if (work.end == END_ADD)
        atomicAdd(out, value); /* nothing else adds to it; an atomic just need not wait for a load */
    else
        *out = value;
}

/* `up` is the value of a paired product's second part, or else 1. */
DEVICE void put_output(const product &work, int part, int row, int output, float value, float up) {
    value = with_addend(work, part, row, output, value);
    up = is_paired(work) ? with_addend(work, 1, row, output, up) : up;
    if (work.end == END_ACTIVATE)
        put_hidden((half_bits *)work.out + (size_t)row * work.out_stride, output, work.function, value, up);
    else
        put_sum(work, part, row, output, value);
}

/* Whether the product writes an operand whose rows have padding. */
static inline bool pads_hidden(const product &work) {
    return work.end == END_ACTIVATE && work.parts[0].outputs % TILE_INPUTS;
}

/* The whole block zeros that padding, in some rows. */
DEVICE void clear_hidden_padding(const product &work, row_group group) {
#pragma unroll 1
    for (int row = threadIdx.x / WARP; row < group.count; row += blockDim.x / WARP)
        clear_padding((half_bits *)work.out + (size_t)(group.first + row) * work.out_stride,
                      work.parts[0].outputs, threadIdx.x % WARP, WARP);
}

/* The part and the band that a block starts at, if each takes `block_bands` of one part. */
DEVICE band_place place_of_block(const product &work, int block, int block_bands) {
    int part = 0;
    for (int blocks; block >= (blocks = CEIL_DIV(bands_of(work.parts[part]), block_bands)); part++)
        block -= blocks;
    return {part, block * block_bands};
}

/* The blocks that cover all bands. Paired parts share theirs. */
static inline int blocks_for(const product &work, int block_bands) {
    int blocks = 0;
    for (int i = 0; i < (is_paired(work) ? 1 : work.part_count); i++)
        blocks += CEIL_DIV(bands_of(work.parts[i]), block_bands);
    return blocks;
}
