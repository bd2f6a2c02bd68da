#include "convert/folded_manifest.h"

#include <string.h>

#include "base/util.h"
#include "convert/packed_settings.h"
#include "model/folded.h"

typedef enum role {
    ROLE_PLAIN,
    ROLE_FOLDED,
    ROLE_LOOKED_UP,
} role;

static bool import_signs(metadata *meta, json_t *table, arena *mem, error *err) {
    size_t total = 0, count = 0;
    const char *key;
    json_t *list;
    json_object_foreach (table, key, list)
        total += json_array_size(list);
    int32_t *widths = ARENA_NEW(mem, int32_t, json_object_size(table));
    int32_t *values = ARENA_NEW(mem, int32_t, total), *next = values;
    if (!widths || !values)
        return fail_memory(err);
    json_object_foreach (table, key, list) {
        widths[count++] = (int32_t)json_array_size(list);
        for (size_t i = 0; i < json_array_size(list); i++) {
            double sign = json_number_value(json_array_get(list, i));
            *next++ = (sign == 1) - (sign == -1);
        }
    }
    meta_set_array(meta, FOLDED_PREFIX "sign_widths", META_I32, widths, count);
    meta_set_array(meta, FOLDED_PREFIX "sign_values", META_I32, values, total);
    return true;
}

static bool import_settings(source *src, const json_t *manifest, error *err) {
    const json_t *transform = json_member(manifest, "transform");
    double schema = json_member_number(manifest, "schema_version");
    double block = json_member_number(transform, "block_size");
    const char *sign_mode = json_member_string(transform, "sign_mode");
    if ((schema != 1 && schema != 2 && schema != 3) ||
        !json_member_is(manifest, "kind", "hadamard-weight-fold") ||
        !json_member_is(transform, "name", "normalized-signed-sylvester-walsh-hadamard") || !sign_mode)
        return fail(err, "its schema_version, kind or transform is not supported");
    bool tied = json_is_true(json_member(manifest, "tied_output"));
    meta_set_u32(&src->meta, FOLDED_PREFIX "version", 1 + tied);
    if (tied)
        meta_set_bool(&src->meta, FOLDED_PREFIX "tied_output", true);
    meta_set_u32(&src->meta, FOLDED_PREFIX "block_size",
                 block > 0 && block <= UINT32_MAX ? (uint32_t)block : 0);
    meta_set_string(&src->meta, FOLDED_PREFIX "transform", FOLDED_TRANSFORM);
    meta_set_string(&src->meta, FOLDED_PREFIX "axis", FOLDED_AXIS);
    meta_set_string(&src->meta, FOLDED_PREFIX "sign_mode", sign_mode);
    return strcmp(sign_mode, "explicit") != 0 ||
           import_signs(&src->meta, json_member(manifest, "signs"), &src->mem, err);
}

/* Fills in a role for each of the checkpoint's tensors. */
static bool read_roles(const safetensors *set, const json_t *records, role *roles, error *err) {
    for (size_t i = 0; i < json_array_size(records); i++) {
        const json_t *record = json_array_get(records, i);
        const char *name = json_member_string(record, "name");
        const safe_tensor *t = name ? safetensors_find(set, name) : NULL;
        if (!t)
            return fail(err, "lists tensor %.200s, which the weights lack", name ? name : "null");
        bool looked_up = json_member_is(record, "role", "inverse-after-lookup");
        if (json_member_number(record, "axis") != -1 ||
            (json_member(record, "role") && !looked_up &&
             !json_member_is(record, "role", "fold-before-matmul")))
            return fail(err, "the axis or role of tensor %s is not supported", name);
        roles[t - set->tensors.items] = looked_up ? ROLE_LOOKED_UP : ROLE_FOLDED;
    }
    return true;
}

static role role_of(const source *src, const role *roles, const stored_matrix *m) {
    return m->values ? roles[m->values - src->checkpoint.tensors.items] : ROLE_PLAIN;
}

static bool import_names(source *src, const role *roles, role wanted, const char *key, error *err) {
    meta_string *names = ARENA_NEW(&src->mem, meta_string, src->tensors.count);
    if (!names)
        return fail_memory(err);
    size_t count = 0;
    for (const source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++) {
        role own = role_of(src, roles, &t->matrix);
        for (size_t expert = 0; t->experts && expert < t->info.dims[2]; expert++)
            if (role_of(src, roles, &t->experts[expert]) != own)
                return fail(err, "lists only some of the experts of %s", t->info.name);
        if (own != wanted)
            continue;
        names[count++] = (meta_string){t->info.name, strlen(t->info.name)};
        /* A rotation has mixed the columns, so they stay in this order, and the input is reordered instead.
         */
        if (t->spec->column_order.span) {
            src->specs.items[t->spec - src->specs.items].column_order = (reordering){0};
            meta_set_bool(&src->meta, FOLDED_PREFIX "gdn_v_grouped", true);
        }
    }
    if (count || wanted == ROLE_FOLDED)
        meta_set_array(&src->meta, key, META_STRING, names, count);
    return true;
}

static bool import_manifest(source *src, const json_t *manifest, error *err) {
    if (src->adapter_folder)
        return fail(err, "an adapter cannot be merged into rotated weights; start from the original ones");
    role *roles = ARENA_NEW(&src->mem, role, src->checkpoint.tensors.count);
    folded_head head = source_find(src, "output.weight") ? HEAD_OWN : HEAD_TIED;
    if (!json_array_size(json_member(manifest, "tensors")))
        return fail(err, "lists no tensors");
    return (roles || fail_memory(err)) && import_settings(src, manifest, err) &&
           read_roles(&src->checkpoint, json_member(manifest, "tensors"), roles, err) &&
           import_names(src, roles, ROLE_FOLDED, FOLDED_PREFIX "weight_names", err) &&
           import_names(src, roles, ROLE_LOOKED_UP, FOLDED_PREFIX "inverse_weight_names", err) &&
           folded_read(&src->meta, &src->specs, head, &src->mem, err);
}

bool source_import_folded(source *src, error *err) {
    const char *path = arena_printf(&src->mem, "%s/hadamard_packing.json", src->origin.path);
    if (!path || !file_exists(path))
        return path || fail_memory(err);
    json_t *manifest = json_read_object(path, err);
    bool ok = manifest && (import_manifest(src, manifest, err) || fail_in(err, "%s", path)) &&
              (array_push(&src->files, path) || fail_memory(err));
    json_decref(manifest);
    src->gguf_only = true;
    return ok;
}
