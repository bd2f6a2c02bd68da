#include "format/imatrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "format/gguf_writer.h"

static const char sums_suffix[] = ".in_sum2", counts_suffix[] = ".counts";

void imatrix_free(imatrix *matrix) {
    free(matrix->entries.items);
    meta_free(&matrix->notes);
    arena_free(&matrix->mem);
    *matrix = (imatrix){0};
}

imatrix_entry *imatrix_add(imatrix *matrix, const char *name, size_t columns, size_t matrices) {
    imatrix_entry entry = {
        .name = arena_copy(&matrix->mem, name, strlen(name)),
        .columns = columns,
        .matrices = matrices,
        .sums = arena_alloc(&matrix->mem, columns, matrices * sizeof(float)),
        .counts = ARENA_NEW(&matrix->mem, float, matrices),
    };
    if (!entry.name || !entry.sums || !entry.counts || !array_push(&matrix->entries, entry))
        return NULL;
    return &matrix->entries.items[matrix->entries.count - 1];
}

static int compare_entries(const void *a, const void *b) {
    return strcmp(((const imatrix_entry *)a)->name, ((const imatrix_entry *)b)->name);
}

const imatrix_entry *imatrix_find(const imatrix *matrix, const char *name) {
    return bsearch(&(imatrix_entry){.name = name}, matrix->entries.items, matrix->entries.count,
                   sizeof(imatrix_entry), compare_entries);
}

void imatrix_means(const imatrix_entry *entry, size_t first, size_t count, float *out) {
    for (size_t done = 0; done < count;) {
        size_t matrix = (first + done) / entry->columns;
        float inputs = roundf(entry->counts[matrix]);
        for (size_t end = MIN(count, (matrix + 1) * entry->columns - first); done < end; done++)
            out[done] = inputs > 0 ? entry->sums[first + done] / inputs : 1;
    }
}

static bool add_from_gguf(imatrix *out, const gguf *file, const tensor *sums, size_t stem, error *err) {
    const char *name = arena_copy(&out->mem, sums->name, stem);
    const char *counts_name = name ? arena_printf(&out->mem, "%s%s", name, counts_suffix) : NULL;
    if (!counts_name)
        return fail_memory(err);
    const tensor *counts = gguf_find_tensor(file, counts_name);
    if (!counts || counts->type != TYPE_F32 || sums->type != TYPE_F32 || sums->size % counts->size)
        return fail(err, "%s: the sums and counts of tensor %s don't belong together; compute it again",
                    file->path, name);
    imatrix_entry *entry = imatrix_add(out, name, sums->size / counts->size, counts->size / sizeof(float));
    if (!entry)
        return fail_memory(err);
    return tensor_read(sums, 0, entry->sums, sums->size, err) &&
           tensor_read(counts, 0, entry->counts, counts->size, err);
}

static uint32_t count_key(const metadata *meta, const char *key) {
    int64_t value = 0;
    meta_get_int(meta, key, &value);
    return (uint32_t)value;
}

static bool read_gguf(imatrix *out, const char *path, error *err) {
    gguf *file = gguf_open(path, err);
    if (!file)
        return false;
    bool ok = true;
    for (const tensor *t = file->tensors; ok && t < file->tensors + file->tensor_count; t++) {
        const char *suffix = strrchr(t->name, '.');
        if (suffix && strcmp(suffix, sums_suffix) == 0)
            ok = add_from_gguf(out, file, t, (size_t)(suffix - t->name), err);
    }
    out->chunk_count = count_key(&file->meta, "imatrix.chunk_count");
    out->chunk_size = count_key(&file->meta, "imatrix.chunk_size");
    gguf_close(file);
    return ok;
}

/* The unread part of a .dat file. */
typedef struct dat_rest {
    const uint8_t *data;
    size_t size;
} dat_rest;

static const void *take(dat_rest *rest, size_t size) {
    if (size > rest->size)
        return NULL;
    rest->data += size;
    rest->size -= size;
    return rest->data - size;
}

static bool take_count(dat_rest *rest, uint32_t *out) {
    const void *bytes = take(rest, sizeof *out);
    if (bytes)
        memcpy(out, bytes, sizeof *out);
    return bytes && *out <= INT32_MAX;
}

static const char *take_text(dat_rest *rest, arena *mem) {
    uint32_t size;
    const void *text = take_count(rest, &size) ? take(rest, size) : NULL;
    return text ? arena_copy(mem, text, size) : NULL;
}

static bool fail_as_foreign(const char *path, error *err) {
    return fail(err, "%s: is not an importance matrix, or is cut short; make one with `ingot imatrix`", path);
}

static bool parse_dat(imatrix *out, dat_rest rest, const char *path, error *err) {
    uint32_t entries;
    if (!take_count(&rest, &entries))
        return fail_as_foreign(path, err);
    for (uint32_t i = 0; i < entries; i++) {
        uint32_t calls, columns;
        const char *name = take_text(&rest, &out->mem);
        if (!name || !take_count(&rest, &calls) || !take_count(&rest, &columns) || columns == 0)
            return fail_as_foreign(path, err);
        const void *sums = take(&rest, columns * sizeof(float));
        if (!sums)
            return fail_as_foreign(path, err);
        imatrix_entry *entry = imatrix_add(out, name, columns, 1);
        if (!entry)
            return fail_memory(err);
        memcpy(entry->sums, sums, columns * sizeof(float));
        entry->counts[0] = (float)MAX(calls, 1u); /* a call count of 0 marks values that are means */
    }
    take_count(&rest, &out->chunk_count); /* the oldest files end before this */
    return true;
}

static bool read_dat(imatrix *out, const char *path, error *err) {
    mapped_file file;
    if (!file_map(&file, path, err))
        return false;
    bool ok = file_reject_lfs_pointer(path, file.data, file.size, err) &&
              parse_dat(out, (dat_rest){file.data, file.size}, path, err);
    file_unmap(&file);
    return ok;
}

static bool all_usable(const float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i]) || values[i] < 0)
            return false;
    return true;
}

bool imatrix_read(imatrix *out, const char *path, error *err) {
    *out = (imatrix){0};
    if (!(gguf_has_magic(path) ? read_gguf(out, path, err) : read_dat(out, path, err)))
        return false;
    if (out->entries.count == 0)
        return fail_as_foreign(path, err);
    qsort(out->entries.items, out->entries.count, sizeof(imatrix_entry), compare_entries);
    for (const imatrix_entry *e = out->entries.items; e < out->entries.items + out->entries.count; e++)
        if (!all_usable(e->sums, e->columns * e->matrices) || !all_usable(e->counts, e->matrices))
            return fail(err,
                        "%s: the entry for tensor %s holds NaN, infinity or a negative sum; compute it again",
                        path, e->name);
    return true;
}

static tensor stored_array(const char *name, const float *values, size_t columns, size_t rows) {
    return (tensor){.name = name,
                    .type = TYPE_F32,
                    .dim_count = rows > 1 ? 2 : 1,
                    .dims = {columns, rows, 1, 1},
                    .data = values};
}

void imatrix_set_datasets(metadata *meta) {
    static const char name[] = "corpus";
    meta_set_array(meta, IMATRIX_DATASETS_KEY, META_STRING, &(meta_string){name, strlen(name)}, 1);
}

bool imatrix_write(const imatrix *matrix, const char *path, error *err) {
    metadata meta = {0};
    meta_set_string(&meta, "general.type", "imatrix");
    imatrix_set_datasets(&meta);
    meta_set_u32(&meta, "imatrix.chunk_count", matrix->chunk_count);
    meta_set_u32(&meta, "imatrix.chunk_size", matrix->chunk_size);
    meta_set_all(&meta, &matrix->notes);
    tensor *tensors = ARENA_NEW(&meta.mem, tensor, 2 * matrix->entries.count);
    bool ok = tensors != NULL;
    for (size_t i = 0; ok && i < matrix->entries.count; i++) {
        const imatrix_entry *e = &matrix->entries.items[i];
        const char *sums = arena_printf(&meta.mem, "%s%s", e->name, sums_suffix);
        const char *counts = arena_printf(&meta.mem, "%s%s", e->name, counts_suffix);
        tensors[2 * i] = stored_array(sums, e->sums, e->columns, e->matrices);
        tensors[2 * i + 1] = stored_array(counts, e->counts, 1, e->matrices);
        ok = sums && counts;
    }
    ok = (ok || fail_memory(err)) && gguf_save(path, &meta, tensors, 2 * matrix->entries.count, err);
    meta_free(&meta);
    return ok;
}
