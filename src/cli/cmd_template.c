/* ingot template: the prompt that a chat template makes of a request. */
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "chat/chat_template.h"
#include "cli/command.h"
#include "cli/console.h"
#include "convert/supplied_template.h"
#include "format/gguf.h"
#include "hub/hub.h"
#include "tokenizer/tokenizer.h"

typedef struct template_arguments {
    const char *file;
    bool source, json;
} template_arguments;

#define FIELD(name) .offset = offsetof(template_arguments, name)

static const option options[] = {
    {"-f --file", "FILE", "read the request from a file instead of standard input", OPTION_TEXT, FIELD(file)},
    {"--source", NULL, "print the template itself, and read no request", OPTION_FLAG, FIELD(source)},
    {"--json", NULL, "print the prompt and the byte ranges that came from the request", OPTION_FLAG,
     FIELD(json)},
    {0},
};

typedef struct opened_template {
    chat_template *chat;
    const char *bos_token, *eos_token;
    arena mem;
} opened_template;

static bool open_file(opened_template *out, const char *path, error *err) {
    buffer source = {0};
    if (file_read_text(&source, path, CHAT_TEMPLATE_SIZE_LIMIT, err))
        out->chat = chat_template_compile(buffer_text(&source), source.size, path, err);
    buffer_free(&source);
    return out->chat;
}

static bool copy_token(const char **out, const tokenizer *tok, int32_t id, arena *mem, error *err) {
    meta_string text = tokenizer_bytes(tok, id);
    return id == TOKEN_NONE || (*out = arena_copy(mem, text.data, text.size)) || fail_memory(err);
}

static bool open_metadata(opened_template *out, const metadata *meta, const char *model, error *err) {
    out->chat = chat_template_load(meta, err);
    tokenizer *tok = out->chat ? tokenizer_load(meta, err) : NULL;
    bool ok = tok && copy_token(&out->bos_token, tok, tokenizer_bos(tok), &out->mem, err) &&
              copy_token(&out->eos_token, tok, tokenizer_eos(tok), &out->mem, err);
    tokenizer_free(tok);
    return ok || fail_in(err, "%s", model);
}

static bool open_model(opened_template *out, const char *model, error *err) {
    model_source source;
    if (!hub_resolve(&source, model, HUB_NO_WEIGHTS, &out->mem, err))
        return false;
    if (source.kind == SOURCE_GGUF) {
        gguf *file = gguf_open(source.path, err);
        bool ok = file && open_metadata(out, &file->meta, model, err);
        gguf_close(file);
        return ok;
    }
    metadata meta = {0};
    bool ok = chat_template_import(&meta, source.path, err) && tokenizer_import(&meta, source.path, 0, err);
    supply_template(&meta, source.path);
    ok = ok && open_metadata(out, &meta, model, err);
    meta_free(&meta);
    return ok;
}

static bool is_template_file(const char *operand) {
    const char *dot = strrchr(operand, '.');
    return dot &&
           (strcasecmp(dot, ".jinja") == 0 || strcasecmp(dot, ".jinja2") == 0 || strcasecmp(dot, ".j2") == 0);
}

static bool read_flag(bool *flag, const json_t *request, const char *key, bool fallback, error *err) {
    const json_t *given = json_member(request, key);
    *flag = given ? json_is_true(given) : fallback;
    return !given || json_is_boolean(given) || fail_as(err, ERROR_USAGE, "%s must be true or false", key);
}

/* The request itself serves as the variables, once chat_template_kwargs is merged into it. */
static bool read_input(chat_input *input, json_t *request, error *err) {
    json_t *extra = json_incref(json_member(request, "chat_template_kwargs"));
    bool merged = !extra || json_object_update(request, extra) == 0;
    json_decref(extra);
    if (!merged)
        return fail_as(err, ERROR_USAGE, "chat_template_kwargs must be an object");
    input->messages = json_member(request, "messages");
    input->tools = json_member(request, "tools");
    input->variables = request;
    return read_flag(&input->continue_final_message, request, "continue_final_message", false, err) &&
           read_flag(&input->add_generation_prompt, request, "add_generation_prompt",
                     !input->continue_final_message, err);
}

/* NULL without memory. */
static json_t *masked_ranges(const buffer *mask) {
    json_t *ranges = json_array();
    for (size_t start = 0, end = 0; start < mask->size; start = end) {
        while (end < mask->size && mask->data[end] == mask->data[start])
            end++;
        if (mask->data[start] &&
            json_array_append_new(ranges, json_pack("[II]", (json_int_t)start, (json_int_t)end))) {
            json_decref(ranges);
            return NULL;
        }
    }
    return ranges;
}

static bool print_prompt(const opened_template *opened, const template_arguments *args, error *err) {
    json_t *request = json_read_object(args->file ? args->file : "-", err);
    chat_input input = {.bos_token = opened->bos_token, .eos_token = opened->eos_token};
    chat_prompt prompt = {0};
    bool ok = request && read_input(&input, request, err) &&
              chat_template_render(opened->chat, &input, &prompt, err);
    if (ok && args->json)
        ok = console_print_json(json_pack("{so so}", "prompt",
                                          json_text(buffer_text(&prompt.text), prompt.text.size),
                                          "from_request", masked_ranges(&prompt.mask)),
                                err);
    else if (ok)
        fwrite(buffer_text(&prompt.text), 1, prompt.text.size, stdout);
    chat_prompt_free(&prompt);
    json_decref(request);
    return ok;
}

static bool print_source(const chat_template *chat, bool json, error *err) {
    const char *source = chat_template_source(chat, false);
    if (json)
        return console_print_json(json_pack("{ss}", "source", source), err);
    fputs(source, stdout);
    return true;
}

static int run(void *arguments, word_list operands, error *err) {
    const template_arguments *args = arguments;
    const char *operand = operands.items[0];
    opened_template opened = {0};
    bool ok =
        (is_template_file(operand) ? open_file(&opened, operand, err) : open_model(&opened, operand, err)) &&
        (args->source ? print_source(opened.chat, args->json, err) : print_prompt(&opened, args, err));
    chat_template_free(opened.chat);
    arena_free(&opened.mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command template_command = {
    .name = "template",
    .operands = "MODEL|FILE.jinja",
    .summary = "Print the prompt that a chat template makes of a request",
    .example =
        "echo '{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}' | ingot template model.gguf",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const template_arguments){0},
    .size = sizeof(template_arguments),
    .run = run,
};
