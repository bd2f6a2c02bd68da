/* From stored weights to tiles, from tiles to f16, and the embedding. */
#include "backend/cuda/kernels/pack.cuh"
#include "backend/cuda/kernels/product.cuh"

namespace {

constexpr int THREADS = 256, PACK_THREADS = PACK_PARTS * WARP;

/* A block makes one tile. Its 16 stored rows first go to shared memory in aligned pieces of 16 bytes, each
 * row keeping its misalignment. What lies outside the matrix reads as zeros, which are weights of zero in
 * every type. The kernel never starts early, and never lets the next one. */
template <class Form>
__global__ void __launch_bounds__(PACK_THREADS)
    pack_tile(stored_matrix from, int rows, int row_bytes, unsigned chunks, uint8_t *tiles) {
    constexpr int CHUNK_BYTES = TILE_INPUTS / Form::VALUES * sizeof(typename Form::block);
    constexpr int UNITS = CEIL_DIV(CHUNK_BYTES + 15, 16) | 1; /* odd, so that rows start in different banks */
    constexpr int TILE_BYTES = layout_of(Form::TYPE).tile_bytes();
    __shared__ uint4 staged[TILE_OUTPUTS][UNITS];
    __shared__ tile_draft<Form::TYPE> draft;
    int first_row = blockIdx.x / chunks * TILE_OUTPUTS, skipped = blockIdx.x % chunks * CHUNK_BYTES;
    auto start_of = [&](int row) {
        return (uintptr_t)from.data + min(first_row + row, rows - 1) * from.row_bytes + skipped;
    };
    int row = threadIdx.x / 8;
    uintptr_t start = start_of(row), aligned = start / 16 * 16;
    int end = first_row + row < rows ? (int)(start % 16) + min(row_bytes - skipped, CHUNK_BYTES) : 0;
    for (int unit = threadIdx.x % 8; unit < UNITS; unit += 8) {
        int bytes = min(max(end - 16 * unit, 0), 16);
        copy_async(shared_address(&staged[row][unit]), (const uint4 *)aligned + (bytes ? unit : 0), bytes);
    }
    end_copy_group();
    for (int i = threadIdx.x; i < (int)sizeof draft / 4; i += PACK_THREADS)
        ((uint32_t *)&draft)[i] = 0;
    await_copies<0>();
    __syncthreads();

    int lane = threadIdx.x % WARP, part = threadIdx.x / WARP;
    auto staged_row = [&](int index) { return (const uint8_t *)staged[index] + start_of(index) % 16; };
    part_packer<Form>(draft, {staged_row(lane / 4), staged_row(lane / 4 + 8)}, lane, part).pack();
    __syncthreads();
    draft.write(tiles + (size_t)blockIdx.x * TILE_BYTES, lane, part);
}

/* A warp takes one tile. */
__global__ void __launch_bounds__(THREADS)
    unpack_tiles(const __grid_constant__ packed_matrix matrix, int tile_count, half_bits *out) {
    extern __shared__ __align__(128) uint8_t shared[];
    fetch_codebook(matrix, shared);
    await_earlier_kernels();
    await_copies<0>();
    __syncthreads();
    int stride = operand_stride(matrix.inputs), chunks = stride / TILE_INPUTS;
    int lane = threadIdx.x % WARP, index = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (index >= tile_count)
        return;
    octet_pairs octets[LANE_OCTETS];
    with_decoder(matrix.type, [&](auto tag) {
        auto weights = read_tile(tag, matrix, matrix.tiles + (size_t)index * matrix.tile_bytes, shared);
        UNROLL
        for (int i = 0; i < LANE_OCTETS; i++)
            octets[i] = weights.octet(i / 2 * 8, i % 2);
    });
    if (matrix.scales) {
        float scale = *matrix.scales;
        UNROLL
        for (int i = 0; i < 4 * LANE_OCTETS; i++) {
            uint32_t &pair = octets[i / 4].pairs[i % 4];
            pair = to_pair(half_value(pair) * scale, half_value(pair >> 16) * scale);
        }
    }
    int row = index / chunks * TILE_OUTPUTS + lane / 4;
    uint4 *first = (uint4 *)(out + (size_t)row * stride + index % chunks * TILE_INPUTS) + lane % 4;
    UNROLL
    for (int i = 0; i < LANE_OCTETS; i++)
        if (row + i / 8 * 8 < matrix.outputs)
            first[i / 8 * stride + i % 8 * 4] = bits_as<uint4>(octets[i % 8 * 2 + i / 8]);
}

__device__ __noinline__ float read_stored(stored_matrix from, size_t row, unsigned k) {
    switch (from.type) {
#define X(type, name, values, ...)                                                                           \
    case TYPE_##type:                                                                                        \
        return stored_value<stored_form<TYPE_##type, block_##name, values>>(                                 \
            from.data + row * from.row_bytes, k);
        WEIGHT_TYPES(X)
#undef X
    default:
        return NAN;
    }
}

/* A result that is wider than the table gets a copy for each residual stream. */
__global__ void embed_rows(embedding tables, const batch_row *rows, int table_width, int width, float *out) {
    await_earlier_kernels();
    batch_row row = rows[blockIdx.x];
    int k = blockIdx.y * THREADS + threadIdx.x;
    if (k >= width)
        return;
    float value = tables.input_embeds.values && row.input_embeds >= 0
                      ? tables.input_embeds.values[(size_t)row.input_embeds * tables.input_embeds.stride + k]
                      : read_stored(tables.tokens, row.token, k % table_width) * tables.scale;
    if (tables.types.data)
        value += read_stored(tables.types, row.type, k);
    if (tables.positions.data)
        value += read_stored(tables.positions, row.position, k);
    out[(size_t)blockIdx.x * width + k] = value;
}

template <class Form>
void launch_pack_form(const gpu *on, const packed_matrix &matrix, stored_matrix from, int rows,
                      uint8_t *tiles) {
    gpu in_turn = *on;
    in_turn.overlaps = false;
    int row_bytes = (int)(matrix.inputs * sizeof(typename Form::block) / Form::VALUES);
    launch<pack_tile<Form>>(&in_turn, CEIL_DIV(rows, TILE_OUTPUTS) * chunks_of(matrix), PACK_THREADS, 0, from,
                            rows, row_bytes, (unsigned)chunks_of(matrix), tiles);
}

/* Never runs. Its limit tells the host which code the driver chose. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(4 * WARP) feature_probe() {
}
#else
__global__ void __launch_bounds__(WARP) feature_probe() {
}
#endif

const uint32_t *device_codebooks() {
    void *address = nullptr;
    cudaGetSymbolAddress(&address, all_codebooks);
    return (const uint32_t *)address;
}

} // namespace

void choose_layout(packed_matrix *matrix, tensor_type type) {
    matrix->type = packed_type(type);
    matrix->tile_bytes = layout_of(type).tile_bytes();
    matrix->codebook_bytes = 4 * codebook_words(type);
    matrix->codebook = matrix->codebook_bytes ? device_codebooks() + codebook_start(type) : nullptr;
    matrix->codebook_at = 0;
}

void launch_pack(const gpu *on, const packed_matrix *matrix, stored_matrix from, int rows, uint8_t *tiles) {
    switch (from.type) {
#define X(type, name, values, ...)                                                                           \
    case TYPE_##type:                                                                                        \
        return launch_pack_form<stored_form<TYPE_##type, block_##name, values>>(on, *matrix, from, rows,     \
                                                                                tiles);
        WEIGHT_TYPES(X)
#undef X
    default:
        return;
    }
}

void launch_unpack(const gpu *on, const packed_matrix *matrix, half_bits *out) {
    int tiles = bands_of(*matrix) * chunks_of(*matrix);
    launch<unpack_tiles>(on, CEIL_DIV(tiles, THREADS / WARP), THREADS, matrix->codebook_bytes, *matrix, tiles,
                         out);
}

void launch_embed(const gpu *on, const embedding *tables, const batch_row *rows, int count, int width,
                  float *out) {
    const type_layout *layout = type_layout_of(tables->tokens.type);
    int table_width = (int)(tables->tokens.row_bytes / layout->block_bytes * layout->block_values);
    launch<embed_rows>(on, dim3(count, CEIL_DIV(width, THREADS)), THREADS, 0, *tables, rows, table_width,
                       width, out);
}

int kernels_architecture(void) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, embed_rows) == cudaSuccess ? attributes.ptxVersion : 0;
}

bool kernels_have_warpgroups(void) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, feature_probe) == cudaSuccess &&
           attributes.maxThreadsPerBlock > WARP;
}
