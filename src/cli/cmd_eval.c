#include <stdlib.h>
#include <string.h>

#include "base/output_check.h"
#include "base/spelling.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/session_options.h"
#include "cli/verdict.h"
#include "convert/resolve.h"
#include "eval/contract/evaluation.h"
#include "eval/contract/judge.h"

typedef struct arguments {
    const char *teacher, *contract, *quant;
    word_list calibration;
    evaluation job;
    bool json;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"--teacher", "FILE", "what `ingot teacher` wrote for this model's source (required)", OPTION_TEXT,
     AT(teacher)},
    {"--contract", "FILE", "also run this contract's benchmarks and suites, and write a receipt", OPTION_TEXT,
     AT(contract)},
    {"-o --output --receipt", "FILE", "the receipt (default: the model's name and .receipt.json)",
     OPTION_TEXT, AT(job.receipt_path)},
    {"--calibration", "FILE",
     "what the file was calibrated on, if this machine has no record of it; may be repeated", OPTION_LIST,
     AT(calibration)},
    {"--mmproj -mm", "FILE",
     "the vision tower, for multimodal_prefill (default: the mmproj file beside the model)", OPTION_TEXT,
     AT(job.mmproj_path)},
    {"-q --quant", "TYPE", "convert to this type first", OPTION_TEXT, AT(quant)},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, AT(json)},
    {.kind = OPTION_GROUP, AT(job.backend), .group = backend_option_group},
    {0},
};

static void print_figures(const json_t *q) {
    printf("KL               %.6f ± %.6f (p95 %.5f, max %.4f) over %.0f points\n",
           json_member_number(q, "kl_mean"), json_member_number(q, "kl_standard_error"),
           json_member_number(q, "kl_p95"), json_member_number(q, "kl_max"), json_member_number(q, "points"));
    printf("top-1 agreement  %.2f%%\n", 100 * json_member_number(q, "top1_agreement"));
    printf("perplexity       %.4f against %.4f, a ratio of %.4f\n", json_member_number(q, "perplexity"),
           json_member_number(q, "teacher_perplexity"), json_member_number(q, "perplexity_ratio"));
    printf("hidden cosine    %.6f (least %.4f)\n", json_member_number(q, "hidden_cosine"),
           json_member_number(q, "hidden_cosine_min"));
    printf("greedy           %.1f%% of %.0f prompts exact, common prefix %.1f%%\n",
           100 * json_member_number(q, "greedy_exact_match"), json_member_number(q, "prompts"),
           100 * json_member_number(q, "greedy_prefix_ratio"));
}

static void print_quality(const json_t *q, const json_t *leakage) {
    if (json_member(q, "kl_mean"))
        print_figures(q);
    else
        puts("KL               not measured: no point is left; make a teacher from other text");
    if (json_member(q, "repeated_points") || json_member(q, "calibrated_points"))
        printf("left out         %.0f points that repeat, and %.0f that were calibrated on\n",
               json_member_number(q, "repeated_points"), json_member_number(q, "calibrated_points"));
    printf("leakage          %.0f tokens (calibration text: %s)\n",
           json_member_number(leakage, "leaked_tokens"), json_member_string(leakage, "calibration"));
}

static void print_benchmarks(const json_t *list) {
    printf("\n%-18s %10s%-20s %12s %12s %7s\n", "regime", "tokens/s", " (all runs)", "first token",
           "peak memory", "checks");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *b = json_array_get(list, i);
        char size[16], spread[SPREAD_SIZE];
        printf("%-18s %10.1f%-20s %10.3f s %12s %4.0f/%.0f\n", json_member_string(b, "regime"),
               json_member_number(b, "tokens_per_second"),
               receipt_format_spread(json_member(b, "tokens_per_second_range"), 1, spread),
               json_member_number(b, "first_token_seconds"),
               format_size((uint64_t)json_member_number(b, "peak_memory"), size),
               json_member_number(b, "checks_passed"), json_member_number(b, "checks"));
    }
}

static bool print_result(const evaluation *job, const json_t *result, error *err) {
    print_quality(json_member(result, "quality"), json_member(result, "leakage"));
    if (!job->contract)
        return true;
    print_benchmarks(json_member(result, "benchmarks"));
    judgement judged;
    if (!judge_receipt(job->contract, result, job->receipt_path, &judged, err))
        return false;
    printf("\n%s: %s the contract\n", job->receipt_path,
           json_array_size(judged.reasons) ? "does not meet" : "meets");
    verdict_print_reasons(judged.reasons);
    json_decref(judged.reasons);
    return true;
}

/* Only an earlier receipt may be replaced, and another model's only if -o names it. */
static bool name_receipt(evaluation *job, arena *mem, error *err) {
    const char *name = file_base_name(job->gguf_path);
    int stem = (int)(strlen(name) - (file_has_ending(name, ".gguf") ? strlen(".gguf") : 0));
    bool is_default = !job->receipt_path;
    if (is_default)
        job->receipt_path = arena_printf(mem, "%.*s.receipt.json", stem, name);
    if (!job->receipt_path)
        return fail_memory(err);
    if (!file_exists(job->receipt_path))
        return true;
    for (size_t i = 0; i < job->calibration.path_count; i++)
        if (!output_check(job->receipt_path, job->calibration.paths[i], err))
            return false;
    json_t *earlier = receipt_read(job->receipt_path, NULL);
    bool is_receipt = earlier != NULL;
    bool is_anothers = is_default && receipt_is_of_another(earlier, job->receipt_path, job->gguf_path);
    json_decref(earlier);
    if (is_anothers)
        return fail(err, "%s: is the receipt of another model; remove it, or name a file with -o",
                    job->receipt_path);
    return is_receipt ||
           fail(err, "%s: exists and is not a receipt; remove it or choose another name", job->receipt_path);
}

static bool check_arguments(const arguments *args, error *err) {
    if (!args->teacher)
        return fail_as(err, ERROR_USAGE, "eval needs --teacher FILE; make one with `ingot teacher`");
    if (args->job.receipt_path && (!args->contract || !args->job.receipt_path[0]))
        return fail_as(err, ERROR_USAGE, "-o names a receipt, and so needs a name and --contract FILE");
    return true;
}

static int run(void *given, word_list operands, error *err) {
    const arguments *args = given;
    console_catch_interrupts();
    contract terms = {0};
    teacher targets = {0};
    arena mem = {0};
    bool ok = check_arguments(args, err) && (!args->contract || contract_read(&terms, args->contract, err)) &&
              teacher_open(&targets, args->teacher, err);
    char *path = ok ? resolve_model(operands.items[0], args->quant, args->job.backend.threads, err) : NULL;
    evaluation job = args->job;
    job.gguf_path = path;
    job.teacher = &targets;
    job.calibration = (known_text){.paths = args->calibration.items, .path_count = args->calibration.count};
    job.contract = args->contract ? &terms : NULL;
    json_t *result = path && (!job.contract || name_receipt(&job, &mem, err)) ? evaluate(&job, err) : NULL;
    ok = result &&
         (args->json ? console_print_json(json_incref(result), err) : print_result(&job, result, err));
    json_decref(result);
    free(path);
    arena_free(&mem);
    teacher_close(&targets);
    contract_free(&terms);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command eval_command = {
    .name = "eval",
    .operands = "MODEL",
    .summary = "Measure how far a GGUF is from its teacher; with a contract, also write a receipt",
    .example = "ingot eval smol-q4_k_m.gguf --teacher smol.teacher --contract contract.json",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){0},
    .size = sizeof(arguments),
    .run = run,
};
