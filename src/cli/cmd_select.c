#include "cli/command.h"
#include "cli/verdict.h"
#include "eval/contract/selection.h"

typedef struct arguments {
    const char *contract;
    bool json;
} arguments;

static const option options[] = {
    {"--contract", "FILE", "what a file has to meet (required)", OPTION_TEXT,
     .offset = offsetof(arguments, contract)},
    {"--json", NULL, "print the verdict as JSON", OPTION_FLAG, .offset = offsetof(arguments, json)},
    {0},
};

static int run(void *given, word_list operands, error *err) {
    const arguments *args = given;
    if (!args->contract) {
        fail(err, "select needs --contract FILE");
        return EXIT_USAGE;
    }
    contract terms;
    json_t *verdict = contract_read(&terms, args->contract, err)
                          ? selection_decide(&terms, operands.items, operands.count, err)
                          : NULL;
    bool ok = verdict && verdict_report(verdict, args->json, err);
    json_decref(verdict);
    contract_free(&terms);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command select_command = {
    .name = "select",
    .operands = "RECEIPT...",
    .summary = "Pick the fastest file whose receipt meets a contract",
    .example = "ingot select --contract contract.json *.receipt.json",
    .min_operands = 1,
    .max_operands = SIZE_MAX,
    .options = options,
    .defaults = &(const arguments){0},
    .size = sizeof(arguments),
    .run = run,
};
