#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "cli/console.h"
#include "cli/line_input.h"
#include "cli/printer.h"
#include "cli/reply_flags.h"
#include "cli/sampling_flags.h"
#include "cli/session_options.h"
#include "convert/resolve.h"

#define IMAGE_COMMAND "/image "

enum {
    PROMPT_FILE_LIMIT = 256 << 20, /* for a prompt and for an image */
};

typedef struct run_arguments {
    const char *prompt, *file, *system, *quant;
    bool raw, ignore_eos;
    request_defaults sampling;
    word_list stops, images;
    reply_flags reply;
    session_options session;
} run_arguments;

typedef struct conversation {
    const run_arguments *args;
    session *run;
    json_t *messages; /* NULL if each prompt is continued as it is */
    reply_config config;
    image_inputs images;
    buffer marks; /* of the images that go with the next turn */
} conversation;

/* `text` is the prompt, unless there is a conversation. */
static bool submit(conversation *chat, const buffer *text, submission *work, error *err) {
    const run_arguments *args = chat->args;
    session_request request = session_request_defaults(chat->run);
    request.chat.messages = chat->messages;
    request.chat.variables = chat->config.variables;
    request.text = (meta_string){buffer_text(text), text->size};
    request.images = &chat->images;
    request.wanted = chat->config.options;
    request_defaults_apply(&args->sampling, &request.settings);
    request.settings.ignore_eos = args->ignore_eos;
    meta_string stops[REQUEST_MAX_STOPS];
    session_request_set_stops(&request, stops, args->stops.items, args->stops.count);
    return session_submit(chat->run, &request, work, err);
}

/* Prints a reply as it comes, until it ends or Ctrl-C is pressed. */
static bool stream_reply(const conversation *chat, submission *work, error *err) {
    printer out = {0};
    if (!session_read_all(work, printer_take, &out, err)) {
        printer_end_line(&out, NULL);
        return false;
    }
    const session_reply *reply = &work->replies.items[0];
    int context = session_context(chat->run);
    if (reply->finish == FINISH_LENGTH && reply->counts.prompt + reply->counts.generated == context)
        log_line(LOG_WARN, "the reply was cut off: the context of %d tokens is full", context);
    else if (reply->finish == FINISH_LENGTH && chat->config.options.answer.kind != CONSTRAINT_NONE)
        log_line(LOG_WARN, "the reply was cut off before it was complete; raise -n");
    if (reply->first_seconds > 0)
        printer_log_speed(reply);
    return true;
}

static bool attach_image(conversation *chat, const char *path, error *err) {
    if (!chat->run->vision_encoder || !chat->messages)
        return fail_as(err, ERROR_USAGE, "%s: %s", path,
                       chat->run->vision_encoder ? "an image needs the chat template"
                                                 : chat->run->no_images.message);
    buffer file = {0};
    bool ok = file_read(&file, path, PROMPT_FILE_LIMIT, err) &&
              (image_inputs_add(&chat->images, chat->run->vision_encoder, file.data, file.size, &chat->marks,
                                err) ||
               fail_in(err, "%s", file_label(path)));
    buffer_free(&file);
    return ok;
}

/* No shell reads this path, and a terminal puts quotes and a space around a file that is dropped on it. */
static bool attach_typed_image(conversation *chat, const char *typed, error *err) {
    typed += strspn(typed, " ");
    size_t size = strlen(typed);
    while (size && typed[size - 1] == ' ')
        size--;
    bool quoted = size > 1 && (*typed == '\'' || *typed == '"') && typed[size - 1] == *typed;
    const char *home = strncmp(typed, "~/", 2) == 0 ? getenv("HOME") : NULL;
    size_t skipped = quoted || home;
    buffer path = {0};
    buffer_puts(&path, home ? home : "");
    buffer_append(&path, typed + skipped, size - skipped - quoted);
    bool ok = buffer_ok(&path, err) && attach_image(chat, path.data, err);
    buffer_free(&path);
    return ok;
}

static bool add_turn(conversation *chat, const buffer *text, error *err) {
    buffer content = {0};
    buffer_puts(&content, buffer_text(&chat->marks));
    buffer_append(&content, buffer_text(text), text->size);
    buffer_truncate(&chat->marks, 0);
    bool ok = buffer_ok(&content, err) &&
              session_add_message(chat->messages, "user", buffer_text(&content), content.size, err);
    buffer_free(&content);
    return ok;
}

static bool remember_reply(json_t *messages, const reply_parser *parser, error *err) {
    json_t *message = json_pack("{s:s, s:s}", "role", "assistant", "content", "");
    for (size_t i = 0; i < parser->parts.count; i++) {
        const reply_part *part = &parser->parts.items[i];
        json_put(&message, part->kind == PART_TEXT ? "content" : "reasoning_content",
                 reply_parser_joined(parser, part->kind));
    }
    return json_array_append_new(messages, message) == 0 || fail_memory(err);
}

static void forget_after(json_t *messages, size_t count) {
    while (json_array_size(messages) > count)
        json_array_remove(messages, count);
}

/* A turn that fails, or that is stopped before any reply, leaves the conversation as it was. */
static bool answer(conversation *chat, const buffer *text, error *err) {
    size_t earlier = json_array_size(chat->messages);
    submission work = {0};
    bool ok = (!chat->messages || add_turn(chat, text, err)) && submit(chat, text, &work, err) &&
              stream_reply(chat, &work, err);
    const reply_parser *parsed = ok ? &work.replies.items[0].parser : NULL;
    if (ok && chat->messages)
        ok = remember_reply(chat->messages, parsed, err);
    if (!ok || (report_cancelled() && !parsed->parts.count))
        forget_after(chat->messages, earlier);
    submission_free(&work);
    return ok;
}

/* At a terminal, a turn that is refused doesn't end the chat. */
static bool take_turn(conversation *chat, const buffer *turn, bool interactive, error *err) {
    if (strcmp(buffer_text(turn), "/clear") == 0) {
        forget_after(chat->messages, chat->args->system ? 1 : 0);
        image_inputs_truncate(&chat->images, 0);
        buffer_truncate(&chat->marks, 0);
        return true;
    }
    if (strncmp(buffer_text(turn), IMAGE_COMMAND, strlen(IMAGE_COMMAND)) == 0 && chat->run->vision_encoder) {
        if (attach_typed_image(chat, buffer_text(turn) + strlen(IMAGE_COMMAND), err))
            return true;
        if (interactive)
            log_line(LOG_NOTE, "%s", err->message);
        return interactive;
    }
    if (strspn(buffer_text(turn), " \t\n") == turn->size || answer(chat, turn, err))
        return true;
    if (!interactive || err->kind != ERROR_USAGE)
        return false;
    log_line(LOG_NOTE, "%s, or start again with /clear", err->message);
    return true;
}

static bool converse(conversation *chat, error *err) {
    line_input *input = line_input_open(err);
    if (!input)
        return false;
    bool interactive = line_input_is_terminal(input), ok = true;
    if (interactive) {
        signal(SIGTERM, SIG_DFL); /* the chat goes on after Ctrl-C, but not after SIGTERM */
        log_line(LOG_NOTE, "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.");
        if (chat->run->vision_encoder)
            log_line(LOG_NOTE, IMAGE_COMMAND "FILE adds a picture to your next message.");
    }
    buffer turn = {0};
    while (ok && !report_cancelled()) {
        line_result got = line_input_read(input, &turn, err);
        if (got == LINE_END || (got == LINE_READ && strcmp(buffer_text(&turn), "/exit") == 0))
            break;
        ok = got == LINE_READ ? take_turn(chat, &turn, interactive, err) : got != LINE_FAILED;
        if (interactive)
            report_cancel(false);
    }
    buffer_free(&turn);
    line_input_close(input);
    return ok;
}

static bool start_conversation(conversation *chat, const char *name, error *err) {
    const run_arguments *args = chat->args;
    session_options options = args->session;
    char *path = resolve_model(name, args->quant, options.backend.threads, err);
    chat->run = path && session_options_resolve(&options, err) ? session_open(path, &options, err) : NULL;
    free(path);
    if (!chat->run || args->raw)
        return chat->run != NULL;
    if (!chat->run->chat) {
        if (args->system)
            return fail_as(err, ERROR_USAGE, "--system: %s", chat->run->no_chat.message);
        log_line(LOG_NOTE, "without a chat template, the model continues the text as it is");
        return true;
    }
    chat->messages = json_array();
    if (!chat->messages)
        return fail_memory(err);
    return !args->system ||
           session_add_message(chat->messages, "system", args->system, strlen(args->system), err);
}

/* Before the model is loaded, which can take long. */
static bool read_prompt(const run_arguments *args, buffer *prompt, error *err) {
    if (args->prompt && args->file)
        return fail_as(err, ERROR_USAGE, "give the prompt with -p or with -f, not both");
    if (args->raw && args->system)
        return fail_as(err, ERROR_USAGE, "--system needs the chat template, so it can't go with --raw");
    if (args->raw && args->images.count)
        return fail_as(err, ERROR_USAGE, "--image needs the chat template, so it can't go with --raw");
    for (size_t i = 0; i < args->images.count; i++)
        if (strcmp(args->images.items[i], "-") != 0 && !file_exists(args->images.items[i]))
            return fail_errno(err, "%s: cannot open", args->images.items[i]);
    buffer_puts(prompt, args->prompt ? args->prompt : "");
    if (args->file && !file_read_text(prompt, args->file, PROMPT_FILE_LIMIT, err))
        return false;
    /* A file's last newline is the editor's, and llama.cpp drops it too. */
    if (args->file && prompt->size && prompt->data[prompt->size - 1] == '\n')
        buffer_truncate(prompt, prompt->size - 1);
    return buffer_ok(prompt, err);
}

static int run_model(void *arguments, word_list operands, error *err) {
    const run_arguments *args = arguments;
    conversation chat = {.args = args};
    buffer prompt = {0};
    bool ok = read_prompt(args, &prompt, err) && reply_flags_read(&args->reply, &chat.config, err);
    console_catch_interrupts();
    ok = ok && start_conversation(&chat, operands.items[0], err);
    for (size_t i = 0; ok && i < args->images.count; i++)
        ok = attach_image(&chat, args->images.items[i], err);
    ok = ok && (args->prompt || args->file ? answer(&chat, &prompt, err) : converse(&chat, err)) &&
         report_continue(err);
    json_decref(chat.messages);
    image_inputs_free(&chat.images);
    buffer_free(&chat.marks);
    session_close(chat.run);
    reply_config_free(&chat.config);
    buffer_free(&prompt);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

#define FIELD(name) .offset = offsetof(run_arguments, name)

static const option options[] = {
    {"-p --prompt", "TEXT", "answer this and leave", OPTION_TEXT, FIELD(prompt)},
    {"-f --file", "FILE", "the same, with the prompt from a file; - is standard input", OPTION_TEXT,
     FIELD(file)},
    {"--image", "FILE", "a PNG or JPEG that goes before the first prompt; may be repeated", OPTION_LIST,
     FIELD(images)},
    {"--system -sys --system-prompt", "TEXT", "a system message", OPTION_TEXT, FIELD(system)},
    {"--raw -no-cnv --no-conversation", NULL, "continue the text as it is, without the chat template",
     OPTION_FLAG, FIELD(raw)},
    {"--stop -r --reverse-prompt", "TEXT", "end a reply before this text; may be repeated", OPTION_LIST,
     FIELD(stops)},
    {"--ignore-eos", NULL, "go on after the model's end token", OPTION_FLAG, FIELD(ignore_eos)},
    {.kind = OPTION_GROUP, FIELD(sampling), .group = sampling_flag_group},
    {.kind = OPTION_GROUP, FIELD(reply), .group = reply_flag_group},
    {"-q --quant", "TYPE", "convert the model to this type, unless it has it", OPTION_TEXT, FIELD(quant)},
    {.kind = OPTION_GROUP, FIELD(session), .group = session_option_group},
    {0},
};

static const run_arguments defaults = {.sampling = REQUEST_DEFAULTS_UNSET, .reply.thinking_budget = -1};

const command run_command = {
    .name = "run",
    .operands = "MODEL",
    .summary = "Answer a prompt, or chat in the terminal.\n"
               "Without -p or -f, each line of standard input is a turn; end a line with \\ to continue it.",
    .example = "ingot run HuggingFaceTB/SmolLM2-135M-Instruct -p \"Why is the sky blue?\"",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &defaults,
    .size = sizeof defaults,
    .run = run_model,
};
