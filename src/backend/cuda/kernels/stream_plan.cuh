/* How a product for a few rows is divided among blocks and warps. tile_stream.cuh runs it.
 *
 * A processor gets one block if it can, and leaves room for a block of the next kernel. Blocks take equal
 * runs of "units", which are the bands that must stay together. The bands' strands are dealt out to the
 * warps. */
#pragma once

#include <algorithm>

#include "backend/cuda/kernels/product.cuh"

constexpr int STREAM_WARPS = 16, STREAM_STAGES = 4; /* the most */
/* Of a processor's shared memory, for a block that shares it with one of the kernel before or after. */
constexpr int SHARED_PERCENT = 44;
constexpr int BAND_SUMS = STRANDS * TILE_OUTPUTS;
constexpr int LISTED_TILE_BYTES = 32;
constexpr int ROW_PADDING = 64; /* bytes after a row of inputs, so that two rows' loads share no bank */

/* Divides numbers below 2,048 by one up to 32. */
struct small_divisor {
    int value, inverse;

    small_divisor(int value = 1) : value(value), inverse(65536 / std::max(value, 1) + 1) {
    }
    DEVICE int quotient(int of) const {
        return of * inverse >> 16;
    }
    DEVICE int remainder(int of) const {
        return of - quotient(of) * value;
    }
};

struct stream_request {
    int units, unit_bands;
    int chunks, tile_bytes, codebook_bytes; /* the most */
    int rows, inputs;                       /* that a block multiplies */
    int copies;                             /* of the grid, which share the processors */
    int stages;                             /* the most */
    int percent;                            /* of a processor's shared memory that a block may take */
    bool claims;                            /* it takes all of that, needed or not */
};

struct stream_plan {
    static constexpr int STATIC_BYTES = 512;

    int units, block_units, blocks;
    int rows, warps = 0, warp_tiles;
    small_divisor strands, depth; /* of a band, and the tiles of its longest strand */
    small_divisor stages;         /* of a warp's ring */
    int stage_bytes, row_bytes, row_sums, codebook_bytes;
    /* Shared memory starts with the inputs. */
    int sums_at, lists_at, barriers_at, codebooks_at, rings_at, shared_bytes;

    stream_plan(const gpu *on, const stream_request &asked)
        : units(asked.units), block_units(0), rows(asked.rows), strands(std::min(asked.chunks, STRANDS)),
          depth(CEIL_DIV(asked.chunks, STRANDS)), stage_bytes(asked.tile_bytes),
          row_bytes(asked.inputs * (int)sizeof(half_bits) + ROW_PADDING),
          codebook_bytes(asked.codebook_bytes) {
        for (int waves = 1; !fits() && block_units != 1; waves++) {
            int places = std::max(on->processors * waves / asked.copies, 1);
            block_units = CEIL_DIV(units, places);
            blocks = CEIL_DIV(units, block_units);
            bool fills = 2 * blocks * asked.copies > on->processors;
            choose_warps(on, asked, !fills ? 100 : waves == 1 ? asked.percent : 50);
            /* Idle blocks and unused memory make all processors look alike. Otherwise some would get two
             * blocks of this kernel or the next, and take twice as long. */
            if (fills && waves == 1 && on->overlaps) {
                blocks = places;
                shared_bytes = std::max(shared_bytes, asked.claims ? room(on, asked.percent) : 0);
            }
        }
    }

    bool fits() const {
        return warps;
    }
    DEVICE int first_unit() const {
        return min((int)blockIdx.x * block_units, units - 1);
    }
    DEVICE int own_units() const {
        return max(min(units - (int)blockIdx.x * block_units, block_units), 0);
    }

  private:
    static int room(const gpu *on, int percent) {
        int share = on->processor_shared * percent / 100 - SYSTEM_SHARED;
        return (on->overlaps ? std::min(share, on->block_shared) : on->block_shared) - STATIC_BYTES;
    }

    void lay_out(const stream_request &asked, int with_warps, int bytes) {
        int bands = block_units * asked.unit_bands;
        warps = with_warps;
        warp_tiles = CEIL_DIV(bands * strands.value, warps) * depth.value;
        row_sums = bands * BAND_SUMS;
        sums_at = rows * row_bytes;
        lists_at = sums_at + rows * row_sums * (int)sizeof(float);
        barriers_at = lists_at + warps * (warp_tiles + 1) * LISTED_TILE_BYTES;
        codebooks_at = barriers_at + warps * STREAM_STAGES * 8;
        rings_at = ROUND_UP(codebooks_at + codebook_bytes, 128);
        stages = std::min({(bytes - rings_at) / (warps * stage_bytes), warp_tiles, asked.stages});
        shared_bytes = rings_at + warps * stages.value * stage_bytes;
    }

    /* Takes the fewest warps that give each the fewest tiles. Rings of two tiles count for more than leaving
     * room for another block. A lane lists one tile, and a thread finishes one output. */
    void choose_warps(const gpu *on, const stream_request &asked, int percent) {
        int outputs = block_units * asked.unit_bands * TILE_OUTPUTS, best = 0, fewest = WARP + 1, bytes = 0;
        for (int attempt = 0; attempt < 3 && !best; attempt++) {
            bytes = room(on, attempt ? 100 : percent);
            for (int count = STRANDS; count <= STREAM_WARPS; count += 4) {
                lay_out(asked, count, bytes);
                if (outputs <= count * WARP && warp_tiles < fewest &&
                    stages.value >= std::min(warp_tiles, attempt < 2 ? 2 : 1))
                    best = count, fewest = warp_tiles;
            }
        }
        if (best)
            lay_out(asked, best, bytes);
        warps = best;
    }
};
