#include "base/output_check.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/folder.h"

static bool is_gguf(const char *path) {
    mapped_file file = {0};
    bool found = file_map(&file, path, NULL) && file.size >= 4 && memcmp(file.data, "GGUF", 4) == 0;
    file_unmap(&file);
    return found;
}

static bool is_module_file(const char *path) {
    return file_has_ending(path, "config.json") || file_has_ending(path, ".jinja") ||
           file_has_ending(path, ".safetensors");
}

static bool refuse(const char *output, const char *input, error *err) {
    if (strcmp(output, input) == 0)
        return fail_as(err, ERROR_USAGE, "%s: is one of the inputs; choose another name for the output",
                       output);
    return fail_as(err, ERROR_USAGE, "%s: is one of the inputs (%s); choose another name for the output",
                   output, file_label(input));
}

static bool check_members(const char *output, const char *folder, bool nested, error *err) {
    arena mem = {0};
    folder_listing inside;
    /* A subfolder that cannot be listed is no part of the model. */
    bool ok = folder_list(&inside, folder, &mem, err) || nested;
    for (size_t i = 0; ok && i < inside.count; i++) {
        const char *path = inside.paths[i];
        if (file_is_folder(path))
            ok = nested || check_members(output, path, true, err);
        else if (file_is_same(output, path) && (nested ? is_module_file(path) : !is_gguf(path)))
            ok = refuse(output, path, err);
    }
    arena_free(&mem);
    return ok;
}

static const char *path_of(const char *input) {
    return strcmp(input, "-") == 0 ? "/dev/stdin" : input;
}

bool output_check(const char *output, const char *input, error *err) {
    if (!output || !input || !file_exists(output))
        return true;
    if (file_is_same(output, path_of(input)))
        return refuse(output, input, err);
    return !file_is_folder(input) || check_members(output, input, false, err);
}

static bool is_within(const char *path, const char *folder) {
    char absolute[PATH_MAX];
    if (!realpath(path, absolute))
        return false;
    for (char *at = absolute;; at = dirname(at)) {
        if (file_is_same(at, folder))
            return true;
        if (strcmp(at, "/") == 0)
            return false;
    }
}

bool output_check_folder(const char *output, const char *input, error *err) {
    if (!output || !input)
        return true;
    /* If the input is a link, both the link and its target must survive. */
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path_of(input));
    bool holds = is_within(copy, output) || (!file_is_folder(copy) && is_within(dirname(copy), output));
    return !holds || fail_as(err, ERROR_USAGE, "%s: holds the input %s; choose another folder for the output",
                             output, file_label(input));
}
