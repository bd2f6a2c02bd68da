#include "convert/inventory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "base/util.h"
#include "format/gguf.h"
#include "hub/hub.h"
#include "hub/names.h"
#include "hub/settings.h"
#include "hub/verify.h"

enum {
    DEEPEST_FOLDER = 16,
    TAG_SIZE = 17, /* a dash and 16 hex digits, in the names that resolve.c gives */
};

static bool owns(const inventory *self, const stored_model *model, const shared_blob *blob) {
    return model->kind == STORED_DOWNLOAD &&
           shared_blob_belongs_to(&self->shared, blob, model->is_orphans ? NULL : model->path);
}

static void count_shared_blobs(const inventory *self, stored_model *model) {
    for (size_t i = 0; i < self->shared.blobs.count; i++) {
        const shared_blob *blob = &self->shared.blobs.items[i];
        if (owns(self, model, blob)) {
            model->shared_bytes += blob->usage.bytes;
            model->usage.modified = MAX(model->usage.modified, blob->usage.modified);
        }
    }
    model->usage.bytes += model->shared_bytes;
}

static bool add(inventory *self, stored_kind kind, const char *name, const char *path, error *err) {
    stored_model model = {.kind = kind, .name = name, .path = path};
    count_shared_blobs(self, &model);
    return folder_measure(path, &model.usage, err) &&
           ((name && array_push(&self->models, model)) || fail_memory(err));
}

static bool add_orphans(inventory *self, error *err) {
    stored_model model = {.kind = STORED_DOWNLOAD,
                          .name = "unused-blobs",
                          .is_orphans = true,
                          .path = arena_printf(&self->mem, "%s/blobs", self->folders[STORED_DOWNLOAD])};
    count_shared_blobs(self, &model);
    return !model.shared_bytes || (model.path && array_push(&self->models, model)) || fail_memory(err);
}

static bool add_download(inventory *self, const char *path, error *err) {
    static const char prefix[] = "models--";
    const char *name = file_base_name(path);
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return true;
    name += strlen(prefix);
    const char *dashes = strstr(name, "--");
    if (dashes)
        name = arena_printf(&self->mem, "%.*s/%s", (int)(dashes - name), name, dashes + 2);
    return add(self, STORED_DOWNLOAD, name, path, err);
}

/* A snapshot that was converted by its path records no repository, and its folder is named by the commit. */
static const char *repo_of_snapshot(inventory *self, const char *source, int size) {
    for (size_t i = 0; size == COMMIT_DIGITS && i < self->models.count; i++) {
        const stored_model *model = &self->models.items[i];
        const char *snapshot = arena_printf(&self->mem, "%s/snapshots/%.*s", model->path, size, source);
        if (snapshot && file_is_folder(snapshot))
            return model->name;
    }
    return NULL;
}

static bool add_conversion(inventory *self, const char *folder, const char *path, error *err) {
    const char *source = file_base_name(folder), *file_name = file_base_name(path);
    const char *tower = strncmp(file_name, "mmproj-", strlen("mmproj-")) == 0 ? "mmproj-" : "";
    file_name += strlen(tower);
    int source_size = (int)strlen(source) - TAG_SIZE;
    int quant_size = (int)strlen(file_name) - TAG_SIZE - (int)strlen(".gguf");
    if (source_size <= 0 || quant_size <= 0 || !file_has_ending(path, ".gguf"))
        return true;
    gguf *file = gguf_open(path, NULL);
    const char *repo = file ? meta_get_string(&file->meta, "ingot.source.repo") : NULL;
    if (!repo)
        repo = repo_of_snapshot(self, source, source_size);
    const char *name = arena_printf(&self->mem, "%.*s:%s%.*s", repo ? 200 : source_size, repo ? repo : source,
                                    tower, quant_size, file_name + TAG_SIZE);
    gguf_close(file);
    return add(self, STORED_CONVERSION, name, path, err);
}

static bool add_conversions(inventory *self, const char *folder, error *err) {
    folder_listing files;
    bool ok = folder_list(&files, folder, &self->mem, err);
    for (size_t i = 0; ok && i < files.count; i++)
        ok = add_conversion(self, folder, files.paths[i], err);
    return ok;
}

static bool add_calibrations(inventory *self, error *err) {
    const char *folder = self->folders[STORED_CALIBRATION];
    folder_listing entries;
    return folder_list(&entries, folder, &self->mem, err) &&
           (!entries.count || add(self, STORED_CALIBRATION, "unfinished-calibrations", folder, err));
}

static int by_name(const void *a, const void *b) {
    const stored_model *first = a, *second = b;
    int order = strcmp(first->name, second->name);
    return order ? order : strcmp(first->path, second->path);
}

bool inventory_open(inventory *out, error *err) {
    *out = (inventory){0};
    const char *downloads = hub_download_cache(&out->mem, err);
    const char *ours = downloads ? hub_ingot_cache(&out->mem, err) : NULL;
    if (!ours)
        return false;
    out->folders[STORED_DOWNLOAD] = downloads;
    out->folders[STORED_CONVERSION] = arena_printf(&out->mem, "%s/models", ours);
    out->folders[STORED_CALIBRATION] = arena_printf(&out->mem, "%s/resume", ours);
    bool ok = ((out->folders[STORED_CONVERSION] && out->folders[STORED_CALIBRATION]) || fail_memory(err)) &&
              shared_blobs_scan(&out->shared, downloads, err) && add_orphans(out, err) &&
              add_calibrations(out, err);
    for (stored_kind kind = 0; ok && kind <= STORED_CONVERSION; kind++) {
        folder_listing top;
        ok = folder_list(&top, out->folders[kind], &out->mem, err);
        for (size_t i = 0; ok && i < top.count; i++)
            ok = (kind == STORED_DOWNLOAD ? add_download : add_conversions)(out, top.paths[i], err);
    }
    if (out->models.count)
        qsort(out->models.items, out->models.count, sizeof *out->models.items, by_name);
    return ok;
}

void inventory_close(inventory *self) {
    free(self->models.items);
    shared_blobs_free(&self->shared);
    arena_free(&self->mem);
    *self = (inventory){0};
}

uint64_t inventory_size(const inventory *self, stored_kind kind) {
    uint64_t bytes = 0;
    const stored_model *models = self->models.items;
    for (size_t i = 0; i < self->models.count; i++)
        bytes += models[i].kind == kind ? models[i].usage.bytes - models[i].shared_bytes : 0;
    for (size_t k = 0; kind == STORED_DOWNLOAD && k < self->shared.blobs.count; k++) {
        bool listed = false;
        for (size_t i = 0; !listed && i < self->models.count; i++)
            listed = owns(self, &models[i], &self->shared.blobs.items[k]);
        bytes += listed ? self->shared.blobs.items[k].usage.bytes : 0;
    }
    return bytes;
}

bool stored_is_named(const stored_model *model, const char *word) {
    const char *quant = model->kind == STORED_CONVERSION ? strrchr(model->name, ':') : NULL;
    size_t stem = quant ? (size_t)(quant - model->name) : strlen(model->name);
    if (strncmp(word, model->name, stem) == 0 && (!word[stem] || (quant && !strcasecmp(word + stem, quant))))
        return true;
    return strcmp(word, model->path) == 0;
}

/* Takes the lock that a writer would hold. *fd may be -1 even so: where there are no locks, nobody has one.
 */
static bool try_lock(const char *path, int *fd, error *err) {
    *fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return *fd < 0 || flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK ||
           fail_as(err, ERROR_BUSY, "another process is writing it; try again when that has ended");
}

/* A server may load any model that it lists at any time, so it holds their files. Links are followed. */
static bool check_not_held(const char *path, int depth, arena *mem, error *err) {
    if (file_is_held(path))
        return fail_as(err, ERROR_BUSY, "a running server lists it; stop that server first");
    folder_listing inside = {0};
    bool ok = depth == DEEPEST_FOLDER || folder_list(&inside, path, mem, err);
    for (size_t i = 0; ok && i < inside.count; i++)
        ok = check_not_held(inside.paths[i], depth + 1, mem, err);
    return ok;
}

static bool remove_download(const char *cache, const char *path, arena *mem, error *err) {
    const char *folder = arena_printf(mem, "%s/.locks/%s", cache, file_base_name(path));
    folder_listing locks = {0};
    bool ok = folder ? folder_list(&locks, folder, mem, err) : fail_memory(err);
    for (size_t i = 0; ok && i < locks.count; i++) {
        int fd;
        ok = try_lock(locks.paths[i], &fd, err);
        if (fd >= 0)
            close(fd);
    }
    const char *snapshots = arena_printf(mem, "%s/snapshots", path);
    return ok && (snapshots || fail_memory(err)) && check_not_held(snapshots, 0, mem, err) &&
           folder_remove(path, err);
}

static bool remove_conversion(const char *path, arena *mem, error *err) {
    const char *folder = arena_copy(mem, path, (size_t)(file_base_name(path) - path));
    if (!folder)
        return fail_memory(err);
    int fd;
    bool ok = try_lock(folder, &fd, err) && check_not_held(path, 0, mem, err) && folder_remove(path, err);
    if (ok)
        rmdir(folder); /* unless it has other quants */
    if (fd >= 0)
        close(fd);
    return ok;
}

bool stored_remove(const inventory *self, const stored_model *model, error *err) {
    if (model->is_orphans)
        return shared_blobs_release(&self->shared, NULL, err);
    if (model->kind == STORED_CALIBRATION)
        return folder_remove(model->path, err);
    arena mem = {0};
    bool ok = model->kind == STORED_DOWNLOAD
                  ? remove_download(self->folders[STORED_DOWNLOAD], model->path, &mem, err) &&
                        shared_blobs_release(&self->shared, model->path, err)
                  : remove_conversion(model->path, &mem, err);
    arena_free(&mem);
    return ok;
}

bool stored_verify(const stored_model *model, error *err) {
    if (model->kind == STORED_DOWNLOAD)
        return hub_verify(model->path, &(progress){.label = model->name, .total = model->usage.bytes}, err);
    gguf *file = gguf_open(model->path, err);
    bool whole = file != NULL;
    gguf_close(file);
    return whole;
}
