/* How a long wait learns that nobody wants its result any more. */
#pragma once

#include <stdbool.h>

/* Asked now and then during a wait; true ends it with ERROR_CANCELLED. */
typedef struct cancel_token {
    bool (*is_cancelled)(void *context);
    void *context;
} cancel_token;
