/* The product of the kernels for a few rows (single.cu and mixture.cu). With so little work, each instruction
 * that a warp runs after the kernel before has ended costs several cycles. So a warp first lists its tiles,
 * with every address worked out, and then only follows the list. */
#pragma once

#include "backend/cuda/kernels/stream_plan.cuh"

extern __shared__ __align__(128) uint8_t block_memory[];

template <class T> DEVICE T *shared_at(uint32_t address) {
    return (T *)__cvta_shared_to_generic(address);
}

/* Addresses are in shared memory. */
struct alignas(16) tile_places {
    uint32_t inputs, stage;
    uint32_t barrier; /* plus the parity to wait for */
    uint32_t sums;    /* 0 if the strand goes on; plus 1 if no tile of the same type follows */
};

struct alignas(16) tile_origin {
    const uint8_t *source;
    uint32_t bytes;
    uint16_t type, codebook_at;
};

struct listed_tile {
    tile_places places;
    tile_origin origin;
};

static_assert(sizeof(listed_tile) == LISTED_TILE_BYTES);

/* One of a block's bands. */
struct block_band {
    const packed_matrix &matrix;
    int band;
    int slot;        /* which of the row's experts it belongs to */
    int first_input; /* among the block's */
};

/* One warp's tiles. Without `ManyRows` the plan has one row. */
template <bool ManyRows> struct tile_stream {
    const stream_plan &plan;
    int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    /* Through a shuffle, or the compiler would work it out anew at each use, from a slow special register. */
    uint32_t memory = __shfl_sync(ALL_LANES, shared_address(block_memory), 0);
    listed_tile *list = shared_at<listed_tile>(memory + plan.lists_at) + warp * (plan.warp_tiles + 1);
    int count;
    /* This lane's tile, until it is listed. */
    listed_tile mine;
    int slot, expert_tiles;
    bool exists;

    DEVICE int rows() const {
        return ManyRows ? plan.rows : 1;
    }

    DEVICE uint32_t barrier_of(int stage) const {
        return memory + plan.barriers_at + (warp * STREAM_STAGES + stage) * 8;
    }

    /* band_of(i) gives the block's i-th band, and must also take 0 in a block that has none. */
    template <class Bands>
    DEVICE tile_stream(const stream_plan &plan, int bands, Bands band_of) : plan(plan) {
        if (lane < STREAM_STAGES)
            init_copy_barrier(barrier_of(lane));
        int item = warp + plan.depth.quotient(lane) * plan.warps, index = plan.strands.quotient(item);
        int strand = plan.strands.remainder(item), chunk = strand + plan.depth.remainder(lane) * STRANDS;
        block_band place = band_of(index < bands ? index : 0);
        const packed_matrix &matrix = place.matrix;
        int chunks = chunks_of(matrix);
        exists = index < bands && chunk < chunks;
        slot = place.slot;
        expert_tiles = bands_of(matrix) * chunks;
        mine.places.inputs = memory + (place.first_input + chunk * TILE_INPUTS) * sizeof(half_bits);
        mine.places.sums = memory + plan.sums_at + (index * STRANDS + strand) * TILE_OUTPUTS * sizeof(float);
        mine.places.sums = chunk + STRANDS < chunks ? 0 : mine.places.sums;
        mine.origin = {band_at(matrix, 0, place.band) + chunk * matrix.tile_bytes,
                       (uint32_t)matrix.tile_bytes, (uint16_t)matrix.type, (uint16_t)matrix.codebook_at};
    }

    /* Lists the tiles and fills the ring. `held` says where the tiles of this lane's slot are among the
     * matrix's experts, and leaves them out if it is negative. If `paced`, each copy waits for the one
     * before, which keeps memory's queues short for the loads and instructions that running warps wait for.
     */
    DEVICE void start(int held, bool paced) {
        exists = exists && held >= 0;
        uint32_t existing = __ballot_sync(ALL_LANES, exists), later = existing >> lane >> 1;
        int index = __popc(existing & ((1u << lane) - 1)), stage = plan.stages.remainder(index);
        int next_type = __shfl_sync(ALL_LANES, (int)mine.origin.type, lane + __ffs(later));
        count = __popc(existing);
        mine.origin.source += (size_t)held * expert_tiles * mine.origin.bytes;
        mine.places.stage = memory + plan.rings_at + (warp * plan.stages.value + stage) * plan.stage_bytes;
        mine.places.barrier = barrier_of(stage) + plan.stages.quotient(index) % 2;
        mine.places.sums += !later || next_type != mine.origin.type;
        if (exists)
            list[index] = mine;
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < min(plan.stages.value, count); i++) {
            if (paced && i)
                await_bulk(barrier_of(i - 1), 0);
            fetch(list[i].origin, list[i].places);
        }
    }

    static DEVICE void fetch(tile_origin from, tile_places to) {
        copy_bulk(to.stage, from.source, from.bytes, to.barrier & ~1, 0);
    }

    /* A lane has two rows' sums of two outputs. */
    DEVICE void put_strand(const float (&strand)[4], float *sums) const {
        if (lane % 4 * 2 < rows())
            sums[0] = strand[0], sums[8] = strand[2];
        if (lane % 4 * 2 + 1 < rows())
            sums[plan.row_sums] = strand[1], sums[plan.row_sums + 8] = strand[3];
    }

    template <class Weights>
    DEVICE Weights read(decoder_tag<Weights>, int type, uint32_t tile, uint32_t codebook) const {
        return {type, shared_at<uint8_t>(tile), codebook, lane};
    }

    DEVICE void multiply() const {
        uint32_t own_inputs = min(lane / 4, rows() - 1) * plan.row_bytes + lane % 4 * sizeof(uint4);
        uint32_t own_sums = ((ManyRows ? lane % 4 * 2 * plan.row_sums : 0) + lane / 4) * sizeof(float);
        const listed_tile *tile = list;
        float strand[4] = {};
        for (int left = count; left;) {
            int type = tile->origin.type;
            uint32_t codebook = memory + plan.codebooks_at + tile->origin.codebook_at;
            tile_places at = tile->places;
            with_decoder(type, [&](auto tag) {
                uint32_t sums;
#pragma unroll 1
                do {
                    const uint4 *eights = shared_at<uint4>(at.inputs + own_inputs);
                    await_bulk(at.barrier & ~1, at.barrier & 1);
                    auto weights = read(tag, type, at.stage, codebook);
                    UNROLL
                    for (int k = 0; k < LANE_INPUTS; k += 8)
                        eight_weights(weights, k).multiply(strand, eights[k / 2]);
                    if (left > plan.stages.value) {
                        __syncwarp();
                        fetch(tile[plan.stages.value].origin, at);
                    }
                    sums = at.sums;
                    left--;
                    at = (++tile)->places; /* the list has room for one more */
                    if (sums > 1) {
                        put_strand(strand, shared_at<float>((sums & ~1) + own_sums));
                        strand[0] = strand[1] = strand[2] = strand[3] = 0;
                    }
                } while (sums % 2 == 0);
            });
        }
    }

    /* The block starts copying its rows of inputs; await_copies() ends that. */
    DEVICE void fetch_inputs(const half_bits *operand) const {
        int bytes = plan.row_bytes - ROW_PADDING;
#pragma unroll 1
        for (int row = 0; row < rows(); row++)
#pragma unroll 1
            for (int i = threadIdx.x * 16; i < bytes; i += blockDim.x * 16)
                copy_async(memory + row * plan.row_bytes + i, (const uint8_t *)operand + row * bytes + i);
        end_copy_group();
    }
};

/* Thread 16 i + c finishes output c of the block's i-th band. */
struct band_output {
    int output = -1; /* negative if there is none */
    float scale = 0, bias = 0;

    static DEVICE float *sums_of(uint32_t memory, const stream_plan &plan, int row) {
        return shared_at<float>(memory + plan.sums_at) + row * plan.row_sums +
               threadIdx.x / TILE_OUTPUTS * BAND_SUMS + threadIdx.x % TILE_OUTPUTS;
    }

    /* Does what it can before the product, and zeros the strands that the band lacks. One that is left out
     * lacks all. */
    template <class Stream>
    DEVICE void prepare(const Stream &stream, block_band place, bool left_out, int expert,
                        float input_scale) {
        int column = place.band * TILE_OUTPUTS + threadIdx.x % TILE_OUTPUTS;
        if (!left_out && column < place.matrix.outputs) {
            output = column;
            scale = scale_of(place.matrix, expert, input_scale);
            bias = bias_of(place.matrix, expert, column);
        }
#pragma unroll 1
        for (int strand = left_out ? 0 : chunks_of(place.matrix); strand < STRANDS; strand++)
#pragma unroll 1
            for (int row = 0; row < stream.rows(); row++)
                sums_of(stream.memory, stream.plan, row)[strand * TILE_OUTPUTS] = 0;
    }

    /* As output_value(). */
    template <class Stream> DEVICE float value(const Stream &stream, int row = 0) const {
        return fmaf(add_strands(sums_of(stream.memory, stream.plan, row), TILE_OUTPUTS, STRANDS), scale,
                    bias);
    }
};
