/* Makes a backend that runs a batch at a time behave as a GPU that overlaps batches does. */
#pragma once

#include "backend/backend.h"

/* The result takes requests, makes them as late as backend.h allows, and hands over only the logits that were
 * asked for. It owns `inner` from now on, even if it fails. */
backend *overlapping_create(backend *inner, int vocabulary, error *err);
/* The rows of such a backend that took their token from the batch before, so far. */
int overlapping_carried_rows(const backend *self);
