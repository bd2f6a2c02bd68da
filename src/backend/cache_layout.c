#include "backend/cache_layout.h"

#include <string.h>

#include "base/util.h"

enum {
    SCALE_BLOCK = 32, /* values that share a scale */
    SCALE_BYTES = 2,
    STATE_ALIGNMENT = 64,
};

static int pad_to_blocks(int head_size) {
    return ROUND_UP(head_size, SCALE_BLOCK);
}

cache_format cache_format_on_host(cache_type type) {
    return (cache_format){.type = type, .padded_head_size = pad_to_blocks, .transposed_keys = true};
}

/* One position's key or value. */
static size_t vector_bytes(const cache_format *format, int head_size) {
    return type_row_bytes(cache_tensor_type(format->type), (size_t)format->padded_head_size(head_size));
}

size_t cache_head_bytes(const cache_format *format, int head_size) {
    return (size_t)2 * PAGE_TOKENS * vector_bytes(format, head_size);
}

size_t cache_array_bytes(cache_type type, int size, int entries) {
    return ROUND_UP((size_t)entries * type_row_bytes(cache_tensor_type(type), (size_t)pad_to_blocks(size)),
                    STATE_ALIGNMENT);
}

typedef struct delta_sizes {
    size_t matrix_bytes; /* of all value heads */
    size_t conv_row_bytes, conv_rows;
} delta_sizes;

static delta_sizes delta_sizes_of(const delta_op *spec, const cache_format *format) {
    int columns = format->delta_size ? format->delta_size : format->padded_head_size(spec->head_size);
    size_t row_bytes = sizeof(float) * (size_t)columns;
    size_t rows = (size_t)(format->delta_size ? format->delta_size : spec->head_size);
    return (delta_sizes){
        .matrix_bytes = (size_t)spec->value_heads * rows * row_bytes,
        .conv_row_bytes = (2 * (size_t)spec->key_heads + (size_t)spec->value_heads) * row_bytes,
        .conv_rows = (size_t)(format->conv_ring_rows ? format->conv_ring_rows : spec->taps - 1)};
}

/* A ring has room for the window, to rewind, and to write a whole page. */
static int window_pages(int window) {
    return (window - 1) / PAGE_TOKENS + 2 + RING_REWIND / PAGE_TOKENS;
}

compressed_layout compressed_layout_of(const attention_op *spec, cache_type type) {
    const compressed_spec *c = &spec->compressed;
    compressed_layout out = {.ring_pages = window_pages(spec->window)};
    out.inputs_offset = out.state_bytes =
        (size_t)out.ring_pages * cache_array_bytes(type, spec->head_size, PAGE_TOKENS);
    if (!c->ratio)
        return out;
    out.input_rows = (c->overlaps ? 2 : 1) * c->ratio + RING_REWIND;
    out.input_width = compressor_width(c, spec->head_size + spec->indexer.head_size);
    out.state_bytes +=
        ROUND_UP((size_t)out.input_rows * (size_t)out.input_width * sizeof(float), STATE_ALIGNMENT);
    out.entries = CEIL_DIV(PAGE_TOKENS, c->ratio);
    out.indexer_offset = cache_array_bytes(type, spec->head_size, out.entries);
    out.page_bytes = out.indexer_offset + cache_array_bytes(type, spec->indexer.head_size, out.entries);
    return out;
}

/* Sparse attention's own keys and values are padded as cache_array_bytes() pads, and not cut into lines. */
static cache_format format_for(const attention_op *spec, cache_format format) {
    format.padded_head_size = spec->indexer.top_k ? pad_to_blocks : format.padded_head_size;
    format.line_bytes = spec->indexer.top_k ? 0 : format.line_bytes;
    return format;
}

/* Of PAGE_TOKENS positions, without an indexer's keys. */
static size_t own_page_bytes(const attention_op *spec, const cache_format *format) {
    const cache_format heads = format_for(spec, *format);
    if (spec->latent.rank || spec->compressed.enabled)
        return cache_array_bytes(format->type, spec->head_size, PAGE_TOKENS);
    return spec->kv_heads * cache_head_bytes(&heads, spec->head_size);
}

op_memory op_memory_of(const op *o, const cache_format *format) {
    switch (o->kind) {
    case OP_ATTENTION: {
        const attention_op *spec = &o->attention;
        size_t indexer = cache_array_bytes(format->type, spec->indexer.head_size, PAGE_TOKENS);
        return (op_memory){.kv_page_bytes =
                               own_page_bytes(spec, format) + (spec->compressed.enabled ? 0 : indexer),
                           .window = spec->window,
                           .shared = spec->shared_kv != 0};
    }
    case OP_DELTA: {
        delta_sizes sizes = delta_sizes_of(&o->delta, format);
        return (op_memory){.recurrent_bytes = sizes.matrix_bytes + sizes.conv_rows * sizes.conv_row_bytes};
    }
    case OP_EMBED:
        return (op_memory){.recurrent_bytes =
                               o->embed.ngrams ? ROUND_UP(NGRAM_MAX_SIZE * sizeof(int32_t), STATE_ALIGNMENT)
                                               : 0};
    case OP_GATE: {
        size_t rows = o->gate.form == GATE_NGRAMS
                          ? (size_t)(o->gate.ngrams.taps - 1) * (size_t)o->gate.ngrams.dilation
                          : 0;
        return (op_memory){.recurrent_bytes =
                               ROUND_UP(rows * (size_t)o->out_width * sizeof(float), STATE_ALIGNMENT)};
    }
    default:
        return (op_memory){0};
    }
}

static double key_bytes(cache_type type, int size) {
    return (double)cache_array_bytes(type, size, PAGE_TOKENS) / PAGE_TOKENS;
}

double op_bytes_read(const op *o, const cache_format *format, int position) {
    if (o->kind != OP_ATTENTION)
        return 0;
    const attention_op *spec = &o->attention;
    const indexer_spec *indexer = &spec->indexer;
    const int all = position + 1, run = indexer_run(indexer), ratio = spec->compressed.ratio;
    const bool selects = indexer_selects(indexer, position);
    int keys = spec->window ? MIN(all, spec->window) : selects ? indexer->top_k + all % run : all;
    keys += ratio ? (selects ? indexer->top_k : all) / ratio : 0;
    const int scored = selects ? all / run : 0;
    return keys * (double)own_page_bytes(spec, format) / PAGE_TOKENS +
           scored * key_bytes(format->type, indexer->head_size);
}

cache_layout cache_layout_start(cache_format format, int context, bool bidirectional) {
    return (cache_layout){format, context, bidirectional, .state_rewind = RING_REWIND};
}

/* There is no ring if it would hold the whole context. */
static int ring_pages(const cache_layout *layout, int window) {
    int pages = window_pages(window);
    return window && !layout->bidirectional && pages <= (layout->context - 1) / PAGE_TOKENS ? pages : 0;
}

static bool is_compressed(const op *o) {
    return o->kind == OP_ATTENTION && o->attention.compressed.enabled;
}

static op_place add_compressed(cache_layout *layout, const attention_op *spec) {
    compressed_layout parts = compressed_layout_of(spec, layout->format.type);
    op_place place = {.page_bytes = parts.page_bytes,
                      .state_bytes = parts.state_bytes,
                      .offset = layout->state_bytes,
                      .page_offset = layout->page_bytes,
                      .ring_pages = parts.ring_pages};
    layout->page_bytes += parts.page_bytes;
    layout->state_bytes += parts.state_bytes;
    return place;
}

op_place cache_layout_add(cache_layout *layout, const op *o) {
    if (is_compressed(o))
        return add_compressed(layout, &o->attention);
    op_memory memory = op_memory_of(o, &layout->format);
    op_place place = {.ring_pages = ring_pages(layout, memory.window)};
    size_t own_kv = memory.shared ? 0 : memory.kv_page_bytes;
    place.state_bytes = memory.recurrent_bytes + (size_t)place.ring_pages * own_kv;
    if (place.state_bytes) {
        place.offset = layout->state_bytes;
        layout->state_bytes += place.state_bytes;
    } else if (own_kv) {
        /* No later batch reads an encoder's keys and values, so its layers share one place. */
        place.page_bytes = own_kv;
        place.offset = layout->bidirectional ? 0 : layout->page_bytes;
        layout->page_bytes = MAX(layout->page_bytes, place.offset + own_kv);
    }
    if (memory.recurrent_bytes)
        layout->state_rewind = 0;
    return place;
}

/* Some of an array's `count` positions. */
typedef struct kept_range {
    size_t first, end, count;
} kept_range;

/* For an array of [rows][position] items. Returns its end. */
static uint8_t *clear_array(uint8_t *at, size_t rows, size_t item_bytes, kept_range kept) {
    for (size_t row = 0; row < rows; row++, at += kept.count * item_bytes) {
        memset(at, 0, kept.first * item_bytes);
        memset(at + kept.end * item_bytes, 0, (kept.count - kept.end) * item_bytes);
    }
    return at;
}

/* For one head's arrays of keys and of values, of which it has 0 or 1 each. Returns their end. */
static uint8_t *clear_head(const cache_format *format, int head_size, size_t keys, size_t values, uint8_t *at,
                           kept_range kept) {
    bool quantized = format->type == CACHE_Q8_0 || format->type == CACHE_Q4_0;
    size_t padded = (size_t)(keys && values ? format->padded_head_size : pad_to_blocks)(head_size);
    size_t scales = quantized ? padded / SCALE_BLOCK : 0;
    size_t code_bytes = type_row_bytes(cache_tensor_type(format->type), padded) - scales * SCALE_BYTES;
    size_t item_bytes = quantized ? 1 : code_bytes / padded; /* two 4-bit codes count as one item */
    if (format->transposed_keys) {
        at = clear_array(at, keys * code_bytes / item_bytes, item_bytes, kept);
        at = clear_array(at, keys * scales, SCALE_BYTES, kept);
    }
    size_t arrays = values + (format->transposed_keys ? 0 : keys);
    size_t line =
        format->line_bytes && keys && values ? MIN(code_bytes, (size_t)format->line_bytes) : code_bytes;
    at = clear_array(at, arrays * code_bytes / line, line, kept);
    return clear_array(at, arrays, scales * SCALE_BYTES, kept);
}

static void clear_indexer(const cache_format *format, const indexer_spec *spec, uint8_t *at,
                          kept_range kept) {
    size_t run = format->transposed_keys ? (size_t)indexer_run(spec) : 1;
    kept_range pooled = {0, kept.end / run, PAGE_TOKENS / run};
    at = clear_head(format, spec->head_size, 1, 0, at, pooled);
    clear_head(format, spec->head_size, 0, 1, at,
               (kept_range){0, kept.end - pooled.end, PAGE_TOKENS - pooled.count});
}

/* For one op's part of one page, or a page of its ring. */
static void clear_heads(const cache_format *format, const attention_op *spec, uint8_t *at, kept_range kept) {
    if (kept.end - kept.first == PAGE_TOKENS)
        return;
    const cache_format heads = format_for(spec, *format);
    bool has_keys = !spec->latent.rank && !spec->compressed.enabled;
    const size_t run = has_keys && format->transposed_keys ? (size_t)spec->indexer.pool : 0;
    for (int head = 0; head < spec->kv_heads; head++) {
        for (size_t first = 0; run && first < PAGE_TOKENS; first += run)
            at = clear_head(&heads, spec->head_size, 1, 0, at,
                            (kept_range){0, MIN(MAX(kept.end, first) - first, run), run});
        at = clear_head(&heads, spec->head_size, has_keys && !run, 1, at, kept);
    }
    if (spec->indexer.heads && !spec->compressed.enabled)
        clear_indexer(format, &spec->indexer, at, kept);
}

static void clear_entries(const cache_format *format, const attention_op *spec, uint8_t *at, size_t filled) {
    compressed_layout parts = compressed_layout_of(spec, format->type);
    kept_range kept = {0, filled * (size_t)parts.entries / PAGE_TOKENS, (size_t)parts.entries};
    uint8_t *indexer = at + parts.indexer_offset, *end = at + parts.page_bytes;
    /* Each array is padded to a cache line, which nothing writes. */
    at = clear_head(format, spec->head_size, 0, 1, at, kept);
    memset(at, 0, (size_t)(indexer - at));
    at = spec->indexer.heads ? clear_head(format, spec->indexer.head_size, 1, 0, indexer, kept) : indexer;
    memset(at, 0, (size_t)(end - at));
}

void cache_clear_page(const cache_layout *layout, const program *prog, void *page, int filled) {
    cache_layout walk = cache_layout_start(layout->format, layout->context, layout->bidirectional);
    kept_range kept = {0, (size_t)MIN(MAX(filled, 0), PAGE_TOKENS), PAGE_TOKENS};
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        op_place place = cache_layout_add(&walk, o);
        if (place.page_bytes && is_compressed(o))
            clear_entries(&layout->format, &o->attention, (uint8_t *)page + place.page_offset, kept.end);
        else if (place.page_bytes)
            clear_heads(&layout->format, &o->attention, (uint8_t *)page + place.offset, kept);
    }
}

/* Keeps the positions that a query at `position` sees. */
static void clear_ring(const cache_format *format, const op *o, int pages, uint8_t *ring, int position) {
    int64_t first = MAX((int64_t)position - o->attention.window + 1, 0), first_page = first / PAGE_TOKENS;
    size_t page_bytes = op_memory_of(o, format).kv_page_bytes;
    for (int64_t page = first_page; page < first_page + pages; page++) {
        int64_t start = page * PAGE_TOKENS, from = MAX(first - start, 0);
        kept_range kept = {(size_t)from, (size_t)MIN(MAX(position - start, from), PAGE_TOKENS), PAGE_TOKENS};
        clear_heads(format, &o->attention, ring + (size_t)(page % pages) * page_bytes, kept);
    }
}

/* Keeps the inputs that later entries are made from. */
static void clear_inputs(const cache_format *format, const attention_op *spec, uint8_t *state, int position) {
    compressed_layout parts = compressed_layout_of(spec, format->type);
    size_t row_bytes = (size_t)parts.input_width * sizeof(float);
    int64_t end = (int64_t)compressor_start(&spec->compressed, position) + parts.input_rows;
    for (int64_t unused = position; unused < end; unused++)
        memset(state + parts.inputs_offset + (size_t)(unused % parts.input_rows) * row_bytes, 0, row_bytes);
}

/* Keeps the inputs that the convolution at `position` reads. */
static void clear_conv_ring(const cache_format *format, const delta_op *spec, uint8_t *state, int position) {
    delta_sizes sizes = delta_sizes_of(spec, format);
    int rows = format->conv_ring_rows;
    for (int back = MIN(spec->taps - 1, MAX(position, 0)) + 1; back <= rows; back++) {
        size_t row = (size_t)(MAX(position, 0) % rows + rows - back) % (size_t)rows;
        memset(state + sizes.matrix_bytes + row * sizes.conv_row_bytes, 0, sizes.conv_row_bytes);
    }
}

void cache_clear_state(const cache_layout *layout, const program *prog, void *state, int position) {
    cache_layout walk = cache_layout_start(layout->format, layout->context, layout->bidirectional);
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        op_place place = cache_layout_add(&walk, o);
        if (is_compressed(o) && o->attention.compressed.ratio)
            clear_inputs(&layout->format, &o->attention, (uint8_t *)state + place.offset, MAX(position, 0));
        if (place.state_bytes && o->kind == OP_ATTENTION)
            clear_ring(&layout->format, o, place.ring_pages, (uint8_t *)state + place.offset, position);
        else if (place.state_bytes && o->kind == OP_DELTA)
            clear_conv_ring(&layout->format, &o->delta, (uint8_t *)state + place.offset, position);
    }
}
