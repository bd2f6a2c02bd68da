/* ingot split: cut a model into stages for several machines. */
#include <libgen.h>
#include <limits.h>
#include <string.h>

#include "base/output_check.h"
#include "base/spelling.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cluster/shard.h"
#include "cluster/split.h"
#include "convert/text_record.h"

typedef struct arguments {
    split_request request;
    const char *memory, *output;
    bool verify, join, json;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"--stages", "N", "how many stages, one a machine (default: as many as --memory names)", OPTION_INT,
     AT(request.stages), .max = MODEL_MAX_LAYERS},
    {"-o --output", "DIR", "the folder to upload or copy; with --join, the GGUF to write", OPTION_TEXT,
     AT(output)},
    {"--memory", "SIZE,...", "each machine's memory, such as 24G,16G; stages are cut in proportion",
     OPTION_TEXT, AT(memory)},
    {"--balance", BALANCE_NAMES, "even out the stages' bytes, or those that a step reads (default: size)",
     OPTION_CHOICE, AT(request.goal)},
    {"--split-id", "ID", "the split's name (default: derived from the model's)", OPTION_TEXT,
     AT(request.split_id)},
    {"--reference", "REF", "the hf://REPO@REVISION/PATH that a local model will be served by", OPTION_TEXT,
     AT(request.reference)},
    {"--verify", NULL, "check the split in DIR", OPTION_FLAG, AT(verify)},
    {"--join", NULL, "check it, and restore the model", OPTION_FLAG, AT(join)},
    {"--json", NULL, "print the manifests as JSON", OPTION_FLAG, AT(json)},
    {0},
};

static bool check_arguments(const arguments *args, error *err) {
    const split_request *request = &args->request;
    bool reads = args->verify || args->join;
    if (reads && (request->stages >= 0 || args->memory || request->reference || request->goal))
        return fail_as(err, ERROR_USAGE,
                       "--verify and --join take none of --stages, --memory, --balance and --reference");
    if (args->verify && !args->join)
        return !args->output || fail_as(err, ERROR_USAGE, "--verify writes nothing; leave out -o");
    if (!args->output || !args->output[0])
        return fail_as(err, ERROR_USAGE, "name the %s to write with -o", args->join ? "GGUF" : "folder");
    if (request->stages == 0)
        return fail_as(err, ERROR_USAGE, "--stages is zero, but a split needs at least one stage");
    return reads || request->stages > 0 || args->memory ||
           fail_as(err, ERROR_USAGE, "say how many stages with --stages or --memory");
}

static bool read_memory(split_request *request, const char *list, uint64_t *sizes, error *err) {
    int count = 0;
    for (const char *at = list; at; count++) {
        char word[64];
        size_t length = strcspn(at, ",");
        if (count == MODEL_MAX_LAYERS || length >= sizeof word)
            return fail_as(err, ERROR_USAGE, "--memory is too long; write it like 24G,16G");
        snprintf(word, sizeof word, "%.*s", (int)length, at);
        if (!parse_size(word, &sizes[count], err))
            return fail_in(err, "--memory");
        if (!sizes[count])
            return fail_as(err, ERROR_USAGE, "--memory gives stage %d no memory", count);
        at = at[length] ? at + length + 1 : NULL;
    }
    if (request->stages > 0 && request->stages != count)
        return fail_as(err, ERROR_USAGE, "--memory must name %d sizes, one a stage, not %d", request->stages,
                       count);
    request->stages = count;
    request->memory = sizes;
    return true;
}

static bool join(const split_set *set, const char *path, error *err) {
    for (int i = 0; i < set->count; i++)
        if (file_is_same(path, set->paths[i]))
            return fail_as(err, ERROR_USAGE, "%s: is one of the stages; name another file", path);
    text_record_warn_if_embedded(set->shards[0]->file);
    /* The manifests lie beside the stages. */
    char first[PATH_MAX];
    snprintf(first, sizeof first, "%s", set->paths[0]);
    return output_check(path, dirname(first), err) && shard_join(path, set->shards, set->count, err);
}

static bool print_json(const split_set *set, error *err) {
    json_t *list = json_array();
    for (int i = 0; i < set->count; i++) {
        json_t *stage = manifest_to_json(&set->stages[i]);
        json_put(&stage, "path", json_text(set->paths[i], strlen(set->paths[i])));
        json_put(&stage, "bytes", json_integer((json_int_t)set->sizes[i]));
        list = json_appended(list, stage);
    }
    return list ? console_print_json(list, err) : fail_memory(err);
}

static void print_table(const split_set *set) {
    const manifest *first = set->stages;
    fputs("model         ", stdout);
    console_print_untrusted(first->model, strlen(first->model));
    printf("\nmodel digest  %s\nsplit id      %s\n\nstage  layers           size  file\n",
           first->model_digest, first->split_id);
    for (int i = 0; i < set->count; i++) {
        char range[32], size[16];
        snprintf(range, sizeof range, "[%d, %d)", set->stages[i].first, set->stages[i].end);
        printf("%5d  %-11s%10s  %s\n", i, range, format_size(set->sizes[i], size), set->paths[i]);
    }
}

static int run(void *given, word_list operands, error *err) {
    arguments *args = given;
    split_request request = args->request;
    uint64_t memory[MODEL_MAX_LAYERS];
    if (!check_arguments(args, err) || (args->memory && !read_memory(&request, args->memory, memory, err)))
        return EXIT_USAGE;
    request.model = operands.items[0];
    request.root = args->output;
    console_catch_interrupts();
    split_set set;
    bool ok = args->verify || args->join ? split_open(&set, request.model, request.split_id, err)
                                         : split_write(&set, &request, err);
    ok = ok && (!args->join || join(&set, args->output, err)) && (!args->json || print_json(&set, err));
    if (ok && !args->json)
        print_table(&set);
    if (ok && !args->json && args->verify)
        puts("\nevery stage is sound");
    split_close(&set);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command split_command = {
    .name = "split",
    .operands = "MODEL|DIR",
    .summary = "Cut a model into stages for several machines, or check or join them",
    .example = "ingot split model.gguf --stages 3 -o stages",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){.request.stages = -1},
    .size = sizeof(arguments),
    .run = run,
};
