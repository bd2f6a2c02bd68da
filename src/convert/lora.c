#include "convert/lora.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

enum {
    NAME_SIZE = 512,
};

/* These ways of starting an adapter also rewrite the base model, which is not saved with it. */
static bool rewrites_base(const char *method) {
    static const char *const methods[] = {"pissa", "olora", "corda", "loftq"};
    for (size_t i = 0; method && i < COUNT_OF(methods); i++)
        if (strncmp(method, methods[i], strlen(methods[i])) == 0)
            return true;
    return false;
}

static const char *unsupported_key(const json_t *config) {
    const char *type = json_member_string(config, "peft_type");
    if (!type || strcmp(type, "LORA") != 0)
        return "peft_type";
    if (json_is_true(json_member(config, "use_dora")))
        return "use_dora";
    if (rewrites_base(json_member_string(config, "init_lora_weights")))
        return "init_lora_weights";
    if (json_member(config, "alora_invocation_tokens"))
        return "alora_invocation_tokens";
    return json_member(config, "layer_replication") ? "layer_replication" : NULL;
}

static bool add_alpha(lora *adapter, const char *modules, const json_t *value, error *err) {
    if (!json_is_number(value))
        return fail(err, "the value of %s is not a number", modules);
    const char *text = arena_printf(&adapter->mem, "^(.*\\.)?(%s)$", modules);
    if (!text || !array_reserve(&adapter->alphas, adapter->alphas.count + 1))
        return fail_memory(err);
    pattern *compiled = pattern_compile(text, err);
    if (compiled)
        adapter->alphas.items[adapter->alphas.count++] = (lora_alpha){compiled, json_number_value(value)};
    return compiled != NULL;
}

static bool read_config(lora *adapter, const json_t *config, error *err) {
    const char *key = unsupported_key(config);
    if (key)
        return fail(err, "%s: this %s is not plain LoRA; merge the adapter with PEFT and convert the result",
                    adapter->config_path, key);
    json_t *alpha = json_member(config, "lora_alpha");
    if (!json_is_number(alpha))
        return fail(err, "%s: lora_alpha must be a number", adapter->config_path);
    adapter->alpha = json_number_value(alpha);
    adapter->rank_stabilized = json_is_true(json_member(config, "use_rslora"));
    json_object_foreach (json_member(config, "alpha_pattern"), key, alpha)
        if (!add_alpha(adapter, key, alpha, err))
            return fail_in(err, "%s: alpha_pattern", adapter->config_path);
    return true;
}

bool lora_open(lora *adapter, const char *folder, error *err) {
    *adapter = (lora){0};
    adapter->config_path = arena_printf(&adapter->mem, "%s/adapter_config.json", folder);
    const char *weights = arena_printf(&adapter->mem, "%s/adapter_model.safetensors", folder);
    if (!adapter->config_path || !weights)
        return fail_memory(err);
    if (!file_exists(adapter->config_path) || !file_exists(weights))
        return fail(err,
                    "%s: is not a folder with adapter_config.json and adapter_model.safetensors; "
                    "give what PEFT's save_pretrained() wrote",
                    folder);
    json_t *config = json_read_object(adapter->config_path, err);
    bool ok =
        config && read_config(adapter, config, err) && safetensors_open_file(&adapter->weights, weights, err);
    json_decref(config);
    if (!ok)
        return false;
    adapter->used = ARENA_NEW(&adapter->mem, bool, adapter->weights.tensors.count);
    return adapter->used || fail_memory(err);
}

void lora_close(lora *adapter) {
    for (size_t i = 0; i < adapter->alphas.count; i++)
        pattern_free(adapter->alphas.items[i].modules);
    free(adapter->alphas.items);
    safetensors_close(&adapter->weights);
    arena_free(&adapter->mem);
    *adapter = (lora){0};
}

/* Binds the adapter's tensor MODULE+INFIX+ENDING, unless `out` is bound already or there is none. */
static bool bind_part(lora *adapter, const char *module, const char *infix, const char *ending,
                      bool transposed, stored_matrix *out, error *err) {
    char name[2 * NAME_SIZE];
    snprintf(name, sizeof name, "base_model.model.%s%s%s", module, infix, ending);
    const safe_tensor *t = safetensors_find(&adapter->weights, name);
    if (!t || out->values)
        return true;
    adapter->used[t - adapter->weights.tensors.items] = true;
    return stored_matrix_bind(out, &adapter->weights, t, transposed, NULL, err);
}

static float scale_for(const lora *adapter, const char *module, size_t rank) {
    size_t i = 0;
    while (i < adapter->alphas.count && !pattern_finds(adapter->alphas.items[i].modules, module))
        i++;
    double alpha = i < adapter->alphas.count ? adapter->alphas.items[i].value : adapter->alpha;
    return (float)(alpha / (adapter->rank_stabilized ? sqrt((double)rank) : (double)rank));
}

static bool bind_name(lora *adapter, const char *source, bool transposed, lora_change *out, error *err) {
    const char *ending = strrchr(source, '.');
    char module[NAME_SIZE];
    snprintf(module, sizeof module, "%.*s", (int)(ending - source), source);
    if (!bind_part(adapter, module, "", ending, transposed, &out->replacement, err) ||
        !bind_part(adapter, module, ".base_layer", ending, transposed, &out->replacement, err))
        return false;
    if (strcmp(ending, ".weight") != 0 || out->right.values)
        return true;
    /* An embedding's change is the transpose of a linear layer's. */
    bool ok = bind_part(adapter, module, ".lora_B", ending, false, &out->left, err) &&
              bind_part(adapter, module, ".lora_A", ending, false, &out->right, err) &&
              bind_part(adapter, module, ".lora_embedding_A", "", true, &out->left, err) &&
              bind_part(adapter, module, ".lora_embedding_B", "", true, &out->right, err);
    if (ok && out->right.values)
        out->scale = scale_for(adapter, module, out->right.rows);
    return ok;
}

static bool check_shape(const stored_matrix *part, size_t rows, size_t columns, error *err) {
    if (!part->values || (part->rows == rows && part->columns == columns))
        return true;
    return fail(
        err, "%s: tensor %s is %zu by %zu but this model needs %zu by %zu; the adapter is for another model",
        part->values->file->path, part->values->name, part->rows, part->columns, rows, columns);
}

bool lora_bind(lora *adapter, const tensor_spec *spec, lora_change *out, error *err) {
    *out = (lora_change){0};
    for (size_t i = 0; i < COUNT_OF(spec->sources); i++)
        if (spec->sources[i] && !bind_name(adapter, spec->sources[i], spec->transposed, out, err))
            return false;
    const safe_tensor *factor = out->left.values ? out->left.values : out->right.values;
    if (factor && !(out->left.values && out->right.values))
        return fail(err, "%s: tensor %s lacks its other factor; save the adapter again", factor->file->path,
                    factor->name);
    size_t rank = out->right.rows;
    return check_shape(&out->replacement, spec->dims[1], spec->dims[0], err) &&
           check_shape(&out->left, spec->dims[1], rank, err) &&
           check_shape(&out->right, rank, spec->dims[0], err);
}

bool lora_check_all_used(const lora *adapter, error *err) {
    const safetensors *weights = &adapter->weights;
    for (size_t i = 0; i < weights->tensors.count; i++)
        if (!adapter->used[i])
            return fail(err, "%s: tensor %s has no place in this model; the adapter is for another one",
                        weights->files[0].path, weights->tensors.items[i].name);
    return weights->tensors.count ||
           fail(err, "%s: holds no tensors; save the adapter again", weights->files[0].path);
}

static void add_scaled(float *restrict row, const float *restrict other, float factor, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) /* a fixed inner count is what -O2 vectorizes */
        for (size_t lane = 0; lane < 8; lane++)
            row[i + lane] += factor * other[i + lane];
    for (; i < count; i++)
        row[i] += factor * other[i];
}

/* The factors are read again for every chunk: that costs little beside the product, and memory stays flat. */
bool lora_add_rows(const lora_change *change, const tensor_spec *spec, size_t first, size_t count,
                   float *rows, read_scratch *scratch, error *err) {
    size_t rank = change->right.rows, columns = change->right.columns;
    float *left = scratch_take(&scratch->left, rank, sizeof *left, err);
    float *right = scratch_take(&scratch->right, (rank + 1) * columns, sizeof *right, err);
    if (!left || !right || !stored_matrix_read(&change->right, 0, rank, right, scratch, err))
        return false;
    spec_order_columns(spec, right, rank, right + rank * columns);
    for (size_t row = 0; row < count; row++) {
        if (!stored_matrix_read(&change->left, reordered(&spec->row_order, first + row), 1, left, scratch,
                                err))
            return false;
        for (size_t r = 0; r < rank; r++)
            add_scaled(rows + row * columns, right + r * columns, change->scale * left[r], columns);
    }
    return true;
}
