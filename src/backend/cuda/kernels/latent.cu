/* A block multiplies some rows of one head, which it first gathers in shared memory. The weights go straight
 * from memory to the tensor cores: of each 32 inputs a lane takes eight neighbours, on both sides alike. */
#include "backend/cuda/kernels/latent.h"
#include "backend/cuda/kernels/mqa.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, MOST_TILES = 4;
static_assert(MAX_HEAD_INPUTS / 8 * merged_eight<true>::WAYS == THREADS);

extern __shared__ __align__(128) uint4 shared[];

/* Two neighbouring rows start in opposite halves of the banks. */
HOST_AND_DEVICE int row_units(const head_matrices &m) {
    return ROUND_UP(m.inputs, 64) / 8 + 4;
}

/* A block has up to 16 * Tiles rows, and a warp loads the weights of 32 * Batch inputs at once. */
template <int Tiles, int Batch> struct head_block {
    static constexpr int ROWS = 16 * Tiles;
    const head_matrices &matrices;
    int head = blockIdx.y, first_row = blockIdx.z * ROWS, rows;
    int lane = threadIdx.x % WARP, inputs = padded_inputs(&matrices), stride = row_units(matrices);
    int first_output = (blockIdx.x * WARPS + threadIdx.x / WARP) * HEAD_BAND;
    uint4 eights[Batch][2];

    /* Starts loading the first weights. */
    DEVICE head_block(const head_matrices &matrices, int all_rows)
        : matrices(matrices), rows(min(all_rows - first_row, ROWS)) {
        load(first_output, 0);
    }

    /* A band's outputs are so ordered among two products' columns that a lane gets four neighbours. */
    DEVICE void load(int band, int start) {
        const half_bits *mine = matrices.weights + head * head_weight_count(&matrices) +
                                (band + lane / 8 * 4 + lane / 4 % 2) * inputs + start + lane % 4 * 8;
        UNROLL
        for (int i = 0; i < 2 * Batch; i++)
            eights[i / 2][i % 2] =
                band < matrices.outputs && start + i / 2 * VECTOR_BLOCK < inputs
                    ? __ldg((const uint4 *)(mine + i % 2 * 2 * inputs + i / 2 * VECTOR_BLOCK))
                    : uint4{};
    }

    DEVICE void add_products(int start, float (&sums)[Tiles][2][4]) const {
        UNROLL
        for (int i = 0; i < Batch; i++) {
            int k = start + i * VECTOR_BLOCK;
            if (k >= inputs)
                break;
            UNROLL
            for (int m = 0; m < Tiles; m++) {
                const uint4 *row = shared + (16 * m + lane / 4) * stride + k / 8 + lane % 4;
                uint4 low = row[0], high = row[8 * stride];
                UNROLL
                for (int n = 0; n < 2; n++) {
                    multiply_add(sums[m][n], {low.x, high.x, low.y, high.y}, eights[i][n].x, eights[i][n].y);
                    multiply_add(sums[m][n], {low.z, high.z, low.w, high.w}, eights[i][n].z, eights[i][n].w);
                }
            }
        }
    }

    /* place_of(row, output) says where four f16 results go. */
    template <class Place> DEVICE void multiply(Place place_of) {
        __syncthreads();
#pragma unroll 1
        for (int band = first_output, step = gridDim.x * WARPS * HEAD_BAND; band < matrices.outputs;
             band += step) {
            float sums[Tiles][2][4] = {};
#pragma unroll 1
            for (int start = 0, next; start < inputs; start = next) {
                add_products(start, sums);
                next = start + Batch * VECTOR_BLOCK;
                if (next < inputs || band + step < matrices.outputs)
                    load(next < inputs ? band : band + step, next < inputs ? next : 0);
            }
            UNROLL
            for (int i = 0; i < 2 * Tiles; i++) {
                int row = 8 * i + lane / 4, output = band + lane % 4 * 4;
                const float *low = &sums[i / 2][0][i % 2 * 2], *high = &sums[i / 2][1][i % 2 * 2];
                if (row < rows && output < matrices.outputs)
                    *(uint2 *)place_of((size_t)(first_row + row), output) = {to_pair(low[0], low[1]),
                                                                             to_pair(high[0], high[1])};
            }
        }
    }
};

template <int Tiles>
__global__ void __launch_bounds__(THREADS, Tiles == 1 ? 4 : 2)
    absorb_queries(const __grid_constant__ mqa work, const __grid_constant__ head_matrices key_up, int step,
                   half_bits *queries) {
    constexpr int WARP_ROWS = 16 * Tiles / WARPS, COLUMNS = 4;
    head_block<Tiles, 4> block(key_up, work.batch.count);
    const float *in = work.batch.in + (size_t)block.first_row * work.batch.in_stride + block.head * step;
    for (int first = block.lane; first < block.inputs; first += COLUMNS * WARP) {
        float values[WARP_ROWS * COLUMNS];
        auto each = [&](auto use) {
            UNROLL
            for (int i = 0; i < WARP_ROWS * COLUMNS; i++)
                use(values[i], i / COLUMNS * WARPS + (int)threadIdx.x / WARP, first + i % COLUMNS * WARP);
        };
        each([&](float &value, int row, int k) {
            value = row < block.rows && k < key_up.inputs ? __ldcg(in + row * work.batch.in_stride + k) : 0;
        });
        each([&](float value, int row, int k) {
            if (k < block.inputs)
                ((half_bits *)(shared + row * block.stride))[k] = to_half(value);
        });
    }
    block.multiply([&](size_t row, int output) {
        return queries + (row * work.heads + block.head) * work.query_size + output;
    });
    await_earlier_kernels(); /* only now, so that the next kernel waits for the one before too */
}

/* Merging waits for memory at every row, so it goes with few rows a block. All the weights arrive meanwhile.
 */
template <bool Splits>
using expanding_block = head_block<Splits ? 1 : MOST_TILES, Splits ? MAX_HEAD_INPUTS / VECTOR_BLOCK : 4>;

template <bool Splits>
__global__ void __launch_bounds__(THREADS, Splits ? 1 : 2)
    expand_results(const __grid_constant__ mqa work, const __grid_constant__ head_matrices value_up,
                   half_bits *operand) {
    expanding_block<Splits> block(value_up, work.batch.count);
    preload_argument(work);
    await_earlier_kernels();
    int units = block.inputs / 8, width = work.heads * value_up.outputs;
    if constexpr (Splits) {
        int unit = merged_eight<true>::index_of(threadIdx.x);
#pragma unroll 1
        for (int row = 0; row < block.rows; row++) {
            merged_eight<true> result(work, block.first_row + row, block.head, min(unit, units - 1) * 8);
            if (unit < units && result.is_first_way())
                shared[row * block.stride + unit] = result.rounded();
        }
    } else {
        for (int row = threadIdx.x / WARP; row < block.rows; row += WARPS) {
            size_t head = (size_t)(block.first_row + row) * work.heads + block.head;
            for (int unit = block.lane; unit < units; unit += WARP)
                copy_async(shared_address(shared + row * block.stride + unit),
                           work.results + head * work.value_size + unit * 8);
        }
        end_copy_group();
        await_copies<0>();
    }
    auto row_of = [&](size_t row) { return operand + row * operand_stride(width); };
    for (int row = threadIdx.x / WARP; blockIdx.x + block.head == 0 && row < block.rows; row += WARPS)
        clear_padding(row_of(block.first_row + row), width, block.lane, WARP);
    block.multiply([&](size_t row, int output) {
        return row_of(row) + operand_place(block.head * value_up.outputs + output);
    });
}

/* With few rows, several blocks share a head's outputs. */
template <auto Kernel, int Rows, class... Others>
void launch_heads(const gpu *on, const mqa &work, const head_matrices &m, Others... others) {
    int tiles = CEIL_DIV(work.batch.count, Rows), slabs = CEIL_DIV(m.outputs, WARPS * HEAD_BAND);
    dim3 grid(MAX(MIN(4 * on->processors / (tiles * work.heads), slabs), 1), work.heads, tiles);
    launch<Kernel>(on, grid, THREADS, Rows * row_units(m) * sizeof(uint4), work, m, others...);
}

} // namespace

void launch_absorb(const gpu *on, const mqa *work, const head_matrices *key_up, int step,
                   half_bits *queries) {
    if (work->batch.count <= 16)
        launch_heads<absorb_queries<1>, 16>(on, *work, *key_up, step, queries);
    else
        launch_heads<absorb_queries<MOST_TILES>, 16 * MOST_TILES>(on, *work, *key_up, step, queries);
}

void launch_expand(const gpu *on, const mqa *work, const head_matrices *value_up, half_bits *operand) {
    if (work->splits > 1)
        launch_heads<expand_results<true>, expanding_block<true>::ROWS>(on, *work, *value_up, operand);
    else
        launch_heads<expand_results<false>, expanding_block<false>::ROWS>(on, *work, *value_up, operand);
}
