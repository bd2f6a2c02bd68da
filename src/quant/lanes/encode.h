/* Encoding rows: each lane of a tile takes one block, a method chooses the scales and codes, and each lane's
 * block is packed. */
#pragma once

#include "quant/kernels.h"
#include "quant/lanes/codebook_blocks.h"
#include "quant/lanes/small_blocks.h"
#include "quant/lanes/super_blocks.h"

static const struct {
    void (*choose)(tile *t);
    bool reads_importance, reads_row_mean_square;
} methods[METHOD_COUNT] = {
    [METHOD_CENTERED] = {choose_centered, true, true},
    [METHOD_OFFSET] = {choose_offset, true, true},
    [METHOD_BYTES] = {choose_bytes, false, false},
    [METHOD_LEVELS] = {choose_levels, true, false},
    [METHOD_Q2_K] = {choose_q2_k, true, false},
    [METHOD_Q3_K] = {choose_q3_k, true, false},
    [METHOD_Q4_Q5_K] = {choose_q4_q5_k, true, false},
    [METHOD_Q6_K] = {choose_q6_k, true, false},
    [METHOD_IQ4_XS] = {choose_iq4_xs, true, false},
    [METHOD_MXFP4] = {choose_mxfp4, false, false},
    [METHOD_TERNARY] = {choose_ternary, false, false},
    [METHOD_SIGNED_POINTS] = {choose_signed_points, true, false},
    [METHOD_TERNARY_POINTS] = {choose_ternary_points, true, false},
};

/* Points the lanes at `count` arrays that lie `stride` apart. Lanes to spare repeat the last one. */
ALWAYS_INLINE void deal(const float *sources[LANES], const float *first, size_t stride, size_t count) {
    for (size_t lane = 0; lane < LANES; lane++)
        sources[lane] = first + MIN(lane, count - 1) * stride;
}

/* One row a lane. */
static floats row_mean_squares(const encode_job *band) {
    const float *sources[LANES];
    deal(sources, band->values, band->columns, band->rows);
    floats sum = {0}, x[SMALL_BLOCK];
    for (size_t at = 0; at < band->columns; at += SMALL_BLOCK) {
        gather(x, sources, at, SMALL_BLOCK);
        sum = add_squares(sum, x, SMALL_BLOCK);
    }
    return sum / (float)band->columns;
}

/* `first` is the place in the band of the tile's first value. */
static void load_importance(tile *t, const encode_job *band, size_t first, floats mean_squares) {
    const float *sources[LANES];
    size_t row = first / band->columns, column = first % band->columns;
    for (int lane = 0; lane < LANES; lane++) {
        sources[lane] = band->importance + column;
        t->row_mean_square[lane] = mean_squares[MIN(row, band->rows - 1)];
        column += band->layout->block_values;
        if (column == band->columns) {
            column = 0;
            row++;
        }
    }
    gather(t->importance, sources, 0, band->layout->block_values);
}

static void pack_tile(const tile *t, const encode_job *band, uint8_t *out, size_t count) {
    block_fields fields[LANES];
    uint8_t *bytes = (uint8_t *)fields;
    scatter_bytes(bytes + offsetof(block_fields, codes), sizeof *fields, t->codes,
                  band->layout->block_values);
    if (band->layout->block_values == SUPER_BLOCK || t->type == TYPE_MXFP4) {
        scatter_bytes(bytes + offsetof(block_fields, scales), sizeof *fields, t->scales, MAX_GROUPS);
        scatter_bytes(bytes + offsetof(block_fields, mins), sizeof *fields, t->mins, MAX_GROUPS);
    }
    halves d = to_f16(t->d), dmin = to_f16(t->dmin);
    for (size_t lane = 0; lane < count; lane++) {
        fields[lane].d = d[lane];
        fields[lane].dmin = dmin[lane];
        band->encoding->pack(&fields[lane], out + lane * band->layout->block_bytes);
    }
}

/* A band is at most LANES rows. */
static void encode_band(tile *t, const encode_job *band) {
    encode_method method = band->encoding->method;
    size_t block_values = band->layout->block_values, blocks = band->rows * band->columns / block_values;
    floats mean_squares =
        t->weighted && methods[method].reads_row_mean_square ? row_mean_squares(band) : splat(0);
    for (size_t first = 0; first < blocks; first += LANES) {
        size_t count = MIN(LANES, blocks - first);
        const float *sources[LANES];
        deal(sources, band->values + first * block_values, block_values, count);
        gather(t->x, sources, 0, (int)block_values);
        if (t->weighted)
            load_importance(t, band, first * block_values, mean_squares);
        methods[method].choose(t);
        pack_tile(t, band, band->blocks + first * band->layout->block_bytes, count);
    }
}

static void encode_rows(const encode_job *job) {
    tile t = {.type = job->type,
              .bits = job->encoding->bits,
              .weighted = job->importance && methods[job->encoding->method].reads_importance};
    size_t row_bytes = job->columns / job->layout->block_values * job->layout->block_bytes;
    for (size_t row = 0; row < job->rows; row += LANES) {
        encode_job band = *job;
        band.values += row * job->columns;
        band.blocks += row * row_bytes;
        band.rows = MIN(LANES, job->rows - row);
        encode_band(&t, &band);
    }
}
