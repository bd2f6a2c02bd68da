/* Terms that run an automaton and count its characters: strings, keys, numbers and regexes. */
#pragma once

#include "grammar/term.h"

/* The texts of `set` that have `min` to `max` characters, written as the inside of a JSON string or as they
 * are. Takes NULL for a spent budget. */
term term_text(term_store *store, const dfa *set, bool json, uint32_t min, uint32_t max);

/* The automaton of a term that term_text() made. */
static inline const dfa *text_set(const term_store *store, term text) {
    return store->tables->lexemes.items[term_get(store, text).index].set;
}

void text_first(term_store *store, term_node text, byte_set *first);
term text_derive(term_store *store, term_node text, uint8_t byte);

typedef struct plain_runs {
    uint32_t most; /* every run of at most this many plain characters fits */
    bool exact;    /* and no longer one does */
} plain_runs;

/* Runs longer than `longest` are of no interest. */
plain_runs text_plain_runs(const term_store *store, term_node text, uint32_t longest);
