/* Two backends that run consecutive ranges of layers, as one. */
#pragma once

#include "backend/backend.h"

/* `first` runs a program without the head, and `second` one without the embedding. The chain owns both from
 * now on, even if it fails. Each of its limits is the lower of theirs, and its pages and states are theirs
 * side by side.
 */
backend *chain_create(backend *first, backend *second, error *err);
/* Folds the limits and sizes of the backend that runs next into `sum`, and leaves its calls and texts alone.
 */
void chain_merge(backend *sum, const backend *next);
