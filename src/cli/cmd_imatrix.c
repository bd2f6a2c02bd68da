/* ingot imatrix: measure which inputs of each matrix matter. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"
#include "calibrate/importance.h"
#include "cli/command.h"
#include "cli/console.h"
#include "convert/unquantized.h"

typedef struct arguments {
    importance_options how;
    const char *output;
    bool json;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"--corpus -f --file", "FILE", "plain text, or JSON Lines of texts or chats", OPTION_TEXT,
     AT(how.corpus_path)},
    {"-o --output --output-file", "OUT", "where to write (default: imatrix.gguf)", OPTION_TEXT, AT(output)},
    {"-c --context --ctx-size", "N", "tokens in a chunk (default: 512)", OPTION_INT, AT(how.backend.context),
     .max = MODEL_MAX_CONTEXT},
    {"--chunks", "N", "the most chunks to use (default: all)", OPTION_INT, AT(how.max_chunks), .min = 1,
     .max = INT32_MAX},
    {"--from-chunk --chunk", "N", "chunks to skip first", OPTION_INT, AT(how.first_chunk), .max = INT32_MAX},
    {"--parse-special", NULL, "control tokens spelled in a text become those tokens", OPTION_FLAG,
     AT(how.parse_special)},
    {"--process-output", NULL, "measure the output matrix too", OPTION_FLAG, AT(how.with_output)},
    {"-t --threads", "N", "CPU threads (default: one a physical core)", OPTION_INT, AT(how.backend.threads),
     .max = 1024},
    {"--device -dev", DEVICE_NAMES, "where the model runs (default: auto)", OPTION_CHOICE,
     AT(how.backend.device)},
    {"--kv-type -ctk -ctv", CACHE_TYPE_NAMES, "how keys and values are stored (default: f16)", OPTION_CHOICE,
     AT(how.backend.cache)},
    {"-b --batch-size", "N", "the most tokens in one step", OPTION_INT, AT(how.backend.max_rows),
     .max = 1 << 16},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, AT(json)},
    {0},
};

/* Measuring can take hours, so whatever would stop the writing should show first. */
static bool check_output(const arguments *args, const gguf *model_file, error *err) {
    bool is_input = file_is_same(args->output, args->how.corpus_path);
    for (size_t i = 0; i < model_file->part_count; i++)
        is_input |= file_is_same(args->output, model_file->parts[i].path);
    if (is_input)
        return fail_as(err, ERROR_USAGE, "%s: is an input; give -o another name", args->output);
    return atomic_file_check(args->output, err);
}

static bool report(const imatrix *matrix, const arguments *args, error *err) {
    if (args->json)
        return console_print_json(json_pack("{so sI sI sI}", "file", json_text_of(args->output), "matrices",
                                            (json_int_t)matrix->entries.count, "chunks",
                                            (json_int_t)matrix->chunk_count, "chunk_size",
                                            (json_int_t)matrix->chunk_size),
                                  err);
    printf("%s: %zu matrices, from %" PRIu32 " x %" PRIu32 " tokens\n", args->output, matrix->entries.count,
           matrix->chunk_count, matrix->chunk_size);
    return true;
}

static bool check_arguments(const arguments *args, error *err) {
    const char *corpus_path = args->how.corpus_path;
    if (!corpus_path)
        return fail_as(err, ERROR_USAGE,
                       "imatrix needs --corpus FILE: text like that which the model will see");
    if (!args->output[0])
        return fail_as(err, ERROR_USAGE, "-o needs a name");
    /* Before the model is downloaded. */
    return !strcmp(corpus_path, "-") || file_exists(corpus_path) ||
           fail_as(err, ERROR_NOT_FOUND, "%s: no such file", corpus_path);
}

static int run(void *given, word_list operands, error *err) {
    const arguments *args = given;
    console_catch_interrupts();
    char *path = check_arguments(args, err)
                     ? resolve_unquantized(operands.items[0], args->how.backend.threads, err)
                     : NULL;
    model *m = path ? model_open(path, err) : NULL;
    imatrix matrix = {0};
    bool ok = m && check_output(args, m->file, err) && importance_measure(&matrix, m, &args->how, err) &&
              imatrix_write(&matrix, args->output, err) && report(&matrix, args, err);
    imatrix_free(&matrix);
    model_close(m);
    free(path);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command imatrix_command = {
    .name = "imatrix",
    .operands = "MODEL",
    .summary = "Measure an importance matrix, for better quants",
    .example = "ingot imatrix HuggingFaceTB/SmolLM2-135M-Instruct --corpus text.txt -o imatrix.gguf",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){.output = "imatrix.gguf"},
    .size = sizeof(arguments),
    .run = run,
};
