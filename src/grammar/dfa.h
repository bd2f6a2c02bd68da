/* Deterministic automata over code points: the sets of strings, keys and numbers that a grammar allows. They
 * are built whole, so that intersection and complement are exact and no state is a dead end.
 *
 * A function here returns NULL once the budget is spent, and returns NULL if it is given NULL. */
#pragma once

#include "format/metadata.h"
#include "grammar/code_set.h"

#define UNBOUNDED UINT32_MAX

/* Covers the code points after the previous edge's, up to `last`. A state's edges cover them all. */
typedef struct dfa_edge {
    int32_t last;
    uint32_t to;
} dfa_edge;

typedef struct dfa_state {
    uint32_t edges;    /* the index of its first edge */
    uint32_t distance; /* the fewest characters that lead to acceptance */
    uint32_t safe;     /* no run of this many plain characters leads to the dead state; may be UNBOUNDED */
    bool free;         /* every run of plain characters is accepted */
} dfa_state;

/* State 0 is the dead one. No edge leads to any other state from which nothing is accepted. */
typedef struct dfa {
    const dfa_state *states;
    const dfa_edge *edges;
    uint32_t state_count, edge_count;
    uint32_t start; /* 0 if the set is empty */
} dfa;

/* The arena that holds automata, and the budget that building them is charged to. */
typedef struct dfa_allocator {
    arena *mem;
    budget *cost;
} dfa_allocator;

extern const dfa dfa_everything, dfa_nothing;

/* For qsort(): orders meta_strings by their bytes. */
int compare_texts(const void *left, const void *right);

uint32_t dfa_step(const dfa *set, uint32_t state, int32_t code);
bool dfa_accepts(const dfa *set, const char *text, size_t size);

const dfa *dfa_intersect(dfa_allocator alloc, const dfa *a, const dfa *b);
const dfa *dfa_unite(dfa_allocator alloc, const dfa *a, const dfa *b);
const dfa *dfa_subtract(dfa_allocator alloc, const dfa *a, const dfa *b);
/* Exactly these texts of valid UTF-8, which it sorts. */
const dfa *dfa_from_texts(dfa_allocator alloc, meta_string *texts, size_t count);
/* The texts of `min` to `max` characters. */
const dfa *dfa_from_lengths(dfa_allocator alloc, uint32_t min, uint32_t max);
/* The texts that contain none of the parts or, with `at_start`, begin with none. It sorts the parts, which
 * must not be empty. */
const dfa *dfa_without(dfa_allocator alloc, meta_string *parts, size_t count, bool at_start);

/* Building by exploration. A state is named by a key of any bytes; the empty key is the dead state. The
 * callback adds the edges of one state in ascending order, and returns whether the state accepts. */
typedef struct dfa_builder dfa_builder;
typedef bool dfa_explorer(dfa_builder *builder, const void *key, size_t size, void *context);

const dfa *dfa_explore(dfa_allocator alloc, const void *start, size_t size, dfa_explorer *explore,
                       void *context);
void dfa_add_edge(dfa_builder *builder, int32_t first, int32_t last, const void *key, size_t size);
