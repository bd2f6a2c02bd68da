#include "backend/gpu/tables.h"

#include <string.h>

enum {
    MOST_PAGE_ENTRIES = 1 << 22,
};

static void *take(uint8_t **memory, int count, size_t size) {
    *memory += (size_t)count * size;
    return *memory - (size_t)count * size;
}

batch_tables tables_at(uint8_t *memory, const batch_shape *shape) {
    batch_tables tables;
    tables.sampling_params = take(&memory, shape->outputs, sizeof(sample_params));
    tables.rows = take(&memory, shape->rows, sizeof(batch_row));
    tables.first_rows = take(&memory, shape->segments, sizeof(int32_t));
    tables.outputs = take(&memory, shape->outputs, sizeof(int32_t));
    tables.lone_rows = take(&memory, shape->lone_rows, sizeof(int32_t));
    tables.spill_rows = take(&memory, shape->spills, sizeof(int32_t));
    tables.tiles = take(&memory, shape->tiles, sizeof(row_tile));
    tables.adapters = take(&memory, shape->adapted ? shape->rows : 0, sizeof(int32_t));
    tables.output_adapters = take(&memory, shape->adapted ? shape->outputs : 0, sizeof(int32_t));
    tables.pages = take(&memory, 0, sizeof(int32_t));
    return tables;
}

size_t tables_capacity(const backend *limits) {
    size_t rows = (size_t)limits->max_rows;
    size_t entries = MIN(rows * CEIL_DIV(limits->context, PAGE_TOKENS), MOST_PAGE_ENTRIES);
    return rows * (sizeof(sample_params) + sizeof(batch_row) + 6 * sizeof(int32_t) + sizeof(row_tile)) +
           entries * sizeof(int32_t);
}

/* 0 if its rows attend one at a time. */
static int tiles_of(const table_rules *rules, const segment *part) {
    return rules->tile_rows && part->rows >= rules->least_tiled_rows ? CEIL_DIV(part->rows, rules->tile_rows)
                                                                     : 0;
}

static int pages_of(const segment *part) {
    return CEIL_DIV(part->position + part->rows, PAGE_TOKENS);
}

static int spills_of(const table_rules *rules, const segment *part) {
    return rules->has_rings ? MAX(pages_of(part) - first_spilled_page(part->position), 0) : 0;
}

static void fill_segments(const table_rules *rules, const batch *work, batch_tables *to) {
    int row = 0, entry = 0, lone = 0, tile = 0, spill = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        int tiles = tiles_of(rules, part), size = rules->tile_rows;
        /* Later tiles see more keys, so they start first. */
        for (int i = tiles - 1; i >= 0; i--)
            to->tiles[tile++] = (row_tile){row + i * size, MIN(part->rows - i * size, size)};
        to->first_rows[part - work->segments] = row;
        bidirectional_range range =
            work->ranges ? work->ranges[part - work->segments] : (bidirectional_range){0};
        batch_row each = {.start = part->position,
                          .end = part->position + part->rows,
                          .length = segment_length(part),
                          .table = entry,
                          .state = part->state,
                          .spill = spill,
                          .range_start = range.start,
                          .range_end = range.end,
                          .range_needs_window = range.windows_only};
        for (int i = 0; i < spills_of(rules, part); i++)
            to->spill_rows[spill++] = row;
        for (each.position = each.start; each.position < each.end; each.position++, row++) {
            to->rows[row] = each;
            if (!tiles)
                to->lone_rows[lone++] = row;
        }
        memcpy(to->pages + entry, part->pages, (size_t)pages_of(part) * sizeof *to->pages);
        entry += pages_of(part);
    }
}

static void fill_inputs(const program *prog, const batch *work, batch_row *rows) {
    for (int i = 0, input_embeds = 0; i < work->rows; i++) {
        rows[i].token = prog->has_embedding || prog->reads_tokens ? work->tokens[i] : 0;
        rows[i].type = work->types ? work->types[i] : 0;
        rows[i].input_embeds = work->input_embeds && work->input_embeds[i] ? input_embeds++ : -1;
        for (int axis = 0; axis < ROPE_AXES; axis++)
            rows[i].mrope_positions[axis] =
                work->mrope_positions ? work->mrope_positions[i * ROPE_AXES + axis] : rows[i].position;
    }
}

static void fill_adapters(const program *prog, const batch *work, int32_t *to) {
    for (int i = 0; work->adapters && i < work->segment_count; i++)
        for (int row = 0; row < work->segments[i].rows; row++)
            *to++ = work->adapters[i] ? (int32_t)(work->adapters[i] - prog->adapters) : -1;
}

size_t tables_fill(const table_rules *rules, const batch *work, uint8_t *memory, batch_shape *shape,
                   error *err) {
    *shape = (batch_shape){
        .rows = work->rows,
        .segments = work->segment_count,
        .adapted = work->adapters != NULL,
        .outputs = rules->prog->has_head ? work->output_count : 0,
    };
    size_t entries = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        shape->tiles += tiles_of(rules, part);
        shape->lone_rows += tiles_of(rules, part) ? 0 : part->rows;
        shape->spills += spills_of(rules, part);
        entries += (size_t)pages_of(part);
    }
    batch_tables host = tables_at(memory, shape);
    size_t size = (size_t)((uint8_t *)host.pages - memory) + entries * sizeof *host.pages;
    if (size > rules->capacity) {
        fail_as(err, ERROR_USAGE, "a batch names %zu cache pages; run fewer sequences at once", entries);
        return 0;
    }
    fill_segments(rules, work, &host);
    fill_inputs(rules->prog, work, host.rows);
    fill_adapters(rules->prog, work, host.adapters);
    for (int i = 0; i < shape->outputs; i++) {
        host.sampling_params[i] = work->sampling_params ? work->sampling_params[i] : (sample_params){0};
        host.outputs[i] = work->outputs[i];
        if (shape->adapted)
            host.output_adapters[i] = host.adapters[work->outputs[i]];
    }
    return size;
}

size_t next_input_embeds(const program *prog, const batch *work, int *row, const float **values) {
    size_t each = (size_t)prog->input_embed_count * prog->width, size = 0;
    if (!each || !work->input_embeds)
        return 0;
    while (*row < work->rows && !work->input_embeds[*row])
        ++*row;
    *values = *row < work->rows ? work->input_embeds[*row] : NULL;
    for (; *row < work->rows && work->input_embeds[*row] == *values + size; ++*row)
        size += each;
    return size;
}

bool shape_repeats(const program *prog, const batch *work, const batch_shape *shape) {
    return !shape->tiles && !work->tap && !work->op_count && !prog->bidirectional &&
           (!prog->has_head || shape->outputs == shape->rows);
}
