/* What the host computes for a batch. A token needs one row of the embedding table, so that stays in the
 * file. Vulkan promises a sine only between -pi and pi, so RoPE's angles are the host's too. */
#include "backend/rope.h"
#include "backend/vulkan/module/state.h"
#include "quant/quant.h"

enum {
    PIECE_VALUES = 256, /* whole blocks of every type */
};

static void add_table_row(const tensor *table, int row, float *out) {
    const uint8_t *from = (const uint8_t *)table->data + row * type_row_bytes(table->type, table->dims[0]);
    float piece[PIECE_VALUES];
    for (size_t first = 0; first < table->dims[0]; first += PIECE_VALUES) {
        size_t count = MIN(PIECE_VALUES, table->dims[0] - first);
        quant_decode(table->type, from + type_row_bytes(table->type, first), piece, count);
        for (size_t i = 0; i < count; i++)
            out[first + i] += piece[i];
    }
}

static void embed_row(const op *o, const batch_row *row, const float *given, float *out) {
    const embed_op *spec = &o->embed;
    const tensor *table = spec->tokens;
    size_t width = table->dims[0];
    if (given && o->out == SLOT_RESIDUAL) {
        memcpy(out, given, width * sizeof *out);
    } else {
        quant_decode(table->type,
                     (const uint8_t *)table->data + row->token * type_row_bytes(table->type, width), out,
                     width);
        for (size_t i = 0; spec->scale != 0 && i < width; i++)
            out[i] *= spec->scale;
    }
    if (spec->positions)
        add_table_row(spec->positions, row->position, out);
    if (spec->types)
        add_table_row(spec->types, row->type, out);
}

static void fill_step_inputs(const pass *p, const step *s) {
    const op *o = s->source;
    const program *prog = p->self->prog;
    size_t width = (size_t)o->out_width;
    for (int row = 0; row < p->work->rows; row++) {
        const float *given =
            prog->input_embed_count && p->work->input_embeds ? p->work->input_embeds[row] : NULL;
        float *out = (float *)s->inputs.at + row * width;
        if (o->kind == OP_EMBED)
            embed_row(o, &p->tables.rows[row], given, out);
        else if (given)
            memcpy(out, given + (size_t)o->inject.index * prog->width, width * sizeof *out);
        else
            memset(out, 0, width * sizeof *out);
    }
}

static size_t residual_bytes(const pass *p) {
    const program *prog = p->self->prog;
    const op *first = &prog->ops[p->work->first_op];
    int width = p->work->op_count && first->in == SLOT_RESIDUAL ? first->in_width : prog->width;
    return prog->has_embedding ? 0 : (size_t)p->work->rows * width * sizeof(float);
}

/* The shaders reach pages and states by address. */
static void fill_addresses(pass *p) {
    vulkan_backend *self = p->self;
    device_row *rows = self->rows.host.at;
    int entries = 0, most_pages = 0;
    for (int i = 0; i < p->work->rows; i++) {
        const batch_row *row = &p->tables.rows[i];
        rows[i] = (device_row){item_address(&self->states, row->state),
                               row->position,
                               row->start,
                               row->end,
                               row->table,
                               .spill = row->spill,
                               .range_start = row->range_start,
                               .range_end = row->range_end,
                               .range_needs_window = row->range_needs_window};
        most_pages = MAX(most_pages, CEIL_DIV(row->end, PAGE_TOKENS));
        entries = row->table + CEIL_DIV(row->end, PAGE_TOKENS);
    }
    for (int i = 0; i < entries; i++)
        ((address *)self->page_addresses.host.at)[i] = item_address(&self->pages, p->tables.pages[i]);
    int rounded = 256;
    while (rounded < entries)
        rounded *= 2;
    p->plan.page_entries = MIN(rounded, (int)(self->rules.capacity / sizeof(int32_t)));
    p->plan.splits = attention_splits(self, p->plan.shape.lone_rows, most_pages);
}

bool prepare_inputs(pass *p, error *err) {
    vulkan_backend *self = p->self;
    const batch *work = p->work;
    if (!tables_fill(&self->rules, work, self->tables.host.at, &p->plan.shape, err))
        return false;
    p->tables = tables_at(self->tables.host.at, &p->plan.shape);
    p->plan.samples = work->sampling_params != NULL;
    p->plan.wants_hidden = work->wants_hidden;
    fill_addresses(p);
    for (const staged_rope *r = self->ropes; r < self->ropes + self->rope_count; r++) {
        for (int i = 0; i < work->rows; i++) {
            const batch_row *row = &p->tables.rows[i];
            rope_fill(r->source, row->position, row->length, row->mrope_positions,
                      (float *)r->table.host.at + (size_t)i * 2 * r->source->pairs);
        }
    }
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++)
        if (s->inputs.at)
            fill_step_inputs(p, s);
    if (residual_bytes(p))
        memcpy(self->host_rows.at, work->residual, residual_bytes(p));
    return true;
}

static void send_beside(const pass *p, staged buffers, size_t bytes) {
    queue_beside(p->queue);
    queue_copy(p->queue, buffers.device, buffers.host.on_device, bytes);
}

void send_inputs(const pass *p) {
    const vulkan_backend *self = p->self;
    size_t rows = (size_t)p->work->rows;
    queue_copy(p->queue, self->rows.device, self->rows.host.on_device, rows * sizeof(device_row));
    send_beside(p, self->tables, table_address(p, p->tables.pages) - self->tables.device);
    send_beside(p, self->page_addresses, (size_t)p->plan.page_entries * sizeof(address));
    for (const staged_rope *r = self->ropes; r < self->ropes + self->rope_count; r++)
        send_beside(p, r->table, rows * 2 * r->source->pairs * sizeof(float));
    send_beside(p, (staged){self->host_rows, self->values[SLOT_RESIDUAL]}, residual_bytes(p));
}
