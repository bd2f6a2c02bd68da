/* The inside of a grammar. */
#pragma once

#include <stdatomic.h>

#include "grammar/grammar.h"
#include "grammar/term.h"

struct grammar {
    atomic_int references;
    term_tables tables;
    term_store store; /* each matcher extends it */
    term root;
    /* Sorted ranges of the token ids that the grammar names. It treats all ids of one range alike. */
    code_set token_runs;
};
