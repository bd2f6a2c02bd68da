#include "calibrate/costs.h"

#include "quant/quant.h"

enum {
    SAMPLE_ROWS = 32,
    SAMPLE_RUN = 8, /* neighbouring rows, which a transposed source reads much faster */
};

float *costs_of_narrowing(device_arena *mem, matrix_view inputs, const float *weights) {
    static const size_t blocks[] = {SMALL_BLOCK, SUPER_BLOCK};
    compute *c = mem->on;
    size_t mark = mem->blocks.count, n = inputs.columns;
    double total = 0;
    for (size_t i = 0; i < inputs.rows; i++)
        total += weights[i];
    matrix_view sums = matrix_zeros(mem, COUNT_OF(blocks), n), errors = matrix_new(mem, inputs.rows, n);
    matrix_view factors = matrix_upload(mem, weights, inputs.rows, 1);
    for (size_t i = 0; total > 0 && i < COUNT_OF(blocks) && n % blocks[i] == 0; i++) {
        ALGEBRA_MAP(c, narrow, inputs, blocks[i], errors, inputs);
        algebra_add(c, errors, -1, inputs, NO_MATRIX);
        algebra_set(c, errors, 1, errors, errors);
        algebra_multiply(c, (matrix_product){rows_of(sums, i, 1), factors, errors, .a_transposed = true,
                                             .factor = (float)(1 / total), .precise = true});
    }
    float *noise = matrix_read(mem, sums);
    device_arena_rewind(mem, mark);
    return noise;
}

static void read_sample(const sublayer_run *run, int weight, size_t matrix, float *out, type_losses *sums) {
    const source_tensor *t = sublayer_source(run, weight);
    size_t columns = t->info.dims[0], rows = t->info.dims[1];
    size_t length = rows < SAMPLE_ROWS ? 1 : SAMPLE_RUN,
           slack = MAX(rows / (SAMPLE_ROWS / length), length) - length + 1;
    read_scratch scratch = {0};
    error why;
    for (size_t i = 0; !run->mem.on->failed && i < SAMPLE_ROWS; i += length)
        compute_note(run->mem.on,
                     source_read_rows(t, matrix * rows + i * rows / SAMPLE_ROWS + mix64(i + 1) % slack,
                                      length, out + i * columns, &scratch, &why),
                     &why);
    read_scratch_free(&scratch);
    for (size_t i = 0; i < SAMPLE_ROWS * columns; i++)
        sums->norms += (double)out[i] * out[i];
}

static void add_losses(const costs_job *job, const float *sample, const float *const losses[TYPE_LIMIT],
                       size_t first, type_losses *out) {
    size_t n = job->H->values.columns;
    double noise[2] = {0};
    for (const float *row = sample + first * n; job->noise && row < sample + (first + SAMPLE_ROWS) * n;
         row += n)
        for (size_t j = 0; j < n; j++)
            for (size_t k = 0; k < 2; k++)
                noise[k] += (double)row[j] * row[j] * job->noise[k * n + j];
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!losses[type])
            continue;
        out->losses[type] += noise[type_layout_of(type)->block_values == SUPER_BLOCK];
        for (size_t row = first; row < first + SAMPLE_ROWS; row++)
            out->losses[type] += job->scale * losses[type][row];
    }
}

void costs_sample(const costs_job *job, type_losses *out) {
    device_arena mem = {.on = job->run->mem.on};
    size_t n = job->H->values.columns, rows = (size_t)(job->end - job->first) * SAMPLE_ROWS;
    float *sample = HOST_NEW(&mem, float, (rows * n));
    const float *losses[TYPE_LIMIT];
    error why;
    for (int w = job->first; sample && w < job->end; w++)
        read_sample(job->run, w, job->matrix, sample + (size_t)(w - job->first) * SAMPLE_ROWS * n, &out[w]);
    if (sample &&
        sublayer_note(job->run, job->first,
                      gptq_try_types(matrix_upload(&mem, sample, rows, n), job->H, &mem, losses, &why), &why))
        for (int w = job->first; w < job->end; w++)
            add_losses(job, sample, losses, (size_t)(w - job->first) * SAMPLE_ROWS, &out[w]);
    device_arena_free(&mem);
}

void costs_sample_plainly(const sublayer_run *run, int weight, type_losses *out) {
    device_arena mem = {.on = run->mem.on};
    size_t columns = run->weights.tensors[weight].dims[0], count = SAMPLE_ROWS * columns;
    float *sample = HOST_NEW(&mem, float, 3 * count);
    if (sample)
        read_sample(run, weight, 0, sample, out);
    for (tensor_type type = 0; sample && type < TYPE_LIMIT; type++) {
        if (!gptq_fits(type, columns))
            continue;
        float *blocks = sample + count, *back = blocks + count;
        quant_encode(type, sample, blocks, SAMPLE_ROWS, columns, NULL);
        quant_decode(type, blocks, back, count);
        for (size_t i = 0; i < count; i++)
            out->losses[type] += (double)(back[i] - sample[i]) * (back[i] - sample[i]);
    }
    device_arena_free(&mem);
}
