#include "format/safetensors.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file_watch.h"
#include "base/json.h"
#include "base/util.h"

enum {
    HEADER_LIMIT = 100000000, /* the format's own */
};

static const char index_name[] = "model.safetensors.index.json";

static size_t dtype_size(const char *dtype) {
    static const struct {
        const char *name;
        size_t size;
    } known[] = {
        {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
        {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},     {"I32", 4},
        {"F32", 4},  {"U64", 8}, {"I64", 8}, {"F64", 8},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(known[i].name, dtype) == 0)
            return known[i].size;
    return 0;
}

static bool get_size(const json_t *array, size_t index, uint64_t *out) {
    const json_t *value = json_array_get(array, index);
    *out = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool read_shape(safe_tensor *t, const json_t *shape) {
    if (!json_is_array(shape) || json_array_size(shape) > SAFE_MAX_DIMS)
        return false;
    t->dim_count = (int)json_array_size(shape);
    t->value_count = 1;
    for (int d = 0; d < t->dim_count; d++)
        if (!get_size(shape, (size_t)d, &t->shape[d]) ||
            !checked_mul(t->value_count, t->shape[d], &t->value_count))
            return false;
    return true;
}

static bool add_tensor(safetensors *set, const mapped_file *file, uint64_t data_start, const char *name,
                       const json_t *entry, error *err) {
    const char *dtype = json_member_string(entry, "dtype");
    const json_t *range = json_member(entry, "data_offsets");
    safe_tensor t = {.file = file, .value_size = dtype ? dtype_size(dtype) : 0};
    uint64_t begin, end, size;
    if (!dtype || !read_shape(&t, json_member(entry, "shape")) || !get_size(range, 0, &begin) ||
        !get_size(range, 1, &end) || end < begin || !checked_mul(t.value_count, t.value_size, &size))
        return fail(err, "%s: the header's entry for tensor %s is damaged; download the file again",
                    file->path, name);
    if (t.value_size && size != end - begin)
        return fail(err,
                    "%s: tensor %s has %" PRIu64 " bytes but its shape needs %" PRIu64 "; download it again",
                    file->path, name, end - begin, size);
    if (data_start + end > file->size)
        return fail(err, "%s: tensor %s ends at byte %" PRIu64 " but the file has %zu; download it again",
                    file->path, name, data_start + end, file->size);
    t.offset = data_start + begin;
    t.name = arena_copy(&set->mem, name, strlen(name));
    t.dtype = arena_copy(&set->mem, dtype, strlen(dtype));
    return (t.name && t.dtype && array_push(&set->tensors, t)) || fail_memory(err);
}

static json_t *read_header(const mapped_file *file, uint64_t *data_start, error *err) {
    uint64_t size = 0;
    if (file->size > sizeof size)
        memcpy(&size, file->data, sizeof size);
    *data_start = sizeof size + size;
    if (size == 0 || file->data[sizeof size] != '{') {
        fail(err, "%s: is not a safetensors file; download it again", file->path);
        return NULL;
    }
    if (size > file->size - sizeof size) {
        fail(err, "%s: the header runs past the end of the file (%zu bytes); download it again", file->path,
             file->size);
        return NULL;
    }
    if (size > HEADER_LIMIT) {
        fail(err, "%s: the header is above the format's limit of %d bytes; download it again", file->path,
             HEADER_LIMIT);
        return NULL;
    }
    error cause;
    json_t *header = json_parse((const char *)file->data + sizeof size, size, file->path, &cause);
    if (!header)
        fail(err, "%s; the header is damaged, so download the file again", cause.message);
    return header;
}

static bool add_file(safetensors *set, const char *path, error *err) {
    mapped_file *file = &set->files[set->file_count++];
    if (!file_map(file, path, err) || !file_watch_start(file, err) ||
        !file_reject_lfs_pointer(path, file->data, file->size, err))
        return false;
    uint64_t data_start;
    json_t *header = read_header(file, &data_start, err), *entry;
    const char *name;
    bool ok = header != NULL;
    const char *format = json_member_string(json_member(header, "__metadata__"), "format");
    set->saved_by_mlx |= format && strcmp(format, "mlx") == 0;
    json_object_foreach (header, name, entry)
        ok = ok && (strcmp(name, "__metadata__") == 0 || add_tensor(set, file, data_start, name, entry, err));
    json_decref(header);
    return ok;
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const safe_tensor *)a)->name, ((const safe_tensor *)b)->name);
}

bool safetensors_sort(safetensors *set, error *err) {
    safe_tensor *all = set->tensors.items;
    if (all)
        qsort(all, set->tensors.count, sizeof *all, compare_tensors);
    for (size_t i = 1; all && i < set->tensors.count; i++)
        if (compare_tensors(&all[i - 1], &all[i]) == 0)
            return fail(err, "%s: tensor %s is also in %s; download the model again", all[i].file->path,
                        all[i].name, all[i - 1].file->path);
    return true;
}

bool safetensors_open_file(safetensors *set, const char *path, error *err) {
    *set = (safetensors){0};
    set->files = ARENA_NEW(&set->mem, mapped_file, 1);
    if (!set->files)
        return fail_memory(err);
    return add_file(set, path, err) && safetensors_sort(set, err);
}

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* `names` is sorted, and has each shard once for every tensor in it. */
static bool add_shards(safetensors *set, const char *folder, const char **names, size_t count, error *err) {
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && strcmp(names[i - 1], names[i]) == 0)
            continue;
        const char *path = arena_printf(&set->mem, "%s/%s", folder, names[i]);
        if (!path)
            return fail_memory(err);
        if (!file_exists(path))
            return fail(err, "%s: is missing, though %s lists it; download it", path, index_name);
        if (!add_file(set, path, err))
            return false;
    }
    return safetensors_sort(set, err);
}

static bool open_shards(safetensors *set, const char *folder, json_t *weight_map, error *err) {
    size_t count = 0;
    const char **names = ARENA_NEW(&set->mem, const char *, json_object_size(weight_map)), *name;
    set->files = ARENA_NEW(&set->mem, mapped_file, json_object_size(weight_map) + SAFE_MAX_MODULES);
    if (!names || !set->files)
        return fail_memory(err);
    json_t *shard;
    json_object_foreach (weight_map, name, shard) {
        names[count] = json_string_value(shard);
        if (!names[count] || strchr(names[count], '/'))
            return fail(err, "%s/%s: tensor %s must be in a file of the same folder", folder, index_name,
                        name);
        count++;
    }
    if (count == 0)
        return fail(err, "%s/%s: has no weight_map; download it again", folder, index_name);
    qsort(names, count, sizeof *names, compare_strings);
    if (!add_shards(set, folder, names, count, err))
        return false;
    json_object_foreach (weight_map, name, shard)
        if (!safetensors_find(set, name))
            return fail(err, "%s/%s: lacks tensor %s, though %s puts it there; download both again", folder,
                        json_string_value(shard), name, index_name);
    return true;
}

static bool folder_has(const char *folder, const char *pattern) {
    DIR *listing = opendir(folder);
    bool found = false;
    for (const struct dirent *entry; listing && !found && (entry = readdir(listing));)
        found = fnmatch(pattern, entry->d_name, 0) == 0;
    if (listing)
        closedir(listing);
    return found;
}

static bool explain_absence(const char *folder, error *err) {
    if (folder_has(folder, "model-*-of-*.safetensors"))
        return fail(err, "%s/%s: is missing; download it beside the shards", folder, index_name);
    if (folder_has(folder, "pytorch_model*.bin") || folder_has(folder, "*.pth") || folder_has(folder, "*.pt"))
        return fail(err,
                    "%s: has only pickle weights, which can run code and are never read; load the model with "
                    "transformers and call save_pretrained() to get safetensors",
                    folder);
    return fail(err, "%s: has neither model.safetensors nor %s; download the weights", folder, index_name);
}

bool safetensors_open_folder(safetensors *set, const char *folder, error *err) {
    *set = (safetensors){0};
    const char *single = arena_printf(&set->mem, "%s/model.safetensors", folder);
    const char *index_path = arena_printf(&set->mem, "%s/%s", folder, index_name);
    set->files = ARENA_NEW(&set->mem, mapped_file, 1 + SAFE_MAX_MODULES);
    if (!single || !index_path || !set->files)
        return fail_memory(err);
    if (file_exists(single))
        return add_file(set, single, err) && safetensors_sort(set, err);
    if (!file_exists(index_path))
        return explain_absence(folder, err);
    json_t *index = json_read_object(index_path, err);
    bool ok = index && open_shards(set, folder, json_member(index, "weight_map"), err);
    json_decref(index);
    return ok;
}

bool safetensors_add_module(safetensors *set, const char *folder, const char *module, error *err) {
    const char *inside = arena_printf(&set->mem, "%s/%s", folder, module);
    const char *path = arena_printf(&set->mem, "%s/%s/model.safetensors", folder, module);
    size_t first = set->tensors.count;
    if (!inside || !path)
        return fail_memory(err);
    if (!(file_exists(path) ? add_file(set, path, err) : explain_absence(inside, err)))
        return false;
    for (size_t i = first; i < set->tensors.count; i++) {
        safe_tensor *t = &set->tensors.items[i];
        t->name = arena_printf(&set->mem, "%s/%s", module, t->name);
        if (!t->name)
            return fail_memory(err);
    }
    return safetensors_sort(set, err);
}

void safetensors_close(safetensors *set) {
    for (size_t i = 0; i < set->file_count; i++)
        file_unmap(&set->files[i]);
    free(set->tensors.items);
    arena_free(&set->mem);
    *set = (safetensors){0};
}

const safe_tensor *safetensors_find(const safetensors *set, const char *name) {
    if (!set->tensors.items)
        return NULL;
    return bsearch(&(safe_tensor){.name = name}, set->tensors.items, set->tensors.count, sizeof(safe_tensor),
                   compare_tensors);
}
