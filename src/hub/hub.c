#include "hub/hub.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/util.h"
#include "hub/download.h"
#include "hub/select.h"

/* `name` is NULL for the snapshot itself. */
static const char *snapshot_path(const hub_repo *repo, const char *name, arena *mem, error *err) {
    char path[CACHE_PATH_SIZE];
    cache_path(path, &repo->cache, "snapshots/%s%s%s", repo->commit, name ? "/" : "", name ? name : "");
    const char *copy = arena_copy(mem, path, strlen(path));
    if (!copy)
        fail_memory(err);
    return copy;
}

/* Offline, a choice that fails may only mean that the files were never downloaded. */
static bool fail_to_select(const hub_repo *repo, error *err) {
    if (repo->offline && err && err->kind == ERROR_NOT_FOUND)
        return fail_as(err, ERROR_NOT_FOUND, "not in the cache, and %s (the cached copy: %s)",
                       repo->why_offline.message, err->message);
    return false;
}

static bool fail_no_file(const hub_repo *repo, const char *name, error *err) {
    fail_as(err, ERROR_NOT_FOUND, "has no file %s; check the path and the revision", name);
    return fail_to_select(repo, err);
}

static const char *fetch_parts(hub_repo *repo, const char *name, arena *mem, error *err) {
    file_names parts = {0};
    bool ok = (select_parts(&parts, repo->files, name, err) || fail_to_select(repo, err)) &&
              download_files(repo, parts.items, parts.count, err);
    const char *path = ok ? snapshot_path(repo, parts.items[0], mem, err) : NULL;
    free(parts.items);
    return path;
}

static bool choose_weights(file_names *names, hub_repo *repo, const char *folder, arena *mem, error *err) {
    const char *index_name = select_index(repo->files, folder);
    json_t *index = NULL;
    if (index_name) {
        const char *path = fetch_parts(repo, index_name, mem, err);
        index = path ? json_read_object(path, err) : NULL;
        if (!index)
            return false;
    }
    bool ok = select_weights(names, repo->files, folder, index, err) || fail_to_select(repo, err);
    json_decref(index);
    return ok;
}

static bool fetch_folder(const model_source *out, hub_repo *repo, const char *folder,
                         hub_fetch_options options, arena *mem, error *err) {
    file_names names = {0};
    bool ok = select_metadata(&names, repo->files, folder, err);
    size_t settings = names.count;
    ok = ok && (options.need == HUB_NO_WEIGHTS || choose_weights(&names, repo, folder, mem, err));
    if (ok && options.vet)
        ok = download_files(repo, names.items, settings, err) && options.vet(out, err);
    if (ok && !names.count)
        ok = fail_as(err, ERROR_NOT_FOUND, "has no config.json and no tokenizer; check that it is a model");
    ok = ok && download_files(repo, names.items, names.count, err);
    free(names.items);
    return ok;
}

static bool fetch_model(model_source *out, hub_repo *repo, const hub_reference *ref,
                        hub_fetch_options options, arena *mem, error *err) {
    const char *file = ref->path && json_object_get(repo->files, ref->path) ? ref->path : NULL;
    const char *folder = ref->path ? arena_printf(mem, "%s/", ref->path) : "";
    out->commit = arena_copy(mem, repo->commit, COMMIT_DIGITS);
    if (!folder || !out->commit)
        return fail_memory(err);
    if (ref->path && !file && !select_has_folder(repo->files, folder))
        return fail_no_file(repo, ref->path, err);
    if (!file && !select_has_safetensors(repo->files, folder) && select_has_gguf(repo->files, folder)) {
        file = select_gguf(repo->files, folder, ref->quant, err);
        if (!file)
            return fail_to_select(repo, err);
    }
    out->kind = file ? SOURCE_GGUF : SOURCE_FOLDER;
    out->path = file ? fetch_parts(repo, file, mem, err) : snapshot_path(repo, ref->path, mem, err);
    return out->path && (file || fetch_folder(out, repo, folder, options, mem, err));
}

static bool finish(hub_repo *repo, const hub_reference *ref, bool ok, error *err) {
    if (ok)
        repo_remember_revision(repo);
    repo_close(repo);
    bool on_main = strcmp(ref->revision, "main") == 0;
    return ok || fail_in(err, "%s%s%s", ref->repo, on_main ? "" : "@", on_main ? "" : ref->revision);
}

static bool fetch_file(hub_repo *repo, const char *name, error *err) {
    return (json_object_get(repo->files, name) || fail_no_file(repo, name, err)) &&
           download_files(repo, &name, 1, err);
}

const char *hub_fetch_file(const hub_reference *ref, arena *mem, error *err) {
    hub_repo repo;
    bool ok = repo_open(&repo, ref, mem, err) &&
              (fetch_file(&repo, ref->path, err) ||
               (repo_wait_for_hub(&repo, err) && fetch_file(&repo, ref->path, err)));
    const char *path = ok ? snapshot_path(&repo, ref->path, mem, err) : NULL;
    return finish(&repo, ref, path != NULL, err) ? path : NULL;
}

static bool resolve_remote(model_source *out, const char *model, hub_fetch_options options, arena *mem,
                           error *err) {
    hub_reference ref;
    if (!hub_parse(&ref, model, mem, err))
        return false;
    if (options.quant) {
        char *quant = arena_copy(mem, options.quant, strlen(options.quant));
        if (!quant)
            return fail_memory(err);
        name_to_lower(quant);
        ref.quant = quant;
    }
    *out = (model_source){.repo = ref.repo, .quant = ref.quant};
    hub_repo repo;
    bool ok = repo_open(&repo, &ref, mem, err) &&
              (fetch_model(out, &repo, &ref, options, mem, err) ||
               (repo_wait_for_hub(&repo, err) && fetch_model(out, &repo, &ref, options, mem, err)));
    return finish(&repo, &ref, ok, err);
}

/* A mistyped path must not be sent to the hub as a name. */
static bool looks_like_path(const char *text) {
    static const char *const shapes[] = {"[/.~]*",        "*/",     "*/*/*",  "*.gguf",
                                         "*.safetensors", "*.json", "*.jinja"};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        if (fnmatch(shapes[i], text, FNM_CASEFOLD) == 0)
            return true;
    return !strchr(text, '/');
}

static bool starts_in_local_folder(const char *text) {
    char first[256];
    snprintf(first, sizeof first, "%.*s", (int)strcspn(text, "/"), text);
    return file_is_folder(first);
}

bool hub_resolve(model_source *out, const char *model, hub_need need, arena *mem, error *err) {
    return hub_resolve_with(out, model, (hub_fetch_options){.need = need}, mem, err);
}

bool hub_resolve_with(model_source *out, const char *model, hub_fetch_options options, arena *mem,
                      error *err) {
    bool exists = file_exists(model), forbidden = !exists && errno == EACCES;
    const char *colon = exists ? NULL : name_find_quant(model);
    char *path = arena_copy(mem, model, strlen(model)), *quant = NULL;
    if (!path)
        return fail_memory(err);
    if (colon) {
        quant = path + (colon - model) + 1;
        quant[-1] = 0;
        name_to_lower(quant);
    }
    bool folder = file_is_folder(path);
    if (exists || folder) {
        *out = (model_source){.kind = folder ? SOURCE_FOLDER : SOURCE_GGUF, .path = path, .quant = quant};
        return true;
    }
    if (file_exists(path))
        return fail_as(err, ERROR_USAGE, "%s: a file has the quant that it has; leave out :%s", path, quant);
    if (strstr(path, "://"))
        return resolve_remote(out, model, options, mem, err);
    if (looks_like_path(path) && forbidden)
        return fail(err, "%s: permission denied; check the rights of the folders above it", path);
    if (looks_like_path(path))
        return fail_as(err, ERROR_NOT_FOUND,
                       "%s: no such file or folder; a model on the hub is written org/repo", path);
    if (starts_in_local_folder(path))
        return fail_as(err, ERROR_NOT_FOUND, "%s: no such file or folder; for the hub, write hf://%s@main",
                       path, path);
    return resolve_remote(out, model, options, mem, err);
}
