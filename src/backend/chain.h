/* Two backends that run consecutive ranges of layers, as one. */
#pragma once

#include "backend/backend.h"

/* `first` runs a program without the head, and `second` one without the embedding. The chain owns both from
 * now on, even if it fails. Each of its limits is the lower of theirs, and its pages are theirs side by side.
 */
backend *chain_create(backend *first, backend *second, error *err);
