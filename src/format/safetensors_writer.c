#include "format/safetensors_writer.h"

#include <stdlib.h>

#include "base/atomic_file.h"
#include "base/json.h"
#include "base/util.h"

typedef struct shard {
    const char *name;
    size_t first, count; /* its tensors */
    buffer header;       /* all that comes before the data */
    uint64_t data_size;
    atomic_file file;
} shard;

typedef struct placement {
    const shard *home;
    uint64_t offset, size; /* from the start of that shard's data */
} placement;

struct safe_writer {
    const safe_tensor *tensors;
    placement *places;
    size_t tensor_count;
    shard *shards;
    size_t shard_count;
    arena mem;
};

static bool place_tensor(safe_writer *writer, size_t index, uint64_t shard_bytes, error *err) {
    const safe_tensor *t = &writer->tensors[index];
    uint64_t size = t->value_size;
    for (int d = 0; d < t->dim_count; d++)
        if (!checked_mul(size, t->shape[d], &size) || size > INT64_MAX / writer->tensor_count)
            return fail(err, "tensor %s is impossibly large", t->name);
    shard *s = &writer->shards[writer->shard_count - 1];
    if (s->count && s->data_size + size > shard_bytes) {
        s = &writer->shards[writer->shard_count++];
        s->first = index;
    }
    writer->places[index] = (placement){s, s->data_size, size};
    s->data_size += size;
    s->count++;
    return true;
}

static json_t *describe(const safe_tensor *t, const placement *place) {
    json_t *shape = json_array();
    for (int d = 0; d < t->dim_count; d++)
        shape = json_appended(shape, json_integer((json_int_t)t->shape[d]));
    return json_pack("{ss so s[II]}", "dtype", t->dtype, "shape", shape, "data_offsets",
                     (json_int_t)place->offset, (json_int_t)place->offset + (json_int_t)place->size);
}

static bool make_header(const safe_writer *writer, shard *s, const char *format, error *err) {
    json_t *entries = json_pack("{s{ss}}", "__metadata__", "format", format);
    for (size_t i = s->first; i < s->first + s->count; i++)
        json_put(&entries, writer->tensors[i].name, describe(&writer->tensors[i], &writer->places[i]));
    buffer text = {0};
    json_write(&text, entries, 0);
    json_decref(entries);
    buffer_append(&text, "        ", -text.size % sizeof(uint64_t)); /* aligns the data */
    buffer_append(&s->header, &(uint64_t){text.size}, sizeof(uint64_t));
    buffer_append(&s->header, buffer_text(&text), text.size);
    s->header.failed |= text.failed;
    buffer_free(&text);
    return buffer_ok(&s->header, err);
}

static bool lay_out(safe_writer *writer, const char *format, uint64_t shard_bytes, error *err) {
    writer->places = ARENA_NEW(&writer->mem, placement, writer->tensor_count + 1);
    writer->shards = ARENA_NEW(&writer->mem, shard, writer->tensor_count + 1);
    if (!writer->places || !writer->shards)
        return fail_memory(err);
    writer->shard_count = 1;
    for (size_t i = 0; i < writer->tensor_count; i++)
        if (!place_tensor(writer, i, shard_bytes, err))
            return false;
    for (size_t i = 0, count = writer->shard_count; i < count; i++) {
        shard *s = &writer->shards[i];
        s->name = count == 1 ? "model.safetensors"
                             : arena_printf(&writer->mem, "model-%05zu-of-%05zu.safetensors", i + 1, count);
        if (!(s->name || fail_memory(err)) || !make_header(writer, s, format, err))
            return false;
    }
    return true;
}

safe_writer *safe_writer_plan(const safe_tensor *tensors, size_t count, const char *format,
                              uint64_t shard_bytes, error *err) {
    safe_writer *writer = calloc(1, sizeof *writer);
    if (!writer) {
        fail_memory(err);
        return NULL;
    }
    *writer = (safe_writer){.tensors = tensors, .tensor_count = count};
    if (lay_out(writer, format, shard_bytes, err))
        return writer;
    safe_writer_free(writer);
    return NULL;
}

uint64_t safe_writer_size(const safe_writer *writer) {
    uint64_t size = 0;
    for (size_t i = 0; i < writer->shard_count; i++)
        size += writer->shards[i].header.size + writer->shards[i].data_size;
    return size;
}

size_t safe_writer_shard_count(const safe_writer *writer) {
    return writer->shard_count;
}

bool safe_writer_start(safe_writer *writer, const atomic_folder *folder, error *err) {
    for (shard *s = writer->shards; s < writer->shards + writer->shard_count; s++) {
        const char *path = arena_printf(&writer->mem, "%s/%s", folder->temporary, s->name);
        if (!path)
            return fail_memory(err);
        if (!atomic_file_create(&s->file, path, s->header.size + s->data_size, 0666, err) ||
            !atomic_file_write(&s->file, s->header.data, s->header.size, err))
            return false;
    }
    return true;
}

bool safe_writer_put(const safe_writer *writer, size_t tensor_index, uint64_t offset, const void *data,
                     size_t size, error *err) {
    const placement *place = &writer->places[tensor_index];
    if (offset > place->size || size > place->size - offset)
        return fail(err, "%s: a write passes the end of tensor %s", place->home->name,
                    writer->tensors[tensor_index].name);
    return atomic_file_write_at(&place->home->file, place->home->header.size + place->offset + offset, data,
                                size, err);
}

static bool write_index(const safe_writer *writer, atomic_folder *folder, uint64_t parameters, error *err) {
    json_t *homes = json_object();
    uint64_t total = 0;
    for (size_t i = 0; i < writer->tensor_count; i++) {
        json_put(&homes, writer->tensors[i].name, json_string(writer->places[i].home->name));
        total += writer->places[i].size;
    }
    json_t *index = json_pack("{s{sI sI} so}", "metadata", "total_size", (json_int_t)total,
                              "total_parameters", (json_int_t)parameters, "weight_map", homes);
    return atomic_folder_save_json(folder, "model.safetensors.index.json", index, err);
}

bool safe_writer_commit(safe_writer *writer, atomic_folder *folder, uint64_t parameters, error *err) {
    for (size_t i = 0; i < writer->shard_count; i++)
        if (!atomic_file_commit(&writer->shards[i].file, true, err))
            return false;
    return write_index(writer, folder, parameters, err);
}

void safe_writer_free(safe_writer *writer) {
    if (!writer)
        return;
    for (size_t i = 0; i < writer->shard_count; i++) {
        atomic_file_discard(&writer->shards[i].file);
        buffer_free(&writer->shards[i].header);
    }
    arena_free(&writer->mem);
    free(writer);
}
