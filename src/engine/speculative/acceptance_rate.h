/* The acceptance rate of one kind of draft token: a moving average, smoothed toward a prior. */
#pragma once

#define ACCEPTANCE_PRIOR_TRIES 4.0f /* the weight of the prior, in tries */
#define ACCEPTANCE_MEMORY 0.96f     /* the decay of earlier tries at each new one */

/* A zeroed one gives the prior. */
typedef struct acceptance_rate {
    float hits, tries;
} acceptance_rate;

static inline float acceptance_rate_estimate(const acceptance_rate *o, float prior) {
    return (o->hits + ACCEPTANCE_PRIOR_TRIES * prior) / (o->tries + ACCEPTANCE_PRIOR_TRIES);
}

/* Lets the estimate drift back to the prior. */
static inline void acceptance_rate_fade(acceptance_rate *o) {
    o->hits *= ACCEPTANCE_MEMORY;
    o->tries *= ACCEPTANCE_MEMORY;
}

/* `hit` is 1, 0, or the estimated chance of a token that was not verified. */
static inline void acceptance_rate_add(acceptance_rate *o, float hit) {
    acceptance_rate_fade(o);
    o->hits += hit;
    o->tries++;
}
