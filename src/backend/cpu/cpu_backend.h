/* The CPU backend. It always keeps the same-bits rule, and every instruction set gives the same bits too,
 * unless the profile says +bf16. */
#pragma once

#include "backend/offload/host_weights.h"

/* `options->context` is set. The program must outlive the backend. */
backend *cpu_backend_create(const program *prog, const backend_options *options, error *err);
/* Packs the matrices of the program's offloaded ops, and times the CPU on them. */
host_weights *cpu_host_weights_create(const program *prog, const bool *offloaded,
                                      const backend_options *options, error *err);
