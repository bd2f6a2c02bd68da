/* Latent attention's matrices, one a head. */
#include <math.h>
#include <stdlib.h>

#include "backend/cpu/hadamard.h"
#include "backend/cuda/module/pass.h"
#include "base/half.h"
#include "quant/quant.h"

/* The rotation of a 4-bit cache, of `count` values that lie so far apart. It is its own inverse. */
static void rotate_blocks(float *values, size_t count, size_t apart) {
    for (; count; count -= VECTOR_BLOCK, values += VECTOR_BLOCK * apart) {
        float block[VECTOR_BLOCK];
        for (size_t i = 0; i < VECTOR_BLOCK; i++)
            block[i] = values[i * apart];
        hadamard_transform(block, VECTOR_BLOCK, 1 / sqrtf(VECTOR_BLOCK));
        for (size_t i = 0; i < VECTOR_BLOCK; i++)
            values[i * apart] = block[i];
    }
}

/* A 4-bit cache has rotated latents, so the matrices take that rotation in, on the latent's side. */
static void convert_head(const cuda_backend *self, const tensor *t, size_t head, bool gives_latents,
                         float *values, half_bits *out) {
    size_t inputs = t->dims[0], outputs = t->dims[1], stride = ROUND_UP(inputs, VECTOR_BLOCK);
    quant_decode(t->type, (const uint8_t *)t->data + head * outputs * type_row_bytes(t->type, inputs), values,
                 inputs * outputs);
    for (size_t k = 0; self->cache == CACHE_Q4_0 && gives_latents && k < inputs; k++)
        rotate_blocks(values + k, outputs, inputs);
    if (self->cache == CACHE_Q4_0 && !gives_latents)
        rotate_blocks(values, inputs * outputs, 1);
    float scale = t->scales ? t->scales[head] : 1;
    for (size_t output = 0; output < outputs; output++)
        for (size_t k = 0; k < inputs; k++)
            out[output * stride + k] = f32_to_f16(values[output * inputs + k] * scale);
}

/* They are f16, since their rows are often half as long as a tile of packed weights. */
static head_matrices load_heads(cuda_backend *self, const tensor *t, bool gives_latents) {
    head_matrices m = {NULL, (int)t->dims[0], (int)t->dims[1]};
    size_t each = head_weight_count(&m), heads = t->dims[2];
    half_bits *halves = calloc(heads * each, sizeof *halves);
    float *values = malloc(each * sizeof *values);
    if (note(self, halves && values ? cudaSuccess : cudaErrorMemoryAllocation) && halves && values) {
        for (size_t head = 0; !self->counting && head < heads; head++)
            convert_head(self, t, head, gives_latents, values, halves + head * each);
        m.weights = upload_bytes(self, halves, heads * each * sizeof *halves);
    }
    free(halves); /* a copy from pageable memory has read it by now */
    free(values);
    return m;
}

void load_latent_matrices(cuda_backend *self, step *s) {
    s->multi_query.key_up = load_heads(self, s->source->attention.latent.key_up, true);
    s->multi_query.value_up = load_heads(self, s->source->attention.latent.value_up, false);
}

void tap_latent(pass *p, const step *s, const mqa *work) {
    const attention_op *spec = &s->source->attention;
    const tap *watcher = p->tap;
    size_t rows = (size_t)work->batch.count, heads = (size_t)work->heads, rank = (size_t)spec->latent.rank;
    size_t width = (size_t)work->batch.in_stride,
           apart = spec->latent.key_up->dims[0] + spec->head_size - rank;
    float *in = download(p->self, work->batch.in, rows * width * sizeof *in);
    half_bits *results = download(p->self, work->results, rows * heads * rank * sizeof *results);
    for (size_t i = 0; in && results && i < rows * heads; i++) {
        float latent[MQA_MAX_VALUE_SIZE] = {0};
        for (size_t k = 0; k < rank; k++)
            latent[k] = f16_to_f32(results[i * rank + k]);
        if (work->batch.cache_bits == 4)
            rotate_blocks(latent, rank, 1);
        watcher->see_expert(watcher->context, spec->latent.key_up, (int)(i % heads),
                            in + i / heads * width + i % heads * apart);
        watcher->see_expert(watcher->context, spec->latent.value_up, (int)(i % heads), latent);
    }
    free(in);
    free(results);
}
