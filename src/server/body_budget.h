/* Parsing, rendering and tokenizing a body can take 75 times its size in memory, so a limit on each body is
 * not enough. Large bodies share one budget, counted in bytes of body, and wait for their turn. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"

typedef struct body_budget {
    uint64_t limit;
    _Atomic uint64_t taken;
} body_budget;

/* A zeroed one holds nothing. */
typedef struct body_budget_share {
    uint64_t held;
    uint64_t lasting; /* what the parsed body needs, once the work on it is done */
} body_budget_share;

/* False, with nothing taken, if the body must wait. A small one never does. */
bool body_budget_take(body_budget *self, const buffer *body, body_budget_share *share);
/* Gives back all but `kept` of a share. */
void body_budget_return(body_budget *self, body_budget_share *share, uint64_t kept);
