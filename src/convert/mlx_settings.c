#include "convert/mlx_settings.h"

#include <string.h>

#include "chat/chat_template.h"
#include "format/metadata_json.h"
#include "model/words.h"
#include "tokenizer/keys.h"

/* transformers 5 nests these under rope_parameters, where most of mlx-lm does not look. */
static void lift_rope_settings(json_t **config) {
    json_t *nested = json_incref(json_member(*config, "rope_parameters"));
    json_t *theta = json_member(nested, "rope_theta");
    const char *type = json_member_string(nested, "rope_type");
    if (theta)
        json_put(config, "rope_theta", json_incref(theta));
    if (type && strcmp(type, "default") != 0 && !json_member(*config, "rope_scaling"))
        json_put(config, "rope_scaling", json_incref(nested));
    json_decref(nested);
}

/* mlx-lm may insist on a spelling that transformers no longer writes. */
static void spell_out_context(json_t **config, const model_shape *shape) {
    char name[WORD_SIZE];
    for (const config_key *key = shape->family->config; key->names; key++)
        for (const char *names = key->names; key->offset == SHAPE_FIELD(context) && next_word(&names, name);)
            if (!json_member(*config, name))
                json_put(config, name, json_integer(shape->context));
}

/* mlx-lm stops only at the ids in the configs, and an adapter's tokenizer may bring a new end token. */
static void list_end_tokens(json_t **config, const source *src) {
    const meta_entry *ends = meta_find(&src->meta, KEY_ENDS);
    if (!src->adapter_folder || !ends || !ends->count)
        return;
    json_t *ids = json_array();
    int64_t id;
    for (size_t i = 0; meta_int_at(ends, i, &id); i++)
        ids = json_appended(ids, json_integer(id));
    json_put(config, "eos_token_id", ids);
}

static bool write_generation_config(atomic_folder *folder, const source *src, const char *path, error *err) {
    json_t *config = json_read_object(path, err);
    if (!config)
        return false;
    list_end_tokens(&config, src);
    return atomic_folder_save_json(folder, "generation_config.json", config, err);
}

static bool write_config(atomic_folder *folder, const source *src, const char *path, affine_layout layout,
                         error *err) {
    json_t *config = json_read_object(path, err);
    model_shape shape;
    if (!config || !shape_from_config(&shape, config, path, err)) {
        json_decref(config);
        return false;
    }
    json_t *quantization =
        json_pack("{si si ss}", "group_size", layout.group_size, "bits", layout.bits, "mode", "affine");
    json_put(&config, "quantization", json_incref(quantization));
    json_put(&config, "quantization_config", quantization);
    /* mlx-lm's default is not always transformers', and an adapter can untie the two matrices. */
    json_put(&config, "tie_word_embeddings", json_boolean(!source_find(src, "output.weight")));
    if (src->adapter_folder)
        json_put(&config, "vocab_size", json_integer((json_int_t)src->vocabulary));
    list_end_tokens(&config, src);
    lift_rope_settings(&config);
    spell_out_context(&config, &shape);
    return atomic_folder_save_json(folder, "config.json", config, err);
}

static bool write_provenance(atomic_folder *folder, const provenance *inputs, error *err) {
    metadata meta = {0};
    provenance_to_metadata(inputs, &meta);
    json_t *keys = meta.failed ? NULL : meta_select_json(&meta, provenance_is_key);
    meta_free(&meta);
    return atomic_folder_save_json(folder, "ingot.json", keys, err);
}

static bool write_template(atomic_folder *folder, const meta_entry *entry, error *err) {
    const meta_string *text = entry->values;
    const char *suffix = entry->key + strlen(CHAT_TEMPLATE_KEY);
    if (!*suffix)
        return atomic_folder_save(folder, "chat_template.jinja", text->data, text->size, err);
    const char *inner = arena_printf(&folder->mem, "%s/additional_chat_templates", folder->temporary);
    const char *name = arena_printf(&folder->mem, "additional_chat_templates/%s.jinja", suffix + 1);
    return ((inner && name) || fail_memory(err)) && file_make_folders(inner, 0777, err) &&
           atomic_folder_save(folder, name, text->data, text->size, err);
}

/* Templates are written as .jinja files, which win over any in the tokenizer_config.json that is copied. */
static bool write_templates(atomic_folder *folder, const metadata *meta, error *err) {
    for (const meta_entry *e = meta->entries.items; e < meta->entries.items + meta->entries.count; e++)
        if (!e->is_array && strncmp(e->key, CHAT_TEMPLATE_KEY, strlen(CHAT_TEMPLATE_KEY)) == 0 &&
            !write_template(folder, e, err))
            return false;
    return true;
}

static bool write_file(atomic_folder *folder, const source *src, const mapped_file *file,
                       affine_layout layout, error *err) {
    const char *name = file_base_name(file->path);
    if (file_has_ending(name, ".safetensors") || strcmp(name, "adapter_config.json") == 0)
        return true;
    if (strcmp(name, "config.json") == 0)
        return write_config(folder, src, file->path, layout, err);
    if (src->adapter_folder && strcmp(name, "generation_config.json") == 0)
        return write_generation_config(folder, src, file->path, err);
    return atomic_folder_save(folder, name, file->data, file->size, err);
}

bool mlx_write_settings(atomic_folder *folder, const provenance *inputs, affine_layout layout, error *err) {
    const source *src = inputs->src;
    for (size_t i = 0; i < inputs->inputs.count; i++)
        if (!write_file(folder, src, &inputs->inputs.items[i].file, layout, err))
            return false;
    bool copies_suffice = !source_separate_adapter(src) && !meta_find(&src->meta, CHAT_TEMPLATE_KEY "s");
    return (copies_suffice || write_templates(folder, &src->meta, err)) &&
           write_provenance(folder, inputs, err);
}
