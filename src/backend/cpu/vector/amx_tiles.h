/* The AMX tier's way through a panel: unpacks a chunk of weights into the L1 cache, then multiplies every row
 * by it. Part of tiles.h. */
#pragma once

#include "backend/cpu/amx.h"

/* VNNI is faster for groups of 16, which double the tile stores and the scaling, and for rows that would
 * leave over a quarter of their tile registers empty. */
ALWAYS_INLINE bool amx_suits(int rows, code_format f) {
    return f.group == BLOCK && rows >= AMX_ROWS && 4 * rows >= 3 * ROUND_UP(rows, AMX_ROWS);
}

/* Unpacks one band's stored block, whose first BLOCK is number `first` of the chunk. */
ALWAYS_INLINE void unpack_stored(weight_chunk *out, int band, int first, packed_block b, code_format f) {
    group_scales scales;
    f.read_scales(&scales, b);
    UNROLL
    for (int g = 0; g < f.parts; g++) {
        vf_store(out->steps[first + g] + band * BAND, scales.steps[g]);
        if (f.has_offsets)
            vf_store(out->offsets[first + g] + band * BAND, scales.offsets[g]);
    }
#pragma GCC unroll 1
    for (ptrdiff_t part = 0; part < f.parts; part++) {
        vi quads[QUADS];
        read_part(quads, b, &scales, part, f);
        UNROLL
        for (int q = 0; q < QUADS; q++)
            _mm512_store_si512(out->levels[band][(first + part) * QUADS + q],
                               f.levels ? vi_look_up(f.levels, quads[q])
                                        : _mm512_sub_epi8(quads[q], _mm512_set1_epi8((char)f.center)));
    }
}

/* Multiplies by `count` chunks from `stored` on, and returns where they end. */
ALWAYS_INLINE const uint8_t *add_chunks(const uint8_t *stored, size_t count, size_t to_second,
                                        const int8_block *a, int rows, float (*sums)[PANEL], code_format f) {
    if (count == 0)
        return stored;
    weight_chunk w;
    w.order = !f.has_offsets ? OFFSETS_NONE : f.parts == 1 ? OFFSETS_EACH : OFFSETS_FIRST;
    w.next_bytes = (size_t)BAND * f.bytes * (CHUNK_BLOCKS / f.parts);
    amx_begin();
    for (; count > 0; count--, a += CHUNK_BLOCKS * rows) {
#pragma GCC unroll 1
        for (int first = 0; first < CHUNK_BLOCKS; first += f.parts, stored += BAND * f.bytes) {
#pragma GCC unroll 1
            for (int band = 0; band < 2; band++)
                unpack_stored(&w, band, first, (packed_block){stored + band * to_second, 0}, f);
        }
        for (int band = 0; band < 2; band++)
            w.next[band] = stored + band * to_second + w.next_bytes;
        amx_add_chunk(&w, a, rows, sums);
    }
    amx_end();
    return stored;
}
