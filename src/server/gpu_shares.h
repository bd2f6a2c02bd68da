/* Dividing a GPU among the models that a server lists. */
#pragma once

#include <stdint.h>

/* `needs` is the least that each model can do with of `room`: all of it if it offloads. Models whose shares
 * add up to no more than `room` can be loaded together. If all cannot, small ones such as an embedding model
 * keep a place beside any other that can do without it. */
void gpu_shares_divide(const uint64_t *needs, int count, uint64_t room, uint64_t *shares);
