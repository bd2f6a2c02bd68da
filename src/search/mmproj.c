#include "search/mmproj.h"

#include "convert/projector.h"
#include "model/vision/companion.h"

static bool find_beside(workspace *w, const source *src, const char **path, error *err) {
    model *m = model_open(src->origin.path, err);
    bool ok = m != NULL;
    if (ok && m->shape.sees_images)
        *path = companion_find(m, &w->mem);
    model_close(m);
    return ok;
}

static bool write_tower(const projector *tower, const source *src, const char *path, error *err) {
    provenance inputs;
    uint64_t size;
    bool ok = provenance_open(&inputs, src, NULL, err) &&
              projector_write(tower, &inputs, TYPE_F16, path, false, &size, err);
    provenance_close(&inputs);
    return ok;
}

bool mmproj_provide(workspace *w, const source *src, const char **path, error *err) {
    *path = NULL;
    if (src->file)
        return find_beside(w, src, path, err);
    projector tower = {0};
    bool ok = projector_open(&tower, src->origin.path, &src->checkpoint, err);
    if (ok && tower.present) {
        const char *made = workspace_path(w, "mmproj-f16", ".gguf", err);
        ok = made && (file_exists(made) || write_tower(&tower, src, made, err));
        *path = ok ? made : NULL;
    }
    projector_close(&tower);
    return ok;
}
