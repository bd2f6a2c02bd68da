#include "convert/source.h"

#include <fnmatch.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/output_check.h"
#include "base/report.h"
#include "base/util.h"
#include "convert/folded_manifest.h"
#include "convert/mix.h"
#include "convert/source_adapter.h"
#include "convert/source_folder.h"
#include "convert/source_settings.h"
#include "model/model.h"
#include "quant/quant.h"

static bool has_weights(const char *folder) {
    safetensors weights;
    bool whole = safetensors_open_folder(&weights, folder, NULL);
    safetensors_close(&weights);
    return whole;
}

/* Reads all that a conversion reads but the weights. Once those are here, there is no download to save. */
static bool vet_folder(const model_source *folder, error *err) {
    if (folder->quant && !mix_find(folder->quant, err))
        return false;
    if (has_weights(folder->path))
        return true;
    source *src = calloc(1, sizeof *src);
    if (!src)
        return fail_memory(err);
    *src = (source){.origin = *folder, .name = ""};
    bool ok = source_describe_folder(src, err) && source_import_settings(src, err) &&
              (!lora_in_folder(folder->path) || lora_check_folder(folder->path, err));
    source_close(src);
    return ok;
}

bool source_locate(model_source *out, const char *reference, const char *quant, arena *mem, error *err) {
    return hub_resolve_with(out, reference, (hub_fetch_options){HUB_WEIGHTS, quant, vet_folder}, mem, err);
}

char *source_name(const model_source *origin, arena *mem) {
    char absolute[PATH_MAX]; /* so that "." has a name too */
    const char *path = origin->kind == SOURCE_GGUF        ? origin->path
                       : origin->repo                     ? origin->repo
                       : realpath(origin->path, absolute) ? absolute
                                                          : origin->path;
    const char *name = file_base_name(path);
    if (path == absolute && name > path + 1 && fnmatch("checkpoint-[0-9]*", name, 0) == 0) {
        absolute[name - path - 1] = '-';
        name = file_base_name(absolute);
    }
    /* A snapshot in the hub's cache is named by its commit, and the folder above by its model. */
    char *repo = path == absolute ? strstr(absolute, "/models--") : NULL;
    if (repo && fnmatch("/models--*--*/snapshots/*", repo, FNM_PATHNAME) == 0) {
        *strchr(repo + 1, '/') = '\0';
        name = strstr(repo + strlen("/models--"), "--") + strlen("--");
    }
    size_t length = strlen(name);
    if (origin->kind == SOURCE_GGUF) {
        const char *part = strstr(name, "-00001-of-");
        length =
            part ? (size_t)(part - name) : length - (file_has_ending(name, ".gguf") ? strlen(".gguf") : 0);
    }
    return arena_copy(mem, name, length);
}

char *source_name_with(const model_source *origin, const char *adapter, arena *mem) {
    char *name = source_name(origin, mem);
    if (!name || !adapter)
        return name;
    const char *own = source_name(&(model_source){SOURCE_FOLDER, .path = adapter}, mem);
    return own ? arena_printf(mem, "%s-%s", name, own) : NULL;
}

bool source_check_output(const model_source *origin, const char *output, error *err) {
    gguf *file = origin->kind == SOURCE_GGUF ? gguf_open(origin->path, NULL) : NULL;
    bool ok = output_check(output, origin->path, err);
    for (size_t i = 0; ok && file && i < file->part_count; i++)
        ok = output_check(output, file->parts[i].path, err);
    gguf_close(file);
    return ok;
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
    for (size_t i = 0; ok && i < src->file->tensor_count; i++) {
        model_stack_groups(&src->meta, &src->file->tensors[i]);
        ok = array_push(&src->tensors, (source_tensor){.info = src->file->tensors[i]});
    }
    for (size_t i = 0; ok && i < src->file->part_count; i++)
        ok = array_push(&src->files, src->file->parts[i].path);
    return ok || fail_memory(err);
}

static const char *choose_adapter(const model_source *origin, const char *given) {
    if (origin->kind != SOURCE_FOLDER || !lora_in_folder(origin->path))
        return given;
    if (!given || file_is_same(given, origin->path))
        return origin->path;
    log_line(LOG_NOTE, "%s: merging %s in place of the adapter that is saved here", origin->path, given);
    return given;
}

static bool load(source *src, error *err) {
    src->name = source_name_with(&src->origin, source_separate_adapter(src), &src->mem);
    return (src->name || fail_memory(err)) &&
           (src->origin.kind == SOURCE_GGUF
                ? load_gguf(src, err)
                : source_load_folder(src, err) && source_import_folded(src, err)) &&
           (!src->adapter_folder || source_merge_adapter(src, err)) && source_import_settings(src, err) &&
           (!src->meta.failed || fail_memory(err));
}

source *source_open(const model_source *origin, const char *adapter, error *err) {
    source *src = calloc(1, sizeof *src);
    if (!src) {
        fail_memory(err);
        return NULL;
    }
    src->origin = *origin;
    src->adapter_folder = choose_adapter(origin, adapter);
    if (load(src, err))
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
    free(src->adapter_files.items);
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

stored_run source_stored_run(const source_tensor *t, size_t first, size_t count) {
    size_t rows = t->matrix.rows, row = t->experts ? first % rows : first;
    const reordering *order = &t->spec->row_order;
    stored_run run = {t->experts ? &t->experts[first / rows] : &t->matrix, reordered(order, row), 1};
    while (run.count < MIN(count, rows - row) && reordered(order, row + run.count) == run.first + run.count)
        run.count++;
    return run;
}

static bool read_stored(const source_tensor *t, size_t first, size_t count, float *out, read_scratch *scratch,
                        error *err) {
    for (size_t done = 0; done < count;) {
        stored_run run = source_stored_run(t, first + done, count - done);
        if (!stored_matrix_read(run.matrix, run.first, run.count, out + done * t->matrix.columns, scratch,
                                err))
            return false;
        done += run.count;
    }
    return true;
}

static bool read_side_by_side(const source_tensor *t, size_t first, size_t count, float *out,
                              read_scratch *scratch, error *err) {
    bool ok = true;
    for (size_t row = first; ok && row < first + count; row++, out += t->info.dims[0])
        ok = stored_matrix_read(&t->matrix, row, 1, out, scratch, err) &&
             stored_matrix_read(&t->right, row, 1, out + t->matrix.columns, scratch, err);
    return ok;
}

static bool read_base(const source_tensor *t, size_t first, size_t count, float *out, read_scratch *scratch,
                      error *err) {
    if (t->info.data)
        return read_encoded(&t->info, first, count, out, &scratch->bytes, err);
    if (t->right.values)
        return read_side_by_side(t, first, count, out, scratch, err);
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
    size_t stored_rows = tensor_rows(&t->info) - t->change.added_rows;
    size_t stored = first < stored_rows ? MIN(count, stored_rows - first) : 0;
    return (!stored || read_base(t, first, stored, out, scratch, err)) &&
           lora_change_rows(&t->change, t->spec, first, count, out, scratch, err);
}

bool source_blame(const source_tensor *t, error *err) {
    const safe_tensor *stored = t->matrix.values, *factor = t->change.right.values;
    const char *path = stored ? stored->file->path : t->info.file ? t->info.file->path : "config.json";
    return fail_in(err, "%s: tensor %s%s%s", path, stored ? stored->name : t->info.name,
                   factor ? ", merged with " : "", factor ? factor->file->path : "");
}
