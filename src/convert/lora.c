#include "convert/lora.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"

enum {
    NAME_SIZE = 512,
};

/* Other methods, such as PiSSA and LoftQ, also rewrite the base model, which is not saved with the adapter.
 */
static bool init_keeps_base(const char *method) {
    static const char *const methods[] = {"gaussian", "eva", "orthogonal", "mica", "nora"};
    for (size_t i = 0; method && i < COUNT_OF(methods); i++)
        if (strcasecmp(method, methods[i]) == 0)
            return true;
    return !method;
}

static bool has_type(const json_t *config, const char *wanted) {
    const char *type = json_member_string(config, "peft_type");
    return type && strcmp(type, wanted) == 0;
}

static const char *unsupported_key(const json_t *config) {
    static const char *const variants[] = {
        "use_dora",    "use_qalora",   "use_bdlora",        "lora_bias",         "alora_invocation_tokens",
        "kasa_config", "arrow_config", "layer_replication", "target_parameters",
    };
    if (!has_type(config, "LORA") && !has_type(config, "TRAINABLE_TOKENS"))
        return "peft_type";
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        const json_t *value = json_member(config, variants[i]);
        if (value && !json_is_false(value) && !(json_is_array(value) && !json_array_size(value)))
            return variants[i];
    }
    return init_keeps_base(json_member_string(config, "init_lora_weights")) ? NULL : "init_lora_weights";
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

static bool read_settings(lora *adapter, const json_t *config, error *err) {
    if (json_member(config, "lora_parameters"))
        return fail(err, "%s: is an adapter of mlx-lm; merge it with `mlx_lm.fuse` and convert the result",
                    adapter->config_path);
    const char *key = unsupported_key(config);
    if (key)
        return fail(err, "%s: this %s is not plain LoRA; merge the adapter with PEFT and convert the result",
                    adapter->config_path, key);
    json_t *alpha = json_member(config, "lora_alpha");
    if (!json_is_number(alpha) && has_type(config, "LORA"))
        return fail(err, "%s: lora_alpha must be a number", adapter->config_path);
    adapter->alpha = json_number_value(alpha);
    adapter->rank_stabilized = json_is_true(json_member(config, "use_rslora"));
    json_object_foreach (json_member(config, "alpha_pattern"), key, alpha)
        if (!add_alpha(adapter, key, alpha, err))
            return fail_in(err, "%s: alpha_pattern", adapter->config_path);
    return true;
}

bool lora_in_folder(const char *folder) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/adapter_config.json", folder) < (int)sizeof path &&
           file_exists(path);
}

static bool read_config(lora *adapter, const char *folder, error *err) {
    *adapter = (lora){0};
    if (!lora_in_folder(folder))
        return fail(err,
                    "%s: is not a folder with adapter_config.json and adapter_model.safetensors; "
                    "give what PEFT's save_pretrained() wrote",
                    folder);
    adapter->config_path = arena_printf(&adapter->mem, "%s/adapter_config.json", folder);
    if (!adapter->config_path)
        return fail_memory(err);
    adapter->config = json_read_object(adapter->config_path, err);
    return adapter->config && read_settings(adapter, adapter->config, err);
}

bool lora_check_folder(const char *folder, error *err) {
    lora adapter;
    bool ok = read_config(&adapter, folder, err);
    lora_close(&adapter);
    return ok;
}

bool lora_open(lora *adapter, const char *folder, error *err) {
    if (!read_config(adapter, folder, err))
        return false;
    const char *weights = arena_printf(&adapter->mem, "%s/adapter_model.safetensors", folder);
    if (!weights)
        return fail_memory(err);
    if (!file_exists(weights))
        return fail(err,
                    "%s: has adapter_config.json but no adapter_model.safetensors; save the adapter as "
                    "safetensors, or remove its config if the model's weights include it already",
                    folder);
    if (!safetensors_open_file(&adapter->weights, weights, err))
        return false;
    adapter->used = ARENA_NEW(&adapter->mem, bool, adapter->weights.tensors.count);
    return adapter->used || fail_memory(err);
}

void lora_close(lora *adapter) {
    for (size_t i = 0; i < adapter->alphas.count; i++)
        pattern_free(adapter->alphas.items[i].modules);
    free(adapter->alphas.items);
    json_decref(adapter->config);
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
    if (!t)
        return true;
    adapter->used[t - adapter->weights.tensors.items] = true;
    return out->values || stored_matrix_bind(out, t, transposed, err);
}

static float scale_for(const lora *adapter, const char *module, size_t rank) {
    size_t i = 0;
    while (i < adapter->alphas.count && !pattern_finds(adapter->alphas.items[i].modules, module))
        i++;
    double alpha = i < adapter->alphas.count ? adapter->alphas.items[i].value : adapter->alpha;
    return (float)(alpha / (adapter->rank_stabilized ? sqrt((double)rank) : (double)rank));
}

/* PEFT saves a module that it trained in full under its own name. After a resize it also saves the embedding
 * and the output matrix from inside whatever wraps them, and the trained copy wins over the frozen one. */
static bool bind_replacement(lora *adapter, const char *module, const char *ending, bool transposed,
                             lora_change *out, error *err) {
    static const struct {
        const char *infix;
        bool frozen;
    } places[] = {
        {"", false},           {".modules_to_save", false},         {".original_module", true},
        {".base_layer", true}, {".token_adapter.base_layer", true},
    };
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (!out->replacement.values)
            out->frozen = places[i].frozen;
        if (!bind_part(adapter, module, places[i].infix, ending, transposed, &out->replacement, err))
            return false;
    }
    out->frozen = out->frozen && out->replacement.values;
    return true;
}

/* The config has one list of ids, or one for each module's name. A tied output matrix uses the embedding's.
 */
static const json_t *token_list_for(const lora *adapter, const char *module) {
    json_t *given = json_member(adapter->config, "trainable_token_indices"), *list, *first = NULL;
    if (!json_is_object(given))
        return given ? given : json_member(adapter->config, "token_indices");
    const char *name;
    json_object_foreach (given, name, list) {
        if (file_has_ending(module, name))
            return list;
        first = first ? first : list;
    }
    return first;
}

static bool bind_tokens(lora *adapter, const char *module, lora_change *out, error *err) {
    if (!bind_part(adapter, module, ".token_adapter", ".trainable_tokens_delta", false, &out->tokens, err) ||
        !bind_part(adapter, module, "", ".trainable_tokens_delta", false, &out->tokens, err))
        return false;
    if (!out->tokens.values || out->token_ids)
        return true;
    const json_t *list = token_list_for(adapter, module);
    size_t *ids = ARENA_NEW(&adapter->mem, size_t, json_array_size(list));
    if (!ids)
        return fail_memory(err);
    bool ok = json_array_size(list) == out->tokens.rows;
    for (size_t i = 0; ok && i < out->tokens.rows; i++) {
        json_int_t id = json_integer_value(json_array_get(list, i));
        ok = json_is_integer(json_array_get(list, i)) && id >= 0 && id < MODEL_MAX_VOCABULARY;
        ids[i] = (size_t)id;
    }
    out->token_ids = ids;
    return ok || fail(err, "%s: trainable_token_indices must list the ids of the %zu tokens in %s",
                      adapter->config_path, out->tokens.rows, out->tokens.values->name);
}

static bool bind_name(lora *adapter, const char *source, bool transposed, lora_change *out, error *err) {
    const char *ending = strrchr(source, '.');
    char module[NAME_SIZE];
    snprintf(module, sizeof module, "%.*s", (int)(ending - source), source);
    if (!bind_replacement(adapter, module, ending, transposed, out, err))
        return false;
    if (strcmp(ending, ".weight") != 0 || out->right.values)
        return true;
    /* An embedding's change is the transpose of a linear layer's. */
    bool ok = bind_tokens(adapter, module, out, err) &&
              bind_part(adapter, module, ".lora_B", ending, false, &out->left, err) &&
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

/* An adapter changes a fused gate and up matrix whole, and the GGUF holds its halves apart. */
static bool keep_half(stored_matrix *part, const tensor_spec *spec, error *err) {
    if (!part->values || !(spec->flags & (RULE_FIRST_HALF | RULE_SECOND_HALF)) || spec->flags & RULE_EXPERTS)
        return true;
    if (!check_shape(part, 2 * spec->dims[1], part->columns, err))
        return false;
    part->rows = spec->dims[1];
    part->top = spec->flags & RULE_SECOND_HALF ? part->rows : 0;
    return true;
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
    return keep_half(&out->left, spec, err) && keep_half(&out->replacement, spec, err);
}

bool lora_check_change(const lora_change *change, const tensor_spec *spec, error *err) {
    for (size_t i = 0; i < change->tokens.rows; i++)
        if (change->token_ids[i] >= spec->dims[1])
            return fail(err,
                        "%s: trains token %zu, but the model has only %zu; the adapter is for another one",
                        change->tokens.values->file->path, change->token_ids[i], (size_t)spec->dims[1]);
    /* The factors are those of the source's whole matrix, of which the tensor may be a part. */
    size_t rank = change->right.rows, outputs = spec->dims[1], inputs = spec->dims[0];
    if (reordering_selects(&spec->row_order))
        outputs = spec->row_order.span * spec->row_order.ways;
    if (spec->flags & RULE_HEADS) {
        outputs = spec->head_rows * spec->dims[2];
        inputs = spec->dims[spec->transposed];
    }
    return check_shape(&change->replacement, spec->dims[1], spec->dims[0], err) &&
           check_shape(&change->tokens, change->tokens.rows, spec->dims[0], err) &&
           check_shape(&change->left, outputs, rank, err) && check_shape(&change->right, rank, inputs, err);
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

/* In a stack of heads, each takes the last of its rows in the source. */
static size_t source_row(const tensor_spec *spec, size_t row) {
    size_t each = spec->dims[1];
    return spec->flags & RULE_HEADS ? (row / each + 1) * spec->head_rows - each + row % each
                                    : reordered(&spec->row_order, row);
}

/* Each head of the stack is the transpose of the first of its rows in the source. */
static bool add_transposed_heads(const lora_change *change, const tensor_spec *spec, size_t first,
                                 size_t count, float *rows, read_scratch *scratch, error *err) {
    size_t rank = change->right.rows, columns = spec->dims[0], each = spec->dims[1];
    float *left = scratch_take(&scratch->left, columns * rank, sizeof *left, err);
    float *right = scratch_take(&scratch->right, rank * each, sizeof *right, err);
    if (!left || !right || !stored_matrix_read(&change->right, 0, rank, right, scratch, err))
        return false;
    for (size_t row = first; row < first + count; row++, rows += columns) {
        if ((row == first || row % each == 0) &&
            !stored_matrix_read(&change->left, row / each * spec->head_rows, columns, left, scratch, err))
            return false;
        for (size_t i = 0; i < columns; i++)
            for (size_t r = 0; r < rank; r++)
                rows[i] += change->scale * left[i * rank + r] * right[r * each + row % each];
    }
    return true;
}

/* The factors are read again for every chunk: that costs little beside the product, and memory stays flat. */
static bool add_product(const lora_change *change, const tensor_spec *spec, size_t first, size_t count,
                        float *rows, read_scratch *scratch, error *err) {
    if (spec->flags & RULE_HEADS && spec->transposed)
        return add_transposed_heads(change, spec, first, count, rows, scratch, err);
    size_t rank = change->right.rows, columns = change->right.columns;
    float *left = scratch_take(&scratch->left, rank, sizeof *left, err);
    float *right = scratch_take(&scratch->right, (rank + 1) * columns, sizeof *right, err);
    if (!left || !right || !stored_matrix_read(&change->right, 0, rank, right, scratch, err))
        return false;
    spec_order_columns(spec, right, rank, right + rank * columns);
    for (size_t row = 0; row < count; row++) {
        if (!stored_matrix_read(&change->left, source_row(spec, first + row), 1, left, scratch, err))
            return false;
        for (size_t r = 0; r < rank; r++)
            add_scaled(rows + row * columns, right + r * columns, change->scale * left[r], columns);
    }
    return true;
}

bool lora_change_rows(const lora_change *change, const tensor_spec *spec, size_t first, size_t count,
                      float *rows, read_scratch *scratch, error *err) {
    /* Despite its name, trainable_tokens_delta holds the tokens' whole rows. */
    for (size_t i = 0; i < change->tokens.rows; i++) {
        size_t id = change->token_ids[i];
        if (id >= first && id < first + count &&
            !stored_matrix_read(&change->tokens, i, 1, rows + (id - first) * change->tokens.columns, scratch,
                                err))
            return false;
    }
    return !change->right.values || add_product(change, spec, first, count, rows, scratch, err);
}
