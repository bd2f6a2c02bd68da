#include <inttypes.h>
#include <string.h>

#include "base/output_check.h"
#include "base/spelling.h"
#include "cli/command.h"
#include "cli/console.h"
#include "convert/source.h"
#include "eval/contract/content_hash.h"
#include "eval/teacher/teach.h"

typedef struct arguments {
    word_list corpora;
    int tokens, length;
    teacher_request request;
    reference_options reference;
    bool json;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"-o --output", "FILE", "the teacher file to write (required)", OPTION_TEXT, AT(request.path)},
    {"--corpus -f", "FILE", "text or JSON Lines; may be repeated (default: the model writes its own)",
     OPTION_LIST, AT(corpora)},
    {"--lora", "FOLDER", "merge a PEFT LoRA adapter into the model first", OPTION_TEXT,
     AT(reference.adapter)},
    {"--tokens", "N", "about how many tokens to use (4096)", OPTION_INT, AT(tokens), .min = PLAN_LEAST_LENGTH,
     .max = PLAN_MOST_TOKENS},
    {"--length -c", "N", "the most tokens in one passage (256)", OPTION_INT, AT(length),
     .min = PLAN_LEAST_LENGTH, .max = MODEL_MAX_CONTEXT},
    {"--force", NULL, "replace an existing file", OPTION_FLAG, AT(request.replace)},
    {"--max-size", "SIZE", "refuse to write a larger file (32G)", OPTION_SIZE, AT(request.limits.bytes)},
    {"--max-rows", "N", "refuse more prediction points (1048576)", OPTION_LONG, AT(request.limits.rows),
     .min = 1, .max = INT32_MAX},
    {"--max-vocabulary", "N", "refuse a larger vocabulary (1048576)", OPTION_LONG,
     AT(request.limits.vocabulary), .min = 1, .max = INT32_MAX},
    {"--max-memory", "SIZE", "hold at most this much of the weights at once (default: what is free)",
     OPTION_SIZE, AT(reference.max_memory)},
    {"--device -dev", DEVICE_NAMES, "where the model runs; only the CPU is exact (default: auto)",
     OPTION_CHOICE, AT(reference.device)},
    {"--gpu-memory", "SIZE", "the most GPU memory to take (default: what is free)", OPTION_SIZE,
     AT(reference.gpu_memory)},
    {"-t --threads", "N", "CPU threads (default: one a physical core)", OPTION_INT, AT(reference.threads),
     .max = 1024},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, AT(json)},
    {0},
};

static bool report(const arguments *args, const teacher_header *h, const digest *identity, error *err) {
    const teacher_terms *t = &h->terms;
    const char *path = args->request.path;
    if (args->json) {
        json_t *result = json_pack("{so sI sI sI sI so so so so}", "path", json_text_of(path), "bytes",
                                   (json_int_t)t->size, "points", (json_int_t)t->rows, "prompts",
                                   (json_int_t)t->passages, "tokens", (json_int_t)t->tokens, "source",
                                   json_digest(&h->origin.source), "plan", json_digest(&t->plan), "teacher",
                                   json_digest(identity), "profile", json_text_of(h->origin.profile));
        return console_print_json(result, err);
    }
    char size[16], hex[2][DIGEST_HEX_SIZE];
    printf("%s: %" PRIu64 " points and %" PRIu64 " prompts, %s\nsource  %s\nteacher %s\n", path, t->rows,
           t->passages, format_size(t->size, size), digest_hex(&h->origin.source, hex[0]),
           digest_hex(identity, hex[1]));
    return true;
}

static bool teach(const arguments *args, const reference *ref, error *err) {
    corpus text = {0};
    teacher_plan plan = {0};
    teacher_header header;
    digest model_identity, identity;
    bool ok = reference_identify(ref, &model_identity, err) &&
              corpus_read(&text, args->corpora.items, args->corpora.count, ref->tok, &ref->model->file->meta,
                          false, err);
    ok = ok &&
         teacher_plan_make(&plan, ref, args->corpora.count ? &text : NULL, args->tokens, args->length, err);
    corpus_free(&text);
    ok = ok && teacher_make(ref, &model_identity, &plan, &args->request, &header, &identity, err) &&
         report(args, &header, &identity, err);
    teacher_plan_free(&plan);
    return ok;
}

/* Writing the corpus can take minutes, so a bad name has to show before that. */
static bool check_output(const arguments *args, error *err) {
    const teacher_request *request = &args->request;
    const char *path = request->path;
    if (!path || !path[0])
        return fail_as(err, ERROR_USAGE, "teacher needs -o FILE");
    if (gguf_has_magic(path))
        return fail(err, "%s: is a model; choose another name for the teacher", path);
    for (size_t i = 0; i < args->corpora.count; i++)
        if (!output_check(path, args->corpora.items[i], err))
            return false;
    if (!output_check(path, args->reference.adapter, err))
        return false;
    if (!request->replace && file_exists(path) && !file_is_folder(path))
        return fail(err, "%s: already exists; give --force to replace it", path);
    return atomic_file_check(path, err);
}

static int run(void *given, word_list operands, error *err) {
    const arguments *args = given;
    console_catch_interrupts();
    arena mem = {0};
    model_source origin;
    bool ok = check_output(args, err) && source_locate(&origin, operands.items[0], NULL, &mem, err) &&
              source_check_output(&origin, args->request.path, err);
    reference *ref = ok ? reference_open(&origin, &args->reference, err) : NULL;
    ok = ref && teach(args, ref, err);
    reference_close(ref);
    arena_free(&mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command teacher_command = {
    .name = "teacher",
    .operands = "MODEL",
    .summary = "Store the unquantized model's predictions, to judge quantized files by",
    .example = "ingot teacher HuggingFaceTB/SmolLM2-135M-Instruct -o smol.teacher",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){.tokens = PLAN_DEFAULT_TOKENS,
                                   .length = PLAN_DEFAULT_LENGTH,
                                   .request.limits = TEACHER_DEFAULT_LIMITS},
    .size = sizeof(arguments),
    .run = run,
};
