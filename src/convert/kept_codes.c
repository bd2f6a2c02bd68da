#include "convert/kept_codes.h"

#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/mix.h"
#include "convert/packing.h"
#include "model/scales.h"

/* From the smallest up. q4_1 and q5_1 are not here, because they round each zero point times its scale. */
static const struct {
    tensor_type type;
    uint32_t file_type;
} exact_types[] = {
    {TYPE_Q2_0, 41}, {TYPE_MXFP4, 38},   {TYPE_NVFP4, 39}, {TYPE_Q4_0, 2},
    {TYPE_Q5_0, 8},  {TYPE_F8_E4M3, 42}, {TYPE_Q8_0, 7},
};

static const packing *packing_of(const stored_matrix *m) {
    return m->values ? m->values->packing : NULL;
}

static size_t matrix_count(const source_tensor *t) {
    return t->experts ? t->info.dims[2] : 1;
}

static const stored_matrix *matrix_at(const source_tensor *t, size_t index) {
    return t->experts ? &t->experts[index] : &t->matrix;
}

static bool is_adapted(const source_tensor *t) {
    return t->change.right.values || t->change.tokens.values;
}

bool kept_fits(const source_tensor *t, tensor_type type) {
    if (!packing_of(&t->matrix) || is_adapted(t) ||
        t->spec->flags & (RULE_PLUS_ONE | RULE_MINUS_EXP | RULE_SIDE_BY_SIDE))
        return false;
    const reordering *order = &t->spec->column_order;
    size_t block = (size_t)type_layout_of(type)->block_values;
    bool fits = (!order->span || (order->first % block == 0 && order->unit % block == 0)) &&
                (!type_has_factor(type) || scales_may_accompany(t->info.name));
    for (size_t i = 0; fits && i < matrix_count(t); i++) {
        const stored_matrix *m = matrix_at(t, i);
        const packing *p = packing_of(m);
        fits = p && !m->transposed && m->columns == p->columns && packing_fits(p, type);
    }
    return fits;
}

tensor_type kept_type(const source_tensor *t) {
    if (source_is_verbatim(t) && (type_is_quantized(t->info.type) || t->info.type == TYPE_F8_E4M3))
        return t->info.type;
    for (size_t i = 0; i < COUNT_OF(exact_types); i++)
        if (kept_fits(t, exact_types[i].type))
            return exact_types[i].type;
    return TYPE_LIMIT;
}

static void order_blocks(const source_tensor *t, tensor_type type, const uint8_t *row, uint8_t *out) {
    const type_layout *layout = type_layout_of(type);
    for (size_t at = 0; at < t->info.dims[0]; at += (size_t)layout->block_values, out += layout->block_bytes)
        memcpy(out, row + type_row_bytes(type, reordered(&t->spec->column_order, at)),
               (size_t)layout->block_bytes);
}

bool kept_read_rows(const source_tensor *t, tensor_type type, size_t first, size_t count, void *out,
                    read_scratch *scratch, error *err) {
    size_t columns = t->info.dims[0], row_bytes = type_row_bytes(type, columns);
    uint8_t *codes = scratch_take(&scratch->bytes, columns, 1, err);
    uint8_t *unordered = scratch_take(&scratch->block, row_bytes, 1, err), *next = out;
    bool ok = codes && unordered, reorders = t->spec->column_order.span;
    for (size_t done = 0; ok && done < count;) {
        stored_run run = source_stored_run(t, first + done, count - done);
        const packing *p = packing_of(run.matrix);
        for (size_t row = run.first; row < run.first + run.count; row++, next += row_bytes) {
            packing_to_blocks(p, stored_matrix_row(run.matrix, row), type, codes,
                              reorders ? unordered : next);
            if (reorders)
                order_blocks(t, type, unordered, next);
        }
        done += run.count;
        ok = packing_check_unchanged(p, err);
    }
    return ok;
}

bool kept_apply_factors(const source_tensor *t, float *factors, error *err) {
    for (size_t i = 0; i < matrix_count(t); i++) {
        const stored_matrix *m = matrix_at(t, i);
        factors[i] *= packing_factor(packing_of(m), m->top);
        if (!packing_check_unchanged(packing_of(m), err))
            return false;
    }
    return true;
}

typedef enum fate {
    KEPT,
    DECODED,
    NOT_ASKED,
    ADAPTED,
    SCATTERED,
    NO_TYPE,
    FATE_COUNT,
} fate;

static fate fate_of(const source_tensor *t, tensor_type type) {
    return kept_fits(t, type)                 ? KEPT
           : !type_is_quantized(type)         ? DECODED
           : kept_type(t) != TYPE_LIMIT       ? NOT_ASKED
           : is_adapted(t)                    ? ADAPTED
           : packing_of(&t->matrix)->group_of ? SCATTERED
                                              : NO_TYPE;
}

void kept_report(const source *src, const tensor *planned) {
    static const char *const reasons[FATE_COUNT] = {
        [NOT_ASKED] = "; -q native keeps their codes",
        [ADAPTED] = ", because the adapter changes them",
        [SCATTERED] = ", because act-order scatters their groups",
        [NO_TYPE] = ", because no GGUF type holds their codes",
    };
    size_t counts[FATE_COUNT] = {0}, examples[FATE_COUNT] = {0};
    for (size_t i = src->tensors.count; i-- > 0;) {
        if (!packing_of(&src->tensors.items[i].matrix))
            continue;
        fate end = fate_of(&src->tensors.items[i], planned[i].type);
        counts[end]++;
        examples[end] = i;
    }
    for (fate end = 0; end < FATE_COUNT; end++) {
        if (!counts[end])
            continue;
        const tensor *example = &planned[examples[end]];
        const packing *p = packing_of(&src->tensors.items[examples[end]].matrix);
        /* Rounding 8-bit codes again loses little beside what the new type loses anyway. */
        log_line(end >= NOT_ASKED && p->codes.bits < 8 ? LOG_WARN : LOG_NOTE,
                 "%zu quantized tensors, such as %s (%s to %s), %s%s", counts[end], example->name, p->method,
                 type_name(example->type),
                 end == KEPT      ? "keep their codes"
                 : end == DECODED ? "are decoded"
                                  : "are decoded and rounded again",
                 reasons[end] ? reasons[end] : "");
    }
}

uint32_t kept_file_type(const source *src, const tensor *planned, uint32_t fallback) {
    uint64_t weights[TYPE_LIMIT] = {0}, most = 0;
    for (size_t i = 0; i < src->tensors.count; i++)
        if (kept_fits(&src->tensors.items[i], planned[i].type))
            weights[planned[i].type] += planned[i].dims[0] * tensor_rows(&planned[i]);
    for (size_t i = 0; i < COUNT_OF(exact_types); i++) {
        if (weights[exact_types[i].type] > most) {
            most = weights[exact_types[i].type];
            fallback = exact_types[i].file_type;
        }
    }
    return fallback;
}
