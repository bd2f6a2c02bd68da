#include "calibrate/input_sums.h"

enum {
    STRIP = 16, /* a fixed count, so that the compiler uses vectors */
};

bool input_sums_open(input_sums *sums, const tensor *weight, arena *mem) {
    size_t experts = weight->dims[2];
    *sums =
        (input_sums){ARENA_NEW(mem, double, (experts * weight->dims[0])), ARENA_NEW(mem, uint64_t, experts)};
    return sums->squares && sums->rows;
}

static void add_squares(double *restrict sums, const float *restrict row, size_t count) {
    size_t i = 0;
    for (; i + STRIP <= count; i += STRIP)
        for (size_t k = 0; k < STRIP; k++)
            sums[i + k] += (double)row[i + k] * row[i + k];
    for (; i < count; i++)
        sums[i] += (double)row[i] * row[i];
}

void input_sums_add(const input_sums *sums, const tensor *weight, int expert, const float *row) {
    add_squares(sums->squares + expert * weight->dims[0], row, weight->dims[0]);
    sums->rows[expert]++;
}

imatrix_entry *input_sums_store(const input_sums *sums, const tensor *weight, imatrix *out) {
    imatrix_entry *entry = imatrix_add(out, weight->name, weight->dims[0], weight->dims[2]);
    for (size_t expert = 0; entry && expert < entry->matrices; expert++)
        entry->counts[expert] = (float)sums->rows[expert];
    for (size_t i = 0; entry && i < entry->columns * entry->matrices; i++)
        entry->sums[i] = (float)sums->squares[i];
    return entry;
}
