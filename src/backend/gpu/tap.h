/* Shows a tap what a GPU's experts read. */
#pragma once

#include "backend/backend.h"

/* For route `index` of a batch. `inputs` has all the op's rows, and `hidden` is this route's. */
void tap_route(const tap *watcher, const experts_op *spec, int index, int expert, const float *inputs,
               const float *hidden);
