/* RoPE's frequencies, and the ways of scaling them to a longer context. */
#pragma once

#include "model/family.h"

bool rope_scaling_from_name(const char *name, rope_scaling *out, error *err);
const char *rope_scaling_name(rope_scaling scaling);

/* Fills the defaults, and fails on settings that give no finite frequencies. */
bool rope_complete(rope_settings *r, int head_size, error *err);

/* YaRN's mscale, which multiplies queries and keys; `weight` is 1 unless a config says otherwise. */
double yarn_magnitude(double factor, double weight);

/* ROPE_LLAMA3 or ROPE_PROPORTIONAL, as the dims / 2 numbers that divide the plain frequencies. */
void rope_divisors(const rope_settings *r, float *divisors);
/* M-RoPE: the axis that each of the dims / 2 pairs follows. */
void rope_axes(const rope_settings *r, uint8_t *axes);
/* Writes dims / 2 frequencies. `divisors` may be NULL. */
void rope_frequencies(const rope_settings *r, const float *divisors, float *frequencies);
