/* Which device runs a model. */
#include "model/model.h"

#include "backend/cpu/cpu_backend.h"
#include "base/report.h"

static bool settle_context(const model *m, backend_options *options, error *err) {
    int own = m->shape.context;
    if (!options->context)
        options->context = own;
    if (options->context <= own)
        return true;
    if (!m->shape.family->uses_rope)
        return fail_as(err, ERROR_USAGE, "%s: has positions for %d tokens, so the context cannot be %d",
                       m->file->path, own, options->context);
    log_line(LOG_WARN, "the context of %d is longer than the %d that the model was made for",
             options->context, own);
    return true;
}

backend *model_start(model *m, const backend_options *options, error *err) {
    backend_options settled = *options;
    if (options->device == DEVICE_CUDA) {
        fail(err, "this build has no CUDA backend; use --device cpu");
        return NULL;
    }
    const program *prog = settle_context(m, &settled, err) ? model_program(m, 0, m->shape.layers, err) : NULL;
    return prog ? cpu_backend_create(prog, &settled, err) : NULL;
}
