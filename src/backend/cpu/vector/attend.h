/* Attention's kernels, a cache page at a time. */
#pragma once

#include <float.h>

#include "backend/cpu/vector/rows.h"

enum {
    MOST_QUERIES =
        6, /* in a tile: with REGISTERS / 8 vectors each, their sums take three registers in four */
    MOST_OUTPUT_VECTORS = 4,
};

/* Prefetching is spread over the whole product, so that memory and arithmetic are busy at the same time. */
typedef struct lookahead {
    const uint8_t *at;
    size_t step; /* for each k of a tile, in 256ths of a byte for each of its outputs */
} lookahead;

ALWAYS_INLINE void multiply_step(vf sums[MOST_QUERIES][MOST_OUTPUT_VECTORS], const float *a,
                                 ptrdiff_t a_stride, const uint8_t *b, int queries, int vectors, bool f16) {
    vf row[MOST_OUTPUT_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        row[v] = f16 ? vf_load_f16(b + v * LANES * 2) : vf_load(b + v * LANES * 4);
    UNROLL
    for (int q = 0; q < queries; q++) {
        vf x = vf_set(a[q * a_stride]);
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[q][v] = vf_fma(x, row[v], sums[q][v]);
    }
}

/* What becomes of a tile's sums, and how `b` is read. */
typedef struct product_form {
    bool f16, reduces; /* the second is for the product within an `indexing` */
} product_form;

ALWAYS_INLINE void reduce_heads(const indexing *job, vf sums[MOST_QUERIES][MOST_OUTPUT_VECTORS], int head,
                                int heads, int column, int vectors) {
    UNROLL
    for (int v = 0; v < vectors; v++) {
        float *scores = job->scores + column + v * LANES;
        vf total = head ? vf_load(scores) : vf_set(0);
        UNROLL
        for (int q = 0; q < heads; q++)
            total = vf_fma(vf_set(job->weights[head + q]),
                           vf_if_at_least(sums[q][v], vf_set(0), sums[q][v], vf_set(0)), total);
        vf_store(scores, total);
    }
}

ALWAYS_INLINE void multiply_tile(const product *job, lookahead *ahead, int query, int queries, int column,
                                 int vectors, product_form form) {
    const bool f16 = form.f16;
    const ptrdiff_t size = f16 ? 2 : 4, a_stride = job->a_stride, out_stride = job->out_stride;
    const ptrdiff_t b_stride = job->width * size;
    float *out = form.reduces ? NULL : job->out + query * out_stride + column;
    vf sums[MOST_QUERIES][MOST_OUTPUT_VECTORS];
    UNROLL
    for (int q = 0; q < queries; q++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[q][v] = !form.reduces && job->adds ? vf_load(out + q * out_stride + v * LANES) : vf_set(0);
    }
    const uint8_t *b = (const uint8_t *)job->b + job->first * b_stride + column * size, *next = ahead->at;
    const size_t step = ahead->step * queries * vectors * LANES / 256;
    ahead->at += ahead->step * queries * vectors * LANES * (job->end - job->first) / 256;
    for (; queries == MOST_QUERIES && next < ahead->at; next += 64) /* this tile has no slot to spare */
        __builtin_prefetch(next, 0, 2);
    const float *a = job->a + query * a_stride + job->first;
    for (const float *end = a + (job->end - job->first); a < end; a++, b += b_stride, next += step) {
        UNROLL
        for (int line = 0; line < vectors * LANES * 2; line += 64)
            if (queries < MOST_QUERIES)
                __builtin_prefetch(next + line, 0, 2);
        multiply_step(sums, a, a_stride, b, queries, vectors, f16);
    }
    if (form.reduces) {
        reduce_heads((const indexing *)job, sums, query, queries, column, vectors);
        return;
    }
    UNROLL
    for (int q = 0; q < queries; q++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            vf_store(out + q * out_stride + v * LANES, sums[q][v]);
    }
}

ALWAYS_INLINE void multiply_queries(const product *job, lookahead *ahead, int query, int queries,
                                    product_form form) {
    /* As wide as the registers allow: eight sums in flight are only just enough for the multipliers. */
    const int vectors = MIN((REGISTERS - 1) / (queries + 1), MOST_OUTPUT_VECTORS);
    int left = job->width / LANES;
    for (; left >= vectors && left != vectors + 1; left -= vectors)
        multiply_tile(job, ahead, query, queries, job->width - left * LANES, vectors, form);
    for (; vectors > 2 && left > 0; left -= 2)
        multiply_tile(job, ahead, query, queries, job->width - left * LANES, 2, form);
}

ALWAYS_INLINE void multiply_all(const product *job, product_form form) {
    size_t products = (size_t)job->queries * job->width * (job->end - job->first);
    lookahead ahead = {job->next, CEIL_DIV(job->next_bytes * 256, products)};
    int left = job->queries;
    for (; left > 8 || left == MOST_QUERIES; left -= MOST_QUERIES) /* 7 and 8 are better cut evenly */
        multiply_queries(job, &ahead, job->queries - left, MOST_QUERIES, form);
    UNROLL
    for (int queries = 4; queries > 0; queries--)
        for (; left >= queries; left -= queries)
            multiply_queries(job, &ahead, job->queries - left, queries, form);
}

static void multiply(const product *job) {
    if (job->b_is_f16)
        multiply_all(job, (product_form){.f16 = true});
    else
        multiply_all(job, (product_form){0});
}

static void score_keys(const indexing *job) {
    if (job->products.b_is_f16)
        multiply_all(&job->products, (product_form){.f16 = true, .reduces = true});
    else
        multiply_all(&job->products, (product_form){.reduces = true});
}

/* Each step is taken for a whole BLOCK: one vector's chain is too long for a core to overlap with the next.
 */
ALWAYS_INLINE void powers_of_two(vf x[BLOCK_VECTORS]) {
    vf rounded[BLOCK_VECTORS], rest[BLOCK_VECTORS];
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++) {
        rest[v] = vf_at_least(x[v], vf_set(EXP2_LOWEST));
        rounded[v] = vf_add(rest[v], vf_set(EXP_ROUNDER));
        x[v] = vf_set(exp2_terms[0]);
    }
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++)
        rest[v] = vf_sub(rest[v], vf_sub(rounded[v], vf_set(EXP_ROUNDER)));
    UNROLL
    for (size_t i = 1; i < COUNT_OF(exp2_terms); i++) {
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++) {
            x[v] = vf_fma(x[v], rest[v], vf_set(exp2_terms[i]));
            V_OPAQUE(x[v]);
        }
    }
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++)
        x[v] = vf_from_bits(vi_add(vi_bits(x[v]), vi_left(vi_bits(rounded[v]), 23)));
}

static softmax_total softmax(float *scores, int count) {
    vf largest = vf_set(-FLT_MAX), sums[PARTIAL_VECTORS], x[BLOCK_VECTORS];
    for (int i = 0; i < count; i += BLOCK) {
        vf here = vf_load(scores + i);
        UNROLL
        for (int v = 1; v < BLOCK_VECTORS; v++)
            here = vf_max(here, vf_load(scores + i + v * LANES));
        largest = vf_max(largest, here);
    }
    float max = vf_largest(largest), partials[NORM_PARTIALS];
    UNROLL
    for (int v = 0; v < PARTIAL_VECTORS; v++)
        sums[v] = vf_set(0);
    for (int i = 0; i < count; i += BLOCK) {
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++)
            x[v] = vf_sub(vf_load(scores + i + v * LANES), vf_set(max));
        powers_of_two(x);
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++) {
            vf_store(scores + i + v * LANES, x[v]);
            sums[v % PARTIAL_VECTORS] = vf_add(sums[v % PARTIAL_VECTORS], x[v]);
        }
    }
    UNROLL
    for (int v = 0; v < PARTIAL_VECTORS; v++)
        vf_store(partials + v * LANES, sums[v]);
    return (softmax_total){max, add_partials(partials)};
}

static void narrow_f16(const float *in, uint16_t *out, int count) {
    for (int i = 0; i < count; i += LANES)
        vf_store_f16(out + i, vf_max(vf_min(vf_load(in + i), vf_set(F16_LARGEST)), vf_set(-F16_LARGEST)));
}

static void widen_f16(const uint16_t *in, float *out, int count) {
    for (int i = 0; i < count; i += LANES)
        vf_store(out + i, vf_load_f16(in + i));
}

/* LANES bytes of codes. The high nibbles' values go `apart` floats further. */
ALWAYS_INLINE void widen_lanes(const uint8_t *codes, vf scale, float *out, int apart, bool nibbles) {
    vi bytes = vi_load_i8(codes);
    if (!nibbles) {
        vf_store(out, vf_mul(vf_from_int(bytes), scale));
        return;
    }
    vf_store(out, vf_mul(vf_from_int(vi_right_signed(vi_left(bytes, 28), 28)), scale));
    vf_store(out + apart, vf_mul(vf_from_int(vi_right_signed(bytes, 4)), scale));
}

ALWAYS_INLINE void widen_array(const coded_array *in, float *out, bool nibbles) {
    const int bytes = nibbles ? BLOCK / 2 : BLOCK, blocks = in->blocks;
    const uint8_t *codes = in->codes;
    const uint16_t *scales = in->scales;
    if (!in->is_keys) {
        for (int block = 0; block < blocks * PAGE_TOKENS; block++) {
            vf scale = vf_set_f16(scales[block]);
            UNROLL
            for (int i = 0; i < bytes; i += LANES)
                widen_lanes(codes + block * bytes + i, scale, out + block * BLOCK + i, bytes, nibbles);
        }
        return;
    }
    for (int block = 0; block < blocks; block++, out += BLOCK * PAGE_TOKENS, codes += bytes * PAGE_TOKENS) {
        vf scale[PAGE_TOKENS / LANES];
        UNROLL
        for (int v = 0; v < PAGE_TOKENS / LANES; v++)
            scale[v] = vf_load_f16(scales + block * PAGE_TOKENS + v * LANES);
        for (int at = 0; at < bytes * PAGE_TOKENS; at += PAGE_TOKENS) {
            UNROLL
            for (int v = 0; v < PAGE_TOKENS / LANES; v++)
                widen_lanes(codes + at + v * LANES, scale[v], out + at + v * LANES, bytes * PAGE_TOKENS,
                            nibbles);
        }
    }
}

static void widen_codes(const coded_array *in, float *out) {
    if (in->nibbles)
        widen_array(in, out, true);
    else
        widen_array(in, out, false);
}
