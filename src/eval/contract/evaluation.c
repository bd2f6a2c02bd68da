#include "eval/contract/evaluation.h"

#include "eval/contract/benchmark.h"
#include "eval/contract/suites.h"
#include "eval/teacher/quality.h"
#include "model/vision/companion.h"

/* Takes over the value. If that is NULL, *err already says why. */
static bool put(json_t *object, const char *key, json_t *value, error *err) {
    return value && (json_object_set_new(object, key, value) == 0 || fail_memory(err));
}

static bool put_bindings(json_t *receipt, const evaluation *job, const gguf *file, error *err) {
    const teacher_header *h = &job->teacher->header;
    json_t *fixed =
        json_pack("{ss si s{so so} s{so so so}}", "format", RECEIPT_FORMAT, "version", RECEIPT_VERSION,
                  "source", "name", json_text_of(h->origin.name), "sha256", json_digest(&h->origin.source),
                  "teacher", "plan", json_digest(&h->terms.plan), "profile", json_text_of(h->origin.profile),
                  "sha256", json_digest(&job->teacher->identity));
    return (json_object_update_new(receipt, fixed) == 0 || fail_memory(err)) &&
           put(receipt, "artifact", receipt_describe_artifact(file, job->receipt_path, err), err) &&
           put(receipt, "recipe", receipt_describe_recipe(file, err), err) &&
           put(receipt, "build", receipt_describe_build(err), err) &&
           put(receipt, "hardware", receipt_describe_hardware(&job->backend, err), err);
}

/* The tower's speed is part of a regime with an image, so the receipt is bound to its file too. */
static bool put_mmproj(json_t *receipt, evaluation *job, const model *m, arena *mem, error *err) {
    if (!job->contract->regimes[REGIME_MULTIMODAL_PREFILL].required)
        return true;
    if (!job->mmproj_path && !(job->mmproj_path = companion_find(m, mem)))
        return fail_as(err, ERROR_USAGE,
                       "%s: multimodal_prefill needs the model's mmproj file, which is not beside it; name "
                       "it with --mmproj",
                       job->gguf_path);
    gguf *file = gguf_open(job->mmproj_path, err);
    bool ok = file && put(receipt, "mmproj", receipt_describe_artifact(file, job->receipt_path, err), err);
    gguf_close(file);
    return ok;
}

static bool put_quality(json_t *result, evaluation *job, arena *mem, error *err) {
    model *m = model_open(job->gguf_path, err);
    overlap points;
    bool ok =
        m && reference_check_predicts(&m->shape, err) &&
        (!job->contract ||
         (benchmark_check_fit(job->contract, m, err) && put_mmproj(result, job, m, mem, err) &&
          put_bindings(result, job, m->file, err))) &&
        put(result, "leakage", leakage_measure(m, job->teacher, &job->calibration, &points, mem, err), err) &&
        put(result, "quality", quality_measure(m, job->teacher, &points, job->backend, err), err);
    model_close(m);
    return ok;
}

static bool put_benchmarks(json_t *receipt, const evaluation *job, error *err) {
    json_t *list = json_made(json_array(), err);
    bool ok = put(receipt, "benchmarks", list, err);
    for (regime r = 0; ok && r < REGIME_COUNT; r++) {
        const regime_terms *terms = &job->contract->regimes[r];
        if (!terms->required)
            continue;
        json_t *entry =
            benchmark_run(job->gguf_path, job->mmproj_path, r, terms, job->backend, job->held_memory, err);
        ok = entry && (json_array_append_new(list, entry) == 0 || fail_memory(err));
    }
    return ok;
}

/* The file is opened several times, so it is hashed again: the figures must all be those of one file. */
static bool finish_receipt(json_t *receipt, const evaluation *job, error *err) {
    char id[DIGEST_HEX_SIZE];
    return put_benchmarks(receipt, job, err) &&
           put(receipt, "suites", suites_run(job->gguf_path, job->contract, job->backend, err), err) &&
           receipt_check_artifact(receipt, job->receipt_path, err) && json_hash(receipt, id, err) &&
           put(receipt, "sha256", json_made(json_string(id), err), err) &&
           json_save(job->receipt_path, receipt, 0666, err);
}

json_t *evaluate(const evaluation *given, error *err) {
    evaluation job = *given;
    arena mem = {0};
    json_t *result = json_made(json_object(), err);
    bool ok = result && put_quality(result, &job, &mem, err) &&
              (!job.contract || finish_receipt(result, &job, err));
    arena_free(&mem);
    if (ok)
        return result;
    json_decref(result);
    return NULL;
}
