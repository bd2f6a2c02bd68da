/* The instruction-set tiers that kernels are written for. */
#pragma once

#include "base/error.h"

/* In order of preference. A source file named *_avx2.c, *_avx512.c and so on is compiled for that tier. */
typedef enum isa {
    ISA_C,
    ISA_AVX2,       /* with FMA and F16C */
    ISA_AVXVNNI,    /* AVX2 with 256-bit VNNI */
    ISA_AVX512,     /* F, BW, DQ and VL */
    ISA_AVX512VNNI, /* the same with VNNI */
    ISA_AMX,        /* the same with AMX's int8 tiles */
    ISA_DOTPROD,    /* NEON with the dot product extension */
    ISA_I8MM,       /* the same with int8 matrix products */
    ISA_COUNT,
} isa;

const char *isa_name(isa tier);
bool isa_supported(isa tier);
/* The tier that INGOT_ISA names, or else the best that this CPU has. */
isa isa_active(void);
/* Fails if INGOT_ISA names a tier that is unknown or that this CPU lacks; isa_active() ignores those. */
bool isa_check_environment(error *err);

/* Whether the CPU has AVX-512 BF16 and it is faster than two f32 FMAs, which is so on AMD. */
bool cpu_has_fast_bf16(void);

/* The CPU's brand name, or "unknown CPU". */
void cpu_name(char out[64]);
