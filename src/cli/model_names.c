#include "cli/model_names.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/report.h"
#include "hub/hub.h"

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

/* A hub reference as it was typed; of a path only the last part, which is all that clients should learn. */
const char *model_default_name(const char *operand, arena *mem) {
    hub_reference reference;
    if (!file_exists(operand) && hub_parse(&reference, operand, mem, NULL))
        return operand;
    size_t end = strlen(operand);
    while (end > 1 && operand[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && operand[start - 1] != '/')
        start--;
    if (end - start > strlen(".gguf") &&
        strncmp(operand + end - strlen(".gguf"), ".gguf", strlen(".gguf")) == 0)
        end -= strlen(".gguf");
    return arena_copy(mem, operand + start, end - start);
}

const char *model_composed_name(const char *name, arena *mem) {
    char *composed = name ? (char *)utf8proc_NFC((const utf8proc_uint8_t *)name) : NULL;
    name = composed ? arena_printf(mem, "%s", composed) : name;
    free(composed);
    return name;
}

/* Neither a projector, nor a later part of a split file, nor a hidden one such as macOS leaves. */
static bool is_model_file(const char *path) {
    const char *name = file_base_name(path);
    bool is_later_part =
        fnmatch("*-" NUMBER "-of-" NUMBER ".gguf", name, 0) == 0 && !strstr(name, "-00001-of-");
    return *name != '.' && file_has_ending(name, ".gguf") && !strcasestr(name, "mmproj") && !is_later_part &&
           !file_is_folder(path);
}

static bool add_model(found_models *out, const char *path, arena *mem, error *err) {
    const char *name = file_base_name(path);
    size_t size = strlen(name);
    if (fnmatch("*-00001-of-" NUMBER ".gguf", name, 0) == 0)
        size -= strlen("-00001-of-00002.gguf");
    else if (is_model_file(path))
        size -= strlen(".gguf");
    name = model_composed_name(arena_copy(mem, name, size), mem);
    return (name && array_push(out, (found_model){name, path})) || fail_memory(err);
}

static bool add_subfolder(found_models *out, const char *folder, arena *mem, error *err) {
    folder_listing inside;
    error why;
    if (!folder_list(&inside, folder, mem, &why)) {
        log_line(LOG_WARN, "not served: %s", why.message);
        return true;
    }
    size_t before = out->count;
    bool has_config = false;
    for (size_t i = 0; i < inside.count; i++) {
        has_config |= strcmp(file_base_name(inside.paths[i]), "config.json") == 0;
        if (is_model_file(inside.paths[i]) && !add_model(out, inside.paths[i], mem, err))
            return false;
    }
    if (out->count == before + 1 &&
        !(out->items[before].name = model_composed_name(file_base_name(folder), mem)))
        return fail_memory(err);
    return out->count > before || !has_config || add_model(out, folder, mem, err);
}

bool models_find_in_folder(found_models *out, const char *folder, arena *mem, error *err) {
    folder_listing listing = {0};
    bool ok = (file_is_folder(folder) ||
               fail_as(err, ERROR_NOT_FOUND, "--models-dir: %s is not a folder", folder)) &&
              folder_list(&listing, folder, mem, err);
    for (size_t i = 0; ok && i < listing.count; i++) {
        const char *path = listing.paths[i];
        if (is_model_file(path))
            ok = add_model(out, path, mem, err);
        else if (file_is_folder(path) && *file_base_name(path) != '.')
            ok = add_subfolder(out, path, mem, err);
    }
    return ok;
}
