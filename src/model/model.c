#include "model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "quant/quant.h"

#define DIMS_FORMAT "%" PRIu64 " x %" PRIu64 " x %" PRIu64

static bool check_tensor(const tensor *t, const tensor_spec *spec, error *err) {
    if (memcmp(t->dims, spec->dims, sizeof t->dims) != 0)
        return fail(err,
                    "tensor %s is " DIMS_FORMAT ", but the metadata calls for " DIMS_FORMAT
                    "; convert the model again",
                    t->name, t->dims[0], t->dims[1], t->dims[2] * t->dims[3], spec->dims[0], spec->dims[1],
                    spec->dims[2]);
    if (!quant_can_decode(t->type))
        return fail(err, "tensor %s has the type %s, which cannot hold weights; use another quant", t->name,
                    type_name(t->type));
    return true;
}

/* A tensor that the family does not know stands for a feature that we would silently leave out. */
static bool check_tensors(const gguf *file, const tensor_specs *specs, bool *known, error *err) {
    const tensor_spec *missing = NULL;
    for (const tensor_spec *spec = specs->items; spec < specs->items + specs->count; spec++) {
        const tensor *t = gguf_find_tensor(file, spec->name);
        if (t && !check_tensor(t, spec, err))
            return false;
        if (t)
            known[t - file->tensors] = true;
        else if (!spec->optional && !missing)
            missing = spec;
    }
    for (size_t i = 0; i < file->tensor_count; i++)
        if (!known[i])
            return fail(err,
                        "tensor %.100s has no place in the model that the metadata describes; the file is "
                        "damaged, or of a variant that is not supported",
                        file->tensors[i].name);
    return !missing || fail(err, "tensor %s is missing; download or convert the model again", missing->name);
}

static bool check_model(model *m, error *err) {
    const tensor *embedding = gguf_find_tensor(m->file, "token_embd.weight");
    if (!embedding)
        return fail(err, "there is no tensor token_embd.weight, so this is not a whole model");
    m->shape.vocabulary = (int)MIN(embedding->dims[1], INT32_MAX);
    m->shape.tied = !gguf_find_tensor(m->file, "output.weight");
    arena mem = {0};
    tensor_specs specs = {0};
    bool *known = ARENA_NEW(&mem, bool, m->file->tensor_count);
    bool ok = (known || fail_memory(err)) && shape_complete(&m->shape, err) &&
              shape_list_tensors(&m->shape, &mem, &specs, err) && check_tensors(m->file, &specs, known, err);
    free(specs.items);
    arena_free(&mem);
    return ok;
}

model *model_open(const char *path, error *err) {
    gguf *file = gguf_open(path, err);
    return file ? model_adopt(file, err) : NULL;
}

model *model_adopt(gguf *file, error *err) {
    model *m = calloc(1, sizeof *m);
    if (!m) {
        gguf_close(file);
        fail_memory(err);
        return NULL;
    }
    m->file = file;
    if (shape_from_metadata(&m->shape, &file->meta, file->path, err) &&
        (check_model(m, err) || fail_in(err, "%s", file->path)))
        return m;
    model_close(m);
    return NULL;
}

bool model_can_cut(const model *m, int layer) {
    return layer >= 0 && layer <= m->shape.layers;
}

uint64_t shape_cache_bytes(const model_shape *shape, cache_type type) {
    static const int bytes_for_32[] = {[CACHE_F16] = 64, [CACHE_Q8_0] = 34, [CACHE_F32] = 128};
    uint64_t values = (uint64_t)2 * shape->layers * shape->kv_heads * shape->head_size;
    return CEIL_DIV(values, 32) * bytes_for_32[type];
}

bool model_check_generates(const model *m, error *err) {
    bool ranks = m->shape.pooling == POOLING_RANK;
    return !m->shape.pooling ||
           fail_as(err, ERROR_USAGE, "this model %s and cannot generate text; use /v1/%s of `ingot serve`",
                   ranks ? "ranks documents" : "gives embeddings", ranks ? "rerank" : "embeddings");
}

void model_close(model *m) {
    if (!m)
        return;
    gguf_close(m->file);
    arena_free(&m->mem);
    free(m);
}
