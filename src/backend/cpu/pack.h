/* Repacking weights, at load, into the layout that kernels.h describes. It takes no more room than the
 * file's. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/offload/band_code.h"
#include "base/pool.h"

/* Fills in all but `packed`. */
void matrix_plan(matrix *m, const tensor *source, const kernels *tier);

/* Shares out at most `budget` bytes of `memory`, and returns how many; with NULL it only counts. Experts come
 * last, since a step reads few of them. The rest stay in the source. */
size_t matrices_place(matrix *matrices, size_t count, uint64_t budget, uint8_t *memory);

/* Fills the zeroed memory that each matrix was given. Sources are read with file_read_at(), so the file does
 * not stay resident beside its packed copy. */
bool matrices_pack(const matrix *matrices, size_t count, const kernels *tier, pool *workers, error *err);

enum {
    PIECE_ROW_BYTES = 1024, /* a SUPER_BLOCK of f32 */
};

typedef struct piece_room {
    _Alignas(64) uint8_t packed[PANEL * PIECE_ROW_BYTES], padded[PANEL * PIECE_ROW_BYTES];
} piece_room;

/* For weights that stay in the file's mapping: packs as much of a panel, from `column` on, as `room` holds.
 */
matrix matrix_pack_piece(const matrix *m, int panel, size_t column, const kernels *tier, piece_room *room);

/* How to undo the packing of a type; free() it. NULL if there is no memory, or if packing does more than to
 * move and flip bits. */
band_code *band_code_create(tensor_type type, const kernels *tier);
