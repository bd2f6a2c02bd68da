#include "eval/teacher/teach.h"

#include <stdio.h>
#include <string.h>

/* The size of a state depends on how many layers are loaded at once, and changes no result. */
static void copy_profile(teacher_origin *origin, const char *profile) {
    const char *size = strstr(profile, " state="), *end = profile + strlen(profile);
    const char *rest = size ? size + 1 + strcspn(size + 1, " ,") : end;
    snprintf(origin->profile, sizeof origin->profile, "%.*s%s", (int)((size ? size : end) - profile), profile,
             rest);
}

static bool store_rows(void *context, const scored_points *some, error *err) {
    teacher_writer *w = context;
    const teacher_terms *terms = &w->header.terms;
    for (size_t i = 0; i < (size_t)some->count; i++)
        if (!teacher_put_row(w, some->logits + i * terms->vocabulary, some->hidden + i * terms->width, err))
            return false;
    return true;
}

static bool begin(teacher_writer *w, const reference *ref, const digest *source, const teacher_plan *plan,
                  const backend *runner, error *err) {
    teacher_origin origin = {.source = *source};
    const gguf *file = ref->model->file;
    const char *name = meta_get_string(&file->meta, "general.name");
    snprintf(origin.name, sizeof origin.name, "%.127s", name ? name : file_base_name(file->path));
    copy_profile(&origin, runner->profile);
    return teacher_plan_spelling(plan, ref->tok, &origin.spelling, err) &&
           teacher_begin(w, plan, &origin, err);
}

bool teacher_make(const reference *ref, const digest *source, const teacher_plan *plan,
                  const teacher_request *request, teacher_header *header, digest *identity, error *err) {
    teacher_writer w;
    arena mem = {0};
    backend *runner = teacher_reserve(&w, request->path, plan, request->limits, err)
                          ? reference_start(ref, teacher_plan_context(plan), plan->count, err)
                          : NULL;
    bool ok = runner && begin(&w, ref, source, plan, runner, err) &&
              passes_score(runner, plan->passages, plan->count, "running the source", store_rows, &w, err);
    const int32_t *continuations = ok ? teacher_plan_continue(plan, runner, &mem, err) : NULL;
    backend_destroy(runner);
    ok = continuations && teacher_publish(&w, continuations, request->replace, identity, err);
    *header = w.header;
    teacher_discard(&w);
    arena_free(&mem);
    return ok;
}
