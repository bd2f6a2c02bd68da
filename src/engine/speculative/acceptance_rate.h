/* How often a kind of guess has lately been right. */
#pragma once

#define ODDS_PRIOR_TRIES 4.0f /* what the usual chance counts for */
#define ODDS_MEMORY 0.96f     /* what a try still counts for after the next one */

/* A zeroed one gives the usual chance. */
typedef struct odds {
    float hits, tries;
} odds;

static inline float odds_chance(const odds *o, float usual) {
    return (o->hits + ODDS_PRIOR_TRIES * usual) / (o->tries + ODDS_PRIOR_TRIES);
}

/* Lets the chance drift back to the usual. */
static inline void odds_fade(odds *o) {
    o->hits *= ODDS_MEMORY;
    o->tries *= ODDS_MEMORY;
}

/* `hit` is 1, 0, or the chance of a guess that was not checked. */
static inline void odds_add(odds *o, float hit) {
    odds_fade(o);
    o->hits += hit;
    o->tries++;
}
