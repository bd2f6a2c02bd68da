/* Finding stop strings in a text that arrives in pieces. */
#pragma once

#include "format/metadata.h"

typedef struct stop_result {
    int index;    /* of the stop string that was found, or -1 */
    size_t clear; /* the leading bytes that come before it, or that no later piece can make part of one */
} stop_result;

/* The stop that ends first wins, so the result does not depend on where the pieces were cut. */
stop_result stops_search(const meta_string *stops, size_t count, const char *text, size_t size);
