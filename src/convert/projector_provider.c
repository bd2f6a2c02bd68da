#include "convert/projector_provider.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "convert/projector.h"
#include "hub/repo.h"
#include "model/vision/companion.h"

static bool convert_tower(const model_source *origin, tensor_type type, const char *path, error *err) {
    safetensors weights;
    projector p = {0};
    provenance inputs = {0};
    uint64_t size;
    bool ok = safetensors_open_folder(&weights, origin->path, err) &&
              projector_open(&p, origin->path, &weights, err);
    source *src = ok && p.present ? source_open(origin, NULL, err) : NULL;
    if (ok && p.present)
        ok = src && provenance_open(&inputs, src, NULL, err) &&
             projector_write(&p, &inputs, type, path, false, &size, err);
    provenance_close(&inputs);
    source_close(src);
    projector_close(&p);
    safetensors_close(&weights);
    return ok;
}

/* A GGUF that is quantized again keeps the projector that it has. */
static bool link_projector(const char *model_path, const char *path, arena *mem, error *err) {
    model *m = model_open(model_path, NULL);
    const char *found = m ? companion_find(m, mem) : NULL;
    model_close(m);
    char absolute[PATH_MAX];
    unlink(path);
    return !found || (realpath(found, absolute) && symlink(absolute, path) == 0) ||
           fail_errno(err, "%s: cannot link to %s", path, found);
}

static bool takes_images(const char *path) {
    model *m = model_open(path, NULL);
    bool sees = m && m->shape.sees_images;
    model_close(m);
    return sees;
}

bool projector_provide(const model_source *origin, const char *converted, const mix *m, error *err) {
    arena mem = {0};
    const char *path = companion_path(converted, m->name, projector_type_for(m), &mem);
    gguf *whole = path ? gguf_open(path, NULL) : NULL;
    bool ok = path || fail_memory(err);
    if (ok && !whole && takes_images(converted))
        ok = origin->kind == SOURCE_GGUF ? link_projector(origin->path, path, &mem, err)
                                         : convert_tower(origin, projector_type_for(m), path, err);
    gguf_close(whole);
    arena_free(&mem);
    return ok;
}

static bool lacks_projector(const char *path, arena *mem) {
    model *m = model_open(path, NULL);
    bool lacks = m && m->shape.sees_images && !companion_find(m, mem);
    model_close(m);
    return lacks;
}

/* The best mmproj file in the repository's folder named by the first `folder_size` bytes of `path`. */
static const char *best_in(const hub_repo *repo, const char *path, size_t folder_size) {
    const char *best = NULL, *name;
    int best_rank = 0;
    json_t *file;
    json_object_foreach (repo->files, name, file) {
        bool beside = strncmp(name, path, folder_size) == 0 && file_base_name(name) == name + folder_size;
        int rank = beside ? companion_rank(name + folder_size, file_base_name(path)) : 0;
        best = rank > best_rank ? name : best;
        best_rank = MAX(rank, best_rank);
    }
    return best;
}

static const char *choose_remote(const hub_repo *repo, const char *model_path, arena *mem) {
    const char *snapshot = strstr(model_path, repo->commit);
    const char *path = snapshot ? snapshot + COMMIT_DIGITS + 1 : "";
    const char *best = best_in(repo, path, (size_t)(file_base_name(path) - path));
    best = best ? best : best_in(repo, path, companion_outer_folder(path));
    return best ? arena_copy(mem, best, strlen(best)) : NULL;
}

bool projector_fetch(const model_source *origin, error *err) {
    arena mem = {0};
    bool ok = true;
    if (origin->repo && origin->kind == SOURCE_GGUF && lacks_projector(origin->path, &mem)) {
        hub_reference ref = {.repo = origin->repo, .revision = origin->commit};
        hub_repo repo;
        ok = repo_open(&repo, &ref, &mem, err);
        ref.path = ok ? choose_remote(&repo, origin->path, &mem) : NULL;
        repo_close(&repo);
        ok = ok && (!ref.path || hub_fetch_file(&ref, &mem, err));
    }
    arena_free(&mem);
    return ok;
}

void projector_hold(const char *model_path) {
    arena mem = {0};
    model *m = model_open(model_path, NULL);
    const char *path = m && m->shape.sees_images ? companion_find(m, &mem) : NULL;
    if (path)
        file_hold(path);
    model_close(m);
    arena_free(&mem);
}
