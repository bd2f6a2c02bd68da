#include <string.h>
#include <time.h>

#include "base/report.h"
#include "base/spelling.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/listing.h"
#include "convert/inventory.h"

#define ACTION_NAMES "list|size|remove|verify"

typedef enum action {
    ACTION_LIST,
    ACTION_SIZE,
    ACTION_REMOVE,
    ACTION_VERIFY,
} action;

typedef struct cache_arguments {
    bool conversions, downloads, dry_run, json;
} cache_arguments;

static const char *const kind_names[STORED_KINDS] = {"download", "conversion", "calibration"};
static const char *const kind_keys[STORED_KINDS] = {"downloads", "conversions", "calibrations"};

static bool is_of_kind(const cache_arguments *args, const stored_model *model) {
    return args->conversions == args->downloads ||
           model->kind == (args->conversions ? STORED_CONVERSION : STORED_DOWNLOAD);
}

static bool check_name(const inventory *stock, const cache_arguments *args, const char *name, error *err) {
    suggestion near = {.typed = name};
    for (size_t i = 0; i < stock->models.count; i++) {
        if (!is_of_kind(args, &stock->models.items[i]))
            continue;
        if (stored_is_named(&stock->models.items[i], name))
            return true;
        suggestion_offer(&near, stock->models.items[i].name);
    }
    return near.best ? fail(err, "the cache has no '%s'; did you mean %s?", name, near.best)
                     : fail(err, "the cache has no '%s'; `ingot cache list` shows the names", name);
}

/* Leaves only the models that were asked for. A name that fits none is an error, before anything is removed.
 */
static bool narrow(inventory *stock, const cache_arguments *args, word_list names, error *err) {
    for (size_t n = 0; n < names.count; n++)
        if (!check_name(stock, args, names.items[n], err))
            return false;
    size_t kept = 0;
    for (size_t i = 0; i < stock->models.count; i++) {
        bool named = names.count == 0;
        for (size_t n = 0; n < names.count; n++)
            named |= stored_is_named(&stock->models.items[i], names.items[n]);
        if (named && is_of_kind(args, &stock->models.items[i]))
            stock->models.items[kept++] = stock->models.items[i];
    }
    stock->models.count = kept;
    return true;
}

static bool show_sizes(const inventory *stock, bool as_json, error *err) {
    json_t *result = json_object();
    uint64_t total = 0;
    char size[16];
    for (stored_kind kind = 0; kind < STORED_KINDS; kind++) {
        uint64_t bytes = inventory_size(stock, kind);
        total += bytes;
        json_put(
            &result, kind_keys[kind],
            json_pack("{sI so}", "bytes", (json_int_t)bytes, "path", json_text_of(stock->folders[kind])));
        if (!as_json)
            printf("%9s  %s, in %s\n", format_size(bytes, size), kind_keys[kind], stock->folders[kind]);
    }
    json_put(&result, "bytes", json_integer((json_int_t)total));
    if (as_json)
        return console_print_json(result, err);
    json_decref(result);
    printf("%9s  in all\n", format_size(total, size));
    return true;
}

/* Does the action to one model, and returns the word for how it went; NULL for a plain listing. */
static const char *act_on(const inventory *stock, const stored_model *model, action what, bool dry_run,
                          error *problem) {
    if (what == ACTION_REMOVE)
        return dry_run ? "would go" : stored_remove(stock, model, problem) ? "removed" : "kept";
    if (what != ACTION_VERIFY)
        return NULL;
    if (model->is_orphans)
        return "unused";
    if (model->kind == STORED_CALIBRATION) /* each entry is checked when it is used */
        return "skipped";
    return !stored_verify(model, problem) ? "damaged" : model->kind == STORED_DOWNLOAD ? "verified" : "opens";
}

static void print_row(const stored_model *model, const char *status, const char *problem) {
    char size[16], day[32] = "";
    struct tm when;
    if (localtime_r(&(time_t){(time_t)model->usage.modified}, &when))
        strftime(day, sizeof day, "%Y-%m-%d", &when);
    printf("%-10s  %-11s %9s  ", status ? status : day, kind_names[model->kind],
           format_size(model->usage.bytes, size));
    print_name(model->name);
    if (problem) {
        fputs("\n            ", stdout);
        print_name(problem);
    }
    putchar('\n');
    fflush(stdout);
}

static json_t *row_json(const stored_model *model, const char *status, const char *problem) {
    return json_pack("{so ss so sI sI ss* so*}", "name", json_text_of(model->name), "kind",
                     kind_names[model->kind], "path", json_text_of(model->path), "bytes",
                     (json_int_t)model->usage.bytes, "modified", (json_int_t)model->usage.modified, "status",
                     status, "problem", problem ? json_text_of(problem) : NULL);
}

static bool act_on_all(const inventory *stock, action what, const cache_arguments *args, error *err) {
    json_t *rows = json_array();
    size_t failures = 0;
    for (size_t i = 0; i < stock->models.count; i++) {
        const stored_model *model = &stock->models.items[i];
        error fault = {0};
        const char *status = act_on(stock, model, what, args->dry_run, &fault);
        const char *problem = fault.message[0] ? fault.message : NULL;
        failures += problem != NULL;
        rows = json_appended(rows, row_json(model, status, problem));
        if (!args->json)
            print_row(model, status, problem);
    }
    if (!args->json)
        json_decref(rows);
    else if (!console_print_json(rows, err))
        return false;
    if (what == ACTION_VERIFY && failures)
        return fail(err, "damaged: %zu; `ingot cache remove NAME` makes the next use start afresh", failures);
    return !failures || fail(err, "could not remove %zu of them", failures);
}

static int run_cache(void *arguments, word_list operands, error *err) {
    const cache_arguments *args = arguments;
    int what = operands.count ? choice_find(ACTION_NAMES, operands.items[0], err) : ACTION_LIST;
    if (what < 0)
        return EXIT_USAGE;
    word_list names = operands.count ? (word_list){operands.items + 1, operands.count - 1} : operands;
    /* Other programs keep their downloads in the same place, so those are removed only when named. */
    if (what == ACTION_REMOVE && !names.count && (args->downloads || !args->conversions)) {
        fail(err,
             "name what to remove, as `ingot cache list` shows it, or give --conversions for all of those");
        return EXIT_USAGE;
    }
    inventory stock;
    bool ok =
        inventory_open(&stock, err) && narrow(&stock, args, names, err) &&
        (what == ACTION_SIZE ? show_sizes(&stock, args->json, err) : act_on_all(&stock, what, args, err));
    if (ok && !stock.models.count && what != ACTION_SIZE)
        log_line(LOG_NOTE, "nothing is cached");
    inventory_close(&stock);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

#define FIELD(name) .offset = offsetof(cache_arguments, name)

static const option options[] = {
    {"--conversions", NULL, "only converted models", OPTION_FLAG, FIELD(conversions)},
    {"--downloads", NULL, "only what came from the hub", OPTION_FLAG, FIELD(downloads)},
    {"--dry-run", NULL, "show what remove would do", OPTION_FLAG, FIELD(dry_run)},
    {"--json", NULL, "print JSON, with each one's path", OPTION_FLAG, FIELD(json)},
    {0},
};

const command cache_command = {
    .name = "cache",
    .operands = ACTION_NAMES " [NAME...]",
    .summary = "List, measure, remove or verify downloaded and converted models\n"
               "org/repo names a download and its conversions, and org/repo:quant one conversion.",
    .example = "ingot cache remove HuggingFaceTB/SmolLM2-135M-Instruct",
    .max_operands = SIZE_MAX,
    .options = options,
    .defaults = &(cache_arguments){0},
    .size = sizeof(cache_arguments),
    .run = run_cache,
};
