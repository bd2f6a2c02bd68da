/* Unpacks a group of weights of any type; quant/blocks.h describes the blocks. A matrix has its file's bytes,
 * but each block is cut in two so that its codes are aligned: the blocks' "bodies" come first, and their
 * "heads" start at job.heads_at. A type without blocks has rows of whole groups, padded with zeros. */
layout(constant_id = 0) const int TYPE = 0;
layout(constant_id = 1) const int BLOCK_GROUPS = 1;
layout(constant_id = 2) const int BODY_BYTES = 128;
layout(constant_id = 3) const int HEAD_BYTES = 0;

/* As GGUF numbers them. */
const int F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
          Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
          IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40,
          Q1_0 = 41, Q2_0 = 42, F8_E4M3 = 43;
const bool IS_FLOAT = TYPE == F32 || TYPE == F16 || TYPE == BF16 || TYPE == F8_E4M3;

const uint ONES = 0x01010101u;
/* A byte in the low bits of this f16 is that much above it, which is cheaper than converting an integer. */
const float CODE_BASE = 1024;
const uint CODE_BASES = 0x64006400u;

/* A weight is scale * code + offset, with a scale and an offset for each half of the group. */
struct weight_group {
    uvec4 codes[8]; /* a byte each in the first two, or else the floats as they are stored */
    vec2 scale, offset;
};

struct block {
    address body, heads;
    uint head; /* its place among the heads, in bytes */
};

uvec4 body_quad(block b, uint at) {
    return word_quads(b.body + at).at[0];
}

/* The bits from this byte to the end of its word. */
uint body_bits(block b, uint at) {
    return words(b.body + (at & ~3u)).at[0] >> at % 4 * 8;
}

uint head_bits(block b, uint at) {
    uint place = b.head + at;
    return words(b.heads + (place & ~3u)).at[0] >> place % 4 * 8;
}

vec2 head_halves(block b, uint at) {
    return unpackHalf2x16(head_bits(b, at));
}

vec2 two_bytes(uint bits) {
    return vec2(bits & 255, bits >> 8 & 255);
}

vec2 two_nibbles(uint bits) {
    return vec2(bits & 15, bits >> 4 & 15);
}

/* The lowest four bits, a byte each. */
uint spread(uint bits) {
    return (bits & 15) * 0x204081u & ONES;
}

uvec4 spread_sixteen(uint bits) {
    return uvec4(spread(bits), spread(bits >> 4), spread(bits >> 8), spread(bits >> 12));
}

void set_scale(inout weight_group w, vec2 scale, float middle) {
    w.scale = scale;
    w.offset = -middle * scale;
}

/* A plane 16 x 4. */
void read_nibbles(inout weight_group w, block b, uint at) {
    uvec4 bits = body_quad(b, at);
    w.codes[0] = bits & 15 * ONES;
    w.codes[1] = bits >> 4 & 15 * ONES;
}

/* Adds the field at `shift` of 32 bytes to the codes, from their bit `lowest` on. */
void read_plane(inout weight_group w, block b, uint at, uint shift, uint mask, uint lowest) {
    w.codes[0] |= (body_quad(b, at) >> shift & mask * ONES) << lowest;
    w.codes[1] |= (body_quad(b, at + 16) >> shift & mask * ONES) << lowest;
}

void read_legacy(inout weight_group w, block b) {
    vec2 d = head_halves(b, 0);
    if (TYPE == Q8_0) {
        w.codes[0] = body_quad(b, 0) ^ 128 * ONES;
        w.codes[1] = body_quad(b, 16) ^ 128 * ONES;
    } else {
        read_nibbles(w, b, 0);
    }
    if (TYPE == Q5_0 || TYPE == Q5_1) {
        w.codes[0] |= spread_sixteen(head_bits(b, HEAD_BYTES - 4)) << 4;
        w.codes[1] |= spread_sixteen(head_bits(b, HEAD_BYTES - 2)) << 4;
    }
    set_scale(w, d.xx, TYPE == Q8_0 ? 128 : TYPE == Q5_0 ? 16 : 8);
    if (TYPE == Q4_1 || TYPE == Q5_1)
        w.offset = d.yy;
}

void read_k_type(inout weight_group w, block b, uint g) {
    if (TYPE == Q2_K) {
        read_plane(w, b, 16 + g / 4 * 32, g % 4 * 2, 3, 0);
        uint scales = body_bits(b, 2 * g);
        vec2 d = head_halves(b, 0);
        w.scale = d.x * two_bytes(scales & 0x0f0f);
        w.offset = -d.y * two_bytes(scales >> 4 & 0x0f0f);
    } else if (TYPE == Q3_K) {
        read_plane(w, b, 32 + g / 4 * 32, g % 4 * 2, 3, 0);
        read_plane(w, b, 0, g, 1, 2);
        uint low = head_bits(b, g % 4 * 2) >> g / 4 * 4, high = head_bits(b, 8 + g % 2 * 2) >> g / 2 * 2;
        set_scale(w, head_halves(b, 12).x * (two_bytes(low & 0x0f0f | (high & 0x0303) << 4) - 32), 4);
    } else if (TYPE == Q6_K) {
        read_plane(w, b, g / 4 * 64 + g % 2 * 32, g / 2 % 2 * 4, 15, 0);
        read_plane(w, b, 128 + g / 4 * 32, g % 4 * 2, 3, 4);
        set_scale(w, head_halves(b, 0).x * (two_bytes(body_bits(b, 192 + 2 * g) ^ 0x8080) - 128), 32);
    } else {
        uvec4 first = body_quad(b, 0);
        read_plane(w, b, BODY_BYTES - 128 + g / 2 * 32, g % 2 * 4, 15, 0);
        if (TYPE == Q5_K)
            read_plane(w, b, 16, g, 1, 4);
        uvec3 bytes = first.yzw >> g % 4 * 8;
        uvec2 factors = g < 4 ? bytes.xy & 63 : uvec2(bytes.z, bytes.z >> 4) & 15 | bytes.xy >> 2 & 48;
        vec2 both = unpackHalf2x16(first.x) * vec2(factors);
        w.scale = both.xx;
        w.offset = -both.yy;
    }
}

/* The codebook has, for a byte, 128 above the levels of its two codes, 16 bits apart. */
void read_iq4(inout weight_group w, block b, uint g) {
    uvec4 bits = body_quad(b, 16 * g);
    words levels = words(job.codebook);
    [[unroll]] for (int i = 0; i < 4; i++) {
        uint first = levels.at[bits[i] & 255] | levels.at[bits[i] >> 8 & 255] << 8;
        uint last = levels.at[bits[i] >> 16 & 255] | levels.at[bits[i] >> 24] << 8;
        w.codes[0][i] = first & 0xffff | last << 16;
        w.codes[1][i] = first >> 16 | last & 0xffff0000u;
    }
    float scale = head_halves(b, 0).x;
    if (TYPE == IQ4_XS)
        scale *= float(head_bits(b, 4) >> 4 * g & 15 | (head_bits(b, 2) >> 2 * g & 3) << 4) - 32;
    set_scale(w, vec2(scale), 128);
}

/* 12 above the levels of E2M1 codes, whose magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12. */
uvec4 fp4_levels(uvec4 codes) {
    uvec4 large = codes >> 2 & ONES, negative = codes >> 3 & ONES;
    uvec4 magnitude = (codes & 7 * ONES) + (codes & large * 3) + (codes & codes >> 1 & large) * 2;
    return 12 * ONES + magnitude - 2 * (magnitude & negative * 15);
}

void read_fp4(inout weight_group w, block b, uint g) {
    read_nibbles(w, b, 16 * g);
    uvec4 low = fp4_levels(w.codes[0]), high = fp4_levels(w.codes[1]);
    if (TYPE == MXFP4) {
        uint e = head_bits(b, 0) & 255;
        w.codes[0] = low;
        w.codes[1] = high;
        set_scale(w, vec2(uintBitsToFloat(e < 2 ? 0x200000u << e : e - 1 << 23)), 12);
    } else {
        uint bits = head_bits(b, 2 * g);
        uvec2 scales = uvec2(bits, bits >> 8) & 255;
        scales = mix(scales & 127, uvec2(0), equal(scales, uvec2(127)));
        w.codes[0] = uvec4(low.xy, high.xy);
        w.codes[1] = uvec4(low.zw, high.zw);
        set_scale(w, unpackHalf2x16(scales.x << 7 | scales.y << 23) * 128, 12);
    }
}

/* The digit of four base-3 fractions that multiplying by `power` brings to the front. */
uint ternary_digits(uint fractions, uint power) {
    uvec2 pairs = uvec2(fractions, fractions >> 8) & 0xff00ffu;
    pairs = (pairs * power & 0xff00ffu) * 3 & 0x3000300u;
    return pairs.x >> 8 | pairs.y;
}

void read_few_bits(inout weight_group w, block b, uint g) {
    if (TYPE == Q1_0) {
        uint bits = body_bits(b, 4 * g);
        w.codes[0] = spread_sixteen(bits) * 2;
        w.codes[1] = spread_sixteen(bits >> 16) * 2;
    } else if (TYPE == Q2_0) {
        [[unroll]] for (int i = 0; i < 2; i++) {
            uvec4 bytes = uvec4(body_bits(b, 8 * g + 4 * i)) >> uvec4(0, 8, 16, 24) & 255;
            w.codes[i] = (bytes | bytes << 6 | bytes << 12 | bytes << 18) & 3 * ONES;
        }
    } else if (TYPE == TQ2_0) {
        read_plane(w, b, g / 4 * 32, g % 4 * 2, 3, 0);
    } else {
        [[unroll]] for (uint j = 0; j < 8; j++) {
            uint i = 32 * g + 4 * j, digit = i < 160 ? g : i < 240 ? i / 16 - 10 : j - 4;
            uint fractions = body_bits(b, i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48);
            w.codes[j / 4][j % 4] =
                ternary_digits(fractions, digit == 4 ? 81 : 0x1b090301u >> 8 * digit & 255);
        }
    }
    set_scale(w, head_halves(b, 0).xx, 1);
}

/* Seven signs and the eighth, which makes the count of minus signs even. */
uint full_signs(uint bits) {
    return bits & 127 | (uint(bitCount(bits & 127)) & 1) << 7;
}

/* Eight magnitudes of an IQ2 or IQ3 type, and their signs. The codebook has a byte a coordinate. */
uvec2 grid_point(block b, uint g, uint e, out uint signs) {
    word_pairs eights = word_pairs(job.codebook);
    words fours = words(job.codebook);
    if (TYPE == IQ2_XXS) {
        signs = full_signs(body_bits(b, 8 * g + 4) >> 7 * e);
        return eights.at[body_bits(b, 8 * g) >> 8 * e & 255];
    }
    if (TYPE == IQ2_S) {
        signs = body_bits(b, 32 + 4 * g) >> 8 * e;
        return eights.at[body_bits(b, 4 * g) >> 8 * e & 255 | (body_bits(b, 64 + g) >> 2 * e & 3) << 8];
    }
    uint bits = body_bits(b, 8 * g + e / 2 * 4) >> e % 2 * 16;
    if (TYPE == IQ2_XS) {
        signs = full_signs(bits >> 9);
        return eights.at[bits & 511];
    }
    uint high = TYPE == IQ3_S ? body_bits(b, 64 + g) >> 2 * e : 0;
    signs = TYPE == IQ3_S ? body_bits(b, 72 + 4 * g) >> 8 * e : full_signs(body_bits(b, 64 + 4 * g) >> 7 * e);
    return uvec2(fours.at[bits & 255 | (high & 1) << 8], fours.at[bits >> 8 & 255 | (high & 2) << 7]);
}

void read_grid(inout weight_group w, block b, uint g) {
    [[unroll]] for (uint e = 0; e < 4; e++) {
        uint signs;
        uvec2 magnitudes = grid_point(b, g, e, signs), minus = uvec2(spread(signs), spread(signs >> 4));
        uvec2 codes = (magnitudes ^ minus * 255) + minus ^ 128 * ONES;
        w.codes[e / 2][e % 2 * 2] = codes.x;
        w.codes[e / 2][e % 2 * 2 + 1] = codes.y;
    }
    vec2 scales = TYPE == IQ2_XXS   ? vec2(body_bits(b, 8 * g + 4) >> 28)
                  : TYPE == IQ3_XXS ? vec2(body_bits(b, 64 + 4 * g) >> 28)
                  : TYPE == IQ3_S   ? vec2(body_bits(b, 104) >> 4 * g & 15)
                                    : two_nibbles(body_bits(b, BODY_BYTES - 8 + g));
    float unit = head_halves(b, 0).x / (TYPE == IQ3_S ? 1 : TYPE == IQ3_XXS ? 4 : 8);
    set_scale(w, unit * (2 * scales + 1), 128);
}

/* The codebook has 8 * (a coordinate + 1), so that the shift of 1/8 is an integer too. */
void read_iq1(inout weight_group w, block b, uint g) {
    uint indexes = body_bits(b, 4 * g), high = body_bits(b, 32 + 2 * g);
    [[unroll]] for (uint e = 0; e < 4; e++) {
        uint top = high >> (TYPE == IQ1_S ? 3 : 4) * e, down = (TYPE == IQ1_S ? high >> 15 : top >> 3) & 1;
        uvec2 codes =
            word_pairs(job.codebook).at[indexes >> 8 * e & 255 | (top & 7) << 8] + (2 - 2 * down) * ONES;
        w.codes[e / 2][e % 2 * 2] = codes.x;
        w.codes[e / 2][e % 2 * 2 + 1] = codes.y;
    }
    if (TYPE == IQ1_S) {
        set_scale(w, vec2(head_halves(b, 0).x / 8 * float(2 * (high >> 12 & 7) + 1)), 9);
    } else {
        uint first = body_bits(b, 48), last = body_bits(b, 52);
        uint d = first >> 12 & 15 | first >> 24 & 0xf0 | last >> 4 & 0xf00 | last >> 16 & 0xf000;
        uint scales = (g < 4 ? first : last) >> g / 2 % 2 * 16 + g % 2 * 6;
        set_scale(w, unpackHalf2x16(d).x / 8 * (2 * vec2(scales & 7, scales >> 3 & 7) + 1), 9);
    }
}

/* The offsets come back less CODE_BASE steps, to suit four_weights(). */
weight_group read_group(address matrix, int row, int group) {
    uint index = uint(row) * (uint(job.inputs + GROUP_VALUES - 1) / (GROUP_VALUES * BLOCK_GROUPS)) +
                 uint(group) / BLOCK_GROUPS;
    uint g = uint(group) % BLOCK_GROUPS;
    block b = block(matrix + index * BODY_BYTES, matrix + uint(job.heads_at), index * HEAD_BYTES);
    weight_group w;
    [[unroll]] for (int i = 0; i < 8; i++)
        w.codes[i] = IS_FLOAT && i < BODY_BYTES / 16 ? body_quad(b, 16 * i) : uvec4(0);
    set_scale(w, vec2(1), 0);
    if (IS_FLOAT)
        return w;
    if (TYPE <= Q8_0)
        read_legacy(w, b);
    else if (TYPE <= Q6_K)
        read_k_type(w, b, g);
    else if (TYPE == IQ4_NL || TYPE == IQ4_XS)
        read_iq4(w, b, g);
    else if (TYPE == MXFP4 || TYPE == NVFP4)
        read_fp4(w, b, g);
    else if (TYPE == IQ1_S || TYPE == IQ1_M)
        read_iq1(w, b, g);
    else if (TYPE <= IQ2_S)
        read_grid(w, b, g);
    else
        read_few_bits(w, b, g);
    w.offset -= CODE_BASE * w.scale;
    return w;
}

/* E4M3 is f16 with a bias 8 lower, and without infinities. */
vec2 two_e4m3(uint codes) {
    uint rest = codes & 0x7f007fu;
    return unpackHalf2x16((codes & 0x800080u) << 8 | rest << 7 | (rest + 0x10001u & 0x800080u) << 7) * 256;
}

/* Weights 4i to 4i + 3, without their scale and offset. */
vec4 four_weights(weight_group w, int i) {
    uvec2 halves = i % 2 == 0 ? w.codes[i / 2].xy : w.codes[i / 2].zw;
    uint bytes = w.codes[i / 4][i % 4];
    if (TYPE == F32)
        return uintBitsToFloat(w.codes[i]);
    if (TYPE == F16)
        return from_halves(halves);
    if (TYPE == BF16)
        return uintBitsToFloat(uvec4(halves << 16, halves & 0xffff0000u)).xzyw;
    if (TYPE == F8_E4M3)
        return vec4(two_e4m3(bytes), two_e4m3(bytes >> 8)).xzyw;
    return from_halves(uvec2(bytes, bytes >> 8) & 0xff00ffu | CODE_BASES).xzyw;
}

/* Eight values of an operand's row. Only a type without blocks can end within a group. */
uvec4 operand_eight(address row, int eight) {
    uvec4 bits = word_quads(row).at[eight];
    if (!IS_FLOAT)
        return bits;
    ivec4 left = job.inputs - 8 * eight - ivec4(0, 2, 4, 6);
    return bits & mix(uvec4(clamp(left, 0, 1)) * 0xffffu, uvec4(~0u), greaterThan(left, ivec4(1)));
}

address operand_row(int row) {
    return item_at(job.operand, row / job.routes_a_row, 2 * operand_stride(job.inputs));
}

/* Where an expert's matrices are, or a negative number. */
int place_of(int expert) {
    return int_or(expert, job.places, expert, job.operand);
}

/* Each expert starts at a multiple of four rows. An output past the last repeats it. */
int weight_row(int place, int index) {
    return place * (job.outputs + 3 & ~3) + min(index, job.outputs - 1);
}
