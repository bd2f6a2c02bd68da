/* The inside of a grammar. */
#pragma once

#include <stdatomic.h>

#include "grammar/grammar.h"
#include "grammar/term.h"

struct grammar {
    atomic_int references;
    term_tables tables;
    term_store store; /* each matcher works in a copy */
    term root;
    /* Sorted runs of token ids within which the grammar, where it names tokens, makes no difference. */
    code_set token_runs;
};
