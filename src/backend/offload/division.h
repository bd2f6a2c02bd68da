/* How the work of an offloaded op is divided between the CPU and the bus. */
#pragma once

#include "backend/offload/host_weights.h"

typedef enum offload_mode {
    OFFLOAD_ON_CPU, /* the CPU runs whatever the GPU does not hold, while the GPU runs the rest */
    OFFLOAD_ROUTED, /* once the routing is known, each missing expert goes to the CPU or over the bus */
    OFFLOAD_AHEAD,  /* everything that is missing crosses the bus while earlier ops run */
} offload_mode;

/* The mode that should take the least time. `cpu_rows` is the most that the CPU may be given. */
offload_mode offload_choose_mode(const op *o, int rows, int cpu_rows, const offload_rates *rates);

/* For OFFLOAD_ROUTED: lists the used experts without a slot that should cross the bus, in ascending order,
 * and returns how many. They are those with the most rows, up to where the bus and the CPU take equally long.
 * With no `rates`, the CPU gets none. */
int offload_divide_experts(const host_route *routes, int route_count, const int32_t *slots, int experts,
                           const offload_rates *rates, int32_t *streamed);
