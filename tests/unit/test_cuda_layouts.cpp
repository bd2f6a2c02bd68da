/* The GPU's packing and decoding of weights, run on the host against quant_decode(). It needs no GPU. */
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "backend/cuda/kernels/kernels.h"

extern "C" {
#include "base/half.h"
#include "quant/quant.h"
#include "support.h"
}

/* What instructions.cuh has on the device. */

#define DEVICE inline
#define UNROLL

static const uint32_t *shared_memory;

template <class To, class From> To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static float half_value(half_bits bits) {
    return f16_to_f32(bits);
}

static uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    auto half = [&](int at) {
        return f32_to_f16(fmaf(half_value(a >> at), half_value(b >> at), half_value(c >> at)));
    };
    return half(0) | (uint32_t)half(16) << 16;
}

static uint32_t subtract_pairs(uint32_t a, uint32_t b) {
    return multiply_add_pairs(b, 0xbc00bc00, a);
}

static uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return multiply_add_pairs(a, b, 0x80008000);
}

static uint32_t repeat_half(uint32_t pair, int which) {
    return (pair >> 16 * which & 0xffff) * 0x10001;
}

static uint32_t to_pair(float low, float high) {
    uint32_t pair = f32_to_f16(low) | (uint32_t)f32_to_f16(high) << 16;
    return multiply_add_pairs(pair, 0, pair);
}

static uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t rest) {
    return (bits & mask) | rest;
}

static uint32_t mask_xor(uint32_t bits, uint32_t mask, uint32_t rest) {
    return (bits & mask) ^ rest;
}

static uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        uint32_t byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
        result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
}

static uint32_t in_register(uint32_t constant, uint32_t) {
    return constant;
}

static uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    for (int at = 0; at < 32; at += 8)
        sum += (a >> at & 255) * (b >> at & 255);
    return sum;
}

static uint32_t load_shared_word(uint32_t address) {
    return shared_memory[address / 4];
}

static void atomicAdd(uint32_t *to, uint32_t value) {
    *to += value;
}

static void atomicOr(uint32_t *to, uint32_t value) {
    *to |= value;
}

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/pack.cuh"

/* One tile's rows as a file stores them, and what becomes of them. */
struct tile_case {
    tensor_type type;
    alignas(16) uint8_t stored[TILE_OUTPUTS][TILE_INPUTS * sizeof(float)], tile[sizeof stored];
    float decoded[TILE_OUTPUTS][TILE_INPUTS], embedded[TILE_OUTPUTS][TILE_INPUTS];

    template <class Form> void pack() {
        tile_draft<Form::TYPE> draft = {};
        for (int i = 0; i < PACK_PARTS * WARP; i++)
            part_packer<Form>(draft, {stored[i % WARP / 4], stored[i % WARP / 4 + 8]}, i % WARP, i / WARP)
                .pack();
        for (int i = 0; i < PACK_PARTS * WARP; i++)
            draft.write(tile, i % WARP, i / WARP);
        for (int i = 0; i < TILE_OUTPUTS * TILE_INPUTS; i++)
            embedded[i / TILE_INPUTS][i % TILE_INPUTS] =
                stored_value<Form>(stored[i / TILE_INPUTS], i % TILE_INPUTS);
    }

    template <class Weights> void decode(decoder_tag<Weights>) {
        for (int lane = 0; lane < WARP; lane++) {
            Weights weights(packed_type(type), tile, 4 * codebook_start(type), lane);
            for (int octet = 0; octet < LANE_OCTETS; octet++) {
                octet_pairs got = weights.octet(octet / 2 * 8, octet % 2);
                float *to = &decoded[lane / 4 + octet % 2 * 8][lane % 4 * LANE_INPUTS + octet / 2 * 8];
                for (int i = 0; i < 8; i++)
                    to[i] = half_value(got.pairs[i / 2] >> i % 2 * 16);
            }
        }
    }

    void run() {
        shared_memory = all_codebooks.words;
        switch (type) {
#define X(type, name, values, ...)                                                                           \
    case TYPE_##type:                                                                                        \
        pack<stored_form<TYPE_##type, block_##name, values>>();                                              \
        break;
            WEIGHT_TYPES(X)
#undef X
        default:
            fail_msg("%s has no layout", type_name(type));
        }
        int size = layout_of(type).tile_bytes();
        memset(tile + size, 0xff, sizeof tile - size);
        with_decoder(packed_type(type), [&](auto tag) { decode(tag); });
    }
};

static std::vector<tensor_type> weight_types() {
    std::vector<tensor_type> types;
    for (int type = 0; type < TYPE_LIMIT; type++)
        if (type_layout_of(type) && quant_can_decode((tensor_type)type))
            types.push_back((tensor_type)type);
    require(types.size() >= 29);
    return types;
}

/* Random bytes, until they decode to values that f16 holds with room to spare. */
static void random_block(uint64_t *seed, tensor_type type, uint8_t *block) {
    const type_layout *form = type_layout_of(type);
    float values[TILE_INPUTS];
    do {
        for (int i = 0; i < form->block_bytes; i++)
            block[i] = (uint8_t)random_next(seed);
        quant_decode(type, block, values, form->block_values);
    } while (!std::all_of(values, values + form->block_values, [](float x) { return fabsf(x) < 500; }));
}

static void every_type_keeps_within_five_percent_of_its_file_size(void **) {
    for (tensor_type type : weight_types()) {
        size_t in_file = TILE_OUTPUTS * type_row_bytes(type, TILE_INPUTS);
        size_t on_card = layout_of(type).tile_bytes();
        if (on_card * 100 > in_file * 105 || on_card % 16)
            fail_msg("%s takes %zu bytes for the file's %zu", type_name(type), on_card, in_file);
    }
}

/* A step, an offset and a weight are each rounded to f16, where the smallest numbers are 2^-24 apart. */
static void check_row(const tile_case &c, int row) {
    int block = type_layout_of(c.type)->block_values;
    float wanted[TILE_INPUTS];
    quant_decode(c.type, c.stored[row], wanted, TILE_INPUTS);
    for (int k = 0; k < TILE_INPUTS; k++) {
        float size = fabsf(wanted[k]);
        for (int i = 0; layout_of(c.type).has_offset && i < block; i++)
            size = fmaxf(size, 3 * fabsf(wanted[k / block * block + i]));
        if (!(fabsf(c.decoded[row][k] - wanted[k]) <= size * 1e-3f + 64 * 0x1p-24f) ||
            !(fabsf(c.embedded[row][k] - wanted[k]) <= size * 1e-6f))
            fail_msg("%s, output %d, input %d: %g in a product and %g in the embedding, for %g",
                     type_name(c.type), row, k, c.decoded[row][k], c.embedded[row][k], wanted[k]);
    }
}

static void every_type_decodes_to_its_values(void **) {
    static tile_case c;
    uint64_t seed = 1;
    for (tensor_type type : weight_types()) {
        for (int round = 0; round < 12; round++) {
            c.type = type;
            size_t block = type_layout_of(type)->block_bytes;
            for (auto &row : c.stored)
                for (size_t at = 0; at < type_row_bytes(type, TILE_INPUTS); at += block)
                    random_block(&seed, type, row + at);
            c.run();
            for (int row = 0; row < TILE_OUTPUTS; row++)
                check_row(c, row);
        }
    }
}

/* The kernel pads a matrix with them. */
static void zero_bytes_are_weights_of_zero(void **) {
    static tile_case c;
    for (tensor_type type : weight_types()) {
        c.type = type;
        c.run();
        for (const auto &row : c.decoded)
            require(std::all_of(row, row + TILE_INPUTS, [](float x) { return x == 0; }));
    }
}

static void weights_that_f16_cannot_hold_become_nan(void **) {
    static const struct {
        tensor_type type;
        uint32_t first_bytes;
    } cases[] = {{TYPE_F32, 0x47c00000}, {TYPE_F32, 0x7fc00000}, {TYPE_BF16, 0xc7c0},  {TYPE_F16, 0x7c00},
                 {TYPE_F8_E4M3, 0x7f},   {TYPE_F8_E4M3, 0xff},   {TYPE_MXFP4, 0x0190}, {TYPE_Q4_K, 0x7e00}};
    static tile_case c;
    for (const auto &each : cases) {
        c.type = each.type;
        memcpy(c.stored[9], &each.first_bytes, sizeof each.first_bytes);
        c.run();
        for (int row = 0; row < TILE_OUTPUTS; row++)
            assert_int_equal(std::isnan(c.decoded[row][0]), row == 9);
    }
}

int main() {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_keeps_within_five_percent_of_its_file_size),
        cmocka_unit_test(every_type_decodes_to_its_values),
        cmocka_unit_test(zero_bytes_are_weights_of_zero),
        cmocka_unit_test(weights_that_f16_cannot_hold_become_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
