#include "format/gguf_writer.h"

#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"
#include "base/report.h"
#include "base/util.h"

enum {
    VERSION = 3,
    COPY_BYTES = 1 << 20,
};

typedef struct part {
    const char *path;
    size_t first, count; /* its tensors */
    uint64_t data_start, data_size;
    atomic_file file;
} part;

struct gguf_writer {
    metadata meta;
    uint64_t alignment;
    tensor *tensors; /* `offset` is from the start of its part's data */
    size_t *part_of;
    size_t tensor_count;
    part *parts;
    size_t part_count;
    arena mem;
};

static void put_u32(buffer *out, uint32_t value) {
    buffer_append(out, &value, sizeof value);
}

static void put_u64(buffer *out, uint64_t value) {
    buffer_append(out, &value, sizeof value);
}

static void put_string(buffer *out, const char *text, size_t size) {
    put_u64(out, size);
    buffer_append(out, text, size);
}

static void put_entry(buffer *out, const meta_entry *entry) {
    put_string(out, entry->key, strlen(entry->key));
    if (entry->is_array)
        put_u32(out, META_ARRAY);
    put_u32(out, entry->type);
    if (entry->is_array)
        put_u64(out, entry->count);
    if (entry->type != META_STRING) {
        buffer_append(out, entry->values, entry->count * meta_type_size(entry->type));
        return;
    }
    const meta_string *strings = entry->values;
    for (size_t i = 0; i < entry->count; i++)
        put_string(out, strings[i].data, strings[i].size);
}

static void put_tensor(buffer *out, const tensor *t) {
    put_string(out, t->name, strlen(t->name));
    put_u32(out, (uint32_t)t->dim_count);
    buffer_append(out, t->dims, (size_t)t->dim_count * sizeof *t->dims);
    put_u32(out, t->type);
    put_u64(out, t->offset);
}

static bool put_header(buffer *out, const gguf_writer *writer, size_t index, error *err) {
    metadata own = {0};
    if (index > 0 && writer->alignment != GGUF_DEFAULT_ALIGNMENT)
        meta_set_u32(&own, "general.alignment", (uint32_t)writer->alignment);
    if (writer->part_count > 1) {
        meta_set_scalar(&own, "split.no", META_U16, &(uint16_t){(uint16_t)index});
        meta_set_scalar(&own, "split.count", META_U16, &(uint16_t){(uint16_t)writer->part_count});
        meta_set_scalar(&own, "split.tensors.count", META_I32, &(int32_t){(int32_t)writer->tensor_count});
    }
    const part *p = &writer->parts[index];
    size_t shared = index == 0 ? writer->meta.entries.count : 0;
    buffer_puts(out, "GGUF");
    put_u32(out, VERSION);
    put_u64(out, p->count);
    put_u64(out, shared + own.entries.count);
    for (size_t i = 0; i < shared; i++)
        put_entry(out, &writer->meta.entries.items[i]);
    for (size_t i = 0; i < own.entries.count; i++)
        put_entry(out, &own.entries.items[i]);
    for (size_t i = 0; i < p->count; i++)
        put_tensor(out, &writer->tensors[p->first + i]);
    out->failed |= own.failed || writer->meta.failed;
    meta_free(&own);
    return buffer_ok(out, err);
}

static bool place_tensor(gguf_writer *writer, const tensor *given, gguf_split split, error *err) {
    tensor *t = &writer->tensors[writer->tensor_count];
    *t = (tensor){.type = given->type, .dim_count = given->dim_count, .dims = {1, 1, 1, 1}};
    memcpy(t->dims, given->dims, (size_t)given->dim_count * sizeof *t->dims);
    t->name = arena_copy(&writer->mem, given->name, strlen(given->name));
    if (!t->name)
        return fail_memory(err);
    if (!tensor_set_size(t, err))
        return false;
    uint64_t padded = ROUND_UP(t->size, writer->alignment);
    part *p = &writer->parts[writer->part_count - 1];
    if (p->count &&
        (p->count == split.max_tensors || (split.max_bytes && p->data_size + padded > split.max_bytes))) {
        p = &writer->parts[writer->part_count++];
        p->first = writer->tensor_count;
    }
    t->offset = p->data_size;
    p->count++;
    writer->part_of[writer->tensor_count++] = writer->part_count - 1;
    return checked_add(p->data_size, padded, &p->data_size) || fail(err, "the tensors are impossibly large");
}

static bool lay_out_part(gguf_writer *writer, size_t index, const char *path, error *err) {
    part *p = &writer->parts[index];
    int stem = (int)strlen(path);
    stem -= stem >= 5 && strcmp(path + stem - 5, ".gguf") == 0 ? 5 : 0;
    p->path = writer->part_count == 1 ? arena_copy(&writer->mem, path, strlen(path))
                                      : arena_printf(&writer->mem, "%.*s-%05zu-of-%05zu.gguf", stem, path,
                                                     index + 1, writer->part_count);
    buffer header = {0};
    bool ok = put_header(&header, writer, index, err) && (p->path || fail_memory(err));
    p->data_start = ROUND_UP(header.size, writer->alignment);
    buffer_free(&header);
    return ok;
}

static bool lay_out(gguf_writer *writer, const char *path, const tensor *tensors, size_t count,
                    gguf_split split, error *err) {
    writer->tensors = ARENA_NEW(&writer->mem, tensor, count);
    writer->part_of = ARENA_NEW(&writer->mem, size_t, count);
    writer->parts = ARENA_NEW(&writer->mem, part, count + 1);
    if (!writer->tensors || !writer->part_of || !writer->parts)
        return fail_memory(err);
    writer->part_count = 1;
    if (!gguf_alignment(&writer->meta, &writer->alignment, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!place_tensor(writer, &tensors[i], split, err))
            return false;
    if (writer->part_count > GGUF_MAX_PARTS)
        return fail(err, "%zu parts are too many; allow larger ones", writer->part_count);
    for (size_t i = 0; i < writer->part_count; i++)
        if (!lay_out_part(writer, i, path, err))
            return false;
    return true;
}

static gguf_writer *plan(const char *path, const metadata *meta, const tensor *tensors, size_t count,
                         gguf_split split, bool keep_split_keys, error *err) {
    gguf_writer *writer = calloc(1, sizeof *writer);
    if (!writer) {
        fail_memory(err);
        return NULL;
    }
    for (size_t i = 0; i < meta->entries.count; i++)
        if (keep_split_keys || !gguf_is_split_key(meta->entries.items[i].key))
            meta_set(&writer->meta, &meta->entries.items[i]);
    writer->meta.failed |= meta->failed;
    if (lay_out(writer, path, tensors, count, split, err))
        return writer;
    fail_in(err, "%s", path);
    gguf_writer_free(writer);
    return NULL;
}

gguf_writer *gguf_writer_plan(const char *path, const metadata *meta, const tensor *tensors, size_t count,
                              gguf_split split, error *err) {
    return plan(path, meta, tensors, count, split, false, err);
}

uint64_t gguf_writer_size(const gguf_writer *writer) {
    uint64_t size = 0;
    for (size_t i = 0; i < writer->part_count; i++)
        size += writer->parts[i].data_start + writer->parts[i].data_size;
    return size;
}

size_t gguf_writer_part_count(const gguf_writer *writer) {
    return writer->part_count;
}

const char *gguf_writer_part_path(const gguf_writer *writer, size_t index) {
    return writer->parts[index].path;
}

bool gguf_writer_start(gguf_writer *writer, error *err) {
    if (writer->part_count > 1 && file_exists(writer->parts[0].path))
        return fail(
            err, "%s: already exists, and a split model is never replaced; remove it or choose another name",
            writer->parts[0].path);
    for (part *p = writer->parts; p < writer->parts + writer->part_count; p++)
        if (!atomic_file_create(&p->file, p->path, p->data_start + p->data_size, 0666, err))
            return false;
    return true;
}

bool gguf_writer_put(const gguf_writer *writer, size_t tensor_index, uint64_t offset, const void *data,
                     size_t size, error *err) {
    const tensor *t = &writer->tensors[tensor_index];
    const part *p = &writer->parts[writer->part_of[tensor_index]];
    if (offset > t->size || size > t->size - offset)
        return fail(err, "%s: a write passes the end of tensor %s", p->path, t->name);
    return atomic_file_write_at(&p->file, p->data_start + t->offset + offset, data, size, err);
}

void gguf_writer_amend(gguf_writer *writer, const metadata *changes) {
    meta_set_all(&writer->meta, changes);
}

static bool commit_part(gguf_writer *writer, size_t index, error *err) {
    part *p = &writer->parts[index];
    buffer header = {0};
    bool ok = put_header(&header, writer, index, err);
    if (ok && ROUND_UP(header.size, writer->alignment) != p->data_start)
        ok = fail(err, "%s: the metadata changed size after the file was laid out", p->path);
    ok = ok && atomic_file_write_at(&p->file, 0, header.data, header.size, err) &&
         atomic_file_commit(&p->file, true, err);
    buffer_free(&header);
    return ok;
}

bool gguf_writer_commit(gguf_writer *writer, error *err) {
    for (size_t i = writer->part_count; i-- > 0;)
        if (!commit_part(writer, i, err))
            return false;
    return true;
}

void gguf_writer_free(gguf_writer *writer) {
    if (!writer)
        return;
    for (size_t i = 0; i < writer->part_count; i++)
        atomic_file_discard(&writer->parts[i].file);
    meta_free(&writer->meta);
    arena_free(&writer->mem);
    free(writer);
}

static bool copy_tensors(const gguf_writer *writer, const tensor *tensors, error *err) {
    void *chunk = malloc(COPY_BYTES);
    progress job = {.label = "writing", .total = writer->parts[0].data_size};
    bool ok = chunk || fail_memory(err);
    for (size_t i = 0; ok && i < writer->tensor_count; i++) {
        const tensor *placed = &writer->tensors[i];
        for (size_t at = 0; ok && at < placed->size; at += COPY_BYTES) {
            size_t size = MIN(placed->size - at, (size_t)COPY_BYTES);
            ok = tensor_read(&tensors[i], at, chunk, size, err) &&
                 gguf_writer_put(writer, i, at, chunk, size, err) &&
                 progress_set(&job, placed->offset + at + size, err);
        }
    }
    progress_end(&job);
    free(chunk);
    return ok;
}

static bool save_and_free(gguf_writer *writer, const tensor *tensors, error *err) {
    bool ok = writer && gguf_writer_start(writer, err) && copy_tensors(writer, tensors, err) &&
              gguf_writer_commit(writer, err);
    gguf_writer_free(writer);
    return ok;
}

bool gguf_save(const char *path, const metadata *meta, const tensor *tensors, size_t count, error *err) {
    return save_and_free(plan(path, meta, tensors, count, (gguf_split){0}, false, err), tensors, err);
}

bool gguf_save_part(const char *path, const metadata *meta, const tensor *tensors, size_t count, error *err) {
    return save_and_free(plan(path, meta, tensors, count, (gguf_split){0}, true, err), tensors, err);
}
