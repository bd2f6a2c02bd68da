#include "eval/contract/judge.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/spelling.h"
#include "base/util.h"
#include "eval/contract/benchmark.h"
#include "hub/names.h"

static const char *const codes[REJECT_COUNT] = {
    [REJECT_RECEIPT_CHANGED] = "receipt_changed",
    [REJECT_ARTIFACT_CHANGED] = "artifact_changed",
    [REJECT_WRONG_SOURCE] = "wrong_source",
    [REJECT_WRONG_TEACHER] = "wrong_teacher",
    [REJECT_WRONG_BUILD] = "wrong_build",
    [REJECT_WRONG_HARDWARE] = "wrong_hardware",
    [REJECT_INVALID_MEASUREMENT] = "invalid_measurement",
    [REJECT_DUPLICATE_REGIME] = "duplicate_regime",
    [REJECT_MISSING_REGIME] = "missing_regime",
    [REJECT_WRONG_WORKLOAD] = "wrong_workload",
    [REJECT_TOO_FEW_WARMUPS] = "too_few_warmups",
    [REJECT_TOO_FEW_RUNS] = "too_few_runs",
    [REJECT_TOO_FEW_TOKENS] = "too_few_tokens",
    [REJECT_SUITE_MISSING] = "suite_missing",
    [REJECT_QUALITY_GATE] = "quality_gate",
    [REJECT_CALIBRATION_LEAK] = "calibration_leak",
    [REJECT_CALIBRATION_UNKNOWN] = "calibration_unknown",
    [REJECT_SUITE_FAILED] = "suite_failed",
    [REJECT_LOW_THROUGHPUT] = "low_throughput",
    [REJECT_SLOW_FIRST_TOKEN] = "slow_first_token",
    [REJECT_TOO_MUCH_MEMORY] = "too_much_memory",
};

/* What a yes-or-no fault adds to the miss: as much as being off by a factor of e. */
static const double whole_miss = 1;

static void PRINTF_LIKE(4, 5) reject(judgement *j, rejection code, double miss, const char *format, ...) {
    char message[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    j->reasons = json_appended(j->reasons,
                               json_pack("{ss so}", "code", codes[code], "message", json_text_of(message)));
    j->unsound += code < REJECT_QUALITY_GATE;
    j->too_rough |= code == REJECT_QUALITY_GATE || code == REJECT_SUITE_FAILED;
    j->miss += miss;
}

static double factor(double a, double b) {
    return fabs(log(MAX(a, 1e-12)) - log(MAX(b, 1e-12)));
}

/* NaN unless the member is a finite number. The JSON reader turns Infinity into the largest real. */
static double figure(const json_t *object, const char *key) {
    const json_t *value = json_member(object, key);
    return json_is_number(value) && fabs(json_number_value(value)) < DBL_MAX ? json_number_value(value) : NAN;
}

static bool check_figure(judgement *j, const char *where, const json_t *object, const char *key,
                         double least) {
    double value = figure(object, key);
    if (isnan(value))
        reject(j, REJECT_INVALID_MEASUREMENT, 0, "%s: %s is missing or not finite", where, key);
    else if (value < least)
        reject(j, REJECT_INVALID_MEASUREMENT, 0, "%s: %s is %g, which cannot be", where, key, value);
    return value >= least;
}

static bool check_hash(judgement *j, const json_t *object, const char *member) {
    bool valid = name_is_hex(receipt_identity(object, member), SHA256_DIGITS);
    if (!valid)
        reject(j, REJECT_INVALID_MEASUREMENT, 0, "the %s's hash is not a SHA-256", member);
    return valid;
}

/* A file of ours lists the hashes of what it was converted from, and a source's hash is the hash of those:
 * the model's files, and then any adapter's. */
static bool is_source(const json_t *recipe, bool with_adapter, const char *wanted,
                      char hex[DIGEST_HEX_SIZE]) {
    const json_t *lists[] = {json_member(recipe, "inputs"),
                             with_adapter ? json_member(recipe, "lora") : NULL};
    sha256 all = {0};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; i < json_array_size(lists[list]); i++) {
            const json_t *input = json_array_get(lists[list], i);
            if (json_is_string(input))
                sha256_add(&all, json_string_value(input), json_string_length(input));
        }
    }
    digest source = {0};
    sha256_finish(&all, &source, NULL);
    return strcmp(digest_hex(&source, hex), wanted) == 0;
}

/* A file that was made from a GGUF still names the adapter that had been merged into that GGUF. */
static void judge_lineage(judgement *j, const json_t *recipe, const char *wanted) {
    char hex[DIGEST_HEX_SIZE];
    size_t inputs = json_array_size(json_member(recipe, "inputs"));
    if (inputs && !is_source(recipe, false, wanted, hex) && !is_source(recipe, true, wanted, hex))
        reject(j, REJECT_WRONG_SOURCE, 0,
               "the file was converted from %s, but the contract's source is %s; convert it from that", hex,
               wanted);
}

static void judge_bindings(judgement *j, const contract *c, const json_t *receipt, const char *path) {
    error why = {0};
    if (!content_hash_matches(receipt))
        reject(j, REJECT_RECEIPT_CHANGED, 0,
               "the receipt does not match its own hash; evaluate the file again");
    if (!receipt_check_artifact(receipt, path, &why))
        reject(j, REJECT_ARTIFACT_CHANGED, 0, "%s", why.message);
    check_hash(j, receipt, "recipe");
    for (identity i = 0; i < IDENTITY_COUNT; i++) {
        const char *name = identity_names[i], *stated = receipt_identity(receipt, name);
        if (check_hash(j, receipt, name) && c->pins[i] && strcmp(stated, c->pins[i]) != 0)
            reject(j, REJECT_WRONG_SOURCE + i, 0, "the %s is %s, but the contract's is %s", name, stated,
                   c->pins[i]);
    }
    const char *source = c->pins[IDENTITY_SOURCE];
    if (source && strcmp(source, receipt_identity(receipt, "source")) == 0)
        judge_lineage(j, json_member(receipt, "recipe"), source);
}

static void judge_quality(judgement *j, const contract *c, const json_t *quality) {
    if (figure(quality, "points") == 0 && figure(quality, "calibrated_points") > 0) {
        reject(j, REJECT_CALIBRATION_LEAK, whole_miss,
               "no quality was measured, because all the teacher's text was calibrated on or repeats; make a "
               "teacher from other text");
        return;
    }
    check_figure(j, "quality", quality, "points", 1);
    for (const gate *g = c->gates; g < c->gates + GATE_COUNT; g++) {
        const char *name = g->key + GATE_PREFIX;
        double value = figure(quality, name);
        if (check_figure(j, "quality", quality, name, strstr(name, "cosine") ? -1 : 0) &&
            (gate_is_ceiling(g) ? value > g->limit : value < g->limit))
            reject(j, REJECT_QUALITY_GATE, factor(value, g->limit), "%s is %.5g, but must be at %s %.5g",
                   name, value, gate_is_ceiling(g) ? "most" : "least", g->limit);
    }
}

static void judge_leakage(judgement *j, const contract *c, const json_t *leakage) {
    double leaked = figure(leakage, "leaked_tokens");
    const char *calibration = json_member_string(leakage, "calibration");
    if (check_figure(j, "leakage", leakage, "leaked_tokens", 0) && leaked > c->max_leaked_tokens)
        reject(j, REJECT_CALIBRATION_LEAK, whole_miss,
               "%.0f evaluation tokens are in the calibration text too, but at most %d may be", leaked,
               c->max_leaked_tokens);
    if (c->require_known_calibration && (!calibration || strcmp(calibration, "unknown") == 0))
        reject(j, REJECT_CALIBRATION_UNKNOWN, whole_miss,
               "there is no record of what the file was calibrated on; give that text to `ingot eval "
               "--calibration`");
}

static void judge_suite(judgement *j, const suite *s, const json_t *results) {
    for (size_t i = 0; i < json_array_size(results); i++) {
        const json_t *result = json_array_get(results, i);
        const char *hash = json_member_string(result, "sha256");
        if (!hash || (strcmp(hash, s->sha256) != 0 && strcmp(hash, s->sha256_as_written) != 0))
            continue;
        double failed = (double)s->count - figure(result, "passed");
        const json_t *first = json_array_get(json_member(result, "failures"), 0);
        const char *answer = json_member_string(first, "answer");
        if (check_figure(j, s->name, result, "passed", 0) && failed != 0)
            reject(j, REJECT_SUITE_FAILED, whole_miss * fabs(failed) / (double)s->count,
                   "suite %s: %.0f of %zu cases failed; case %.0f answered \"%.80s\"", s->name, failed,
                   s->count, figure(first, "case"), answer ? answer : "");
        return;
    }
    reject(j, REJECT_SUITE_MISSING, 0, "suite %s was not run, or had other cases", s->name);
}

static bool check_benchmark(judgement *j, const char *name, const json_t *entry) {
    static const struct {
        const char *key;
        double least;
    } figures[] = {
        {"tokens_per_second", 0},
        {"first_token_seconds", 0},
        {"peak_memory", 1},
        {"warmups", 0},
        {"runs", 1},
        {"tokens", 1},
        {"checks", 1},
        {"checks_passed", 0},
    };
    bool valid = check_hash(j, entry, "workload");
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        valid &= check_figure(j, name, entry, figures[i].key, figures[i].least);
    double checks = figure(entry, "checks"), passed = figure(entry, "checks_passed");
    if (checks >= 1 && passed >= 0 && passed != checks)
        reject(j, REJECT_INVALID_MEASUREMENT, 0, "%s: %.0f of the %.0f checks on its output passed", name,
               passed, checks);
    return valid && passed == checks;
}

static void judge_count(judgement *j, rejection code, const char *name, const json_t *entry, const char *key,
                        int least) {
    if (figure(entry, key) < least)
        reject(j, code, 0, "%s: %s is %.0f, but must be at least %d", name, key, figure(entry, key), least);
}

/* A figure that is NaN fails no comparison here; check_benchmark() has reported it. */
static void judge_regime(judgement *j, regime kind, const regime_terms *terms, const json_t *entry) {
    const char *name = regime_names[kind];
    char workload[DIGEST_HEX_SIZE] = "", sizes[2][16];
    benchmark_workload_hash(kind, terms, workload, NULL);
    if (strcmp(workload, receipt_identity(entry, "workload")) != 0)
        reject(j, REJECT_WRONG_WORKLOAD, 0,
               "%s: the workload was not the contract's (%d prompt tokens, %d output tokens, %d at once%s)",
               name, terms->prompt_tokens, terms->output_tokens, terms->users,
               terms->image_width ? ", and its image's size" : "");
    judge_count(j, REJECT_TOO_FEW_WARMUPS, name, entry, "warmups", terms->warmups);
    judge_count(j, REJECT_TOO_FEW_RUNS, name, entry, "runs", terms->runs);
    judge_count(j, REJECT_TOO_FEW_TOKENS, name, entry, "tokens", terms->min_tokens);
    double rate = figure(entry, "tokens_per_second"), wait = figure(entry, "first_token_seconds");
    double memory = figure(entry, "peak_memory");
    if (terms->min_tokens_per_second > 0 && rate < terms->min_tokens_per_second)
        reject(j, REJECT_LOW_THROUGHPUT, factor(rate, terms->min_tokens_per_second),
               "%s: %.5g tokens/s, but must reach %.5g", name, rate, terms->min_tokens_per_second);
    if (terms->max_first_token_seconds > 0 && wait > terms->max_first_token_seconds)
        reject(j, REJECT_SLOW_FIRST_TOKEN, factor(wait, terms->max_first_token_seconds),
               "%s: the first token takes %.4g s, but may take %.4g s", name, wait,
               terms->max_first_token_seconds);
    if (terms->max_memory && memory > (double)terms->max_memory)
        reject(j, REJECT_TOO_MUCH_MEMORY, factor(memory, (double)terms->max_memory),
               "%s: uses %s of memory, but may use %s", name,
               format_size((uint64_t)MIN(memory, 0x1p63), sizes[0]),
               format_size(terms->max_memory, sizes[1]));
}

static void judge_benchmarks(judgement *j, const contract *c, const json_t *list) {
    int seen[REGIME_COUNT] = {0};
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        regime kind = regime_find(json_member_string(entry, "regime"));
        if (kind == REGIME_COUNT) {
            reject(j, REJECT_INVALID_MEASUREMENT, 0, "benchmark %zu is of no known regime", i + 1);
            continue;
        }
        if (++seen[kind] == 2)
            reject(j, REJECT_DUPLICATE_REGIME, 0, "%s was measured more than once", regime_names[kind]);
        if (check_benchmark(j, regime_names[kind], entry) && kind == c->primary) {
            j->tokens_per_second = figure(entry, "tokens_per_second");
            j->spread = json_member(entry, "tokens_per_second_range");
            j->first_token_seconds = figure(entry, "first_token_seconds");
        }
        if (c->regimes[kind].required)
            judge_regime(j, kind, &c->regimes[kind], entry);
    }
    for (regime kind = 0; kind < REGIME_COUNT; kind++)
        if (c->regimes[kind].required && !seen[kind])
            reject(j, REJECT_MISSING_REGIME, 0, "%s was not measured", regime_names[kind]);
}

bool judge_receipt(const contract *c, const json_t *receipt, const char *receipt_path, judgement *out,
                   error *err) {
    *out = (judgement){.reasons = json_array()};
    judge_bindings(out, c, receipt, receipt_path);
    judge_quality(out, c, json_member(receipt, "quality"));
    judge_leakage(out, c, json_member(receipt, "leakage"));
    for (size_t i = 0; i < c->suite_count; i++)
        judge_suite(out, &c->suites[i], json_member(receipt, "suites"));
    judge_benchmarks(out, c, json_member(receipt, "benchmarks"));
    return out->reasons || fail_memory(err);
}
