#include "model/rope.h"

#include <math.h>
#include <string.h>

#include "base/util.h"

static const char *const scaling_names[] = {"none", "linear", "yarn", "longrope", "llama3", "proportional"};

bool rope_scaling_from_name(const char *name, rope_scaling *out, error *err) {
    for (size_t i = 0; i < COUNT_OF(scaling_names); i++) {
        if (strcmp(name, scaling_names[i]) == 0) {
            *out = (rope_scaling)i;
            return true;
        }
    }
    return fail(
        err, "the rope scaling '%.80s' is not supported; linear, yarn, longrope, llama3 and proportional are",
        name);
}

const char *rope_scaling_name(rope_scaling scaling) {
    return scaling_names[scaling];
}

double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static bool is_sane(float value) {
    return value >= 1e-6f && value <= 1e15f;
}

bool rope_complete(rope_settings *r, int head_size, error *err) {
    if (r->fraction > 1)
        return fail(err, "partial_rotary_factor is %g, but must be at most 1", r->fraction);
    bool is_partial = r->fraction > 0 && r->scaling != ROPE_PROPORTIONAL;
    if (!r->dims)
        r->dims = is_partial ? (int)((float)head_size * r->fraction) : head_size;
    if (!r->dims || r->dims % 2 || r->dims > head_size)
        return fail(err, "RoPE cannot rotate %d values of a head of %d", r->dims, head_size);
    if (r->scaling == ROPE_PLAIN || r->factor == 0)
        r->factor = 1;
    if (r->beta_fast == 0)
        r->beta_fast = 32;
    if (r->beta_slow == 0)
        r->beta_slow = 1;
    if (r->attention_factor == 0)
        r->attention_factor = r->scaling == ROPE_YARN ? (float)yarn_magnitude(r->factor, 1) : 1;
    if (!is_sane(r->base - 1) || !is_sane(r->factor) || !is_sane(r->beta_fast) || !is_sane(r->beta_slow) ||
        !is_sane(r->attention_factor) || (r->scaling >= ROPE_YARN && r->original_context < 1) ||
        (r->scaling == ROPE_LLAMA3 && !(is_sane(r->low_factor) && is_sane(r->high_factor - r->low_factor))))
        return fail(err, "the rope settings are out of range (base %g, factor %g)", r->base, r->factor);
    return true;
}

/* In f32, as in training: at position 100,000 an error of one part in 10^7 is a hundredth of a radian. */
static float plain_frequency(const rope_settings *r, int pair) {
    return 1 / (float)pow((double)r->base, (double)((float)(2 * pair) / (float)r->dims));
}

static double clamp01(double value) {
    return fmin(fmax(value, 0), 1);
}

/* Pairs that rotate many times within the original context keep their frequency. Low frequencies are divided
 * by the whole factor, and those between are interpolated. */
static void llama3_divisors(const rope_settings *r, float *divisors) {
    for (int pair = 0; pair < r->dims / 2; pair++) {
        double rotations = r->original_context * (double)plain_frequency(r, pair) / (2 * M_PI);
        double kept = clamp01((rotations - r->low_factor) / (r->high_factor - r->low_factor));
        divisors[pair] = (float)(1 / ((1 - kept) / r->factor + kept));
    }
}

void rope_divisors(const rope_settings *r, float *divisors) {
    if (r->scaling == ROPE_LLAMA3) {
        llama3_divisors(r, divisors);
        return;
    }
    int rotated = (int)((float)r->dims * (r->fraction > 0 ? r->fraction : 1)) / 2;
    for (int pair = 0; pair < r->dims / 2; pair++)
        divisors[pair] = pair < rotated ? r->factor : 1e30f;
}

/* Interleaved M-RoPE: the axes take pairs in turn until their sections are used up, and time has the rest. */
void rope_axes(const rope_settings *r, uint8_t *axes) {
    for (int pair = 0; pair < r->dims / 2; pair++)
        axes[pair] = (uint8_t)(pair / ROPE_AXES < r->sections[pair % ROPE_AXES] ? pair % ROPE_AXES : 0);
}

/* The pair, as a real number, that makes this many rotations within the original context. */
static double pair_with_rotations(const rope_settings *r, double rotations) {
    return r->dims * log(r->original_context / (rotations * 2 * M_PI)) / (2 * log((double)r->base));
}

/* How far YaRN (Peng et al., 2023) interpolates a pair's frequency: from 0 for not at all to 1 for by the
 * whole factor. */
static double yarn_ramp(const rope_settings *r, int pair) {
    double low = pair_with_rotations(r, r->beta_fast), high = pair_with_rotations(r, r->beta_slow);
    low = fmax(r->exact_ramp ? low : floor(low), 0);
    high = fmin(r->exact_ramp ? high : ceil(high), r->dims - 1);
    return clamp01((pair - low) / (high == low ? 0.001 : high - low));
}

void rope_frequencies(const rope_settings *r, const float *divisors, float *frequencies) {
    for (int pair = 0; pair < r->dims / 2; pair++) {
        double slowed = r->scaling == ROPE_YARN ? yarn_ramp(r, pair) : 1;
        double frequency = plain_frequency(r, pair) / (double)(divisors ? divisors[pair] : 1);
        frequencies[pair] = (float)(frequency * (1 - slowed + slowed / r->factor));
    }
}
