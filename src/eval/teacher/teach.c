#include "eval/teacher/teach.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "eval/teacher/quality.h"

/* A q8_0 file has about this KL, so a teacher that is further from the exact model could not judge one. */
#define MOST_FLOOR 1e-3

enum {
    FLOOR_POINTS = 128,
    FLOOR_TEXT = 16, /* the room that it takes in a profile */
};

/* The KL of a GPU's predictions from the exact ones, on the start of the plan. */
typedef struct kl_floor {
    size_t vocabulary, done;
    float *exact;
    double sum;
} kl_floor;

static bool keep_exact(void *context, const scored_points *some, error *err) {
    kl_floor *f = context;
    memcpy(f->exact + f->done * f->vocabulary, some->logits,
           (size_t)some->count * f->vocabulary * sizeof(float));
    f->done += (size_t)some->count;
    return report_continue(err);
}

static bool add_divergences(void *context, const scored_points *some, error *err) {
    kl_floor *f = context;
    for (size_t i = 0; i < (size_t)some->count; i++, f->done++)
        f->sum +=
            quality_kl(f->exact + f->done * f->vocabulary, some->logits + i * f->vocabulary, f->vocabulary);
    return report_continue(err);
}

static bool measure_floor(const reference *ref, const teacher_plan *plan, backend *runner, double *kl,
                          error *err) {
    passage first = plan->passages[0];
    first.length = MIN(first.length, first.prompt + FLOOR_POINTS);
    kl_floor f = {(size_t)plan->vocabulary,
                  .exact = calloc(FLOOR_POINTS, (size_t)plan->vocabulary * sizeof(float))};
    backend *exact =
        f.exact || fail_memory(err) ? reference_start_exactly(ref, teacher_plan_context(plan), 1, err) : NULL;
    bool ok = exact && passes_score(exact, &first, 1, "measuring the GPU's rounding", keep_exact, &f, err);
    backend_destroy(exact);
    f.done = 0;
    ok = ok && passes_score(runner, &first, 1, "measuring the GPU's rounding", add_divergences, &f, err);
    *kl = f.sum / (double)MAX(f.done, 1);
    free(f.exact);
    return ok;
}

/* *kl is the floor, or negative on the CPU. That takes over from a GPU that rounds too much, unless the GPU
 * was asked for. */
static backend *start(const reference *ref, const teacher_plan *plan, double *kl, error *err) {
    backend *runner = reference_start(ref, teacher_plan_context(plan), plan->count, err);
    *kl = -1;
    if (!runner || !runner->device_bytes)
        return runner;
    bool ok = measure_floor(ref, plan, runner, kl, err);
    if (ok && (*kl <= MOST_FLOOR || ref->options.device != DEVICE_AUTO)) {
        log_line(LOG_NOTE,
                 "on this GPU the teacher is a KL of %.1e from the exact model; --device cpu has none", *kl);
        return runner;
    }
    backend_destroy(runner);
    if (ok)
        log_line(LOG_WARN, "the GPU's rounding gives a KL of %.1e, so the teacher runs on the CPU", *kl);
    *kl = -1;
    return ok ? reference_start_exactly(ref, teacher_plan_context(plan), plan->count, err) : NULL;
}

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
                  const backend *runner, double floor_kl, error *err) {
    teacher_origin origin = {.source = *source};
    const gguf *file = ref->model->file;
    const char *name = meta_get_string(&file->meta, "general.name");
    snprintf(origin.name, sizeof origin.name, "%.127s", name ? name : file_base_name(file->path));
    copy_profile(&origin, runner->profile);
    if (!(floor_kl < 0))
        snprintf(origin.profile + MIN(strlen(origin.profile), sizeof origin.profile - FLOOR_TEXT), FLOOR_TEXT,
                 " floor=%.1e", floor_kl);
    return teacher_plan_spelling(plan, ref->tok, &origin.spelling, err) &&
           teacher_begin(w, plan, &origin, err);
}

bool teacher_make(const reference *ref, const digest *source, const teacher_plan *plan,
                  const teacher_request *request, teacher_header *header, digest *identity, error *err) {
    teacher_writer w;
    arena mem = {0};
    double floor_kl;
    backend *runner = teacher_reserve(&w, request->path, plan, request->limits, err)
                          ? start(ref, plan, &floor_kl, err)
                          : NULL;
    bool ok = runner && begin(&w, ref, source, plan, runner, floor_kl, err) &&
              passes_score(runner, plan->passages, plan->count, "running the source", store_rows, &w, err);
    const int32_t *continuations = ok ? teacher_plan_continue(plan, runner, &mem, err) : NULL;
    backend_destroy(runner);
    ok = continuations && teacher_publish(&w, continuations, request->replace, identity, err);
    *header = w.header;
    teacher_discard(&w);
    arena_free(&mem);
    return ok;
}
