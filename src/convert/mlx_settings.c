#include "convert/mlx_settings.h"

#include <string.h>

#include "format/metadata_json.h"
#include "model/words.h"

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

bool mlx_write_settings(atomic_folder *folder, const provenance *inputs, affine_layout layout, error *err) {
    for (size_t i = 0; i < inputs->inputs.count; i++) {
        const mapped_file *file = &inputs->inputs.items[i].file;
        const char *name = file_base_name(file->path);
        if (inputs->inputs.items[i].kind != INPUT_SOURCE || file_has_ending(name, ".safetensors"))
            continue;
        if (strcmp(name, "config.json") == 0 ? !write_config(folder, inputs->src, file->path, layout, err)
                                             : !atomic_folder_save(folder, name, file->data, file->size, err))
            return false;
    }
    return write_provenance(folder, inputs, err);
}
