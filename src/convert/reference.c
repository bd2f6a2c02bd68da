#include "convert/reference.h"

#include <stdlib.h>
#include <string.h>

#include "backend/watched.h"
#include "base/report.h"
#include "base/system.h"
#include "convert/mix.h"
#include "convert/resolve.h"
#include "convert/source.h"
#include "engine/passes.h"
#include "model/placement.h"
#include "model/staged.h"

/* The narrowest type that holds every matrix as it is. Vectors become f32 whatever the type. */
static const char *lossless_type(const model_source *origin, error *err) {
    safetensors weights;
    bool all_f16 = true, all_bf16 = true, ok = safetensors_open_folder(&weights, origin->path, err);
    for (size_t i = 0; ok && i < weights.tensors.count; i++) {
        const safe_tensor *t = &weights.tensors.items[i];
        all_f16 &= t->dim_count < 2 || strcmp(t->dtype, "F16") == 0;
        all_bf16 &= t->dim_count < 2 || strcmp(t->dtype, "BF16") == 0;
    }
    safetensors_close(&weights);
    return !ok ? NULL : all_bf16 ? "bf16" : all_f16 ? "f16" : "f32";
}

const char *reference_copy_type(const model_source *origin, const char *adapter, error *err) {
    /* Only f32 holds merged weights without rounding. */
    return adapter || lora_in_folder(origin->path) ? "f32" : lossless_type(origin, err);
}

static bool check_unquantized(const gguf *file, error *err) {
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++)
        if (type_is_quantized(t->type))
            return fail(err,
                        "%s: is quantized (%s is %s), so it cannot be the reference; give the Hugging Face "
                        "model, or an f32, f16 or bf16 GGUF",
                        file->path, t->name, type_name(t->type));
    return true;
}

static bool check_base_unquantized(const char *path, error *err) {
    gguf *file = gguf_open(path, err);
    bool ok = file && check_unquantized(file, err);
    gguf_close(file);
    return ok;
}

static model *open_lossless(const model_source *origin, const reference_options *options, error *err) {
    const char *adapter = options->adapter;
    if (origin->kind == SOURCE_GGUF && !adapter)
        return model_open(origin->path, err);
    if (origin->kind == SOURCE_GGUF && !check_base_unquantized(origin->path, err))
        return NULL;
    const char *type = reference_copy_type(origin, adapter, err);
    if (adapter && file_is_same(adapter, origin->path))
        adapter = NULL;
    char *path = type ? resolve_source(origin, adapter, type, options->threads, err) : NULL;
    model *m = path ? model_open(path, err) : NULL;
    free(path);
    return m;
}

bool reference_check_predicts(const model_shape *shape, error *err) {
    return !shape->pooling ||
           fail_as(err, ERROR_USAGE,
                   "this model gives embeddings or scores, so it has no predictions of text to measure; "
                   "`ingot convert -q`, `ingot imatrix` and `ingot bench` work with it");
}

reference *reference_open(const model_source *origin, const reference_options *options, error *err) {
    reference *ref = calloc(1, sizeof *ref);
    if (!ref) {
        fail_memory(err);
        return NULL;
    }
    ref->options = *options;
    ref->converted = origin->kind == SOURCE_FOLDER || options->adapter;
    ref->model = open_lossless(origin, options, err);
    ref->tok = ref->model && reference_check_predicts(&ref->model->shape, err)
                   ? tokenizer_load(&ref->model->file->meta, err)
                   : NULL;
    if (ref->tok) {
        ref->chat = chat_template_load(&ref->model->file->meta, NULL);
        return ref;
    }
    if (ref->model)
        fail_in(err, "%s", origin->path);
    reference_close(ref);
    return NULL;
}

void reference_close(reference *ref) {
    if (!ref)
        return;
    chat_template_free(ref->chat);
    tokenizer_free(ref->tok);
    model_close(ref->model);
    free(ref);
}

const char *reference_type(const reference *ref) {
    return type_name(gguf_find_tensor(ref->model->file, "token_embd.weight")->type);
}

static void add_recorded(sha256 *all, const metadata *meta, const char *key) {
    const meta_entry *recorded = meta_find_array(meta, key, META_STRING);
    for (size_t i = 0; recorded && i < recorded->count; i++) {
        const meta_string *hex = (const meta_string *)recorded->values + i;
        sha256_add(all, hex->data, hex->size);
    }
}

bool reference_identify(const reference *ref, digest *out, error *err) {
    const gguf *file = ref->model->file;
    bool ok = check_unquantized(file, err);
    sha256 all = {0};
    if (ok && ref->converted) {
        add_recorded(&all, &file->meta, "ingot.source.sha256");
        add_recorded(&all, &file->meta, "ingot.lora.sha256");
    }
    for (size_t i = 0; ok && !ref->converted && i < file->part_count; i++) {
        digest part;
        char hex[DIGEST_HEX_SIZE];
        ok = sha256_file(file->parts[i].path, &part, err);
        if (ok)
            sha256_add(&all, digest_hex(&part, hex), DIGEST_HEX_SIZE - 1);
    }
    return sha256_finish(&all, out, ok ? err : NULL) && ok;
}

backend *reference_start(const reference *ref, int context, size_t count, error *err) {
    const reference_options *how = &ref->options;
    backend_options options = {
        .device = how->device, .threads = how->threads, .exact = true, .gpu_memory = how->gpu_memory};
    passes_fit_options(context, count, &options);
    placement p;
    bool is_asked = how->device != DEVICE_AUTO && how->device != DEVICE_CPU;
    bool may_use_gpu = is_asked || (how->device == DEVICE_AUTO && !how->max_memory);
    if (is_asked ||
        (may_use_gpu && placement_plan(&p, ref->model, &options, (program_options){0}, NULL) && p.gpu_layers))
        return model_start(ref->model, &options, err);
    return reference_start_exactly(ref, context, count, err);
}

backend *reference_start_exactly(const reference *ref, int context, size_t count, error *err) {
    /* Only the CPU multiplies in f32. */
    backend_options options = {
        .device = DEVICE_CPU, .threads = ref->options.threads, .cache = CACHE_F32, .exact = true};
    passes_fit_options(context, count, &options);
    uint64_t weights = 0, limit = ref->options.max_memory;
    for (size_t i = 0; i < ref->model->file->tensor_count; i++)
        weights += ref->model->file->tensors[i].size;
    if (!limit || weights <= limit) {
        error why = {0};
        backend *whole = model_start(ref->model, &options, &why);
        if (!whole && why.kind != ERROR_MEMORY)
            fail_as(err, why.kind, "%s", why.message);
        if (whole || why.kind != ERROR_MEMORY)
            return whole;
    }
    backend *staged = staged_create(ref->model, &options, limit ? limit : system_available_memory() / 2, err);
    return backend_watch_file(staged, ref->model->file, err);
}
