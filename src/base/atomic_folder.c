#include "base/atomic_folder.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/system.h"

/* rename() cannot replace a symbolic link or "." with a folder, so neither counts as free. */
static bool is_free(const char *path, arena *mem) {
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    folder_listing inside;
    return S_ISDIR(status.st_mode) && strcmp(file_base_name(path), ".") != 0 &&
           folder_list(&inside, path, mem, NULL) && !inside.count;
}

bool atomic_folder_create(atomic_folder *folder, const char *path, error *err) {
    *folder = (atomic_folder){0};
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    folder->path = arena_copy(&folder->mem, path, length);
    if (!folder->path)
        return fail_memory(err);
    if (!is_free(folder->path, &folder->mem))
        return fail(err, "%s: already exists; remove it, or name a new folder", folder->path);
    int parent = (int)(file_base_name(folder->path) - folder->path);
    const char *temporary =
        arena_printf(&folder->mem, "%.*s.ingot-%016" PRIx64 ".tmp", parent, folder->path, system_random());
    if (!temporary)
        return fail_memory(err);
    if (mkdir(temporary, 0777) != 0)
        return fail_errno(err, "%s: cannot make the folder", folder->path);
    folder->temporary = temporary;
    return true;
}

bool atomic_folder_save(atomic_folder *folder, const char *name, const void *data, size_t size, error *err) {
    const char *path = arena_printf(&folder->mem, "%s/%s", folder->temporary, name);
    return path ? atomic_file_save(path, data, size, 0666, err) : fail_memory(err);
}

bool atomic_folder_save_json(atomic_folder *folder, const char *name, json_t *value, error *err) {
    buffer text = {0};
    json_write(&text, value, 4);
    json_decref(value);
    buffer_putc(&text, '\n');
    bool ok = buffer_ok(&text, err) && atomic_folder_save(folder, name, text.data, text.size, err);
    buffer_free(&text);
    return ok;
}

bool atomic_folder_commit(atomic_folder *folder, error *err) {
    const char *above = arena_printf(&folder->mem, "%s/..", folder->path);
    if (!above)
        return fail_memory(err);
    if (rename(folder->temporary, folder->path) != 0)
        return fail_errno(err, "%s: cannot make the folder", folder->path);
    folder->temporary = NULL;
    int parent = open(above, O_RDONLY | O_CLOEXEC);
    if (parent >= 0) {
        system_sync_file(parent);
        close(parent);
    }
    return true;
}

void atomic_folder_discard(atomic_folder *folder) {
    if (folder->temporary)
        folder_remove(folder->temporary, NULL);
    arena_free(&folder->mem);
    *folder = (atomic_folder){0};
}
