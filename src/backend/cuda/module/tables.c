/* Sends a batch's tables and input embeddings to the device. */
#include "backend/cuda/module/state.h"

enum {
    LEAST_TILED_ROWS = 17, /* a shorter segment would leave most processors idle if it went by tiles */
};

bool tables_send(cuda_backend *self, const batch *work, batch_shape *shape, error *err) {
    table_rules rules = {self->prog, self->attends_in_tiles ? TILE_ROWS : 0, LEAST_TILED_ROWS,
                         self->has_rings, self->table_capacity};
    size_t size = tables_fill(&rules, work, self->host_tables, shape, err);
    if (!size)
        return false;
    device_copy(self, self->tables, self->host_tables, size);
    const float *from;
    float *to = self->input_embeds;
    for (int row = 0; (size = next_input_embeds(self->prog, work, &row, &from)); to += size)
        device_copy(self, to, from, size * sizeof *to);
    return send_ngrams(self, work, shape, err);
}
