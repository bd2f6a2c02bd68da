/* Terms that run an automaton and count its characters: strings, keys, numbers and regexes. */
#pragma once

#include "text/grammar/term.h"

/* The texts of `set` that have `min` to `max` characters, written as the inside of a JSON string or as they
 * are. Takes NULL for a spent budget. */
term term_text(term_store *store, const dfa *set, bool json, uint32_t min, uint32_t max);

void text_first(term_store *store, term_node text, byte_set *first);
term text_derive(term_store *store, term_node text, uint8_t byte);
/* Whether every run of plain characters fits if it has at most *most of them, and no longer one does. Runs
 * longer than `longest` are of no interest. */
bool text_takes_plain(const term_store *store, term_node text, uint32_t longest, uint32_t *most);
