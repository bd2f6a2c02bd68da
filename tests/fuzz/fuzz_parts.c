/* A GGUF in several parts. A JSON array says how to cut the fixture: for each part its split.* keys, its
 * range of tensors, and bytes to overwrite. Other input stands in for the second of two parts. */
#include "fuzz.h"

#include "format/gguf_writer.h"

enum {
    MOST_PARTS = 4,
};

static const char *part_name(size_t index, size_t count) {
    return arena_printf(&input_memory, "model-%05zu-of-%05zu.gguf", index + 1, count);
}

static size_t number_up_to(const json_t *value, size_t most) {
    return (size_t)MIN((uint64_t)json_integer_value(value), most);
}

static void set_key(metadata *meta, const char *key, const json_t *value) {
    if (json_is_integer(value))
        meta_set_scalar(meta, key, META_I64, &(int64_t){json_integer_value(value)});
    else if (json_is_string(value))
        meta_set_string(meta, key, json_string_value(value));
}

static void damage(const char *name, const json_t *part) {
    buffer file = {0};
    check(file_read(&file, scratch_path(name), SIZE_MAX, &failure));
    const json_t *places = json_member(part, "overwrite");
    for (size_t i = 0; i + 1 < json_array_size(places); i += 2)
        file.data[number_up_to(json_array_get(places, i), file.size - 1)] =
            (char)json_integer_value(json_array_get(places, i + 1));
    scratch_file(name, file.data, file.size - number_up_to(json_member(part, "cut"), file.size));
    buffer_free(&file);
}

static void write_part(size_t index, size_t count, const json_t *part) {
    const gguf *whole = fixture_model()->file;
    metadata meta = {0};
    if (index == 0)
        meta_set_all(&meta, &whole->meta);
    set_key(&meta, "split.no", json_member(part, "no"));
    set_key(&meta, "split.count", json_member(part, "count"));
    set_key(&meta, "split.tensors.count", json_member(part, "tensors"));
    size_t end = number_up_to(json_member(part, "end"), whole->tensor_count);
    size_t first = number_up_to(json_member(part, "first"), end);
    const char *name = part_name(index, count);
    if (explained(gguf_save_part(scratch_path(name), &meta, whole->tensors + first, end - first, &failure)))
        damage(name, part);
    meta_free(&meta);
}

void fuzz_parts(const uint8_t *data, size_t size, json_t *json) {
    size_t count = json ? MIN(json_array_size(json), MOST_PARTS) : 2;
    for (size_t i = 0; json && i < count; i++)
        write_part(i, count, json_array_get(json, i));
    if (!json) {
        json_t *first =
            json_pack("{si si si}", "no", 0, "count", 2, "end", (int)fixture_model()->file->tensor_count - 1);
        write_part(0, count, first);
        json_decref(first);
        scratch_file(part_name(1, count), data, size);
    }
    model *m = model_open(scratch_path(part_name(0, count)), &failure);
    if (!explained(m))
        return;
    model_exercise(m);
    model_close(m);
}
