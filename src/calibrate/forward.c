#include "calibrate/forward.h"

#include "backend/table_rows.h"
#include "quant/quant.h"

static void read_row(forward_pass *p, const tensor *table, size_t row, float *out) {
    error why;
    if (table->data)
        quant_decode(table->type,
                     (const uint8_t *)table->data + row * type_row_bytes(table->type, table->dims[0]), out,
                     table->dims[0]);
    else
        compute_note(p->tape.mem.on, p->read_row(p->context, table, row, out, &why), &why);
}

static variable embed_ngrams(forward_pass *p, const embed_op *spec) {
    tape *t = &p->tape;
    size_t size = spec->tokens->dims[0], heads = (size_t)ngram_heads(spec->ngrams);
    float *values = HOST_NEW(&t->mem, float, (p->rows * heads * size));
    for (size_t first = 0; values && first < p->rows; first += t->length) {
        int32_t earlier[NGRAM_MAX_SIZE] = {0}, picked[NGRAM_MAX_HEADS];
        for (size_t row = first; !t->mem.on->failed && row < first + t->length; row++) {
            error why;
            ngram_hash_token(spec->ngrams, p->tokens[row], earlier, picked);
            for (size_t head = 0; head < heads; head++)
                compute_note(t->mem.on,
                             spec->reader.read(spec->reader.table, (size_t)picked[head],
                                               values + (row * heads + head) * size, &why),
                             &why);
        }
    }
    return tape_times(t, spec->scale != 0 ? spec->scale : 1,
                      constant(matrix_upload(&t->mem, values, p->rows, heads * size)), NO_VARIABLE);
}

/* A table's rows for the tokens, or with `by_position`, for their positions. */
static variable look_up(forward_pass *p, const tensor *table, bool by_position) {
    tape *t = &p->tape;
    size_t size = table->dims[0];
    float *values = HOST_NEW(&t->mem, float, (p->rows * size));
    for (size_t row = 0; !t->mem.on->failed && row < p->rows; row++)
        read_row(p, table, by_position ? row % t->length : (size_t)p->tokens[row], values + row * size);
    variable out = tape_new(t, p->rows, size);
    compute_copy(t->mem.on, out.value.values, values, matrix_bytes(out.value));
    weight_use use = {tape_find_weight(t, table), 0, out.value, out, true};
    if (use.weight >= 0)
        compute_note(t->mem.on, array_push(&t->uses, use), NULL);
    return out;
}

static variable embed(forward_pass *p, const op *o) {
    const embed_op *spec = &o->embed;
    if (spec->ngrams)
        return embed_ngrams(p, spec);
    variable rows = look_up(p, spec->tokens, false), out = tape_new(&p->tape, p->rows, (size_t)o->out_width);
    for (size_t size = rows.value.columns, at = 0; at < out.value.columns; at += size)
        tape_set(&p->tape, slice(out, at, size), spec->scale != 0 ? spec->scale : 1, rows, NO_VARIABLE);
    if (spec->positions)
        tape_add(&p->tape, out, 1, look_up(p, spec->positions, true), NO_VARIABLE);
    return out;
}

static variable multiply_groups(forward_pass *p, const op *o) {
    const tensor *weight = o->matmul.parts[0].weight;
    variable out = tape_new(&p->tape, p->rows, (size_t)o->out_width);
    for (size_t i = 0, columns = weight->dims[0], rows = weight->dims[1]; i < (size_t)o->matmul.groups; i++)
        tape_linear(&p->tape, slice(out, i * rows, rows), slice(p->slots[o->in], i * columns, columns),
                    weight, i % weight->dims[2]);
    return out;
}

static variable multiply(forward_pass *p, const op *o, bool *is_partial) {
    const matmul_op *spec = &o->matmul;
    size_t width = 0, column = (size_t)spec->column;
    for (int i = 0; i < spec->part_count; i++)
        width += spec->parts[i].weight->dims[1];
    *is_partial = width < (size_t)o->out_width;
    variable out = *is_partial && p->is_partial[o->out] ? p->slots[o->out]
                                                        : tape_new(&p->tape, p->rows, (size_t)o->out_width);
    for (const linear *part = spec->parts; part < spec->parts + spec->part_count;
         column += part++->weight->dims[1])
        forward_linear(&p->tape, slice(out, column, part->weight->dims[1]), p->slots[o->in], *part, 0);
    return out;
}

/* Logits are large, and nothing else reads them, so they are scaled in place. */
static variable scale(forward_pass *p, const op *o) {
    tape *t = &p->tape;
    float cap = o->scale.cap;
    variable out = o->in == SLOT_LOGITS ? p->slots[o->in] : tape_times(t, 1, p->slots[o->in], NO_VARIABLE);
    tape_scale(t, out, cap != 0 ? o->scale.factor / cap : o->scale.factor);
    if (cap != 0) {
        out = tape_activate(t, POINTWISE_TANH, out, NO_VARIABLE);
        tape_scale(t, out, cap);
    }
    return out;
}

void forward_op(forward_pass *p, const op *o) {
    variable in = p->slots[o->in], out;
    bool is_partial = false;
    switch (o->kind) {
    case OP_EMBED:
        out = embed(p, o);
        break;
    case OP_NORM:
        out = tape_norm(&p->tape, in, &o->norm, (size_t)(o->norm.group ? o->norm.group : o->in_width));
        break;
    case OP_MATMUL:
        out = o->matmul.groups ? multiply_groups(p, o) : multiply(p, o, &is_partial);
        break;
    case OP_ATTENTION:
        out = forward_attention(p, &o->attention, in);
        break;
    case OP_FFN:
        out = forward_ffn(&p->tape, &o->ffn, in);
        break;
    case OP_EXPERTS:
        out = forward_experts(p, &o->experts, in);
        break;
    case OP_DELTA:
        out = forward_delta(p, &o->delta, in);
        break;
    case OP_GATE:
        out = forward_gate(p, o);
        break;
    case OP_SCALE:
        out = scale(p, o);
        break;
    default:
        return;
    }
    bool has_added = o->kind == OP_GATE && o->gate.form == GATE_MIX_WRITE;
    if (o->add && !has_added && !p->tape.halted)
        tape_add(&p->tape, out, 1, p->slots[o->out], NO_VARIABLE);
    p->slots[o->out] = out;
    p->is_partial[o->out] = is_partial;
}
