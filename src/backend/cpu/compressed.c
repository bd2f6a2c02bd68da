/* Compressed attention's keys: the window's, and the compressors' entries. See compressed_spec and
 * compressed_layout. The batch's own rows enter the rings only after attention, so it may be of any length.
 */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/cpu/scalar.h"

static const attention_op *spec_of(const pass *p) {
    return &p->op->attention;
}

/* The row's key, which the compressors' inputs follow. */
static const float *key_of(const pass *p, size_t row) {
    const attention_op *spec = spec_of(p);
    return p->self->slots[p->op->in] + row * p->op->in_width + spec->heads * spec->head_size +
           spec->indexer.heads * spec->indexer.head_size;
}

static uint8_t *batch_page(const pass *p, size_t row) {
    return p->self->window_keys + row / PAGE_TOKENS * p->step->cache.layout.array_bytes;
}

static uint8_t *ring_page(const pass *p, size_t row, int position) {
    return (uint8_t *)pass_state(p, p->self->row_segments[row]) +
           position / PAGE_TOKENS % p->step->compressed.ring_pages * p->step->cache.layout.array_bytes;
}

static float *ring_inputs(const pass *p, size_t row, int position) {
    const compressed_layout *parts = &p->step->compressed;
    return (float *)((uint8_t *)pass_state(p, p->self->row_segments[row]) + parts->inputs_offset) +
           (size_t)(position % parts->input_rows) * parts->input_width;
}

uint8_t *pass_entries(const pass *p, size_t row, int position) {
    return p->self->pages + p->step->page_offset +
           p->self->row_segments[row]->pages[position / PAGE_TOKENS] * p->self->page_stride;
}

/* The compressors' inputs at a position of the row's sequence, up to its own. */
static const float *inputs_at(const pass *p, size_t row, int position) {
    if (position < p->self->row_segments[row]->position)
        return ring_inputs(p, row, position);
    return key_of(p, row - (size_t)(p->self->positions[row] - position)) + spec_of(p)->head_size;
}

static void rotate_end(const pass *p, const float *rope_table, float *head, int size) {
    const rope_spec *rope = spec_of(p)->rope;
    rope_rotate(rope_table, rope->pairs, rope->halves, head + size - 2 * rope->pairs);
}

/* The entry of the run that ends at this row. The compressor's input starts at `column` of the inputs, and
 * `entry` is zeroed. */
static void compress(const pass *p, size_t row, const compressor *how, int column, int size, float *entry) {
    const compressed_spec *spec = &spec_of(p)->compressed;
    const int end = p->self->positions[row] + 1, own = end - spec->ratio,
              width = compressor_width(spec, size) / 2;
    float tops[COMPRESSED_MAX_HEAD_SIZE], totals[COMPRESSED_MAX_HEAD_SIZE] = {0};
    for (int i = 0; i < size; i++)
        tops[i] = -INFINITY;
    /* The first round finds each softmax's largest score. */
    for (int round = 0; round < 2; round++) {
        for (int position = compressor_start(spec, own); position < end; position++) {
            const int half = position >= own ? width - size : 0;
            const float *values = inputs_at(p, row, position) + column + half, *scores = values + width;
            const float *bias = how->bias + position % spec->ratio * width + half;
            for (int i = 0; round == 0 && i < size; i++)
                tops[i] = MAX(tops[i], scores[i] + bias[i]);
            for (int i = 0; round == 1 && i < size; i++) {
                float weight = expf(scores[i] + bias[i] - tops[i]);
                totals[i] += weight;
                entry[i] += weight * values[i];
            }
        }
    }
    for (int i = 0; i < size; i++)
        entry[i] /= totals[i];
    p->self->cpu.tier->normalize(entry, entry, size, &how->entry_norm);
    float rope_table[COMPRESSED_MAX_HEAD_SIZE];
    rope_fill(spec_of(p)->rope, own, p->self->lengths[row], NULL, rope_table);
    rotate_end(p, rope_table, entry, size);
}

static head_layout entry_layout(const pass *p, int size) {
    return head_layout_with(p->self->cache_type, size, p->step->compressed.entries);
}

static void store_entries(const pass *p, size_t row) {
    const attention_op *spec = spec_of(p);
    const compressed_spec *c = &spec->compressed;
    const int position = p->self->positions[row], index = position % PAGE_TOKENS / c->ratio;
    uint8_t *page = pass_entries(p, row, position);
    if ((position + 1) % c->ratio) {
        if ((position + 1) % PAGE_TOKENS == 0)
            memset(page, 0, p->step->compressed.page_bytes);
        return;
    }
    float entry[COMPRESSED_MAX_HEAD_SIZE] = {0};
    head_layout layout = entry_layout(p, spec->head_size);
    compress(p, row, &c->keys, 0, spec->head_size, entry);
    cache_store_latent(&layout, p->self->cpu.tier, page, index, entry);
    if (!spec->indexer.heads)
        return;
    memset(entry, 0, sizeof entry);
    layout = entry_layout(p, spec->indexer.head_size);
    compress(p, row, &c->indexer_keys, compressor_width(c, spec->head_size), layout.head_size, entry);
    cache_store(&layout, p->self->cpu.tier, page + p->step->compressed.indexer_offset, index, entry, NULL);
}

static void store_row(const pass *p, size_t row) {
    const attention_op *spec = spec_of(p);
    float key[COMPRESSED_MAX_HEAD_SIZE] = {0};
    p->self->cpu.tier->normalize(key_of(p, row), key, spec->head_size, &spec->key_norm);
    rotate_end(p, pass_rope_table(p, row), key, spec->head_size);
    cache_store_latent(&p->step->cache.layout, p->self->cpu.tier, batch_page(p, row),
                       (int)(row % PAGE_TOKENS), key);
    if (spec->compressed.ratio)
        store_entries(p, row);
}

/* A row's list has the window's keys, the oldest first, and then the entries in order. */
static int count_keys(const void *context, int row) {
    const pass *p = context;
    const attention_op *spec = spec_of(p);
    const int seen = p->self->positions[row] + 1, ratio = spec->compressed.ratio;
    const int covered = spec->indexer.top_k ? MIN(seen, spec->indexer.top_k) : seen;
    return MIN(seen, spec->window) + (ratio ? covered / ratio : 0);
}

static void gather_keys(const void *context, int row, int first, int count, uint8_t *page) {
    const pass *p = context;
    const attention_op *spec = spec_of(p);
    const head_layout *window = &p->step->cache.layout, entries = entry_layout(p, spec->head_size);
    const int position = p->self->positions[row], recent = MIN(position + 1, spec->window);
    const int32_t *selected = indexer_selects(&spec->indexer, position)
                                  ? p->self->selected + (size_t)row * spec->indexer.top_k
                                  : NULL;
    for (int i = 0; i < count; i++) {
        const int back = recent - 1 - (first + i), number = first + i - recent;
        if (back < 0) {
            int ratio = spec->compressed.ratio,
                last = ((selected ? selected[number] : number) + 1) * ratio - 1;
            cache_copy_values(&entries, page, i, pass_entries(p, row, last), last % PAGE_TOKENS / ratio, 1);
        } else if (position - back < p->self->row_segments[row]->position) {
            cache_copy_values(window, page, i, ring_page(p, row, position - back),
                              (position - back) % PAGE_TOKENS, 1);
        } else {
            cache_copy_values(window, page, i, batch_page(p, row - back), (row - back) % PAGE_TOKENS, 1);
        }
    }
}

key_lists pass_compress(const pass *p) {
    pass_each_row(p, store_row);
    return (key_lists){count_keys, gather_keys, p};
}

static void rotate_back(const pass *p, size_t row) {
    const attention_op *spec = spec_of(p);
    const int pairs = spec->rope->pairs;
    float backwards[COMPRESSED_MAX_HEAD_SIZE];
    for (int i = 0; i < 2 * pairs; i++)
        backwards[i] = i < pairs ? pass_rope_table(p, row)[i] : -pass_rope_table(p, row)[i];
    for (int head = 0; head < spec->heads; head++)
        rotate_end(p, backwards, p->self->slots[p->op->out] + (row * spec->heads + head) * spec->head_size,
                   spec->head_size);
}

/* A row stays out of a ring if a later one of its segment takes the same place. */
static void finish_row(const pass *p, size_t row) {
    const compressed_layout *parts = &p->step->compressed;
    const segment *part = p->self->row_segments[row];
    const int position = p->self->positions[row], later = part->position + part->rows - 1 - position;
    rotate_back(p, row);
    if (later < parts->ring_pages * PAGE_TOKENS)
        cache_copy_values(&p->step->cache.layout, ring_page(p, row, position), position % PAGE_TOKENS,
                          batch_page(p, row), (int)(row % PAGE_TOKENS), 1);
    if (later < parts->input_rows)
        memcpy(ring_inputs(p, row, position), inputs_at(p, row, position),
               parts->input_width * sizeof(float));
}

void pass_finish_compressed(const pass *p) {
    pass_each_row(p, finish_row);
}
