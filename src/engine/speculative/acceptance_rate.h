/* How often a kind of guess has lately been right. */
#pragma once

#define ACCEPTANCE_PRIOR_TRIES 4.0f /* what the usual chance counts for */
#define ACCEPTANCE_MEMORY 0.96f     /* what a try still counts for after the next one */

/* A zeroed one gives the usual chance. */
typedef struct acceptance_rate {
    float hits, tries;
} acceptance_rate;

static inline float acceptance_rate_estimate(const acceptance_rate *o, float usual) {
    return (o->hits + ACCEPTANCE_PRIOR_TRIES * usual) / (o->tries + ACCEPTANCE_PRIOR_TRIES);
}

/* Lets the chance drift back to the usual. */
static inline void acceptance_rate_fade(acceptance_rate *o) {
    o->hits *= ACCEPTANCE_MEMORY;
    o->tries *= ACCEPTANCE_MEMORY;
}

/* `hit` is 1, 0, or the chance of a guess that was not checked. */
static inline void acceptance_rate_add(acceptance_rate *o, float hit) {
    acceptance_rate_fade(o);
    o->hits += hit;
    o->tries++;
}
