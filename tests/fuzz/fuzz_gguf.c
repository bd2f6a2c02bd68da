/* A GGUF file, as a model, an importance matrix and a vision tower. A JSON object is taken as a model's keys,
 * and gets tensors that fit them, which a changed file would almost never have. */
#include "fuzz.h"

#include "convert/summary.h"
#include "format/imatrix.h"
#include "format/metadata_json.h"
#include "model/vision/tower.h"

static void set_key(metadata *meta, const char *key, const json_t *value) {
    if (json_is_string(value)) {
        meta_set_string(meta, key, json_string_value(value));
        return;
    }
    size_t count = json_is_array(value) ? json_array_size(value) : 1;
    const json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;
    meta_type type = json_is_boolean(first) ? META_BOOL : json_is_real(first) ? META_F64 : META_I64;
    void *values = ARENA_NEW(&input_memory, int64_t, count);
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (type == META_BOOL)
            ((uint8_t *)values)[i] = json_is_true(item);
        else if (type == META_F64)
            ((double *)values)[i] = json_number_value(item);
        else
            ((int64_t *)values)[i] = json_integer_value(item);
    }
    meta_set(meta, &(meta_entry){key, type, json_is_array(value), count, values});
}

static void try_keys(json_t *keys) {
    metadata meta = {0};
    const char *key;
    json_t *value;
    json_object_foreach (keys, key, value)
        set_key(&meta, key, value);
    uint32_t type = (uint32_t)json_integer_value(json_object_get(keys, "type"));
    uint8_t fill = (uint8_t)json_integer_value(json_object_get(keys, "fill"));
    model *m = model_invent(&meta, 19, type_layout_of(type) ? (tensor_type)type : TYPE_F32, fill);
    if (m)
        model_exercise(m);
    model_close(m);
    meta_free(&meta);
}

static void try_model(const char *path) {
    summary facts;
    if (explained(summary_open(&facts, &(model_source){.kind = SOURCE_GGUF, .path = path}, &failure))) {
        summary_cache_bytes(&facts, facts.context, CACHE_F16);
        for (size_t i = 0; i < facts.meta->entries.count; i++)
            json_decref(meta_value_json(&facts.meta->entries.items[i], 4));
        tokenizer_exercise(facts.meta);
    }
    summary_close(&facts);
    model *m = model_open(path, &failure);
    if (explained(m))
        model_exercise(m);
    model_close(m);
}

static void try_imatrix(const char *path) {
    imatrix matrix = {0};
    bool ok = explained(imatrix_read(&matrix, path, &failure));
    for (size_t i = 0; ok && i < matrix.entries.count; i++) {
        const imatrix_entry *entry = &matrix.entries.items[i];
        size_t count = entry->columns * entry->matrices;
        imatrix_means(entry, 0, count, ARENA_NEW(&input_memory, float, count));
    }
    imatrix_free(&matrix);
}

static void try_tower(const char *path) {
    tower *vision_encoder = tower_open(path, &fixture_model()->shape, &(vision_options){.max_tokens = 16},
                                       &small_backend, &failure);
    if (!explained(vision_encoder))
        return;
    image picture = {13, 7, (uint8_t[13 * 7 * 3]){1, 2, 3}}, resized = {0};
    vision_job job = {0};
    for (bool ok = tower_resize(vision_encoder, &resized, &picture, &failure) &&
                   tower_begin(vision_encoder, &job, &resized, &failure);
         explained(ok) && !job.done;)
        ok = tower_advance(vision_encoder, &job, &failure);
    vision_job_free(&job);
    image_free(&resized);
    tower_close(vision_encoder);
}

void fuzz_gguf(const uint8_t *data, size_t size, json_t *json) {
    if (json) {
        try_keys(json);
        return;
    }
    const char *path = scratch_file("model.gguf", data, size);
    try_model(path);
    try_imatrix(path);
    try_tower(path);
}
