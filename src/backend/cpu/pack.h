/* Repacking weights, at load, into the layout that kernels.h describes. It takes no more room than the
 * file's. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/pool.h"

/* Fills in all but `packed`, and returns the bytes that it needs: 0 if these kernels read the source. */
size_t matrix_plan(matrix *m, const tensor *source, const kernels *tier);

/* Fills the zeroed memory that each matrix was given. Sources are read with file_read_at(), so the file does
 * not stay resident beside its packed copy. */
bool matrices_pack(const matrix *matrices, size_t count, pool *workers, error *err);
