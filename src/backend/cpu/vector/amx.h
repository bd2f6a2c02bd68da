/* AMX's instructions. A tile register's number is part of the instruction, so it must be a literal. GCC's
 * intrinsics do not tell the compiler what memory they read, which lets it drop the stores before them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* What LDTILECFG reads. */
typedef struct tile_config {
    _Alignas(64) uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_config;

#define tile_configure(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#define tile_release() __asm__ volatile("tilerelease")
#define tile_zero(tile) __asm__ volatile("tilezero %tmm" #tile)

/* A tile's rows lie 64 bytes apart in memory. */
#define tile_load(tile, from)                                                                                \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((size_t)64) : "memory")
#define tile_store(tile, to)                                                                                 \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((size_t)64) : "memory")

/* sums[row][output] += the dot product of inputs[row] and the signed bytes weights[quad][output][4]. */
#define tile_dot(sums, inputs, weights)                                                                      \
    __asm__ volatile("tdpbssd %tmm" #weights ", %tmm" #inputs ", %tmm" #sums)
