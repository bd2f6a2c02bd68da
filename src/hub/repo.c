#include "hub/repo.h"

#include <dirent.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/report.h"

enum {
    TREE_VERSION = 1,
    MOST_PAGES = 1000,
    DEEPEST_FOLDER = 16,
};

static bool check_file(const hub_repo *repo, const char *name, size_t name_size, const json_t *file,
                       error *err) {
    if (!name_is_inside(name, name_size))
        return fail(err, "the hub lists the unsafe file name '%.200s'; do not trust this repository", name);
    const char *hash = repo_file_hash(file);
    if (hash && *hash == '*') /* how the hub hides hashes from those who lack access */
        return http_fail_gated(&repo->settings, err);
    const json_t *size = json_object_get(file, "size");
    if (!name_is_hex(hash, json_member(file, "lfs_sha256") ? SHA256_DIGITS : SHA1_DIGITS) ||
        !json_is_integer(size) || json_integer_value(size) < 0 || json_integer_value(size) >> 50)
        return fail(err, "the hub lists no valid hash and size for %s; check HF_ENDPOINT", name);
    return true;
}

static bool read_tree(hub_repo *repo) {
    char path[CACHE_PATH_SIZE];
    json_t *tree = json_read_object(cache_path(path, &repo->cache, "trees/%s.json", repo->commit), NULL);
    json_t *files = json_object_get(tree, "files"), *file;
    bool ok =
        json_integer_value(json_object_get(tree, "format_version")) == TREE_VERSION && json_is_object(files);
    const char *name;
    size_t name_size;
    json_object_keylen_foreach (files, name, name_size, file) {
        ok = ok && check_file(repo, name, name_size, file, NULL);
    }
    if (ok)
        repo->files = json_incref(files);
    json_decref(tree);
    return ok;
}

static void write_tree(const hub_repo *repo) {
    json_t *tree = json_pack("{si sO}", "format_version", TREE_VERSION, "files", repo->files);
    buffer text = {0};
    char path[CACHE_PATH_SIZE];
    if (tree)
        json_write(&text, tree, 1);
    if (tree && !text.failed)
        cache_remember(cache_path(path, &repo->cache, "trees/%s.json", repo->commit), text.data);
    buffer_free(&text);
    json_decref(tree);
}

static bool add_page(const hub_repo *repo, json_t *files, const json_t *page, error *err) {
    if (!json_is_array(page))
        return fail(err, "the hub's answer is not a list of files; check HF_ENDPOINT");
    for (size_t i = 0; i < json_array_size(page); i++) {
        const json_t *entry = json_array_get(page, i), *lfs = json_member(entry, "lfs");
        const json_t *name = json_object_get(entry, "path");
        const char *type = json_member_string(entry, "type");
        if (!type || strcmp(type, "file") != 0 || !json_is_string(name))
            continue;
        json_t *file = json_pack("{sO* sO* sO* sO* sO*}", "size", json_member(entry, "size"), "blob_id",
                                 json_member(entry, "oid"), "lfs_sha256", json_member(lfs, "oid"), "lfs_size",
                                 json_member(lfs, "size"), "xet_hash", json_member(entry, "xetHash"));
        if (json_object_set_new_nocheck(files, json_string_value(name), file) != 0)
            return fail_memory(err);
        if (!check_file(repo, json_string_value(name), json_string_length(name), file, err))
            return false;
    }
    return true;
}

static bool query_tree(hub_repo *repo, bool retry, error *err) {
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/tree/%s?recursive=true&expand=false", repo->settings.endpoint,
                  repo->name, repo->commit);
    json_t *files = json_object();
    bool ok = files ? buffer_ok(&url, err) : fail_memory(err);
    for (int pages = 0; ok && url.size; pages++) {
        json_t *page = http_query(&repo->http, url.data, retry, &url, err);
        ok = page && add_page(repo, files, page, err) &&
             (pages < MOST_PAGES || fail(err, "the hub's list of files does not end; check HF_ENDPOINT"));
        json_decref(page);
    }
    if (ok) {
        repo->files = json_incref(files);
        write_tree(repo);
    }
    json_decref(files);
    buffer_free(&url);
    return ok;
}

static bool query_commit(hub_repo *repo, bool retry, error *err) {
    buffer url = {0};
    buffer_printf(&url, "%s/api/models/%s/revision/", repo->settings.endpoint, repo->name);
    http_escape(&url, repo->revision, "");
    json_t *info = buffer_ok(&url, err) ? http_query(&repo->http, url.data, retry, NULL, err) : NULL;
    const char *commit = json_member_string(info, "sha");
    bool ok = info && (name_is_hex(commit, COMMIT_DIGITS) ||
                       fail(err, "the hub's answer names no valid commit; check HF_ENDPOINT"));
    if (ok)
        memcpy(repo->commit, commit, sizeof repo->commit);
    json_decref(info);
    buffer_free(&url);
    return ok;
}

/* Adds the files under `folder`, named by their paths less the first `skip` bytes. */
static bool scan_snapshot(json_t *files, const char *folder, size_t skip, int depth) {
    DIR *listing = depth < DEEPEST_FOLDER ? opendir(folder) : NULL;
    if (!listing)
        return true;
    buffer path = {0};
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(listing));) {
        buffer_truncate(&path, 0);
        buffer_printf(&path, "%s/%s", folder, entry->d_name);
        struct stat status;
        ok = !path.failed;
        if (!ok || !name_is_inside(path.data + skip, path.size - skip) || stat(path.data, &status) != 0)
            continue;
        if (S_ISDIR(status.st_mode))
            ok = scan_snapshot(files, path.data, skip, depth + 1);
        else
            ok = !json_object_set_new_nocheck(files, path.data + skip,
                                              json_pack("{sI}", "size", (json_int_t)status.st_size));
    }
    closedir(listing);
    buffer_free(&path);
    return ok;
}

static bool is_pinned(const hub_repo *repo) {
    return name_is_hex(repo->revision, COMMIT_DIGITS);
}

/* Sets the commit that the cache knows for the revision; true if the cache has a snapshot of it. */
static bool find_snapshot(hub_repo *repo, char snapshot[CACHE_PATH_SIZE]) {
    if (is_pinned(repo))
        memcpy(repo->commit, repo->revision, sizeof repo->commit);
    else if (!cache_read_ref(&repo->cache, repo->revision, repo->commit))
        return false;
    return file_is_folder(cache_path(snapshot, &repo->cache, "snapshots/%s", repo->commit));
}

static bool open_online(hub_repo *repo, bool retry, error *err) {
    if (repo->settings.offline)
        return fail_as(err, ERROR_NOT_FOUND, "HF_HUB_OFFLINE is set; unset it to download");
    return (is_pinned(repo) || query_commit(repo, retry, err)) &&
           (read_tree(repo) || query_tree(repo, retry, err));
}

/* A reference spells the revision refs/pr/1 as refs%2Fpr%2F1. */
static void decode_slashes(char *text) {
    for (char *at = text; *at; at++) {
        if (strncasecmp(at, "%2F", 3) == 0) {
            *at = '/';
            memmove(at + 1, at + 3, strlen(at + 3) + 1);
        }
    }
}

bool repo_open(hub_repo *repo, const hub_reference *ref, arena *mem, error *err) {
    *repo = (hub_repo){.name = ref->repo, .http.settings = &repo->settings};
    repo->revision = arena_copy(mem, ref->revision, strlen(ref->revision));
    if (!repo->revision)
        return fail_memory(err);
    decode_slashes(repo->revision);
    if (!name_is_repo(repo->name) || !name_is_inside(repo->revision, strlen(repo->revision)))
        return fail_as(err, ERROR_USAGE, "not a valid repository and revision; check the spelling");
    if (!hub_settings_read(&repo->settings, mem, err))
        return false;
    cache_open(&repo->cache, repo->settings.cache, repo->name);

    /* Requests are retried only if there is no cached snapshot to fall back on. */
    char snapshot[CACHE_PATH_SIZE];
    error *why = &repo->why_offline;
    if (open_online(repo, !find_snapshot(repo, snapshot), why))
        return true;
    if (why->kind == ERROR_CANCELLED || !find_snapshot(repo, snapshot))
        return fail_as(err, why->kind, "%s%s", repo->settings.offline ? "not in the cache, and " : "",
                       why->message);
    repo->offline = true;
    if (!repo->settings.offline)
        log_line(LOG_WARN, "%s: using the cached commit %.12s: %s", repo->name, repo->commit, why->message);
    if (read_tree(repo))
        return true;
    repo->files = json_object();
    return (repo->files && scan_snapshot(repo->files, snapshot, strlen(snapshot) + 1, 0)) || fail_memory(err);
}

bool repo_wait_for_hub(hub_repo *repo, error *err) {
    if (!repo->offline || !repo->http.rate_limited)
        return false;
    json_decref(repo->files);
    repo->files = NULL;
    repo->offline = false;
    return open_online(repo, true, err);
}

void repo_remember_revision(const hub_repo *repo) {
    char known[COMMIT_DIGITS + 1], path[CACHE_PATH_SIZE];
    if (repo->offline || is_pinned(repo))
        return;
    if (!cache_read_ref(&repo->cache, repo->revision, known) || strcmp(known, repo->commit) != 0)
        cache_remember(cache_path(path, &repo->cache, "refs/%s", repo->revision), repo->commit);
}

void repo_close(hub_repo *repo) {
    http_close(&repo->http);
    json_decref(repo->files);
}
