#include "cluster/place.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/util.h"

int place_last_stage(const char *folder, const char *ending) {
    DIR *listing = opendir(folder);
    int last = -1;
    if (!listing)
        return last;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch("stage-[0-9][0-9][0-9][0-9][0-9].*", entry->d_name, 0) == 0 &&
            strcmp(strchr(entry->d_name, '.'), ending) == 0)
            last = MAX(last, (int)strtol(entry->d_name + strlen("stage-"), NULL, 10));
    closedir(listing);
    return last;
}

static bool holds_stages(const char *folder) {
    return place_last_stage(folder, STAGE_MANIFEST) >= 0 || place_last_stage(folder, STAGE_WEIGHTS) >= 0;
}

/* Counts the splits under a folder, and appends their ids with commas between. */
static int list_splits(const char *root, buffer *ids) {
    char path[PATH_MAX];
    struct dirent **entries;
    snprintf(path, sizeof path, "%s/" SHARDS_FOLDER, root);
    int count = 0, total = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < total; i++) {
        const char *id = entries[i]->d_name;
        if (snprintf(path, sizeof path, "%s/" SHARDS_FOLDER "/%s", root, id) < (int)sizeof path &&
            identity_check_split_id(id, NULL) && holds_stages(path))
            buffer_printf(ids, "%s%s", count++ ? ", " : "", id);
        free(entries[i]);
    }
    if (total >= 0)
        free(entries);
    return count;
}

bool place_is_split_folder(const char *path) {
    buffer ids = {0};
    bool found = holds_stages(path) || list_splits(path, &ids) > 0;
    buffer_free(&ids);
    return found;
}

static bool find_in_folder(split_place *out, const char *root, arena *mem, error *err) {
    char *id = out->wanted.split_id;
    if (holds_stages(root)) {
        out->folder = root;
        return true;
    }
    buffer ids = {0};
    int count = list_splits(root, &ids);
    if (count == 1 && !*id)
        snprintf(id, SPLIT_ID_SIZE, "%s", buffer_text(&ids));
    out->folder = arena_printf(mem, "%s/" SHARDS_FOLDER "/%s", root, id);
    bool ok = false;
    if (!out->folder || ids.failed)
        fail_memory(err);
    else if (count == 0)
        fail_as(err, ERROR_NOT_FOUND, "%s: %s; make one with `ingot split MODEL --stages N -o DIR`", root,
                file_exists(root) ? "is not the folder of a split" : "no such folder of a split");
    else if (!*id)
        fail_as(err, ERROR_USAGE, "%s: holds several splits (%s); choose one with --split-id", root,
                ids.data);
    else if (!holds_stages(out->folder))
        fail_as(err, ERROR_NOT_FOUND, "%s: has no split %s, only %s", root, id, ids.data);
    else
        ok = true;
    buffer_free(&ids);
    return ok;
}

bool place_find(split_place *out, const char *operand, const char *split_id, arena *mem, error *err) {
    *out = (split_place){0};
    if (split_id && !identity_check_split_id(split_id, err))
        return false;
    if (split_id)
        snprintf(out->wanted.split_id, SPLIT_ID_SIZE, "%s", split_id);
    if (!strstr(operand, "://"))
        return find_in_folder(out, operand, mem, err);
    if (!hub_parse_full(&out->repository, operand, mem, err))
        return false;
    const char *canonical = hub_format(&out->repository, mem);
    if (!canonical)
        return fail_memory(err);
    identity_model_digest(canonical, out->wanted.model_digest);
    if (!split_id)
        identity_split_id(canonical, out->wanted.split_id);
    return true;
}

const char *place_fetch(const split_place *place, int index, const char *ending, arena *mem, error *err) {
    hub_reference file = place->repository;
    file.path = place->folder ? arena_printf(mem, "%s/" STAGE_NAME_FORMAT, place->folder, index, ending)
                              : arena_printf(mem, SHARDS_FOLDER "/%s/" STAGE_NAME_FORMAT,
                                             place->wanted.split_id, index, ending);
    if (!file.path)
        fail_memory(err);
    else if (!place->folder)
        return hub_fetch_file(&file, mem, err);
    else if (file_exists(file.path))
        return file.path;
    else
        fail_as(err, ERROR_NOT_FOUND, "%s: is missing; copy it here from the split", file.path);
    return NULL;
}

bool place_read_manifest(manifest *out, const split_place *place, int index, arena *mem, error *err) {
    const char *path = place_fetch(place, index, STAGE_MANIFEST, mem, err);
    return path && manifest_read(out, path, err);
}
