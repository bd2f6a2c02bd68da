#include "chat/chat_template.h"

#include <stdlib.h>

#include "chat/template_input.h"
#include "jinja/str.h"

typedef struct compiled {
    const char *source, *name; /* NULL if the model has no such template */
    const node *statements;
    bool needs_parts; /* it loses a message's text unless that is a list of parts, as SmolVLM's does */
} compiled;

struct chat_template {
    arena mem;
    compiled plain, tool_use;
    template_tokens tokens;
};

static bool shows_text(const compiled *chosen, bool as_parts);

static bool compile(compiled *out, meta_string source, const char *name, arena *mem, error *err) {
    if (source.size > CHAT_TEMPLATE_SIZE_LIMIT)
        return fail(err, "%s: %zu bytes is more than a template may have (%d)", name, source.size,
                    CHAT_TEMPLATE_SIZE_LIMIT);
    out->source = arena_copy(mem, source.data, source.size);
    out->name = arena_printf(mem, "%s", name);
    if (!out->source || !out->name)
        return fail_memory(err);
    error cause;
    if (!jinja_parse(&out->statements, out->source, source.size, mem, &cause))
        return fail_as(err, cause.kind == ERROR_MEMORY ? ERROR_MEMORY : ERROR_FAILED, "%s: %s", name,
                       cause.message);
    out->needs_parts = strstr(out->source, "content") && !shows_text(out, false) && shows_text(out, true);
    return true;
}

/* `tool_use` may be NULL. */
static chat_template *create(meta_string plain, const char *name, const meta_string *tool_use, error *err) {
    chat_template *chat = calloc(1, sizeof *chat);
    if (!chat) {
        (void)fail_memory(err);
        return NULL;
    }
    if (compile(&chat->plain, plain, name, &chat->mem, err) &&
        (!tool_use || compile(&chat->tool_use, *tool_use, "chat template for tool use", &chat->mem, err)))
        return chat;
    chat_template_free(chat);
    return NULL;
}

chat_template *chat_template_compile(const char *source, size_t size, const char *name, error *err) {
    return create((meta_string){source, size}, name, NULL, err);
}

static const meta_string *find_source(const metadata *meta, const char *key) {
    return meta_get_string(meta, key) ? meta_find(meta, key)->values : NULL;
}

bool chat_template_use_tokens(chat_template *chat, const metadata *meta, error *err) {
    return template_tokens_read(&chat->tokens, meta, &chat->mem, err);
}

chat_template *chat_template_load(const metadata *meta, error *err) {
    const meta_string *plain = find_source(meta, CHAT_TEMPLATE_KEY);
    const meta_string *tool_use = find_source(meta, CHAT_TEMPLATE_KEY ".tool_use");
    if (plain || tool_use) {
        chat_template *chat =
            create(plain ? *plain : *tool_use, "chat template", plain ? tool_use : NULL, err);
        if (chat && chat_template_use_tokens(chat, meta, err))
            return chat;
        chat_template_free(chat);
        return NULL;
    }
    error_set(err, ERROR_NOT_FOUND,
              "the model has no chat template; use a chat or instruct model, or a raw prompt");
    return NULL;
}

void chat_template_free(chat_template *chat) {
    if (chat)
        arena_free(&chat->mem);
    free(chat);
}

static const compiled *choose(const chat_template *chat, bool with_tools) {
    return with_tools && chat->tool_use.source ? &chat->tool_use : &chat->plain;
}

const char *chat_template_source(const chat_template *chat, bool with_tools) {
    return choose(chat, with_tools)->source;
}

static bool render(interpreter *interp, const node *statements, const chat_input *input,
                   const template_tokens *tokens, bool as_parts, chat_prompt *out) {
    if (setjmp(interp->escape))
        return false;
    value prompt = conversation_render(interp, statements, input, tokens, as_parts);
    buffer_append(&out->text, prompt.text, prompt.count);
    char *mask = buffer_extend(&out->mask, prompt.count);
    for (size_t i = 0; mask && i < prompt.count; i++)
        mask[i] = str_is_masked(prompt, i);
    return buffer_ok(&out->text, interp->err) && buffer_ok(&out->mask, interp->err);
}

static bool shows_text(const compiled *chosen, bool as_parts) {
    json_t *messages = json_pack("[{s:s, s:s}]", "role", "user", "content", "QUESTION");
    chat_input input = {.messages = messages, .bos_token = "", .eos_token = ""};
    error ignored;
    interpreter interp = {.err = &ignored, .step_limit = TEMPLATE_STEP_LIMIT};
    chat_prompt prompt = {0};
    bool shown = render(&interp, chosen->statements, &input, &(template_tokens){0}, as_parts, &prompt) &&
                 strstr(buffer_text(&prompt.text), "QUESTION");
    interpreter_free(&interp);
    chat_prompt_free(&prompt);
    json_decref(messages);
    return shown;
}

bool chat_template_render(const chat_template *chat, const chat_input *input, chat_prompt *out, error *err) {
    const compiled *chosen = choose(chat, json_is_array(input->tools));
    interpreter interp = {.err = err, .step_limit = TEMPLATE_STEP_LIMIT};
    chat_prompt_free(out);
    bool ok = render(&interp, chosen->statements, input, &chat->tokens, chosen->needs_parts, out);
    interpreter_free(&interp);
    return ok || fail_in(err, "%s", chosen->name);
}

void chat_prompt_free(chat_prompt *prompt) {
    buffer_free(&prompt->text);
    buffer_free(&prompt->mask);
}
