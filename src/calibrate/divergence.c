#include "calibrate/divergence.h"

#include <math.h>

#include "quant/quant.h"

void divergence_measure(prediction exact, const prediction *others, int count, calibration_text text) {
    const cut_model *m = exact.head->owner;
    const text_rows all = held_out_rows(text);
    for (text_rows chunk = {0}; sublayer_next_batch(exact.head, all, &chunk);) {
        matrix_view teacher = sublayer_apply(exact.head, exact.rows, chunk).value;
        for (const prediction *p = others; p < others + count; p++) {
            tape *t = &p->head->pass.tape;
            matrix_view logits = sublayer_apply(p->head, p->rows, chunk).value,
                        kl = matrix_new(&t->mem, chunk.count, 1);
            float *out = p->divergences + (chunk.first - all.first);
            error why;
            ALGEBRA_MAP(m->on, divergence, logits, 0, .out = kl, teacher, logits);
            compute_read(m->on, out, kl.values, matrix_bytes(kl));
            compute_note(m->on, quant_all_finite(out, chunk.count) || cut_blame_damage(m, &why), &why);
            tape_clear(t);
        }
    }
    tape_clear(&exact.head->pass.tape);
}

kl_estimate divergence_of_kind(const float *divergences, const float *base, const bool *counts,
                               calibration_text text, text_kind kind) {
    size_t first = held_out_start(text, kind) - held_out_start(text, KIND_CORPUS);
    double sum = 0, squares = 0;
    int count = 0;
    for (size_t row = first; row < first + (size_t)text.held_out[kind]; row++) {
        /* Rounding can leave a KL just below 0. */
        double value = counts[row] ? fmax(divergences[row], 0) - (base ? fmax(base[row], 0) : 0) : 0;
        sum += value;
        squares += value * value;
        count += counts[row];
    }
    double mean = sum / MAX(count, 1);
    return (kl_estimate){count, mean, sqrt(MAX(squares - sum * mean, 0)) / MAX(count, 1)};
}
