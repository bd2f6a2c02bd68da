#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/session_options.h"
#include "convert/resolve.h"
#include "eval/ceiling_share.h"

enum {
    MOST_NUMBERS = 8,
};

typedef struct bench_arguments {
    const char *prompts, *depths, *users, *quant;
    int generated, runs;
    bool json, skip_ceilings;
    backend_options backend;
} bench_arguments;

typedef struct numbers {
    int values[MOST_NUMBERS];
    int count;
} numbers;

typedef struct schedule {
    workload loads[MOST_NUMBERS * (MOST_NUMBERS + 1)];
    int count;
} schedule;

static bool parse_numbers(const char *flag, const char *text, int least, int most, numbers *out, error *err) {
    *out = (numbers){0};
    for (const char *at = text;;) {
        char *end;
        long value = strtol(at, &end, 10);
        if (end == at || (*end && *end != ',') || value < least || value > most || out->count == MOST_NUMBERS)
            return fail_as(err, ERROR_USAGE, "%s: '%s' is not a list of up to %d numbers from %d to %d", flag,
                           text, MOST_NUMBERS, least, most);
        out->values[out->count++] = (int)value;
        if (!*end)
            return true;
        at = end + 1;
    }
}

static bool plan(const bench_arguments *args, schedule *out, error *err) {
    numbers prompts, depths, users;
    if (!parse_numbers("-p", args->prompts, 0, MODEL_MAX_CONTEXT, &prompts, err) ||
        !parse_numbers("-d", args->depths, 0, MODEL_MAX_CONTEXT, &depths, err) ||
        !parse_numbers("--users", args->users, 1, SPEED_MOST_USERS, &users, err))
        return false;
    for (int i = 0; i < prompts.count; i++)
        if (prompts.values[i])
            out->loads[out->count++] = (workload){.tokens = prompts.values[i], .users = 1};
    for (int d = 0; args->generated && d < depths.count; d++)
        for (int u = 0; u < users.count; u++)
            out->loads[out->count++] = (workload){.is_decode = true,
                                                  .tokens = args->generated,
                                                  .depth = depths.values[d],
                                                  .users = users.values[u]};
    return true;
}

static void print_share(const ceiling_share *near) {
    if (strcmp(near->bound, "bandwidth") == 0)
        printf("  %.0f%% of bandwidth (%.1f GB/s)", 100 * near->share, near->rate / 1e9);
    else
        printf("  %.0f%% of %s (%.2f TOP/s)", 100 * near->share, near->bound, near->rate / 1e12);
}

static void report(json_t *results, const workload *load, const speed *s, const ceiling_share *near) {
    const char *kind = load->is_decode ? "decode" : "prefill", *which = near->bound;
    double hit_rate =
        load->is_decode && s->experts.uses ? (double)s->experts.hits / (double)s->experts.uses : -1;
    if (results) {
        json_array_append_new(results,
                              json_pack("{ss si si si sf sf sf sf so? ss? so? so?}", "workload", kind,
                                        "tokens", load->tokens, "depth", load->depth, "users", load->users,
                                        "tokens_per_second", s->median, "slowest", s->slowest, "fastest",
                                        s->fastest, "operations_per_token", s->operations, "bytes_per_token",
                                        load->is_decode ? json_real(s->bytes) : NULL, "ceiling", which,
                                        "share", which ? json_real(near->share) : NULL, "expert_hit_rate",
                                        hit_rate >= 0 ? json_real(hit_rate) : NULL));
        return;
    }
    printf("%-8s %7d %7d %6d %10.1f %8.1f%%", kind, load->tokens, load->depth, load->users, s->median,
           100 * (s->fastest - s->slowest) / s->median);
    if (which)
        print_share(near);
    if (hit_rate >= 0)
        printf("  %.0f%% of offloaded experts were cached", 100 * hit_rate);
    putchar('\n');
    fflush(stdout);
}

static void print_heading(const backend *runner) {
    printf("%s\n", runner->description);
    printf("\n%-8s %7s %7s %6s %10s %9s\n", "workload", "tokens", "depth", "users", "tokens/s", "spread");
}

static bool measure_all(const bench_arguments *args, const schedule *todo, model *m, backend *runner,
                        error *err) {
    ceilings top = {0};
    const bool with_ceilings = !args->skip_ceilings && runner->calls->measure_ceilings;
    json_t *results = args->json ? json_array() : NULL;
    if (!args->json)
        print_heading(runner);
    for (const workload *load = todo->loads; load < todo->loads + todo->count; load++) {
        speed s;
        ceiling_share near = {0};
        const cache_type cache = args->backend.cache;
        if (with_ceilings ? !speed_measure_share(m, runner, cache, load, args->runs, &s, &near, &top, err)
                          : !speed_measure(m, runner, cache, load, args->runs, &s, err)) {
            json_decref(results);
            return false;
        }
        report(results, load, &s, &near);
    }
    if (!args->json)
        return true;
    json_t *limits = top.arithmetic ? json_pack("{sf sf ss}", "bytes_per_second", top.bytes_per_second,
                                                "operations_per_second", top.operations_per_second,
                                                "arithmetic", top.arithmetic)
                                    : NULL;
    return console_print_json(json_pack("{ss ss si so? so}", "device", runner->description, "profile",
                                        runner->profile, "runs", args->runs, "ceilings", limits, "results",
                                        results),
                              err);
}

/* A model that gives embeddings or scores has only prefills, which come first. */
static backend *start(model *m, schedule *todo, backend_options *options, error *err) {
    while (m->shape.pooling && todo->count && todo->loads[todo->count - 1].is_decode)
        todo->count--;
    if (m->shape.pooling && !todo->count) {
        fail_as(err, ERROR_USAGE,
                "this model cannot generate text, so only its prefill can be timed; give -p");
        return NULL;
    }
    for (int i = 0; i < todo->count; i++)
        workload_fit_options(&todo->loads[i], options);
    return (m->shape.pooling ? model_start_headless : model_start)(m, options, err);
}

static int run_bench(void *arguments, word_list operands, error *err) {
    bench_arguments *args = arguments;
    schedule todo = {0};
    if (!plan(args, &todo, err))
        return EXIT_USAGE;
    console_catch_interrupts();
    char *path = resolve_model(operands.items[0], args->quant, args->backend.threads, err);
    model *m = path ? model_open(path, err) : NULL;
    backend *runner = m ? start(m, &todo, &args->backend, err) : NULL;
    bool ok = runner && measure_all(args, &todo, m, runner, err);
    backend_destroy(runner);
    model_close(m);
    free(path);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

#define FIELD(name) .offset = offsetof(bench_arguments, name)

static const option options[] = {
    {"-p --n-prompt", "N,...", "prompt lengths to prefill; 0 for none (512)", OPTION_TEXT, FIELD(prompts)},
    {"-n --n-gen", "N", "tokens to decode; 0 for none (64)", OPTION_INT, FIELD(generated), .max = 1 << 20},
    {"-d --n-depth", "N,...", "tokens in the cache when decoding starts (0)", OPTION_TEXT, FIELD(depths)},
    {"--users -npl", "N,...", "sequences that decode together (1)", OPTION_TEXT, FIELD(users)},
    {"-r --repetitions", "N", "timed runs, of which the median is shown (3)", OPTION_INT, FIELD(runs),
     .min = 1, .max = SPEED_MOST_RUNS},
    {"-q --quant", "TYPE", "convert to this type first", OPTION_TEXT, FIELD(quant)},
    {"--no-ceilings", NULL, "do not measure the machine beside each run", OPTION_FLAG, FIELD(skip_ceilings)},
    {"--json", NULL, "print JSON", OPTION_FLAG, FIELD(json)},
    {.kind = OPTION_GROUP, FIELD(backend), .group = backend_option_group},
    {0},
};

const command bench_command = {
    .name = "bench",
    .operands = "MODEL",
    .summary = "Measure prefill and decode speed, and how near each is to this machine's ceiling",
    .example = "ingot bench model.gguf -p 512,4096 -d 0,4096 --users 1,16",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults =
        &(const bench_arguments){.prompts = "512", .depths = "0", .users = "1", .generated = 64, .runs = 3},
    .size = sizeof(bench_arguments),
    .run = run_bench,
};
