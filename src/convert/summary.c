#include "convert/summary.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/model.h"

/* A key under the architecture's name, which may hold one size or one a layer. 0 if it is absent or absurd.
 */
static int64_t size_at(const summary *s, const char *name, int64_t layer, int64_t most) {
    char key[256];
    snprintf(key, sizeof key, "%s.%s", s->architecture, name);
    const meta_entry *entry = meta_find(s->meta, key);
    int64_t size;
    return entry && meta_int_at(entry, entry->is_array ? (size_t)layer : 0, &size) && size >= 0 &&
                   size <= most
               ? size
               : 0;
}

static bool has_key(const summary *s, const char *name) {
    char key[256];
    snprintf(key, sizeof key, "%s.%s", s->architecture, name);
    return meta_find(s->meta, key);
}

static uint64_t cached_in_layer(const summary *s, int64_t layer) {
    static const char kv_key[] = "attention.head_count_kv";
    int64_t heads = size_at(s, "attention.head_count", layer, MODEL_MAX_WIDTH);
    if (!heads)
        return 0;
    int64_t kv_heads = has_key(s, kv_key) ? size_at(s, kv_key, layer, MODEL_MAX_WIDTH) : heads;
    int64_t key = size_at(s, "attention.key_length", layer, MODEL_MAX_WIDTH);
    int64_t value = size_at(s, "attention.value_length", layer, MODEL_MAX_WIDTH);
    return (uint64_t)(kv_heads * ((key ? key : s->width / heads) + (value ? value : s->width / heads)));
}

static void read_sizes(summary *s) {
    s->architecture = meta_get_string(s->meta, "general.architecture");
    if (!s->architecture)
        return;
    s->layers = size_at(s, "block_count", 0, MODEL_MAX_LAYERS);
    s->width = size_at(s, "embedding_length", 0, MODEL_MAX_WIDTH);
    s->context = size_at(s, "context_length", 0, INT32_MAX);
    const meta_entry *tokens = meta_find(s->meta, "tokenizer.ggml.tokens");
    s->vocabulary = tokens ? (int64_t)tokens->count : size_at(s, "vocab_size", 0, INT32_MAX);
    for (int64_t layer = 0; layer < s->layers; layer++)
        s->cached_values += cached_in_layer(s, layer);
    s->layers = s->supported ? s->shape.layers : s->layers;
}

static void add_tensor(weight_count *count, const tensor *t) {
    count->tensors++;
    count->values += t->dims[0] * tensor_rows(t);
    count->bytes += t->size;
}

static bool open_gguf(summary *s, const char *path, error *err) {
    s->file = gguf_open(path, err);
    if (!s->file)
        return false;
    s->meta = &s->file->meta;
    for (size_t i = 0; i < s->file->tensor_count; i++) {
        const tensor *t = &s->file->tensors[i];
        add_tensor(&s->by_type[t->type], t);
        add_tensor(&s->weights, t);
    }
    model *m = model_open(path, &s->why_not);
    s->supported = m != NULL;
    if (m)
        s->shape = m->shape;
    model_close(m);
    return true;
}

static bool count_parameters(summary *s, const model_shape *shape, arena *mem, error *err) {
    tensor_specs specs = {0};
    bool ok = shape_list_tensors(shape, mem, &specs, err);
    for (size_t i = 0; ok && i < specs.count; i++)
        if (!specs.items[i].optional && !specs.items[i].generated)
            s->weights.values += specs.items[i].dims[0] * specs.items[i].dims[1] * specs.items[i].dims[2];
    free(specs.items);
    return ok;
}

static bool open_folder(summary *s, const char *folder, error *err) {
    arena mem = {0};
    const char *path = arena_printf(&mem, "%s/config.json", folder);
    json_t *config = path || fail_memory(err) ? json_read_object(path, err) : NULL;
    s->supported = config && shape_from_config(&s->shape, config, path, err) &&
                   count_parameters(s, &s->shape, &mem, err);
    if (s->supported)
        shape_to_metadata(&s->shape, &s->from_config);
    s->meta = &s->from_config;
    json_decref(config);
    arena_free(&mem);
    return s->supported && (!s->from_config.failed || fail_memory(err));
}

bool summary_open(summary *out, const model_source *origin, error *err) {
    *out = (summary){0};
    if (!(origin->kind == SOURCE_GGUF ? open_gguf : open_folder)(out, origin->path, err))
        return false;
    read_sizes(out);
    return true;
}

void summary_close(summary *s) {
    gguf_close(s->file);
    meta_free(&s->from_config);
    *s = (summary){0};
}

uint64_t summary_cache_bytes(const summary *s, int64_t context, cache_type type) {
    uint64_t page = type_row_bytes(cache_tensor_type(type), s->cached_values * PAGE_TOKENS), bytes;
    sequence_bytes known = {0};
    if (s->supported) {
        known = shape_sequence_bytes(&s->shape, (int)MIN(context, INT32_MAX), type);
        page = known.token * PAGE_TOKENS;
    }
    /* Halving the limit leaves room to add the weights. */
    return checked_mul(page, CEIL_DIV(context, PAGE_TOKENS), &bytes) && bytes < INT64_MAX / 2
               ? bytes + known.state
               : 0;
}
