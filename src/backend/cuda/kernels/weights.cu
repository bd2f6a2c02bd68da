/* From stored weights to tiles, from tiles to f16, and the embedding. */
#include "backend/cuda/kernels/layouts.cuh"
#include "backend/cuda/kernels/stored.cuh"

namespace {

constexpr int THREADS = 256;

int layout_for(tensor_type type) {
    switch (type) {
#define X(type, block, values, layout)                                                                       \
    case TYPE_##type:                                                                                        \
        return LAYOUT_##layout;
        QUANTIZED_TYPES(X)
#undef X
    default:
        return LAYOUT_F16;
    }
}

/* Every level that the type's weights can have, for i below 16. */
int level_of(tensor_type type, int i) {
    static const int8_t iq4[16] = IQ4_LEVELS, fp4[16] = FP4_LEVELS;
    int sign = i < 8 ? 1 : -1;
    switch (type) {
    case TYPE_IQ4_NL:
    case TYPE_IQ4_XS:
        return iq4[i];
    case TYPE_MXFP4:
    case TYPE_NVFP4:
        return fp4[i];
    case TYPE_IQ1_S:
    case TYPE_IQ1_M:
        return 8 * iq1_value(i % 8, 0) + sign;
    case TYPE_IQ3_XXS:
        return sign * iq3_xxs_value(i, 0);
    case TYPE_IQ3_S:
        return sign * iq3_s_value(i, 0);
    default:
        return sign * iq2_value(i, 0);
    }
}

__device__ uint32_t code_of(const packed_matrix &matrix, layout form, stored_weight weight) {
    if (!form.group)
        return (half_bits)saturated_pair(weight.d, 0);
    if (!form.looks_up)
        return weight.level + form.middle();
    int code = 0;
    while (code < 15 && (int)(matrix.levels[code / 4] >> code % 4 * 8 & 255) != weight.level + 128)
        code++;
    return code;
}

__device__ void put_bits(uint32_t *words, int at, int count, uint32_t bits) {
    words[at / 32] |= (bits & ((1u << count) - 1)) << at % 32;
}

/* Writes the step and offset of the group that starts at the lane's input k. */
__device__ void put_fields(uint8_t *tile, layout form, int lane, int k, int side, stored_weight weight) {
    for (int which = 0; which < form.group_fields(); which++) {
        uint8_t *fields = tile + form.fields_at() + lane * form.field_words() * 4;
        half_bits *factors = (half_bits *)(tile + form.factors_at()) + lane / 4 * form.factor_words() * 2;
        half_bits factor = (half_bits)saturated_pair(which ? -weight.dmin : weight.d, 0);
        int index = (k / form.group * form.group_fields() + which) * 2 + side;
        if (!form.byte_fields) {
            ((half_bits *)fields)[index] = factor;
            continue;
        }
        fields[index] = (which ? weight.min : weight.scale) + 128;
        if (k == 0 && lane % 4 == 0)
            factors[which * 2 + side] = factor;
    }
}

/* One warp a tile. What lies outside the matrix gets a step of zero. */
__global__ void pack_tiles(packed_matrix matrix, stored_matrix from, int rows, uint8_t *tiles) {
    await_earlier_kernels();
    layout form = layout_of(matrix.layout);
    int lane = threadIdx.x, low = form.low_bits(), high = form.bits - low;
    uint8_t *tile = tiles + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * matrix.tile_bytes;
    uint32_t words[64] = {};
    for (int i = 0; i < 2 * LANE_INPUTS; i++) {
        int side = i / LANE_INPUTS, k = i % LANE_INPUTS;
        int row = blockIdx.x * TILE_OUTPUTS + lane / 4 + 8 * side;
        int input = blockIdx.y * TILE_INPUTS + lane % 4 * LANE_INPUTS + k;
        stored_weight weight =
            row < rows && input < matrix.inputs ? read_stored(from, row, input) : stored_weight{0};
        uint32_t code = code_of(matrix, form, weight);
        put_bits(words, form.code_at(low, k, side), low, code);
        if (high)
            put_bits(words + 4 * low, form.code_at(high, k, side), high, code >> low);
        if (form.group && k % form.group == 0)
            put_fields(tile, form, lane, k, side, weight);
    }
    for (int i = 0; i < 4 * form.bits; i++)
        ((uint32_t *)tile)[(i / 4 * WARP + lane) * 4 + i % 4] = words[i];
}

__global__ void __launch_bounds__(THREADS)
    unpack_tiles(const __grid_constant__ packed_matrix matrix, int tile_count, half_bits *out) {
    await_earlier_kernels();
    int stride = operand_stride(matrix.inputs), chunks = stride / TILE_INPUTS;
    int lane = threadIdx.x % WARP, index = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (index >= tile_count)
        return;
    int row = index / chunks * TILE_OUTPUTS + lane / 4;
    uint4 *first = (uint4 *)(out + (size_t)row * stride + index % chunks * TILE_INPUTS) + lane % 4;
    with_layout(matrix, [&](auto tag) {
        typename decltype(tag)::weights weights(matrix, matrix.tiles + (size_t)index * matrix.tile_bytes,
                                                lane);
        auto pair = [&](int k, int side) {
            uint32_t bits = weights.pair(k, side);
            if (!matrix.scales)
                return bits;
            float2 both = __half22float2(bits_as<half2>(bits));
            return bits_as<uint32_t>(__floats2half2_rn(both.x * *matrix.scales, both.y * *matrix.scales));
        };
        uint4 values[2][LANE_INPUTS / 8];
        UNROLL
        for (int i = 0; i < LANE_INPUTS / 4; i++) {
            int side = i % 2, k = i / 2 * 8;
            values[side][k / 8] = {pair(k, side), pair(k + 2, side), pair(k + 4, side), pair(k + 6, side)};
        }
        UNROLL
        for (int i = 0; i < LANE_INPUTS / 4; i++)
            if (row + i / 8 * 8 < matrix.outputs)
                first[i / 8 * stride + i % 8 * 4] = values[i / 8][i % 8];
    });
}

__global__ void embed_rows(embedding tables, const batch_row *rows, int width, float *out) {
    await_earlier_kernels();
    batch_row row = rows[blockIdx.x];
    int k = blockIdx.y * THREADS + threadIdx.x;
    if (k >= width)
        return;
    float value = tables.input_embeds.values && row.input_embeds >= 0
                      ? tables.input_embeds.values[(size_t)row.input_embeds * tables.input_embeds.stride + k]
                      : read_stored(tables.tokens, row.token, k).value() * tables.scale;
    if (tables.types.data)
        value += read_stored(tables.types, row.type, k).value();
    if (tables.positions.data)
        value += read_stored(tables.positions, row.position, k).value();
    out[(size_t)blockIdx.x * width + k] = value;
}

} // namespace

void choose_layout(packed_matrix *matrix, tensor_type type) {
    matrix->layout = layout_for(type);
    matrix->tile_bytes = layout_of(matrix->layout).tile_bytes();
    for (int i = 0; i < 16; i++)
        ((uint8_t *)matrix->levels)[i] = level_of(type, i) + 128;
}

void launch_pack(const gpu *on, const packed_matrix *matrix, stored_matrix from, int rows, uint8_t *tiles) {
    dim3 grid(CEIL_DIV(rows, TILE_OUTPUTS), CEIL_DIV(matrix->inputs, TILE_INPUTS));
    launch<pack_tiles>(on, grid, WARP, 0, *matrix, from, rows, tiles);
}

void launch_unpack(const gpu *on, const packed_matrix *matrix, half_bits *out) {
    int tiles = CEIL_DIV(matrix->outputs, TILE_OUTPUTS) * CEIL_DIV(matrix->inputs, TILE_INPUTS);
    launch<unpack_tiles>(on, CEIL_DIV(tiles, THREADS / WARP), THREADS, 0, *matrix, tiles, out);
}

void launch_embed(const gpu *on, const embedding *tables, const batch_row *rows, int count, int width,
                  float *out) {
    launch<embed_rows>(on, dim3(count, CEIL_DIV(width, THREADS)), THREADS, 0, *tables, rows, width, out);
}

int kernels_architecture(void) {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, embed_rows) == cudaSuccess ? attributes.ptxVersion : 0;
}
