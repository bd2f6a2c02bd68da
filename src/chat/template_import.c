/* Finds a Hugging Face folder's chat templates. As in transformers, .jinja files win over JSON. */
#include <ctype.h>
#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "chat/chat_template.h"

typedef struct importer {
    metadata *meta;
    arena mem;
    ARRAY(meta_string) names; /* of the templates besides the default */
    bool found;
} importer;

static bool add_template(importer *im, const char *name, size_t name_size, meta_string source, error *err) {
    char *key = arena_printf(&im->mem, CHAT_TEMPLATE_KEY ".%.*s", (int)name_size, name);
    if (!key)
        return fail_memory(err);
    char *suffix = key + sizeof CHAT_TEMPLATE_KEY;
    for (char *c = suffix; *c; c++) /* as llama.cpp spells the names */
        *c = isalnum((unsigned char)*c) ? *c : '_';
    if (strcmp(suffix, "default") == 0)
        suffix[-1] = 0;
    else if (!array_push(&im->names, (meta_string){suffix, strlen(suffix)}))
        return fail_memory(err);
    meta_set(im->meta, &(meta_entry){.key = key, .type = META_STRING, .count = 1, .values = &source});
    im->found = true;
    return true;
}

static bool add_file(importer *im, const char *name, size_t name_size, const char *path, error *err) {
    buffer text = {0};
    bool ok = (path || fail_memory(err)) && file_read_text(&text, path, CHAT_TEMPLATE_SIZE_LIMIT, err) &&
              file_reject_lfs_pointer(path, buffer_text(&text), text.size, err) &&
              add_template(im, name, name_size, (meta_string){buffer_text(&text), text.size}, err);
    buffer_free(&text);
    return ok;
}

static int is_template_file(const struct dirent *entry) {
    const char *dot = strrchr(entry->d_name, '.');
    return entry->d_name[0] != '.' && dot && strcmp(dot, ".jinja") == 0;
}

static bool add_folder(importer *im, const char *folder, error *err) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_template_file, alphasort);
    if (count < 0)
        return fail_errno(err, "%s", folder);
    bool ok = true;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        ok = ok && add_file(im, name, strlen(name) - strlen(".jinja"),
                            arena_printf(&im->mem, "%s/%s", folder, name), err);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

static bool add_member(importer *im, const char *name, const json_t *source, const char *path, error *err) {
    if (!name || !json_is_string(source))
        return fail(
            err, "%s: chat_template must be a string, or a list of objects with a name and a template", path);
    return add_template(im, name, strlen(name),
                        (meta_string){json_string_value(source), json_string_length(source)}, err);
}

static bool add_json(importer *im, const char *folder, const char *file, error *err) {
    const char *path = arena_printf(&im->mem, "%s/%s", folder, file);
    if (!path)
        return fail_memory(err);
    if (im->found || !file_exists(path))
        return true;
    json_t *root = json_read_object(path, err);
    const json_t *given = json_member(root, "chat_template");
    bool ok = root && (!given || json_is_array(given) || add_member(im, "default", given, path, err));
    for (size_t i = 0; ok && i < json_array_size(given); i++) {
        const json_t *entry = json_array_get(given, i);
        ok = add_member(im, json_member_string(entry, "name"), json_member(entry, "template"), path, err);
    }
    json_decref(root);
    return ok;
}

bool chat_template_import(metadata *meta, const char *folder, error *err) {
    importer im = {.meta = meta};
    const char *file = arena_printf(&im.mem, "%s/chat_template.jinja", folder);
    const char *extras = arena_printf(&im.mem, "%s/additional_chat_templates", folder);
    bool ok = ((file && extras) || fail_memory(err)) &&
              (!file_exists(file) || add_file(&im, "default", strlen("default"), file, err)) &&
              (!file_is_folder(extras) || add_folder(&im, extras, err)) &&
              add_json(&im, folder, "tokenizer_config.json", err) &&
              add_json(&im, folder, "chat_template.json", err);
    if (ok && im.names.count)
        meta_set_array(meta, CHAT_TEMPLATE_KEY "s", META_STRING, im.names.items, im.names.count);
    free(im.names.items);
    arena_free(&im.mem);
    return ok && (!meta->failed || fail_memory(err));
}
