/* Pipeline parallelism over MPI. Calls go from rank 0 through every rank in turn, so each stage sees them in
 * the order in which they were made, and the last one sends results straight back. */
#pragma once

#include "cluster/rpc.h"
#include "cluster/world.h"

/* For rank 0: all the stages as one backend, with a batch in flight for each. It owns `first`, even on
 * failure. `stages` describes each rank's backend, and must outlive it. */
backend *pipeline_create(world *ranks, backend *first, const backend *stages, row_sizes sizes, error *err);
/* For the other ranks: carries out calls until that backend is destroyed. */
bool pipeline_follow(world *ranks, backend *own, row_sizes sizes, error *err);
