#include <stdlib.h>
#include <string.h>

#include "backend/devices.h"
#include "base/output_check.h"
#include "base/report.h"
#include "base/util.h"
#include "cli/calibration_options.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/session_options.h"
#include "cli/verdict.h"
#include "convert/model_card.h"
#include "eval/contract/benchmark.h"
#include "eval/contract/receipt.h"
#include "eval/contract/selection.h"
#include "model/vision/companion.h"
#include "search/candidates.h"
#include "search/mmproj.h"
#include "search/page.h"
#include "search/source_files.h"

typedef struct arguments {
    const char *output, *contract, *lora;
    double max_kl, min_rate; /* negative if not given */
    uint64_t max_memory;
    word_list corpora;
    workspace_request work;
    int most_calibrated;
    backend_options backend;
    bool json;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"-o --output", "OUT", "a folder for everything, or NAME.gguf for the winner and NAME.auto/ for the rest",
     OPTION_TEXT, AT(output)},
    {"--max-kl", "X", "the most mean KL from the source, in nats (without a contract: 0.05)", OPTION_REAL,
     AT(max_kl), .max = 1000},
    {"--max-memory", "SIZE", "the most memory that running the file may take", OPTION_SIZE, AT(max_memory)},
    {"--min-tps", "N", "the least tokens a second in the primary regime", OPTION_REAL, AT(min_rate),
     .max = 1e12},
    {"--contract", "FILE", "all that the file has to meet; the options above replace its limits", OPTION_TEXT,
     AT(contract)},
    {"--corpus", "FILE", "text or JSON Lines; may be repeated (default: the model writes its own)",
     OPTION_LIST, AT(corpora)},
    {"--corpus-only", NULL, "mix no built-in text into the calibration", OPTION_FLAG, AT(work.corpus_only)},
    {"--lora", "FOLDER", "merge a PEFT LoRA adapter into the model first", OPTION_TEXT, AT(lora)},
    {"--tokens", "N", "about how many tokens to evaluate on (4096)", OPTION_INT, AT(work.evaluation_tokens),
     .min = PLAN_LEAST_LENGTH, .max = PLAN_MOST_TOKENS},
    {"--calibration-tokens", "N", "the most tokens to calibrate on (32768)", OPTION_INT,
     AT(work.calibration_tokens), .min = CALIBRATION_LEAST_TOKENS, .max = PLAN_MOST_TOKENS},
    {"--calibrated", "N", "the most calibrated files to try; 0 for none (2)", OPTION_INT, AT(most_calibrated),
     .max = 16},
    {"--json", NULL, "print the verdict as JSON", OPTION_FLAG, AT(json)},
    {.kind = OPTION_GROUP, AT(backend), .group = backend_option_group},
    {0},
};

/* A zeroed one is closed. */
typedef struct search_run {
    const arguments *args;
    model_source origin;
    const char *winner_path, *contract_path, *report_path;
    const char *lossless_type, *mmproj_path;
    contract terms;
    workspace space;
    arena mem;
} search_run;

/* Fails if writing this file would replace one of the command's inputs. */
static bool check_output(const search_run *s, const char *path, error *err) {
    bool ok = output_check(path, s->args->contract, err) && source_check_output(&s->origin, path, err) &&
              output_check(path, s->args->lora, err);
    for (size_t i = 0; ok && i < s->args->corpora.count; i++)
        ok = output_check(path, s->args->corpora.items[i], err);
    return ok;
}

/* Chooses the folder and the winner's path. Each run writes the winner, the contract and the report again. */
static bool name_outputs(search_run *s, error *err) {
    const char *out = s->args->output;
    bool names_winner = file_has_ending(out, ".gguf");
    s->space.folder =
        names_winner ? arena_printf(&s->mem, "%.*s.auto", (int)(strlen(out) - strlen(".gguf")), out) : out;
    if (!s->space.folder)
        return fail_memory(err);
    s->winner_path = names_winner ? out : workspace_path(&s->space, "winner", ".gguf", err);
    s->contract_path = workspace_path(&s->space, "contract", ".json", err);
    s->report_path = workspace_path(&s->space, "report", ".html", err);
    return s->winner_path && s->contract_path && s->report_path && check_output(s, s->winner_path, err) &&
           check_output(s, s->contract_path, err) && check_output(s, s->report_path, err);
}

static json_t *default_contract(const model_shape *shape) {
    return json_pack("{si s{sf} ss s{s{si} s{si}}}", "version", CONTRACT_VERSION, "quality", "max_kl_mean",
                     0.05, "primary", "decode", "regimes", "prefill", "prompt_tokens",
                     MIN(256, shape->context / 2), "decode", "output_tokens", MIN(64, shape->context / 2));
}

static bool set_member(json_t *object, const char *key, json_t *value, error *err) {
    return json_object_set_new(object, key, value) == 0 || fail_memory(err);
}

/* Reads the contract again after a change to its document. */
static bool reread(contract *terms, error *err) {
    json_t *document = json_incref(terms->document);
    contract_free(terms);
    return contract_parse(terms, document, "the contract", err);
}

static bool apply_limits(contract *terms, const arguments *args, error *err) {
    json_t *document = terms->document, *regimes = json_member(document, "regimes");
    bool ok = true;
    if (args->max_kl >= 0)
        ok = (json_member(document, "quality") || set_member(document, "quality", json_object(), err)) &&
             set_member(json_member(document, "quality"), "max_kl_mean", json_real(args->max_kl), err);
    if (ok && args->min_rate >= 0)
        ok = set_member(json_member(regimes, regime_names[terms->primary]), "min_tokens_per_second",
                        json_real(args->min_rate), err);
    if (ok && args->max_memory)
        ok = set_member(document, "max_memory", json_integer((json_int_t)MIN(args->max_memory, 1ull << 62)),
                        err);
    for (regime r = 0; args->max_memory && r < REGIME_COUNT; r++)
        json_object_del(json_member(regimes, regime_names[r]), "max_memory");
    return ok && reread(terms, err);
}

/* What the user left open is pinned to this run, so that receipts from before an upgrade, or from other
 * settings, are measured again. */
static bool pin_identities(search_run *s, error *err) {
    const teacher *t = &s->space.targets;
    json_t *build = receipt_describe_build(err);
    json_t *hardware = build ? receipt_describe_hardware(&s->args->backend, err) : NULL;
    char hex[2][DIGEST_HEX_SIZE];
    const char *now[IDENTITY_COUNT] = {
        [IDENTITY_SOURCE] = digest_hex(&t->header.origin.source, hex[0]),
        [IDENTITY_TEACHER] = digest_hex(&t->identity, hex[1]),
        [IDENTITY_BUILD] = json_member_string(build, "sha256"),
        [IDENTITY_HARDWARE] = json_member_string(hardware, "sha256"),
    };
    bool ok = hardware != NULL;
    for (identity i = 0; ok && i < IDENTITY_COUNT; i++) {
        if (!s->terms.pins[i])
            ok = set_member(s->terms.document, identity_names[i], json_string(now[i]), err);
        else if (strcmp(s->terms.pins[i], now[i]) != 0)
            ok = fail(err,
                      "the contract's \"%s\" is not this run's (%s), so no file could pass; remove that key",
                      identity_names[i], now[i]);
    }
    json_decref(build);
    json_decref(hardware);
    return ok && reread(&s->terms, err) && json_save(s->contract_path, s->terms.document, 0666, err);
}

static bool open_workspace(search_run *s, const reference *ref, error *err) {
    workspace_request request = s->args->work;
    request.corpora = s->args->corpora.items;
    request.corpus_count = s->args->corpora.count;
    request.calibrates = s->args->most_calibrated > 0;
    return workspace_open(&s->space, &request, ref, err);
}

static bool prepare(search_run *s, const char *model_name, error *err) {
    const arguments *args = s->args;
    if (!args->output || !args->output[0])
        return fail_as(err, ERROR_USAGE, "auto needs -o OUT, a folder or a name that ends in .gguf");
    if ((args->contract && !contract_read(&s->terms, args->contract, err)) ||
        !source_locate(&s->origin, model_name, NULL, &s->mem, err) || !name_outputs(s, err))
        return false;
    model_card_fetch(&s->origin);
    reference_options how = {.threads = args->backend.threads,
                             .adapter = args->lora,
                             .device = device_allows_gpu(&args->backend) ? args->backend.device : DEVICE_CPU,
                             .gpu_memory = args->backend.gpu_memory};
    reference *ref = reference_open(&s->origin, &how, err);
    if (!ref)
        return false;
    s->lossless_type = reference_type(ref);
    bool ok = (args->contract ||
               contract_parse(&s->terms, default_contract(&ref->model->shape), "the contract", err)) &&
              apply_limits(&s->terms, args, err) && benchmark_check_fit(&s->terms, ref->model, err) &&
              open_workspace(s, ref, err);
    reference_close(ref);
    return ok && pin_identities(s, err);
}

static bool copy_file(const char *from, const char *to, error *err) {
    mapped_file file = {0};
    bool ok = file_map(&file, from, err) && atomic_file_save(to, file.data, file.size, 0666, err);
    file_unmap(&file);
    return ok;
}

/* A vision tower that cannot be converted is an error only if the contract needs images. */
static bool provide_tower(search_run *s, const source *src, error *err) {
    bool needed = s->terms.regimes[REGIME_MULTIMODAL_PREFILL].required;
    error why = {0};
    if (mmproj_provide(&s->space, src, &s->mmproj_path, &why))
        return s->mmproj_path || !needed ||
               fail(err,
                    "%s: multimodal_prefill needs the model's vision tower, or its mmproj file beside it",
                    s->origin.path);
    if (needed || why.kind == ERROR_CANCELLED)
        return fail_as(err, why.kind, "%s", why.message);
    log_line(LOG_WARN, "the winner will take no images: %s", why.message);
    return true;
}

/* Copies the mmproj file beside the winner, under the name that the winner looks for. */
static bool publish_tower(search_run *s, json_t *verdict, error *err) {
    if (!s->mmproj_path)
        return true;
    gguf *file = gguf_open(s->mmproj_path, err);
    if (!file)
        return false;
    const tensor *largest = file->tensors;
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++)
        largest = t->size > largest->size ? t : largest;
    const char *path = companion_path(s->winner_path, "", largest->type, &s->mem);
    gguf_close(file);
    return (path || fail_memory(err)) &&
           (file_is_same(path, s->mmproj_path) ||
            (check_output(s, path, err) && copy_file(s->mmproj_path, path, err))) &&
           set_member(verdict, "mmproj", json_text_of(path), err);
}

static bool publish_winner(search_run *s, json_t *verdict, error *err) {
    const char *name = json_member_string(json_member(verdict, "winner"), "artifact");
    if (!name) {
        if (file_exists(s->winner_path))
            log_line(LOG_WARN, "%s is from before, and is not this run's winner", s->winner_path);
        return true;
    }
    const char *from = workspace_path(&s->space, name, "", err);
    return from && copy_file(from, s->winner_path, err) && publish_tower(s, verdict, err) &&
           set_member(verdict, "output", json_text_of(s->winner_path), err);
}

static bool conclude(search_run *s, const candidate_search *search, error *err) {
    const char *page = s->report_path;
    json_t *verdict = selection_decide(&s->terms, search->receipts.items, search->receipts.count, err);
    bool ok = verdict && publish_winner(s, verdict, err) &&
              page_write(page, &s->terms, verdict, search->notes, err) &&
              set_member(verdict, "report", json_text_of(page), err) &&
              set_member(verdict, "notes", json_incref(search->notes), err);
    if (ok)
        log_line(LOG_NOTE, "wrote %s", page);
    if (ok && json_member(verdict, "winner"))
        log_line(LOG_NOTE, "wrote %s", s->winner_path);
    ok = ok && verdict_report(verdict, s->args->json, err);
    json_decref(verdict);
    return ok;
}

static int run(void *given, word_list operands, error *err) {
    calibration_fix_date();
    console_catch_interrupts();
    search_run s = {.args = given};
    source *src = prepare(&s, operands.items[0], err) ? source_open(&s.origin, s.args->lora, err) : NULL;
    if (src)
        source_files_narrow(src, s.space.source_files);
    bool ok = src && provide_tower(&s, src, err);
    candidate_search search = {.space = &s.space,
                               .mmproj_path = s.mmproj_path,
                               .src = src,
                               .lossless_type = s.lossless_type,
                               .terms = &s.terms,
                               .backend = s.args->backend,
                               .most_calibrated = s.args->most_calibrated};
    ok = ok && candidates_search(&search, err) && conclude(&s, &search, err);
    free(search.receipts.items);
    json_decref(search.notes);
    source_close(src);
    workspace_close(&s.space);
    contract_free(&s.terms);
    arena_free(&s.mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command auto_command = {
    .name = "auto",
    .operands = "MODEL",
    .summary = "Find the fastest file that meets a need, and write a report; resumes where it stopped",
    .example = "ingot auto HuggingFaceTB/SmolLM2-135M-Instruct --max-kl 0.05 -o smol.gguf",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){.max_kl = -1,
                                   .min_rate = -1,
                                   .work = {.evaluation_tokens = PLAN_DEFAULT_TOKENS},
                                   .most_calibrated = 2},
    .size = sizeof(arguments),
    .run = run,
};
