#include "search/workspace.h"

#include <dirent.h>
#include <stdlib.h>

#include "base/report.h"
#include "base/util.h"
#include "corpus/self_corpus.h"
#include "eval/contract/content_hash.h"
#include "eval/teacher/teach.h"
#include "search/source_files.h"

enum {
    WORKSPACE_VERSION = 1,
    EVALUATION_SHARE = 3, /* evaluation takes at most a third of a corpus */
};

const char *workspace_path(workspace *w, const char *name, const char *ending, error *err) {
    const char *slash = file_has_ending(w->folder, "/") ? "" : "/";
    const char *path = arena_printf(&w->mem, "%s%s%s%s", w->folder, slash, name, ending);
    if (!path)
        fail_memory(err);
    return path;
}

static bool has_visible_files(const char *folder) {
    DIR *listing = opendir(folder);
    bool found = false;
    for (const struct dirent *entry; listing && !found && (entry = readdir(listing));)
        found = entry->d_name[0] != '.';
    if (listing)
        closedir(listing);
    return found;
}

static bool check_inputs(const json_t *earlier, json_t *inputs, const char *folder, error *err) {
    const char *key;
    json_t *value;
    json_object_foreach (inputs, key, value)
        if (!json_equal(value, json_object_get(earlier, key)))
            return fail(err, "%s: holds a run whose %s differs; remove it or choose another -o", folder, key);
    return true;
}

static json_t *describe_inputs(const workspace_request *request, const digest *source_hash,
                               const corpus *given, error *err) {
    sha256 hash = {0};
    digest text;
    if (request->corpus_count) {
        sha256_add(&hash, given->tokens.items, given->tokens.count * sizeof *given->tokens.items);
        sha256_add(&hash, given->starts.items, given->starts.count * sizeof *given->starts.items);
    }
    if (!sha256_finish(&hash, &text, err))
        return NULL;
    return json_made(json_pack("{si so so si si sb}", "version", WORKSPACE_VERSION, "source",
                               json_digest(source_hash), "corpus",
                               request->corpus_count ? json_digest(&text) : json_null(), "tokens",
                               request->evaluation_tokens, "calibration_tokens", request->calibration_tokens,
                               "corpus_only", request->corpus_only),
                     err);
}

/* A run goes on with the text that it began with, though the defaults have changed since. */
static void settle_request(workspace_request *request, json_t *earlier) {
    double began_with = json_member_number(earlier, "calibration_tokens");
    if (!request->calibration_tokens)
        request->calibration_tokens =
            began_with >= 1 && began_with <= PLAN_MOST_TOKENS ? (int)began_with : CALIBRATION_TOKENS;
    if (earlier && !json_member(earlier, "corpus_only")) {
        request->corpus_only = true;
        json_object_set_new(earlier, "corpus_only", json_true());
    }
}

/* inputs.json says what the folder's files were made from, and that they are ours to use and replace. It is
 * private, because it has a hash of the corpus. */
static bool claim_folder(workspace *w, workspace_request *request, const reference *ref, digest *source_hash,
                         const corpus *given, error *err) {
    const char *path = workspace_path(w, "inputs", ".json", err);
    if (!path || !file_make_folders(w->folder, 0777, err))
        return false;
    bool resumes = file_exists(path);
    if (!resumes && has_visible_files(w->folder))
        return fail(err, "%s: holds other files; give -o a new or empty folder", w->folder);
    json_t *earlier = resumes ? json_read_object(path, err) : NULL,
           *first_files = json_member(earlier, "files");
    settle_request(request, earlier);
    json_t *files = earlier || !resumes ? source_files_describe(ref, err) : NULL;
    json_t *inputs = files && source_files_identify(ref, files, first_files, source_hash, err)
                         ? describe_inputs(request, source_hash, given, err)
                         : NULL;
    bool ok = inputs && (!resumes || check_inputs(earlier, inputs, w->folder, err));
    if (ok && !first_files)
        ok = (json_object_set(inputs, "files", files) == 0 || fail_memory(err)) &&
             json_save(path, inputs, 0600, err);
    w->source_files = json_incref(first_files ? first_files : files);
    json_decref(inputs);
    json_decref(files);
    json_decref(earlier);
    if (ok && resumes)
        log_line(LOG_NOTE, "resuming in %s", w->folder);
    return ok;
}

static bool load_tokens(const char *path, int vocabulary, token_list *out, error *err) {
    json_t *list = json_read_file(path, err);
    bool ok = list != NULL;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        json_int_t token = json_integer_value(json_array_get(list, i));
        ok = token >= 0 && token < vocabulary ? array_push(out, (int32_t)token) || fail_memory(err)
                                              : fail(err, "%s: is damaged; remove it", path);
    }
    json_decref(list);
    return ok;
}

static bool save_tokens(const char *path, const token_list *tokens, error *err) {
    json_t *list = json_array();
    for (size_t i = 0; i < tokens->count; i++)
        list = json_appended(list, json_integer(tokens->items[i]));
    bool ok = json_made(list, err) && json_save(path, list, 0600, err);
    json_decref(list);
    return ok;
}

static bool write_own_text(workspace *w, const reference *ref, calibration_text shape, token_list *out,
                           error *err) {
    const char *path = workspace_path(w, "calibration-tokens", ".json", err);
    if (path && file_exists(path))
        return load_tokens(path, ref->model->shape.vocabulary, out, err) &&
               (out->count >= (size_t)shape.length * (size_t)shape.from_corpus ||
                fail(err, "%s: is damaged; remove it", path));
    return path && self_corpus_for_calibration(ref, shape.length, shape.from_corpus, out, err) &&
           save_tokens(path, out, err);
}

/* Cuts the calibration text from `unused`, which is what evaluation left of the user's corpus. If that is
 * NULL, the model writes the text. */
static bool prepare_text(workspace *w, const reference *ref, const workspace_request *request,
                         const token_list *unused, error *err) {
    const metadata *meta = &ref->model->file->meta;
    size_t tokens = (size_t)request->calibration_tokens;
    varied_corpus varied = {0};
    token_list own = {0};
    bool ok = request->corpus_only || varied_encode(&varied, ref->tok, meta, err);
    if (ok &&
        calibration_shape(&w->text, meta, unused ? unused->count : tokens, tokens, &varied, &w->no_text))
        ok = (unused || write_own_text(w, ref, w->text, &own, err)) &&
             calibration_cut(&w->text, unused ? unused : &own, &varied, ref->tok, &w->mem, err) &&
             calibration_windows(&w->fitted, w->text, err);
    varied_free(&varied);
    free(own.items);
    return ok;
}

static bool make_teacher(workspace *w, const reference *ref, const digest *source_hash, teacher_plan *plan,
                         const char *path, error *err) {
    size_t dropped;
    if (!teacher_plan_exclude(plan, &w->fitted, &dropped, err))
        return false;
    if (dropped)
        log_line(LOG_NOTE, "%zu evaluation passages overlap the calibration text, and are left out", dropped);
    teacher_header header;
    digest written;
    return teacher_make(ref, source_hash, plan,
                        &(teacher_request){.path = path, .limits = TEACHER_DEFAULT_LIMITS}, &header, &written,
                        err);
}

static bool prepare(workspace *w, const workspace_request *request, const reference *ref,
                    const digest *source_hash, const corpus *given, error *err) {
    const char *path = workspace_path(w, "teacher", "", err);
    if (!path)
        return false;
    bool has_teacher = file_exists(path);
    size_t tokens = (size_t)request->evaluation_tokens;
    if (given)
        tokens = MIN(tokens, MAX(given->tokens.count / EVALUATION_SHARE, PLAN_LEAST_LENGTH));
    teacher_plan plan = {0};
    bool ok = ((has_teacher && !given) ||
               teacher_plan_make(&plan, ref, given, (int)tokens, PLAN_DEFAULT_LENGTH, err)) &&
              (!request->calibrates || prepare_text(w, ref, request, given ? &plan.unused : NULL, err)) &&
              (has_teacher || make_teacher(w, ref, source_hash, &plan, path, err));
    teacher_plan_free(&plan);
    return ok && teacher_open(&w->targets, path, err);
}

bool workspace_open(workspace *w, workspace_request *request, const reference *ref, error *err) {
    corpus given = {0};
    digest source_hash;
    bool ok = reference_identify(ref, &source_hash, err) &&
              corpus_read(&given, request->corpora, request->corpus_count, ref->tok, &ref->model->file->meta,
                          false, err);
    ok = ok && claim_folder(w, request, ref, &source_hash, &given, err) &&
         prepare(w, request, ref, &source_hash, request->corpus_count ? &given : NULL, err);
    corpus_free(&given);
    return ok;
}

void workspace_close(workspace *w) {
    teacher_close(&w->targets);
    json_decref(w->source_files);
    free(w->fitted.items);
    arena_free(&w->mem);
    *w = (workspace){0};
}
