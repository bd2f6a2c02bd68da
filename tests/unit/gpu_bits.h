/* Checks of a GPU's bits under --exact, for a program with a head. Each counts its faults in `mismatches`. */
#pragma once

#include "gpu_pair.h"

/* A sequence gives the same logits in one batch, and in pieces beside others and with its cache moved. */
void check_same_bits(cache_type cache, program_builder *build, const void *how);
/* Its saved pages and states do not depend on what they held before. */
void check_saved_bytes(cache_type cache, program_builder *build, const void *how);
