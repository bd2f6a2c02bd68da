/* JSON Schemas to terms. */
#pragma once

#include "grammar/grammar.h"
#include "grammar/term.h"

/* TERM_DEAD on failure. `relaxed` is for a lenient schema that proved too complex to be exact: it also leaves
 * out what only subtracts (not, if, dependencies, and that oneOf means only one). *too_complex says to try
 * that. */
term schema_compile(term_store *store, const json_t *schema, schema_options options, bool relaxed,
                    bool *too_complex, error *err);

term json_whitespace(term_store *store);
