/* The plain C kernels: the definition of every result, and what runs where no vector tier does. */
#include "backend/cpu/kernels.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/scalar.h"
#include "base/half.h"
#include "base/util.h"
#include "quant/coded.h"
#include "quant/quant.h"

static const uint8_t *source_row(const matrix *m, int row) {
    return (const uint8_t *)m->source->data +
           (size_t)row * type_row_bytes(m->source->type, m->source->dims[0]);
}

static float add_group(float sum, const coded_block *w, int at, const int8_block *a) {
    int dot = 0;
    for (int i = 0; i < w->group; i += 16)
        for (int k = 0; k < 16; k++)
            dot += w->levels[at + i + k] * a->codes[at % BLOCK + i + k];
    return fmaf((float)dot, w->steps[at / w->group] * a->scale, sum);
}

/* All of a stored block's offsets come before its codes. `stride` is the distance between a row's BLOCKs. */
static float add_block(float sum, const coded_block *w, const int8_block *a, size_t stride) {
    for (int at = 0, g = 0; w->has_offsets && at < w->count; at += w->group, g++) {
        const int8_block *input = &a[at / BLOCK * stride];
        sum = fmaf(w->offsets[g], w->group == BLOCK ? input->total : input->half_totals[g % 2], sum);
    }
    for (int at = 0; at < w->count; at += w->group)
        sum = add_group(sum, w, at, &a[at / BLOCK * stride]);
    return sum;
}

static void tile_int8(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    block_unpacker *unpack = quant_unpacker(m->source->type);
    const type_layout *layout = type_layout_of(m->source->type);
    for (int out = 0; out < PANEL && panel * PANEL + out < m->rows; out++) {
        const uint8_t *stored = source_row(m, panel * PANEL + out);
        for (int column = 0; column < m->blocks * BLOCK; column += layout->block_values) {
            coded_block w;
            unpack(stored, &w);
            stored += layout->block_bytes;
            const int8_block *a = (const int8_block *)input + (size_t)(column / BLOCK) * rows;
            for (int row = 0; row < rows; row++)
                sums[row][out] = add_block(sums[row][out], &w, a + row, (size_t)rows);
        }
    }
}

/* Each block is summed from zero: one running sum over a whole row would lose a digit more. */
static float float_dot(const float *weights, const float_block *a, int count) {
    float sum = 0;
    for (int k = 0; k < count; k++)
        sum = fmaf(weights[k], a->values[k], sum);
    return sum;
}

static void tile_float(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    int columns = (int)m->source->dims[0];
    for (int out = 0; out < PANEL && panel * PANEL + out < m->rows; out++) {
        const uint8_t *stored = source_row(m, panel * PANEL + out);
        for (int column = 0; column < columns; column += SUPER_BLOCK) {
            float w[SUPER_BLOCK];
            int count = MIN(SUPER_BLOCK, columns - column);
            quant_decode(m->source->type, stored + type_row_bytes(m->source->type, column), w, count);
            const float_block *a = (const float_block *)input + (size_t)(column / BLOCK) * rows;
            for (int at = 0; at < count; at += BLOCK, a += rows)
                for (int row = 0; row < rows; row++)
                    sums[row][out] += float_dot(w + at, &a[row], MIN(BLOCK, count - at));
        }
    }
}

/* Rounds a block to codes of at most `limit`, and returns its scale. */
static float round_codes(const float *in, int8_t *codes, float limit) {
    float largest = largest_magnitude(in, BLOCK);
    float inverse = largest < QUANTIZE_SMALLEST ? 0 : limit / largest;
    for (int i = 0; i < BLOCK; i++)
        codes[i] = (int8_t)lrintf(in[i] * inverse);
    return largest * (1 / limit);
}

static void sum_pairs(const int8_t *codes, int sums[2][2], bool magnitudes) {
    memset(sums, 0, 2 * sizeof *sums);
    for (int i = 0; i < BLOCK; i++)
        sums[i / (BLOCK / 2)][i / 2 % 2] += magnitudes ? abs(codes[i]) : codes[i];
}

static void quantize(const float *in, int blocks, int8_block *out, size_t stride, bool bounded) {
    for (int block = 0; block < blocks; block++, in += BLOCK, out += stride) {
        float scale = round_codes(in, out->codes, 127);
        int sums[2][2];
        if (bounded) {
            sum_pairs(out->codes, sums, true);
            if (breaks_bound(sums))
                scale = round_codes(in, out->codes, BOUNDED_CODE);
        }
        sum_pairs(out->codes, sums, false);
        finish_block(out, scale, sums, bounded);
    }
}

static void normalize(const float *in, float *out, int count, const norm *how) {
    float sums[NORM_PARTIALS] = {0}, squares[NORM_PARTIALS] = {0};
    float mean = how->centered ? norm_mean(sums, in, 0, count) : 0;
    norm_apply(in, out, 0, count, mean, norm_scale(squares, in, 0, count, mean, how->epsilon), how);
}

static float exponential(float x) {
    if (!(x >= EXP_LOWEST))
        return 0;
    x = MIN(x, EXP_HIGHEST);
    float rounded = fmaf(x, EXP_LOG2_E, EXP_ROUNDER), n = rounded - EXP_ROUNDER;
    float r = fmaf(n, -EXP_LN2_LOW, fmaf(n, -EXP_LN2_HIGH, x)), sum = exp_terms[0];
    for (size_t i = 1; i < COUNT_OF(exp_terms); i++)
        sum = fmaf(sum, r, exp_terms[i]);
    return float_from_bits(float_bits(sum) + (float_bits(rounded) << 23));
}

static float gelu_erf_slope(float x) {
    float square = MIN(x * x, GELU_ERF_LIMIT), sum = gelu_erf_terms[0];
    for (size_t i = 1; i < COUNT_OF(gelu_erf_terms); i++)
        sum = fmaf(sum, square, gelu_erf_terms[i]);
    return sum;
}

static void activate(float *values, const float *gates, int count, activation function) {
    for (int i = 0; i < count; i++) {
        float x = values[i], t = x;
        if (function == ACTIVATION_GELU_TANH)
            t = x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR);
        else if (function == ACTIVATION_GELU_ERF)
            t = x * gelu_erf_slope(x);
        float y = x / (1 + exponential(-t));
        values[i] = gates ? y * gates[i] : y;
    }
}

/* x * 0 keeps a NaN, which the exponential would lose. */
static void logistic(float *values, int count, const logistic_activation *function) {
    for (int i = 0; i < count; i++)
        values[i] = function->height / (1 + exponential(values[i] * -function->slope)) +
                    fmaf(values[i], 0, function->base);
}

static void multiply(const product *job) {
    for (int query = 0; query < job->queries; query++) {
        float *out = job->out + query * job->out_stride;
        for (int i = 0; !job->adds && i < job->width; i++)
            out[i] = 0;
        for (int k = job->first; k < job->end; k++) {
            float a = job->a[query * job->a_stride + k];
            for (int i = 0, at = k * job->width; i < job->width; i++, at++) {
                float b =
                    job->b_is_f16 ? f16_to_f32(((const uint16_t *)job->b)[at]) : ((const float *)job->b)[at];
                out[i] = fmaf(a, b, out[i]);
            }
        }
    }
}

static void score_keys(const indexing *job) {
    float products[PAGE_TOKENS] = {0};
    product one = job->products;
    one.queries = 1;
    one.out = products;
    for (int head = 0; head < job->products.queries; head++, one.a += one.a_stride) {
        multiply(&one);
        for (int i = 0; i < PAGE_TOKENS; i++)
            job->scores[i] =
                fmaf(job->weights[head], products[i] >= 0 ? products[i] : 0, head ? job->scores[i] : 0);
    }
}

static float power_of_two(float x) {
    x = x < EXP2_LOWEST ? EXP2_LOWEST : x; /* a NaN is kept */
    float rounded = x + EXP_ROUNDER, rest = x - (rounded - EXP_ROUNDER), sum = exp2_terms[0];
    for (size_t i = 1; i < COUNT_OF(exp2_terms); i++)
        sum = fmaf(sum, rest, exp2_terms[i]);
    return float_from_bits(float_bits(sum) + (float_bits(rounded) << 23));
}

static softmax_total softmax(float *scores, int count) {
    float max = -FLT_MAX, partials[NORM_PARTIALS] = {0};
    for (int i = 0; i < count; i++)
        max = MAX(max, scores[i]);
    for (int i = 0; i < count; i++) {
        scores[i] = power_of_two(scores[i] - max);
        partials[i % NORM_PARTIALS] += scores[i];
    }
    return (softmax_total){max, add_partials(partials)};
}

static void widen_f16(const uint16_t *in, float *out, int count) {
    for (int i = 0; i < count; i++)
        out[i] = f16_to_f32(in[i]);
}

static void narrow_f16(const float *in, uint16_t *out, int count) {
    for (int i = 0; i < count; i++)
        out[i] = finite_half(in[i]);
}

static void widen_codes(const coded_array *in, float *out) {
    const int stride = in->is_keys ? PAGE_TOKENS : 1, bytes = in->nibbles ? BLOCK / 2 : BLOCK;
    for (int at = 0; at < in->blocks * BLOCK * PAGE_TOKENS; at++) {
        int lane = at % stride, i = at / stride % BLOCK, block = at / stride / BLOCK;
        uint8_t byte = in->codes[(block * bytes + i % bytes) * stride + lane];
        int code = in->nibbles ? (((i < bytes ? byte : byte >> 4) & 15) ^ 8) - 8 : (byte ^ 128) - 128;
        out[at] = (float)code * f16_to_f32(in->scales[block * stride + lane]);
    }
}

static void recur(const recurrence *job) {
    for (int row = 0; row < job->rows; row++) {
        const float *query = job->queries + row * job->stride, *key = job->keys + row * job->stride;
        const delta_gates gates = job->gates[row];
        for (int j = 0; j < BLOCK; j++) {
            float *value = &job->values[row * job->stride + j], *column = job->state + j, recalled = 0;
            for (int i = 0; i < job->size; i++)
                recalled = fmaf(key[i], column[i * BLOCK], recalled);
            float change = (*value - recalled * gates.decay) * gates.rate;
            *value = 0;
            for (int i = 0; i < job->size; i++) {
                column[i * BLOCK] = fmaf(key[i], change, column[i * BLOCK] * gates.decay);
                *value = fmaf(query[i], column[i * BLOCK], *value);
            }
        }
    }
}

static uint32_t read_memory(const void *data, size_t size, int streams, bool prefetch) {
    (void)prefetch;
    const uint64_t *words = data;
    size_t length = size / sizeof *words / (size_t)streams;
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i += 8)
        for (int stream = 0; stream < streams; stream++)
            for (size_t k = 0; k < 8; k++)
                sum ^= words[stream * length + i + k];
    return (uint32_t)(sum ^ sum >> 32);
}

static uint64_t multiply_add(uint64_t rounds, uint32_t *sink) {
    enum {
        LENGTH = 256
    };
    int8_t codes[2 * LENGTH];
    for (int i = 0; i < 2 * LENGTH; i++)
        codes[i] = (int8_t)(*sink + i);
    uint32_t sum = 0;
    for (uint64_t round = 0; round < rounds; round++)
        for (int i = 0; i < LENGTH; i++)
            sum += codes[i] * codes[i + round % LENGTH];
    *sink = sum;
    return rounds * LENGTH;
}

const kernels kernels_c = {
    .tiles = {[TYPE_F32] = tile_float,     [TYPE_F16] = tile_float,   [TYPE_BF16] = tile_float,
              [TYPE_F8_E4M3] = tile_float, [TYPE_Q4_0] = tile_int8,   [TYPE_Q4_1] = tile_int8,
              [TYPE_Q5_0] = tile_int8,     [TYPE_Q5_1] = tile_int8,   [TYPE_Q8_0] = tile_int8,
              [TYPE_Q2_K] = tile_int8,     [TYPE_Q3_K] = tile_int8,   [TYPE_Q4_K] = tile_int8,
              [TYPE_Q5_K] = tile_int8,     [TYPE_Q6_K] = tile_int8,   [TYPE_IQ4_NL] = tile_int8,
              [TYPE_IQ4_XS] = tile_int8,   [TYPE_MXFP4] = tile_int8,  [TYPE_NVFP4] = tile_int8,
              [TYPE_Q1_0] = tile_int8,     [TYPE_Q2_0] = tile_int8,   [TYPE_TQ1_0] = tile_int8,
              [TYPE_TQ2_0] = tile_int8,    [TYPE_IQ1_S] = tile_int8,  [TYPE_IQ1_M] = tile_int8,
              [TYPE_IQ2_XXS] = tile_int8,  [TYPE_IQ2_XS] = tile_int8, [TYPE_IQ2_S] = tile_int8,
              [TYPE_IQ3_XXS] = tile_int8,  [TYPE_IQ3_S] = tile_int8},
    .quantize = quantize,
    .normalize = normalize,
    .activate = activate,
    .multiply = multiply,
    .score_keys = score_keys,
    .softmax = softmax,
    .logistic = logistic,
    .widen_f16 = widen_f16,
    .narrow_f16 = narrow_f16,
    .widen_codes = widen_codes,
    .recur = recur,
    .read_memory = read_memory,
    .multiply_add = multiply_add,
};

const kernels *kernels_for(isa tier) {
    static const kernels *const tables[ISA_COUNT] = {
        [ISA_C] = &kernels_c,
#ifdef __x86_64__
        [ISA_AVX2] = &kernels_avx2,     [ISA_AVXVNNI] = &kernels_avxvnni,
        [ISA_AVX512] = &kernels_avx512, [ISA_AVX512VNNI] = &kernels_avx512vnni,
        [ISA_AMX] = &kernels_amx,
#elif defined(__aarch64__)
        [ISA_DOTPROD] = &kernels_dotprod,
        [ISA_I8MM] = &kernels_i8mm,
#endif
    };
    return tables[tier];
}
