#include "convert/inventory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "format/gguf.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "hub/verify.h"

enum {
    TAG_SIZE = 17, /* a dash and 16 hex digits, in the names that resolve.c gives */
};

static bool add(inventory *self, stored_kind kind, const char *name, const char *path, error *err) {
    stored_model model = {.kind = kind, .name = name, .path = path};
    return folder_measure(path, &model.usage, err) &&
           ((name && array_push(&self->models, model)) || fail_memory(err));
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
    bool ok = out->folders[STORED_CONVERSION] || fail_memory(err);
    for (stored_kind kind = 0; ok && kind < STORED_KINDS; kind++) {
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
    arena_free(&self->mem);
    *self = (inventory){0};
}

uint64_t inventory_size(const inventory *self, stored_kind kind) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->models.count; i++)
        bytes += self->models.items[i].kind == kind ? self->models.items[i].usage.bytes : 0;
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
    return ok && folder_remove(path, err);
}

static bool remove_conversion(const char *path, arena *mem, error *err) {
    const char *folder = arena_copy(mem, path, (size_t)(file_base_name(path) - path));
    if (!folder)
        return fail_memory(err);
    int fd;
    bool ok = try_lock(folder, &fd, err) && folder_remove(path, err);
    if (ok)
        rmdir(folder); /* unless it has other quants */
    if (fd >= 0)
        close(fd);
    return ok;
}

bool stored_remove(const inventory *self, const stored_model *model, error *err) {
    arena mem = {0};
    bool ok = model->kind == STORED_DOWNLOAD
                  ? remove_download(self->folders[STORED_DOWNLOAD], model->path, &mem, err)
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
