/* Describes a batch to the kernels. Positions and pages are data rather than arguments, so that one recorded
 * graph serves every batch of a shape. */
#include <string.h>

#include "backend/cuda/module/state.h"

enum {
    LEAST_TILED_ROWS = 17, /* a shorter segment would leave most processors idle if it went by tiles */
    MOST_PAGE_ENTRIES = 1 << 22,
};

static void *take(uint8_t **memory, int count, size_t size) {
    *memory += (size_t)count * size;
    return *memory - (size_t)count * size;
}

batch_tables tables_at(uint8_t *memory, const batch_shape *shape) {
    batch_tables tables;
    tables.draws = take(&memory, shape->outputs, sizeof(draw_rule));
    tables.rows = take(&memory, shape->rows, sizeof(batch_row));
    tables.outputs = take(&memory, shape->outputs, sizeof(int32_t));
    tables.lone_rows = take(&memory, shape->lone_rows, sizeof(int32_t));
    tables.tiles = take(&memory, shape->tiles, sizeof(query_tile));
    tables.pages = take(&memory, 0, sizeof(int32_t));
    return tables;
}

static int tiles_for(const attention_op *heads, int rows) {
    return heads ? CEIL_DIV(rows * (heads->heads / heads->kv_heads), attention_tile_size(heads->head_size))
                 : 0;
}

size_t tables_capacity(const cuda_backend *self) {
    size_t rows = (size_t)self->base.max_rows, tiles = (size_t)tiles_for(self->heads, 1);
    size_t entries = MIN(rows * CEIL_DIV(self->base.context, PAGE_TOKENS), MOST_PAGE_ENTRIES);
    return rows * (sizeof(draw_rule) + sizeof(batch_row) + 2 * sizeof(int32_t) + tiles * sizeof(query_tile)) +
           entries * sizeof(int32_t);
}

/* 0 if its rows attend one at a time. */
static int tiles_of(const cuda_backend *self, const segment *part) {
    return self->exact || part->rows < LEAST_TILED_ROWS ? 0 : tiles_for(self->heads, part->rows);
}

static int pages_of(const segment *part) {
    return CEIL_DIV(part->position + part->rows, PAGE_TOKENS);
}

static void fill_segments(const cuda_backend *self, const batch *work, batch_tables *to) {
    int row = 0, entry = 0, lone = 0, tile = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        int tiles = tiles_of(self, part);
        /* Later tiles see more keys, so they start first. */
        for (int i = tiles - 1; i >= 0; i--)
            to->tiles[tile++] =
                (query_tile){row, part->rows, i * attention_tile_size(self->heads->head_size)};
        for (int i = 0; i < part->rows; i++, row++) {
            to->rows[row] =
                (batch_row){self->prog->has_embedding ? work->tokens[row] : 0, part->position + i, entry};
            if (!tiles)
                to->lone_rows[lone++] = row;
        }
        memcpy(to->pages + entry, part->pages, (size_t)pages_of(part) * sizeof *to->pages);
        entry += pages_of(part);
    }
}

bool tables_send(cuda_backend *self, const batch *work, batch_shape *shape, error *err) {
    *shape = (batch_shape){
        .rows = work->rows,
        .outputs = self->prog->has_head ? work->output_count : 0,
        .independent = work->segment_count == work->rows,
        .draws = work->draws != NULL,
        .wants_hidden = work->wants_hidden,
    };
    size_t entries = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        shape->tiles += tiles_of(self, part);
        shape->lone_rows += tiles_of(self, part) ? 0 : part->rows;
        entries += (size_t)pages_of(part);
    }
    batch_tables host = tables_at(self->host_tables, shape);
    size_t size = (size_t)((uint8_t *)host.pages - self->host_tables) + entries * sizeof *host.pages;
    if (size > self->table_capacity)
        return fail_as(err, ERROR_USAGE, "a batch names %zu cache pages; run fewer sequences at once",
                       entries);
    fill_segments(self, work, &host);
    for (int i = 0; i < shape->outputs; i++) {
        const draw *how = work->draws ? &work->draws[i] : &(draw){0};
        host.draws[i] = (draw_rule){how->temperature, how->top_p, how->min_p, how->top_k, how->key};
        host.outputs[i] = work->outputs[i];
    }
    device_copy(self, self->tables, self->host_tables, size);
    return true;
}
