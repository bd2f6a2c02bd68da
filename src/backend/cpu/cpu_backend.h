/* The CPU backend. It always keeps the same-bits rule, and every instruction set gives the same bits too,
 * unless the profile says +bf16. */
#pragma once

#include "backend/backend.h"

/* `options->context` is set. The program must outlive the backend. */
backend *cpu_backend_create(const program *prog, const backend_options *options, error *err);
