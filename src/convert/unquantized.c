#include "convert/unquantized.h"

#include "convert/resolve.h"

tensor_type source_float_type(const source *src) {
    bool seen[TYPE_LIMIT] = {0};
    for (size_t i = 0; i < src->tensors.count; i++) {
        const source_tensor *t = &src->tensors.items[i];
        tensor_type type;
        if (t->info.dim_count > 1 && t->matrix.values && type_from_name(t->matrix.values->dtype, &type))
            seen[type] = true;
    }
    return seen[TYPE_F32] || seen[TYPE_F16] == seen[TYPE_BF16] ? TYPE_F32
           : seen[TYPE_F16]                                    ? TYPE_F16
                                                               : TYPE_BF16;
}

static bool choose_quant(const model_source *origin, const char *adapter, const char **quant, error *err) {
    *quant = origin->kind == SOURCE_GGUF ? NULL : origin->quant;
    if ((origin->kind == SOURCE_GGUF && !adapter) || *quant)
        return true;
    source *src = source_open(origin, adapter, err);
    if (src)
        *quant = type_name(src->adapter_folder ? TYPE_F32 : source_float_type(src));
    source_close(src);
    return *quant;
}

char *resolve_unquantized(const char *model, const char *adapter, int threads, error *err) {
    arena mem = {0};
    model_source origin;
    const char *quant;
    bool ok = source_locate(&origin, model, NULL, &mem, err) && choose_quant(&origin, adapter, &quant, err);
    char *path = !ok       ? NULL
                 : adapter ? resolve_source(&origin, adapter, quant, threads, err)
                           : resolve_model(model, quant, threads, err);
    arena_free(&mem);
    return path;
}
