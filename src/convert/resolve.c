/* A conversion lives at CACHE/models/NAME-PLACE/STATE-QUANT.gguf. PLACE stands for the source's path, and
 * STATE for the sizes and times of its files and for this converter, so a warm start reads no weights. */
#include "convert/resolve.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "convert/convert.h"
#include "convert/projector_provider.h"
#include "hub/names.h"

/* Raise the revision whenever the same source would be converted to other bytes. */
static const char converter[] = "ingot " INGOT_VERSION " revision 6";

typedef struct resolver {
    model_source origin;
    const char *adapter; /* or NULL */
    const mix *mix;      /* NULL until it is known */
    sha256 state;
    const char *folder, *path; /* in the cache */
    arena mem;
} resolver;

static void note_file(resolver *r, const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        return;
    int64_t facts[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec,
                       status.st_ctim.tv_nsec};
    const char *name = file_base_name(path);
    sha256_add(&r->state, name, strlen(name) + 1);
    sha256_add(&r->state, facts, sizeof facts);
}

static int may_be_read(const struct dirent *entry) {
    static const char *const endings[] = {".safetensors", ".json",      ".jinja",
                                          ".model",       "merges.txt", "vocab.txt"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (file_has_ending(entry->d_name, endings[i]))
            return true;
    return false;
}

static void note_folder(resolver *r, const char *folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, may_be_read, alphasort);
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        if (snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name) < (int)sizeof path)
            note_file(r, path);
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
}

/* Also notes the subfolders with templates and with sentence-transformers' modules. */
static bool note_model_folder(resolver *r, const char *folder, error *err) {
    folder_listing inside;
    if (!folder_list(&inside, folder, &r->mem, err))
        return false;
    note_folder(r, folder);
    for (size_t i = 0; i < inside.count; i++) {
        const char *name = file_base_name(inside.paths[i]);
        if (strcmp(name, "additional_chat_templates") == 0 || fnmatch("[0-9]*_*", name, 0) == 0)
            note_folder(r, inside.paths[i]);
    }
    return true;
}

static bool inspect_folder(resolver *r, error *err) {
    if (!note_model_folder(r, r->origin.path, err))
        return false;
    if (r->mix)
        return true;
    /* If the weights can't be opened, converting them will say why. */
    safetensors weights;
    uint64_t parameters = 0;
    if (safetensors_open_folder(&weights, r->origin.path, NULL))
        for (size_t i = 0; i < weights.tensors.count; i++)
            parameters += weights.tensors.items[i].value_count;
    r->mix = plan_default_mix(&weights, parameters);
    safetensors_close(&weights);
    return true;
}

/* Sets r->path if the file has the wanted quant already. */
static bool inspect_gguf(resolver *r, error *err) {
    gguf *file = gguf_open(r->origin.path, err);
    if (!file)
        return false;
    int64_t file_type;
    if (!r->adapter && meta_get_int(&file->meta, "general.file_type", &file_type) &&
        file_type == r->mix->file_type)
        r->path = r->origin.path;
    for (size_t i = 0; i < file->part_count; i++)
        note_file(r, file->parts[i].path);
    gguf_close(file);
    return true;
}

static bool name_conversion(resolver *r, const digest *state, error *err) {
    char absolute[PATH_MAX], adapter[PATH_MAX] = "", hex[DIGEST_HEX_SIZE];
    digest place;
    if (!realpath(r->origin.path, absolute))
        return fail_errno(err, "%s: cannot open", r->origin.path);
    if (r->adapter && !realpath(r->adapter, adapter))
        return fail_errno(err, "%s: cannot open", r->adapter);
    const char *cache = hub_ingot_cache(&r->mem, err);
    /* A snapshot given by its path keeps its commit as the name, by which the inventory finds its repository.
     */
    const char *name = file_base_name(absolute);
    if (r->origin.repo || !name_is_hex(name, COMMIT_DIGITS))
        name = source_name_with(&r->origin, r->adapter, &r->mem);
    const char *paths = arena_printf(&r->mem, "%s%s%s", absolute, r->adapter ? "\n" : "", adapter);
    if (!cache || !(paths || fail_memory(err)) || !sha256_bytes(paths, strlen(paths), &place, err))
        return false;
    if (name)
        r->folder = arena_printf(&r->mem, "%s/models/%.100s-%.16s", cache, name, digest_hex(&place, hex));
    if (r->folder)
        r->path = arena_printf(&r->mem, "%s/%.16s-%s.gguf", r->folder, digest_hex(state, hex), r->mix->name);
    return r->path || fail_memory(err);
}

/* Returns the locked folder, or -1. Where there are no locks, the worst is that two processes do the same
 * work. */
static int lock_folder(const char *path, error *err) {
    if (!file_make_folders(path, 0777, err))
        return -1;
    int folder = open(path, O_RDONLY | O_CLOEXEC);
    if (folder < 0) {
        fail_errno(err, "%s: cannot open", path);
        return -1;
    }
    for (bool told = false; flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
        if (!told)
            log_line(LOG_NOTE, "waiting for another process that is converting this model");
        if (report_cancelled()) {
            close(folder);
            fail_as(err, ERROR_CANCELLED, "interrupted");
            return -1;
        }
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
    }
    return folder;
}

/* Removes the projectors, and the conversions to the same quant, of earlier states of the source. Those that
 * a running server lists stay. */
static void remove_outdated(const resolver *r) {
    const char *current = file_base_name(r->path), *ending = strchr(current, '-');
    DIR *listing = opendir(r->folder);
    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", r->folder, entry->d_name);
        if ((file_has_ending(entry->d_name, ending) ||
             strncmp(entry->d_name, "mmproj-", strlen("mmproj-")) == 0) &&
            !memmem(entry->d_name, strlen(entry->d_name), current, (size_t)(ending - current)) &&
            !file_is_held(path))
            unlink(path);
    }
    closedir(listing);
}

/* A damaged conversion is made again. */
static bool is_cached(const resolver *r) {
    gguf *file = gguf_open(r->path, NULL);
    bool whole = file != NULL;
    gguf_close(file);
    return whole;
}

static bool convert_source(const resolver *r, const source *src, int threads, error *err) {
    log_line(LOG_NOTE, "converting %s to %s, once", r->origin.repo ? r->origin.repo : r->origin.path,
             r->mix->name);
    conversion c;
    recipe plain = {.mix = r->mix, .allow_requantize = true};
    bool ok = conversion_open(&c, src, NULL, err) &&
              conversion_add(&c, &plain, r->path, (gguf_split){0}, err) && conversion_run(&c, threads, err);
    conversion_close(&c);
    if (ok)
        remove_outdated(r);
    return ok;
}

static bool fill_cache(const resolver *r, int threads, error *err) {
    source *src = source_open(&r->origin, r->adapter, err);
    int lock = src ? lock_folder(r->folder, err) : -1;
    bool ok = lock >= 0 && (is_cached(r) || convert_source(r, src, threads, err));
    if (lock >= 0)
        close(lock);
    source_close(src);
    return ok;
}

/* A failure with the vision tower is only a warning, because the text model works without it. */
static bool do_without_images(const error *why, error *err) {
    if (why->kind == ERROR_CANCELLED)
        return fail_as(err, why->kind, "%s", why->message);
    log_line(LOG_WARN, "the model will take no images: %s", why->message);
    return true;
}

static bool convert_once(resolver *r, const char *quant, int threads, error *err) {
    error why;
    r->mix = quant ? mix_find(quant, err) : NULL;
    if (quant && !r->mix)
        return false;
    digest state;
    sha256_add(&r->state, converter, sizeof converter);
    bool ok = (r->origin.kind == SOURCE_GGUF ? inspect_gguf(r, err) : inspect_folder(r, err)) &&
              (!r->adapter || note_model_folder(r, r->adapter, err));
    if (!sha256_finish(&r->state, &state, ok ? err : NULL) || !ok)
        return false;
    return r->path ||
           (name_conversion(r, &state, err) && (is_cached(r) || fill_cache(r, threads, err)) &&
            (projector_provide(&r->origin, r->path, r->mix, &why) || do_without_images(&why, err)));
}

static bool resolve(resolver *r, const char *model, const char *quant, int threads, error *err) {
    error why;
    if (!source_locate(&r->origin, model, quant, &r->mem, err) ||
        !(projector_fetch(&r->origin, &why) || do_without_images(&why, err)))
        return false;
    bool picked_by_quant = r->origin.repo && !file_has_ending(model, ".gguf");
    if (r->origin.kind == SOURCE_GGUF && (!quant || picked_by_quant)) {
        r->path = r->origin.path;
        return true;
    }
    return convert_once(r, quant ? quant : r->origin.quant, threads, err);
}

static char *take_path(resolver *r, bool ok, error *err) {
    char *path = ok ? strdup(r->path) : NULL;
    if (ok && !path)
        fail_memory(err);
    arena_free(&r->mem);
    return path;
}

char *resolve_model(const char *model, const char *quant, int threads, error *err) {
    resolver r = {0};
    return take_path(&r, resolve(&r, model, quant, threads, err), err);
}

char *resolve_source(const model_source *origin, const char *adapter, const char *quant, int threads,
                     error *err) {
    resolver r = {.origin = *origin, .adapter = adapter};
    return take_path(&r, convert_once(&r, quant, threads, err), err);
}
