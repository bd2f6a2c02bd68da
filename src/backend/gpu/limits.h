/* A GPU backend's limits, and how its memory is divided among pages and states. */
#pragma once

#include "backend/gpu_module.h"

/* Fails if no GPU can run the program with these options. */
bool gpu_check_options(const program *prog, const backend_options *options, error *err);
/* Sets the context, the rows, the outputs and the least pages. `usual_rows` suits the device. */
backend gpu_limits(const program *prog, const backend_options *options, int usual_rows);
/* Once the sizes of a page and a state are known: sets the least states, and the cache's part of `needs`. */
void gpu_count_cache(backend *base, const backend_options *options, gpu_needs *needs);
/* Adds the states that the plan allows. */
void gpu_add_states(backend *base, const backend_options *options, const gpu_plan *plan);
/* Up to a third of the spare memory goes to states, and then half to the cache. The other half is left for
 * other models and programs. Returns what is left. */
size_t gpu_grow_cache(backend *base, const backend_options *options, size_t spare);
