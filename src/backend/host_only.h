/* The parts of the op interface that only the CPU implements. */
#pragma once

#include "backend/program.h"

/* Names the first such part that the program uses, or returns NULL. */
const char *program_host_only_feature(const program *prog);
