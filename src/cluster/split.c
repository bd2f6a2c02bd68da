#include "cluster/split.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/atomic_folder.h"
#include "base/output_check.h"
#include "base/spelling.h"
#include "base/util.h"
#include "cluster/place.h"
#include "cluster/shard.h"
#include "convert/resolve.h"
#include "convert/text_record.h"

static bool allocate(split_set *set, int count, error *err) {
    set->stages = ARENA_NEW(&set->mem, manifest, count);
    set->paths = ARENA_NEW(&set->mem, const char *, count);
    set->sizes = ARENA_NEW(&set->mem, uint64_t, count);
    set->shards = ARENA_NEW(&set->mem, model *, count);
    if (!set->stages || !set->paths || !set->sizes || !set->shards)
        return fail_memory(err);
    set->count = count;
    return true;
}

/* A model in several files has the SHA-256 of theirs. */
static bool hash_source(const gguf *file, char out[DIGEST_HEX_SIZE], error *err) {
    sha256 hash = {0};
    digest part = {0}, all;
    bool ok = true;
    for (size_t i = 0; ok && i < file->part_count; i++) {
        ok = hub_file_sha256(file->parts[i].path, &part, err);
        sha256_add(&hash, &part, sizeof part);
    }
    ok = sha256_finish(&hash, &all, ok ? err : NULL) && ok;
    if (ok)
        digest_hex(file->part_count == 1 ? &part : &all, out);
    return ok;
}

/* Leaves the name empty for a model that goes by its hash. */
static bool name_model(manifest *common, const split_request *request, arena *mem, error *err) {
    const char *text = request->reference ? request->reference : request->model;
    hub_reference reference;
    if (!request->reference && !strstr(text, "://"))
        return true;
    if (!hub_parse_full(&reference, text, mem, err))
        return false;
    const char *canonical = hub_format(&reference, mem);
    if (!canonical)
        return fail_memory(err);
    return snprintf(common->model, sizeof common->model, "%s", canonical) < (int)sizeof common->model ||
           fail_as(err, ERROR_USAGE, "the model's reference is too long");
}

static bool identify(manifest *common, const model *whole, const char *split_id, error *err) {
    if (!hash_source(whole->file, common->source, err))
        return false;
    if (!common->model[0])
        memcpy(common->model, common->source, sizeof common->source);
    identity_model_digest(common->model, common->model_digest);
    identity_split_id(common->model, common->split_id);
    if (split_id)
        snprintf(common->split_id, sizeof common->split_id, "%s", split_id);
    common->layers = whole->shape.layers;
    common->vocabulary = whole->shape.vocabulary;
    return true;
}

static bool check_memory(const range_costs *sizes, const int *bounds, const split_request *request,
                         error *err) {
    char texts[2][16];
    for (int i = 0; request->memory && i < request->stages; i++) {
        uint64_t size = *range_cost(sizes, bounds[i], bounds[i + 1]);
        if (size > request->memory[i])
            return fail(err, "stage %d would need %s but has %s; add a stage or use a smaller quant", i,
                        format_size(size, texts[0]), format_size(request->memory[i], texts[1]));
    }
    return true;
}

static bool plan(split_set *set, const model *whole, manifest *common, const split_request *request,
                 error *err) {
    range_costs costs, sizes;
    int bounds[MODEL_MAX_LAYERS + 1];
    if (!cuts_measure(&costs, whole, request->goal, &set->mem, err) ||
        !cuts_measure(&sizes, whole, BALANCE_SIZE, &set->mem, err) ||
        !cuts_choose(bounds, &costs, request->stages, request->memory, err) ||
        !check_memory(&sizes, bounds, request, err) || !identify(common, whole, request->split_id, err) ||
        !allocate(set, request->stages, err))
        return false;
    for (int i = 0; i < set->count; i++) {
        manifest *stage = &set->stages[i];
        *stage = *common;
        stage->index = i;
        stage->count = set->count;
        stage->first = bounds[i];
        stage->end = bounds[i + 1];
    }
    return true;
}

static bool check_overwrite(const char *folder, const manifest *fresh, arena *mem, error *err) {
    int last = place_last_stage(folder, STAGE_MANIFEST);
    manifest old;
    if (last < 0 || !place_read_manifest(&old, &(split_place){.folder = folder}, last, mem, NULL)) {
        old = *fresh;
        old.count = MAX(last, place_last_stage(folder, STAGE_WEIGHTS)) + 1;
    }
    if (old.count && old.count != fresh->count)
        return fail(err, "%s: holds a split into %d stages, not %d; name the new one with --split-id", folder,
                    old.count, fresh->count);
    return strcmp(old.model_digest, fresh->model_digest) == 0 ||
           fail(err, "%s: holds a split of another model; choose another --split-id", folder);
}

static const char *stage_path(arena *mem, const char *folder, int index, const char *ending, error *err) {
    const char *path = arena_printf(mem, "%s/" STAGE_NAME_FORMAT, folder, index, ending);
    if (!path)
        fail_memory(err);
    return path;
}

static bool write_stage(split_set *set, int index, const model *whole, atomic_folder *draft, error *err) {
    const char *path = stage_path(&set->mem, draft->temporary, index, STAGE_WEIGHTS, err);
    mapped_file written;
    if (!path || !shard_write(path, whole, &set->stages[index], err) || !file_map(&written, path, err))
        return false;
    set->sizes[index] = written.size;
    file_unmap(&written);
    char name[32];
    snprintf(name, sizeof name, STAGE_NAME_FORMAT, index, STAGE_MANIFEST);
    json_t *value = manifest_to_json(&set->stages[index]);
    return value ? atomic_folder_save_json(draft, name, value, err) : fail_memory(err);
}

static bool move_file(arena *mem, const char *from, const char *to, int index, const char *ending,
                      error *err) {
    const char *old_path = stage_path(mem, from, index, ending, err);
    const char *new_path = stage_path(mem, to, index, ending, err);
    return old_path && new_path &&
           (rename(old_path, new_path) == 0 || fail_errno(err, "%s: cannot replace", new_path));
}

/* An earlier split stays as it is until all of the new one is written. */
static bool write_stages(split_set *set, const model *whole, const char *folder, error *err) {
    bool replaces = file_exists(folder);
    const char *beside = arena_printf(&set->mem, "%s%s", folder, replaces ? ".new" : "");
    atomic_folder draft = {0};
    bool ok = (beside || fail_memory(err)) && atomic_folder_create(&draft, beside, err);
    for (int i = 0; ok && i < set->count; i++) {
        set->paths[i] = stage_path(&set->mem, folder, i, STAGE_WEIGHTS, err);
        ok = set->paths[i] && write_stage(set, i, whole, &draft, err);
    }
    for (int i = 0; ok && replaces && i < set->count; i++)
        ok = move_file(&set->mem, draft.temporary, folder, i, STAGE_WEIGHTS, err) &&
             move_file(&set->mem, draft.temporary, folder, i, STAGE_MANIFEST, err);
    ok = ok && (replaces || atomic_folder_commit(&draft, err));
    atomic_folder_discard(&draft);
    return ok;
}

static bool publish(split_set *set, const model *whole, const char *root, error *err) {
    const char *shards = arena_printf(&set->mem, "%s/" SHARDS_FOLDER, root);
    const char *folder = shards ? arena_printf(&set->mem, "%s/%s", shards, set->stages->split_id) : NULL;
    return (folder || fail_memory(err)) && output_check_folder(folder, whole->file->path, err) &&
           check_overwrite(folder, set->stages, &set->mem, err) && file_make_folders(shards, 0777, err) &&
           write_stages(set, whole, folder, err);
}

bool split_write(split_set *out, const split_request *request, error *err) {
    *out = (split_set){0};
    manifest common = {0};
    if ((request->split_id && !identity_check_split_id(request->split_id, err)) ||
        !name_model(&common, request, &out->mem, err))
        return false;
    char *path = resolve_model(request->model, NULL, 0, err);
    model *whole = path ? model_open(path, err) : NULL;
    bool ok = whole &&
              (!whole->shape.pooling ||
               fail(err, "%s: only a model that generates text can be served in stages", request->model)) &&
              (!text_record_is_embedded(&whole->file->meta) ||
               fail(err,
                    "%s: holds hashes from which its calibration text can be guessed, and the stages would "
                    "too; run `ingot patch` on it first",
                    path)) &&
              plan(out, whole, &common, request, err) && publish(out, whole, request->root, err);
    model_close(whole);
    free(path);
    return ok;
}

bool split_open(split_set *out, const char *operand, const char *split_id, error *err) {
    *out = (split_set){0};
    split_place place;
    manifest first;
    if (!place_find(&place, operand, split_id, &out->mem, err) ||
        !place_read_manifest(&first, &place, 0, &out->mem, err) || !allocate(out, first.count, err))
        return false;
    place.wanted.count = first.count;
    for (int i = 0; i < out->count; i++)
        if (!place_read_manifest(&out->stages[i], &place, i, &out->mem, err) ||
            !manifest_check_in_set(out->stages, i, &place.wanted, err))
            return fail_in(err, "stage %d", i);
    for (int i = 0; i < out->count; i++) {
        out->paths[i] = place_fetch(&place, i, STAGE_WEIGHTS, &out->mem, err);
        out->shards[i] = out->paths[i] ? shard_open(out->paths[i], &out->stages[i], err) : NULL;
        if (!out->shards[i])
            return fail_in(err, "stage %d", i);
        out->sizes[i] = out->shards[i]->file->parts[0].size;
    }
    return true;
}

void split_close(split_set *set) {
    for (int i = 0; i < set->count; i++)
        model_close(set->shards[i]);
    arena_free(&set->mem);
    *set = (split_set){0};
}
