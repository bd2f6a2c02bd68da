#include "cli/command.h"
#include "cli/console.h"
#include "convert/projector_provider.h"

#include <string.h>

typedef struct pull_arguments {
    bool no_weights, json;
} pull_arguments;

static bool print_json(const model_source *source, error *err) {
    json_t *result = json_pack("{ss so ss? ss? ss?}", "kind", source->kind == SOURCE_GGUF ? "gguf" : "folder",
                               "path", json_text_of(source->path), "repo", source->repo, "commit",
                               source->commit, "quant", source->quant);
    return console_print_json(result, err);
}

static int run_pull(void *arguments, word_list operands, error *err) {
    const pull_arguments *args = arguments;
    console_catch_interrupts();
    arena mem = {0};
    model_source source;
    bool ok =
        hub_resolve(&source, operands.items[0], args->no_weights ? HUB_NO_WEIGHTS : HUB_WEIGHTS, &mem, err) &&
        (args->no_weights || projector_fetch(&source, err));
    if (ok && args->json)
        ok = print_json(&source, err);
    else if (ok)
        puts(source.path);
    arena_free(&mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

static const option options[] = {
    {.names = "--no-weights",
     .help = "fetch only the configuration, tokenizer and chat template",
     .offset = offsetof(pull_arguments, no_weights)},
    {.names = "--json",
     .help = "print the path, kind and commit as JSON",
     .offset = offsetof(pull_arguments, json)},
    {0},
};

const command pull_command = {
    .name = "pull",
    .operands = "MODEL",
    .summary = "Download a model to the Hugging Face cache and print its path",
    .example = "ingot pull HuggingFaceTB/SmolLM2-135M-Instruct",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(pull_arguments){0},
    .size = sizeof(pull_arguments),
    .run = run_pull,
};
