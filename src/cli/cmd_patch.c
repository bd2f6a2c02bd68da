/* ingot patch: change a GGUF's metadata. */
#include "base/output_check.h"
#include "cli/command.h"
#include "cli/console.h"
#include "convert/patch.h"
#include "convert/text_record.h"

typedef struct arguments {
    word_list assignments, removals;
    const char *template_path, *output;
    bool force;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"--set --override-kv", "KEY=[TYPE:]VALUE", "set a key; a new one needs a type, such as u32 or string[]",
     OPTION_LIST, AT(assignments)},
    {"--remove", "KEY", "remove a key", OPTION_LIST, AT(removals)},
    {"--chat-template-file", "FILE", "replace the chat template with this Jinja file", OPTION_TEXT,
     AT(template_path)},
    {"--force", NULL, "store a template even if it does not compile", OPTION_FLAG, AT(force)},
    {"-o --output", "OUT", "write a new file (default: replace FILE)", OPTION_TEXT, AT(output)},
    {0},
};

static bool apply(gguf *file, const arguments *args, error *err) {
    metadata *meta = &file->meta;
    for (size_t i = 0; i < args->removals.count; i++)
        if (!patch_remove(meta, args->removals.items[i], err))
            return false;
    if (!text_record_strip(file, err))
        return false;
    for (size_t i = 0; i < args->assignments.count; i++)
        if (!patch_set(meta, args->assignments.items[i], err))
            return false;
    return !args->template_path || patch_chat_template(meta, args->template_path, args->force, err);
}

static bool check_arguments(const arguments *args, error *err) {
    if (args->output && !args->output[0])
        return fail_as(err, ERROR_USAGE, "-o needs a name");
    return true;
}

/* Without options, a file that holds hashes of its calibration text still loses them. */
static bool check_has_work(const arguments *args, const gguf *file, error *err) {
    if (!args->assignments.count && !args->removals.count && !args->template_path && !args->output &&
        !text_record_is_embedded(&file->meta))
        return fail_as(err, ERROR_USAGE, "nothing to change; give --set, --remove or --chat-template-file");
    return output_check(args->output, args->template_path, err);
}

static int run(void *given, word_list operands, error *err) {
    const arguments *args = given;
    gguf *file = check_arguments(args, err) ? gguf_open(operands.items[0], err) : NULL;
    bool ok = file && check_has_work(args, file, err) && apply(file, args, err);
    console_catch_interrupts();
    ok = ok && patch_save(file, args->output, err);
    gguf_close(file);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command patch_command = {
    .name = "patch",
    .operands = "FILE",
    .summary = "Set or remove a GGUF's metadata, or replace its chat template",
    .example = "ingot patch model.gguf --set general.name=Mine --chat-template-file fixed.jinja",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){.force = false},
    .size = sizeof(arguments),
    .run = run,
};
