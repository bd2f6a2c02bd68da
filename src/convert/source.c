#include "convert/source.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "convert/mix.h"
#include "convert/source_folder.h"
#include "model/model.h"
#include "quant/quant.h"

static bool vet_folder(const model_source *folder, error *err) {
    return (!folder->quant || mix_find(folder->quant, err)) && source_check_folder(folder->path, err);
}

bool source_locate(model_source *out, const char *reference, const char *quant, arena *mem, error *err) {
    return hub_resolve_with(out, reference, (hub_wishes){HUB_WEIGHTS, quant, vet_folder}, mem, err);
}

char *source_name(const model_source *origin, arena *mem) {
    char absolute[PATH_MAX]; /* so that "." has a name too */
    const char *path = origin->kind == SOURCE_GGUF        ? origin->path
                       : origin->repo                     ? origin->repo
                       : realpath(origin->path, absolute) ? absolute
                                                          : origin->path;
    const char *name = file_base_name(path);
    size_t length = strlen(name);
    if (origin->kind == SOURCE_GGUF) {
        const char *part = strstr(name, "-00001-of-");
        length =
            part ? (size_t)(part - name) : length - (file_has_ending(name, ".gguf") ? strlen(".gguf") : 0);
    }
    return arena_copy(mem, name, length);
}

const source_tensor *source_find(const source *src, const char *name) {
    for (size_t i = 0; i < src->tensors.count; i++)
        if (strcmp(src->tensors.items[i].info.name, name) == 0)
            return &src->tensors.items[i];
    return NULL;
}

uint64_t source_parameter_count(const source *src) {
    uint64_t count = 0;
    for (size_t i = 0; i < src->tensors.count; i++)
        count += src->tensors.items[i].info.dims[0] * tensor_rows(&src->tensors.items[i].info);
    return count;
}

static bool load_gguf(source *src, error *err) {
    src->file = gguf_open(src->origin.path, err);
    if (!src->file)
        return false;
    const char *kind = meta_get_string(&src->file->meta, "general.type");
    if (src->file->tensor_count == 0 || !meta_get_string(&src->file->meta, "general.architecture") ||
        (kind && (strcmp(kind, "imatrix") == 0 || strcmp(kind, "adapter") == 0)))
        return fail(err, "%s: holds no model to convert; give a GGUF with weights", src->origin.path);
    meta_set_all(&src->meta, &src->file->meta);
    bool ok = true;
    for (size_t i = 0; ok && i < src->file->tensor_count; i++)
        ok = array_push(&src->tensors, (source_tensor){.info = src->file->tensors[i]});
    for (size_t i = 0; ok && i < src->file->part_count; i++)
        ok = array_push(&src->files, src->file->parts[i].path);
    return ok || fail_memory(err);
}

/* An adapter knows tensors by their Hugging Face names, which only the family can tell. */
static bool find_gguf_specs(source *src, error *err) {
    model *m = model_open(src->origin.path, err);
    bool ok = m && model_check_unscaled(m, "--lora", err) &&
              shape_list_tensors(&m->shape, &src->mem, &src->specs, err);
    model_close(m);
    for (size_t i = 0; ok && i < src->specs.count; i++) {
        const tensor *t = gguf_find_tensor(src->file, src->specs.items[i].name);
        if (t)
            src->tensors.items[t - src->file->tensors].spec = &src->specs.items[i];
    }
    return ok;
}

static bool changes_anything(const lora_change *change) {
    return change->replacement.values || change->right.values;
}

/* An adapter changes the embedding and the output matrix apart, so a model that shares them gets both. */
static bool untie_if_changed(source *src, error *err) {
    const source_tensor *embedding = source_find(src, "token_embd.weight");
    const tensor_spec *head = NULL;
    for (size_t i = 0; i < src->specs.count; i++)
        if (strcmp(src->specs.items[i].name, "output.weight") == 0)
            head = &src->specs.items[i];
    if (!embedding || !head || source_find(src, head->name))
        return true;
    source_tensor copy = *embedding;
    copy.info.name = head->name;
    copy.spec = head;
    if (!lora_bind(&src->adapter, head, &copy.change, err))
        return false;
    if (!changes_anything(&embedding->change) && !changes_anything(&copy.change))
        return true;
    return array_push(&src->tensors, copy) || fail_memory(err);
}

static bool merge_adapter(source *src, const char *folder, error *err) {
    if (!lora_open(&src->adapter, folder, err) || (src->file && !find_gguf_specs(src, err)))
        return false;
    for (source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++)
        if (t->spec && !lora_bind(&src->adapter, t->spec, &t->change, err))
            return false;
    if (!untie_if_changed(src, err))
        return false;
    for (source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++) {
        if (t->change.replacement.values) {
            t->matrix = t->change.replacement;
            t->experts = NULL;
            t->info.data = NULL;
            t->info.type = TYPE_F32;
        }
    }
    return lora_check_all_used(&src->adapter, err);
}

source *source_open(const model_source *origin, const char *adapter, error *err) {
    source *src = calloc(1, sizeof *src);
    if (!src) {
        fail_memory(err);
        return NULL;
    }
    src->origin = *origin;
    if ((origin->kind == SOURCE_GGUF ? load_gguf(src, err) : source_load_folder(src, err)) &&
        (!adapter || merge_adapter(src, adapter, err)) && (!src->meta.failed || fail_memory(err)))
        return src;
    source_close(src);
    return NULL;
}

void source_close(source *src) {
    if (!src)
        return;
    meta_free(&src->meta);
    free(src->tensors.items);
    free(src->files.items);
    free(src->specs.items);
    gguf_close(src->file);
    safetensors_close(&src->checkpoint);
    lora_close(&src->adapter);
    arena_free(&src->mem);
    free(src);
}

static bool read_encoded(const tensor *t, size_t first, size_t count, float *out, buffer *space, error *err) {
    size_t row_bytes = type_row_bytes(t->type, t->dims[0]);
    void *bytes = scratch_take(space, count, row_bytes, err);
    if (!bytes || !tensor_read(t, first * row_bytes, bytes, count * row_bytes, err))
        return false;
    quant_decode(t->type, bytes, out, count * t->dims[0]);
    return true;
}

static bool read_experts(const source_tensor *t, size_t first, size_t count, float *out,
                         read_scratch *scratch, error *err) {
    for (size_t rows = t->matrix.rows, done = 0, step; done < count; done += step) {
        size_t row = (first + done) % rows;
        step = MIN(count - done, rows - row);
        if (!stored_matrix_read(&t->experts[(first + done) / rows], row, step, out + done * t->matrix.columns,
                                scratch, err))
            return false;
    }
    return true;
}

static bool read_stored(const source_tensor *t, size_t first, size_t count, float *out, read_scratch *scratch,
                        error *err) {
    if (t->experts)
        return read_experts(t, first, count, out, scratch, err);
    const reordering *order = &t->spec->row_order;
    for (size_t done = 0, step; done < count; done += step) {
        size_t row = reordered(order, first + done);
        for (step = 1; done + step < count && reordered(order, first + done + step) == row + step;)
            step++;
        if (!stored_matrix_read(&t->matrix, row, step, out + done * t->matrix.columns, scratch, err))
            return false;
    }
    return true;
}

static bool read_base(const source_tensor *t, size_t first, size_t count, float *out, read_scratch *scratch,
                      error *err) {
    if (t->info.data)
        return read_encoded(&t->info, first, count, out, &scratch->bytes, err);
    float *spare = scratch_take(&scratch->left, t->matrix.columns, sizeof *spare, err);
    if (!spare || !read_stored(t, first, count, out, scratch, err))
        return false;
    spec_order_columns(t->spec, out, count, spare);
    for (size_t i = 0; t->spec->flags & (RULE_PLUS_ONE | RULE_MINUS_EXP) && i < count * t->matrix.columns;
         i++)
        out[i] = t->spec->flags & RULE_PLUS_ONE ? out[i] + 1 : -expf(out[i]);
    return true;
}

bool source_read_rows(const source_tensor *t, size_t first, size_t count, float *out, read_scratch *scratch,
                      error *err) {
    return read_base(t, first, count, out, scratch, err) &&
           (!t->change.right.values || lora_add_rows(&t->change, t->spec, first, count, out, scratch, err));
}

bool source_blame(const source_tensor *t, error *err) {
    const safe_tensor *stored = t->matrix.values, *factor = t->change.right.values;
    const char *path = stored ? stored->file->path : t->info.file ? t->info.file->path : "config.json";
    return fail_in(err, "%s: tensor %s%s%s", path, stored ? stored->name : t->info.name,
                   factor ? ", merged with " : "", factor ? factor->file->path : "");
}
