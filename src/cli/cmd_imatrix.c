/* ingot imatrix: measure which inputs of each matrix matter. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"
#include "base/output_check.h"
#include "calibrate/importance.h"
#include "cli/command.h"
#include "cli/console.h"
#include "convert/provenance.h"
#include "convert/unquantized.h"

typedef struct arguments {
    importance_options how;
    word_list corpora;
    const char *output, *lora;
    bool json;
} arguments;

#define MODEL_ID_KEY "ingot.imatrix.model"

static const char default_output[] = "imatrix.gguf";

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"--corpus -f --file", "FILE", "plain text, or JSON Lines of texts or chats; may be repeated",
     OPTION_LIST, AT(corpora)},
    {"-o --output --output-file", "OUT", "where to write (default: imatrix.gguf)", OPTION_TEXT, AT(output)},
    {"--lora", "FOLDER", "merge a PEFT LoRA adapter into the model first", OPTION_TEXT, AT(lora)},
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

/* The default name replaces only a matrix of the same model. */
static bool check_default_output(const arguments *args, const char *model_id, error *err) {
    if (args->output != default_output || !file_exists(args->output))
        return true;
    gguf *earlier = gguf_open(args->output, NULL);
    const char *theirs = earlier ? meta_get_string(&earlier->meta, MODEL_ID_KEY) : NULL;
    bool is_own = theirs && strcmp(theirs, model_id) == 0;
    gguf_close(earlier);
    return is_own ||
           fail(err, "%s: exists, and is not known to be this model's; remove it, or name a file with -o",
                args->output);
}

/* Measuring can take hours, so whatever would stop the writing should show first. */
static bool check_output(const arguments *args, const gguf *model_file, error *err) {
    for (size_t i = 0; i < model_file->part_count; i++)
        if (!output_check(args->output, model_file->parts[i].path, err))
            return false;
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

/* These mistakes show before the model is downloaded. */
static bool check_arguments(const arguments *args, error *err) {
    if (!args->corpora.count)
        return fail_as(err, ERROR_USAGE,
                       "imatrix needs --corpus FILE: text like that which the model will see");
    if (!args->output[0])
        return fail_as(err, ERROR_USAGE, "-o needs a name");
    for (size_t i = 0; i < args->corpora.count; i++) {
        const char *path = args->corpora.items[i];
        if (strcmp(path, "-") != 0 && !file_exists(path))
            return fail_as(err, ERROR_NOT_FOUND, "%s: no such file", path);
        if (!output_check(args->output, path, err))
            return false;
    }
    return true;
}

/* The path of the GGUF to run, which the caller frees. */
static char *find_model(const arguments *args, const char *name, error *err) {
    arena mem = {0};
    model_source origin;
    bool ok = output_check(args->output, args->lora, err) && source_locate(&origin, name, NULL, &mem, err) &&
              source_check_output(&origin, args->output, err);
    arena_free(&mem);
    return ok ? resolve_unquantized(name, args->lora, args->how.backend.threads, err) : NULL;
}

static bool write_matrix(model *m, const arguments *args, error *err) {
    digest id;
    char hex[DIGEST_HEX_SIZE];
    imatrix matrix = {0};
    bool ok = check_output(args, m->file, err) && provenance_sample_tensors(m->file, &id, err) &&
              check_default_output(args, digest_hex(&id, hex), err) &&
              importance_measure(&matrix, m, &args->how, err);
    if (ok)
        meta_set_string(&matrix.notes, MODEL_ID_KEY, hex);
    ok = ok && (!matrix.notes.failed || fail_memory(err)) && imatrix_write(&matrix, args->output, err) &&
         report(&matrix, args, err);
    imatrix_free(&matrix);
    return ok;
}

static int run(void *given, word_list operands, error *err) {
    arguments *args = given;
    args->how.corpora = args->corpora.items;
    args->how.corpus_count = args->corpora.count;
    console_catch_interrupts();
    char *path = check_arguments(args, err) ? find_model(args, operands.items[0], err) : NULL;
    model *m = path ? model_open(path, err) : NULL;
    bool ok = m && write_matrix(m, args, err);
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
    .defaults = &(const arguments){.output = default_output},
    .size = sizeof(arguments),
    .run = run,
};
