/* calibration_gradients MODEL DEVICE OUT LENGTH TOKEN...
 *
 * Takes sequences of LENGTH tokens forward and backward through calibration's ops, for a loss of half the sum
 * of the squared logits. OUT gets the logits, and then the gradients of the embedding's rows, as f32. For
 * each matrix and each norm in the layers, it prints the name and the sum of weight * gradient. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "calibrate/backward.h"

static void put(FILE *out, device_arena *mem, matrix_view m) {
    const float *values = matrix_read(mem, m);
    if (values)
        fwrite(values, 1, matrix_bytes(m), out);
}

static void watch_norms(const cut_model *m, weight_set *weights, device_arena *mem) {
    const gguf *file = m->model->file;
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++) {
        tuned_norm next = {t->data, (float *)t->data, HOST_NEW(mem, float, t->dims[0]), t->dims[0]};
        if (strstr(t->name, "_norm.weight") && t->dim_count == 1)
            compute_note(m->on, array_push(&weights->norms, next), NULL);
    }
}

static void print_sum(const char *name, const float *values, const float *factors, size_t count) {
    double sum = 0;
    for (size_t i = 0; values && i < count; i++)
        sum += values[i] * (factors ? factors[i] : 1);
    printf("%s %.9g\n", name, sum);
}

static void pass_sublayer(backward_pass *pass, size_t index, FILE *out) {
    const cut_model *m = pass->model;
    sublayer_run run;
    backward_enter(pass, index, &run);
    tape_weights *weights = &run.weights;
    for (int i = 0; i < weights->count; i++)
        weights->gain_gradients[i] =
            matrix_zeros(&run.mem, tensor_rows(&weights->tensors[i]), weights->tensors[i].dims[0]).values;
    variable result = sublayer_apply(&run, pass->in, pass->rows);
    if (cut_is_head(m, run.sublayer)) {
        put(out, &run.mem, result.value);
        algebra_set(m->on, gradient_of(result), 1, result.value, NO_MATRIX);
    }
    sublayer_back(&run, pass->gradients, pass->rows);
    if (index == 0 && run.pass.tape.uses.count)
        put(out, &run.mem, gradient_of(run.pass.tape.uses.items[0].output));
    for (int i = 0; index > 0 && i < weights->count; i++) {
        size_t count = tensor_rows(&weights->tensors[i]) * weights->tensors[i].dims[0];
        print_sum(weights->tensors[i].name,
                  matrix_read(&run.mem, dense(weights->gain_gradients[i], 1, count)), NULL, count);
    }
    sublayer_close(&run);
}

static void pass_model(const cut_model *m, const int32_t *tokens, size_t rows, FILE *out) {
    device_arena mem = {.on = m->on};
    weight_set weights = {.blocks = HOST_NEW(&mem, void *, m->src->tensors.count)};
    backward_pass pass;
    watch_norms(m, &weights, &mem);
    /* As when memory is short, so that residuals are computed again. */
    m->on->host_room = 0;
    backward_open(&pass, m, &weights, rows);
    pass.rows.precise = true;
    backward_begin(&pass, tokens, m->sublayers.count - 1);
    for (size_t index = m->sublayers.count; !m->on->failed && index-- > 0;)
        pass_sublayer(&pass, index, out);
    const gguf *file = m->model->file;
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++)
        for (const tuned_norm *n = weights.norms.items; n < weights.norms.items + weights.norms.count; n++)
            if (n->original == t->data)
                print_sum(t->name, n->gradient, n->values, n->count);
    backward_close(&pass);
    free(weights.norms.items);
    device_arena_free(&mem);
}

int main(int argc, char **argv) {
    static int32_t tokens[512];
    size_t rows = argc > 5 ? (size_t)argc - 5 : 0;
    FILE *out = rows && rows <= COUNT_OF(tokens) ? fopen(argv[3], "wb") : NULL;
    if (!out)
        return 2;
    for (size_t i = 0; i < rows; i++)
        tokens[i] = (int32_t)strtol(argv[5 + i], NULL, 10);
    backend_options where = {.device = strcmp(argv[2], "cuda") == 0 ? DEVICE_CUDA : DEVICE_CPU, .threads = 1};
    error err;
    arena mem = {0};
    model_source origin;
    compute c = {0};
    cut_model m = {0};
    source *src = source_locate(&origin, argv[1], NULL, &mem, &err) ? source_open(&origin, NULL, &err) : NULL;
    bool ok = src && compute_open(&c, &where, &err) &&
              cut_model_open(&m, src, (int)strtol(argv[4], NULL, 10), &c, &err);
    if (ok)
        pass_model(&m, tokens, rows, out);
    ok = ok && compute_check(&c, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    cut_model_close(&m);
    compute_close(&c);
    source_close(src);
    arena_free(&mem);
    return fclose(out) != 0 || !ok;
}
