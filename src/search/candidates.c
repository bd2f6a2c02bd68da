#include "search/candidates.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backend/devices.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "calibrate/calibrate.h"
#include "calibrate/forecast.h"
#include "convert/patch.h"
#include "eval/contract/evaluation.h"
#include "eval/contract/judge.h"

static const double aim = 0.9;          /* of the KL limit, since a prediction is only near */
static const double near_enough = 0.8;  /* a passing file this close to the aim ends the search */
static const double same_size = 0.01;   /* files within this share of each other are not both made */
static const double memory_room = 0.98; /* of the limit, since peaks vary from run to run */

/* What the candidates so far have shown. */
typedef struct searcher {
    candidate_search *search;
    double worst_passing_kl, best_failing_kl; /* by the quality gates and suites; NaN while there is none */
    double most_bytes;                        /* that fit the contract's memory */
    uint64_t largest;
    uint64_t past_kl_bytes; /* the size of the largest that missed the limit on the mean KL, or 0 */
    uint64_t held_memory;
    /* The latest candidate. */
    double kl;
    uint64_t bytes;
    bool too_rough;
} searcher;

static bool note(const searcher *s, const char *what, const error *why, error *err) {
    char text[sizeof why->message + 128];
    snprintf(text, sizeof text, "%.100s left out: %s", what, why->message);
    log_line(LOG_WARN, "%s", text);
    return json_array_append_new(s->search->notes, json_text_of(text)) == 0 || fail_memory(err);
}

static void learn(searcher *s, const json_t *receipt, const judgement *judged) {
    s->kl = json_member_number(json_member(receipt, "quality"), "kl_mean");
    s->bytes = (uint64_t)json_member_number(json_member(receipt, "artifact"), "bytes");
    s->too_rough = judged->too_rough;
    s->largest = MAX(s->largest, s->bytes);
    if (s->kl > s->search->terms->gates[GATE_KL_MEAN].limit)
        s->past_kl_bytes = MAX(s->past_kl_bytes, s->bytes);
    if (s->too_rough)
        s->best_failing_kl = fmin(s->best_failing_kl, s->kl);
    else
        s->worst_passing_kl = fmax(s->worst_passing_kl, s->kl);
    /* Memory beyond the file's size varies with the types, so the latest, and smallest, file's counts. */
    const json_t *benchmarks = json_member(receipt, "benchmarks");
    s->most_bytes = INFINITY;
    for (size_t i = 0; i < json_array_size(benchmarks); i++) {
        const json_t *entry = json_array_get(benchmarks, i);
        regime kind = regime_find(json_member_string(entry, "regime"));
        double limit = kind < REGIME_COUNT ? (double)s->search->terms->regimes[kind].max_memory : 0;
        double extra = json_member_number(entry, "peak_memory") - (double)s->bytes;
        if (limit > 0)
            s->most_bytes = fmin(s->most_bytes, fmax(memory_room * limit - extra, 1));
    }
}

/* NULL unless the folder has a receipt that was measured as the contract now asks. */
static json_t *sound_receipt(const contract *terms, const char *path, judgement *judged) {
    json_t *receipt = receipt_read(path, NULL);
    if (receipt && judge_receipt(terms, receipt, path, judged, NULL) && !judged->unsound)
        return receipt;
    json_decref(receipt);
    json_decref(judged->reasons);
    judged->reasons = NULL;
    return NULL;
}

/* `fitted` is NULL for a plain quant. */
static bool measure(searcher *s, const char *name, const char *path, const window_list *fitted, error *err) {
    candidate_search *search = s->search;
    evaluation job = {.gguf_path = path,
                      .teacher = &search->space->targets,
                      .calibration = {.windows = fitted},
                      .mmproj_path = search->mmproj_path,
                      .backend = search->backend,
                      .contract = search->terms,
                      .receipt_path = workspace_path(search->space, name, ".receipt.json", err),
                      .held_memory = s->held_memory};
    if (!job.receipt_path)
        return false;
    judgement judged = {0};
    json_t *receipt = sound_receipt(search->terms, job.receipt_path, &judged);
    bool ok = true;
    if (!receipt) {
        log_line(LOG_NOTE, "measuring %s", name);
        receipt = evaluate(&job, err);
        ok = receipt && judge_receipt(search->terms, receipt, job.receipt_path, &judged, err);
    }
    if (ok) {
        char size[16], spread[SPREAD_SIZE];
        const char *code = json_member_string(json_array_get(judged.reasons, 0), "code");
        learn(s, receipt, &judged);
        log_line(LOG_NOTE, "%s: %s, KL %.5f, %.1f tokens/s%s: %s", name, format_size(s->bytes, size), s->kl,
                 judged.tokens_per_second, receipt_format_spread(judged.spread, 1, spread),
                 code ? code : "passes");
    }
    json_decref(judged.reasons);
    json_decref(receipt);
    return ok && (array_push(&search->receipts, job.receipt_path) || fail_memory(err));
}

/* Sets *why if a file that is planned cannot meet the contract. */
static bool is_ruled_out(const searcher *s, const conversion_output *out, error *why) {
    const contract *terms = s->search->terms;
    uint64_t limit = UINT64_MAX, loaded = 0;
    for (regime kind = 0; kind < REGIME_COUNT; kind++)
        if (terms->regimes[kind].required && terms->regimes[kind].max_memory)
            limit = MIN(limit, terms->regimes[kind].max_memory);
    /* A table of embeddings may stay on the disk, but for the rows that are looked up. */
    for (const tensor *t = out->tensors; t < out->tensors + s->search->src->tensors.count; t++)
        loaded += strstr(t->name, "_embd") ? 0 : t->size;
    char sizes[2][16];
    if (loaded > limit)
        fail(why, "its weights take %s, and the memory limit is %s", format_size(loaded, sizes[0]),
             format_size(limit, sizes[1]));
    else if (conversion_output_size(out) < s->past_kl_bytes)
        fail(why, "a larger quant already has a mean KL above %g", terms->gates[GATE_KL_MEAN].limit);
    return why->message[0] != 0;
}

/* Unless it is `needed`, a quant that is ruled out is not made. */
static bool make_plain(searcher *s, const char *quant, const char *path, bool needed, error *err) {
    conversion c;
    error why = {0};
    bool ok = conversion_open(&c, s->search->src, NULL, err) &&
              conversion_add(&c, &(recipe){.mix = mix_find(quant, NULL)}, path, (gguf_split){0}, err);
    if (ok && !needed && is_ruled_out(s, c.outputs.items, &why)) {
        s->largest = MAX(s->largest, conversion_output_size(c.outputs.items));
        ok = note(s, quant, &why, err);
    } else {
        ok = ok && conversion_run(&c, s->search->backend.threads, err);
    }
    conversion_close(&c);
    return ok;
}

/* A quant that is too large for this machine does not keep the smaller ones from being tried. */
static bool try_plain(searcher *s, const char *quant, bool needed, error *err) {
    const char *path = workspace_path(s->search->space, quant, ".gguf", err);
    if (!path || (!file_exists(path) && !make_plain(s, quant, path, needed, err)))
        return false;
    error why = {0};
    if (!file_exists(path) || measure(s, quant, path, NULL, &why))
        return true;
    return why.kind == ERROR_MEMORY ? note(s, quant, &why, err) : fail_as(err, why.kind, "%s", why.message);
}

/* Tries the usual quants; the source's own type if even q8_0 fails the quality gates; and smaller quants for
 * as long as they pass. A verdict needs a file, so the smallest is measured if all are ruled out. */
static bool try_plain_quants(searcher *s, error *err) {
    static const char *const usual[] = {"q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"};
    static const char *const small[] = {"q3_k_m", "q2_k"};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(usual); i++) {
        ok = try_plain(s, usual[i], false, err);
        if (ok && i == 0 && s->too_rough)
            ok = try_plain(s, s->search->lossless_type, false, err);
    }
    for (size_t i = 0; ok && !s->too_rough && i < COUNT_OF(small); i++)
        ok = try_plain(s, small[i], i + 1 == COUNT_OF(small) && !s->search->receipts.count, err);
    return ok;
}

/* The mean KL that a calibrated file should aim at. If another gate is stricter than the one on the mean KL,
 * this lies between the KLs of the files that passed and of those that failed. */
static double target_kl(const searcher *s) {
    double limit = s->search->terms->gates[GATE_KL_MEAN].limit;
    if (isnan(s->best_failing_kl) || s->best_failing_kl > limit)
        return isnan(limit) ? INFINITY : aim * limit;
    return s->worst_passing_kl < s->best_failing_kl ? sqrt(s->worst_passing_kl * s->best_failing_kl)
                                                    : s->best_failing_kl / 2;
}

typedef struct calibrator {
    searcher *s;
    calibration *cal; /* opened when first needed, which a finished run that is resumed never does */
    resume_store store;
    uint64_t memory_before;
    double target;
    uint64_t most_bytes;
    double last_kl; /* of the previous round, whose size is 0 before the first */
    uint64_t last_bytes;
} calibrator;

/* Predicts the KL of a file of this size. It is infinite if no file is that small. */
static bool predict(calibrator *c, uint64_t size, const char *path, double *kl, error *err) {
    conversion probe;
    error why = {0};
    bool ok = conversion_open(&probe, c->s->search->src, NULL, &why) &&
              calibration_add(c->cal, &probe, &(recipe){0}, size, path, (gguf_split){0}, &why);
    *kl = ok ? calibration_cost(c->cal, probe.outputs.items) : INFINITY;
    conversion_close(&probe);
    return ok || why.kind == ERROR_USAGE || fail_as(err, why.kind, "%s", why.message);
}

/* The smallest size that is predicted to reach the target, or else the largest that is allowed. The previous
 * round tells how predictions relate to measurements. */
static bool choose_size(calibrator *c, const char *path, uint64_t *size, error *err) {
    double kl = 0, wanted = c->target;
    if (c->last_bytes && !predict(c, c->last_bytes, path, &kl, err))
        return false;
    if (c->last_bytes && isfinite(kl) && c->last_kl > 0)
        wanted *= kl / c->last_kl;
    *size = c->most_bytes;
    for (uint64_t low = 1; (double)(*size - low) > same_size / 4 * (double)*size + 1;) {
        uint64_t middle = low + (*size - low) / 2;
        if (!predict(c, middle, path, &kl, err))
            return false;
        *(isfinite(kl) && kl <= wanted ? size : &low) = middle;
    }
    return true;
}

/* Makes no file if it would be much like the previous one. */
static bool make_calibrated(calibrator *c, const char *path, error *err) {
    const candidate_search *search = c->s->search;
    if (!c->cal) {
        system_reset_peak_memory();
        c->memory_before = system_peak_memory();
        calibration_workload work = {.text = search->space->text,
                                     .chooses_types = true,
                                     .files = (size_t)search->most_calibrated,
                                     .bytes = (uint64_t)search->most_calibrated * c->most_bytes,
                                     .where = search->backend};
        /* The device that candidates are timed on may be one that cannot calibrate. */
        work.where.device = device_allows_gpu(&search->backend) ? DEVICE_AUTO : DEVICE_CPU;
        if (forecast_log(search->src, &work, err) && resume_open(&c->store, search->src, err))
            c->cal = calibration_open(search->src, work.text, &c->store, &work.where, err);
    }
    uint64_t size;
    if (!c->cal || !choose_size(c, path, &size, err))
        return false;
    conversion made = {0};
    calibration_result result;
    bool ok = fabs((double)size - (double)c->last_bytes) < same_size * (double)size ||
              (conversion_open(&made, search->src, NULL, err) &&
               calibration_add(c->cal, &made, &(recipe){0}, size, path, (gguf_split){0}, err) &&
               calibration_run(c->cal, &made, &result, err));
    conversion_close(&made);
    system_reset_peak_memory();
    c->s->held_memory = MAX(system_peak_memory(), c->memory_before) - c->memory_before;
    return ok;
}

/* The name holds the target, so that a resumed run with other limits does not reuse the file. */
static const char *name_round(const calibrator *c, int round, char out[96]) {
    char cap[32] = "";
    if (c->most_bytes < c->s->largest)
        snprintf(cap, sizeof cap, "-max%.4gM", (double)c->most_bytes / 1e6);
    snprintf(out, 96, "calibrated-kl%.3g%s-%d", c->target, cap, round);
    return out;
}

/* A candidate that version 0.1.0 made holds hashes of its text, which must not reach the winner. */
static bool strip_candidate(const char *path, error *err) {
    gguf *file = gguf_open(path, err);
    bool ok = file && (!text_record_is_embedded(&file->meta) ||
                       (text_record_strip(file, err) && patch_save(file, NULL, err)));
    gguf_close(file);
    return ok;
}

static bool run_rounds(calibrator *c, error *err) {
    searcher *s = c->s;
    for (int round = 1; round <= s->search->most_calibrated; round++) {
        char name[96];
        const char *path = workspace_path(s->search->space, name_round(c, round, name), ".gguf", err);
        if (!path || (!file_exists(path) && !make_calibrated(c, path, err)))
            return false;
        if (!file_exists(path))
            break;
        if (!strip_candidate(path, err) || !measure(s, name, path, &s->search->space->fitted, err))
            return false;
        bool fits = (double)s->bytes * memory_room <= s->most_bytes;
        if (fits && !s->too_rough && (isinf(c->target) || s->kl >= near_enough * c->target))
            break;
        c->last_kl = s->kl;
        c->last_bytes = s->bytes;
        c->target = s->too_rough ? fmin(c->target, target_kl(s)) : c->target;
        c->most_bytes = (uint64_t)fmin((double)c->most_bytes, s->most_bytes);
    }
    return true;
}

/* If calibration fails, the plain quants are still worth a verdict; the notes say what is missing. */
static bool try_calibrated(searcher *s, error *err) {
    const workspace *space = s->search->space;
    if (!space->text.tokens || !s->search->receipts.count)
        return !space->no_text.message[0] || note(s, "calibrated files", &space->no_text, err);
    calibrator c = {
        .s = s, .target = target_kl(s), .most_bytes = (uint64_t)fmin((double)s->largest, s->most_bytes)};
    error why = {0};
    bool ok = run_rounds(&c, &why);
    calibration_close(c.cal);
    resume_close(&c.store, ok);
    if (!ok && why.kind == ERROR_CANCELLED)
        return fail_as(err, why.kind, "%s", why.message);
    return ok || note(s, "a calibrated file", &why, err);
}

bool candidates_search(candidate_search *search, error *err) {
    searcher s = {.search = search, .worst_passing_kl = NAN, .best_failing_kl = NAN, .most_bytes = INFINITY};
    search->notes = json_made(json_array(), err);
    return search->notes && try_plain_quants(&s, err) && try_calibrated(&s, err) &&
           (search->receipts.count || fail(err, "no quant of this model fits in the memory that is free"));
}
