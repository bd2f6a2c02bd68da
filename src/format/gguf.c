#include "format/gguf.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file_watch.h"
#include "base/system.h"
#include "base/util.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "model files are read in place");

enum {
    NAME_LIMIT = 65535,
    SMALLEST_KEY = 13, /* in bytes; these bound a count in the header by the file's size */
    SMALLEST_TENSOR = 24,
};

/* Reads one part's header. Messages leave out the path, which read_part() adds. */
typedef struct cursor {
    const mapped_file *file;
    size_t at;
    arena *names;
    error *err;
} cursor;

static bool has_room(const cursor *c, uint64_t count, size_t size) {
    if (count <= (c->file->size - c->at) / size)
        return true;
    return fail(c->err, "the header runs past the end of the file (%zu bytes); download it again",
                c->file->size);
}

static bool take(cursor *c, void *out, size_t size) {
    if (!has_room(c, size, 1))
        return false;
    memcpy(out, c->file->data + c->at, size);
    c->at += size;
    return true;
}

/* The result points into the file and has no NUL. */
static bool take_string(cursor *c, meta_string *out) {
    uint64_t size;
    if (!take(c, &size, sizeof size) || !has_room(c, size, 1))
        return false;
    *out = (meta_string){(const char *)c->file->data + c->at, size};
    c->at += size;
    return true;
}

static bool take_name(cursor *c, const char **out) {
    meta_string name;
    if (!take_string(c, &name))
        return false;
    if (name.size == 0 || name.size > NAME_LIMIT || memchr(name.data, 0, name.size))
        return fail(c->err, "the name before byte %zu is damaged; download the file again", c->at);
    *out = arena_copy(c->names, name.data, name.size);
    return *out || fail_memory(c->err);
}

static bool take_strings(cursor *c, meta_entry *entry, metadata *meta) {
    if (!has_room(c, entry->count, sizeof(uint64_t)))
        return false;
    meta_string *strings = calloc(entry->count + 1, sizeof *strings);
    bool ok = strings || fail_memory(c->err);
    for (size_t i = 0; ok && i < entry->count; i++)
        ok = take_string(c, &strings[i]);
    if (ok)
        meta_set(meta, &(meta_entry){entry->key, META_STRING, entry->is_array, entry->count, strings});
    free(strings);
    return ok;
}

static bool take_entry(cursor *c, metadata *meta) {
    meta_entry entry = {0};
    uint32_t type;
    uint64_t count = 1;
    if (!take_name(c, &entry.key) || !take(c, &type, sizeof type))
        return false;
    entry.is_array = type == META_ARRAY;
    if (entry.is_array && !(take(c, &type, sizeof type) && take(c, &count, sizeof count)))
        return false;
    if (type > META_F64 || type == META_ARRAY)
        return fail(c->err, "key %s has values of unsupported type %" PRIu32, entry.key, type);
    if (meta_find(meta, entry.key))
        return fail(c->err, "key %s appears twice; convert the model again", entry.key);
    entry.type = type;
    entry.count = count;
    if (type == META_STRING)
        return take_strings(c, &entry, meta);
    if (!has_room(c, count, meta_type_size(type)))
        return false;
    entry.values = c->file->data + c->at;
    c->at += count * meta_type_size(type);
    meta_set(meta, &entry);
    return true;
}

static bool take_tensor(cursor *c, tensor *t) {
    *t = (tensor){.dims = {1, 1, 1, 1}, .file = c->file};
    uint32_t dim_count, type;
    if (!take_name(c, &t->name) || !take(c, &dim_count, sizeof dim_count))
        return false;
    if (dim_count > TENSOR_MAX_DIMS)
        return fail(c->err, "tensor %s has %" PRIu32 " dimensions; GGUF allows %d", t->name, dim_count,
                    TENSOR_MAX_DIMS);
    if (!take(c, t->dims, dim_count * sizeof *t->dims) || !take(c, &type, sizeof type) ||
        !take(c, &t->offset, sizeof t->offset))
        return false;
    if (!type_layout_of(type))
        return fail(c->err, "tensor %s has unknown type %" PRIu32 "; use another quant of this model",
                    t->name, type);
    t->type = type;
    t->dim_count = MAX((int)dim_count, 1);
    return tensor_set_size(t, c->err);
}

/* Turns offsets from the start of the data into places in the file. */
static bool place_tensors(const cursor *c, tensor *tensors, size_t count, uint64_t alignment) {
    uint64_t start = ROUND_UP(c->at, alignment), total = 0, end;
    for (tensor *t = tensors; t < tensors + count; t++) {
        if (t->offset % alignment || !checked_add(t->offset, start, &t->offset) ||
            !checked_add(t->offset, t->size, &end))
            return fail(c->err, "tensor %s has an impossible offset; download the file again", t->name);
        if (end > c->file->size)
            return fail(c->err, "tensor %s ends at byte %" PRIu64 " but the file has %zu; download it again",
                        t->name, end, c->file->size);
        total += t->size;
        if (total > c->file->size - start)
            return fail(c->err, "tensor %s overlaps another; download the file again", t->name);
        t->data = c->file->data + t->offset;
    }
    return true;
}

static bool take_version(cursor *c) {
    char magic[4];
    uint32_t version;
    if (!take(c, magic, sizeof magic) || memcmp(magic, "GGUF", sizeof magic) != 0)
        return fail(c->err, "is not a GGUF file; give a GGUF, or the folder of a Hugging Face model");
    if (!take(c, &version, sizeof version))
        return false;
    if (version && (version & 0xffff) == 0)
        return fail(c->err, "is a big-endian GGUF; use the little-endian file");
    if (version != 2 && version != 3)
        return fail(c->err, "is GGUF version %" PRIu32 ", not 2 or 3; convert the model again", version);
    return true;
}

static bool take_header(cursor *c, gguf *file, metadata *meta) {
    uint64_t tensor_count, key_count, alignment;
    if (!take_version(c) || !take(c, &tensor_count, sizeof tensor_count) ||
        !take(c, &key_count, sizeof key_count) || !has_room(c, key_count, SMALLEST_KEY))
        return false;
    for (uint64_t i = 0; i < key_count; i++)
        if (!take_entry(c, meta))
            return false;
    if (meta->failed)
        return fail_memory(c->err);
    if (!gguf_alignment(meta, &alignment, c->err) || !has_room(c, tensor_count, SMALLEST_TENSOR))
        return false;
    tensor *all = realloc(file->tensors, (file->tensor_count + tensor_count + 1) * sizeof *all);
    if (!all)
        return fail_memory(c->err);
    file->tensors = all;
    tensor *added = all + file->tensor_count;
    for (uint64_t i = 0; i < tensor_count; i++)
        if (!take_tensor(c, &added[i]))
            return false;
    file->tensor_count += tensor_count;
    return place_tensors(c, added, tensor_count, alignment);
}

static bool read_part(gguf *file, const char *path, metadata *meta, error *err) {
    mapped_file *part = &file->parts[file->part_count++];
    if (!file_map(part, path, err) || !file_watch_start(part, err) ||
        !file_reject_lfs_pointer(path, part->data, part->size, err))
        return false;
    cursor c = {.file = part, .names = &file->mem, .err = err};
    if (!take_header(&c, file, meta))
        return fail_in(err, "%s", path);
    system_drop_mapped(part->data, c.at);
    return file_check_unchanged(part, err);
}

static int64_t int_or(const metadata *meta, const char *key, int64_t fallback) {
    meta_get_int(meta, key, &fallback);
    return fallback;
}

static bool read_later_part(gguf *file, int stem, int count, error *err) {
    int index = (int)file->part_count;
    const char *path = arena_printf(&file->mem, "%.*s-%05d-of-%05d.gguf", stem, file->path, index + 1, count);
    if (!path)
        return fail_memory(err);
    if (!file_exists(path))
        return fail(err, "%s: is missing; put all %d parts of the model in one folder", path, count);
    metadata meta = {0};
    bool ok = read_part(file, path, &meta, err);
    if (ok && (int_or(&meta, "split.no", -1) != index || int_or(&meta, "split.count", 0) != count))
        ok = fail(err, "%s: is not part %d of %d inside; download it again", path, index + 1, count);
    meta_free(&meta);
    return ok;
}

static bool read_later_parts(gguf *file, error *err) {
    int64_t count = int_or(&file->meta, "split.count", 1);
    if (count <= 1)
        return true;
    if (count > GGUF_MAX_PARTS)
        return fail(err, "%s: split.count is %" PRId64 "; download the file again", file->path, count);
    char suffix[48];
    int length = snprintf(suffix, sizeof suffix, "-00001-of-%05d.gguf", (int)count);
    int stem = (int)strlen(file->path) - length;
    if (int_or(&file->meta, "split.no", 0) != 0)
        return fail(err, "%s: is a later part of a split model; give the part that ends in %s", file->path,
                    suffix);
    if (stem < 0 || strcmp(file->path + stem, suffix) != 0)
        return fail(err, "%s: is the first part of a split model, so its name must end in %s", file->path,
                    suffix);
    mapped_file *parts = ARENA_NEW(&file->mem, mapped_file, count);
    if (!parts)
        return fail_memory(err);
    parts[0] = file->parts[0];
    file->parts = parts;
    for (size_t i = 0; i < file->tensor_count; i++)
        file->tensors[i].file = parts;
    while (file->part_count < (size_t)count)
        if (!read_later_part(file, stem, (int)count, err))
            return false;
    int64_t promised = int_or(&file->meta, "split.tensors.count", (int64_t)file->tensor_count);
    return promised == (int64_t)file->tensor_count ||
           fail(err, "%s: the parts hold %zu tensors, not %" PRId64 "; download them again", file->path,
                file->tensor_count, promised);
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const tensor *const *)a)->name, (*(const tensor *const *)b)->name);
}

static bool index_names(gguf *file, error *err) {
    file->by_name = ARENA_NEW(&file->mem, const tensor *, file->tensor_count);
    if (!file->by_name)
        return fail_memory(err);
    for (size_t i = 0; i < file->tensor_count; i++)
        file->by_name[i] = &file->tensors[i];
    qsort(file->by_name, file->tensor_count, sizeof *file->by_name, compare_names);
    for (size_t i = 1; i < file->tensor_count; i++)
        if (compare_names(&file->by_name[i - 1], &file->by_name[i]) == 0)
            return fail(err, "%s: tensor %s appears twice; convert the model again", file->path,
                        file->by_name[i]->name);
    return true;
}

gguf *gguf_open(const char *path, error *err) {
    gguf *file = calloc(1, sizeof *file);
    if (file) {
        file->path = arena_copy(&file->mem, path, strlen(path));
        file->parts = ARENA_NEW(&file->mem, mapped_file, 1);
    }
    if (!file || !file->path || !file->parts)
        fail_memory(err);
    else if (read_part(file, path, &file->meta, err) && read_later_parts(file, err) && index_names(file, err))
        return file;
    gguf_close(file);
    return NULL;
}

gguf *gguf_adopt(const char *label, const metadata *meta, tensor *tensors, size_t count, error *err) {
    gguf *file = malloc(sizeof *file);
    if (!file) {
        free(tensors);
        fail_memory(err);
        return NULL;
    }
    *file = (gguf){.path = label, .tensors = tensors, .tensor_count = count};
    meta_set_all(&file->meta, meta);
    if ((!file->meta.failed || fail_memory(err)) && index_names(file, err))
        return file;
    gguf_close(file);
    return NULL;
}

void gguf_close(gguf *file) {
    if (!file)
        return;
    for (size_t i = 0; i < file->part_count; i++)
        file_unmap(&file->parts[i]);
    meta_free(&file->meta);
    free(file->tensors);
    arena_free(&file->mem);
    free(file);
}

const tensor *gguf_find_tensor(const gguf *file, const char *name) {
    const tensor *wanted = &(tensor){.name = name};
    const tensor **found = bsearch(&wanted, file->by_name, file->tensor_count, sizeof wanted, compare_names);
    return found ? *found : NULL;
}

bool gguf_probe_tensors(const gguf *file, error *err) {
    if (!file->part_count || file_watch_has_probes(file->parts))
        return true;
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++)
        if (t->file && !file_watch_add_probe(t->file, t->offset + t->size / 2, err))
            return false;
    return file_watch_add_probe(file->parts, 0, err);
}

bool gguf_check_unchanged(const gguf *file, error *err) {
    for (size_t i = 0; i < file->part_count; i++)
        if (!file_check_unchanged(&file->parts[i], err))
            return false;
    return true;
}

bool gguf_has_magic(const char *path) {
    mapped_file file;
    if (!file_map(&file, path, NULL))
        return false;
    bool found = file.size >= 4 && memcmp(file.data, "GGUF", 4) == 0;
    file_unmap(&file);
    return found;
}

bool gguf_alignment(const metadata *meta, uint64_t *out, error *err) {
    static const char key[] = "general.alignment";
    int64_t value = meta_find(meta, key) ? int_or(meta, key, 0) : GGUF_DEFAULT_ALIGNMENT;
    /* With less than 8, the mapped values could be misaligned. */
    if (value < 8 || value > 1 << 30 || (value & (value - 1)))
        return fail(err, "%s must be a power of two from 8 up", key);
    *out = (uint64_t)value;
    return true;
}

bool gguf_is_split_key(const char *key) {
    return !strcmp(key, "split.no") || !strcmp(key, "split.count") || !strcmp(key, "split.tensors.count");
}
