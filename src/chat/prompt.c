#include "chat/prompt.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"

typedef struct adapter {
    const chat_format *format;
    bool generic;
    json_t *messages;   /* the result; NULL once memory has run out */
    json_t *call_names; /* by id */
    buffer joined;      /* the last message's content, while others are added to it */
    bool joins_next;    /* the last message is a user's only because it was made one */
} adapter;

static bool has_role(const json_t *message, const char *role) {
    const char *own = json_member_string(message, "role");
    return own && strcmp(own, role) == 0;
}

static void append_content(buffer *text, const json_t *message) {
    const json_t *content = json_member(message, "content");
    if (json_is_string(content))
        buffer_append(text, json_string_value(content), json_string_length(content));
}

static void put_content(json_t **message, buffer *text) {
    json_put(message, "content", text->failed ? NULL : json_text(text->data, text->size));
    buffer_free(text);
}

/* Stores the text that was gathered for the last message. */
static void end_joining(adapter *self) {
    if (!self->joined.size && !self->joined.failed)
        return;
    size_t index = json_array_size(self->messages) - 1;
    json_t *last = json_incref(json_array_get(self->messages, index));
    json_array_remove(self->messages, index);
    put_content(&last, &self->joined);
    self->messages = json_appended(self->messages, last);
}

/* Adds a message, which it takes over. With `join`, it goes into the one before if that has its role. */
static void add(adapter *self, json_t *message, bool join) {
    const json_t *last = json_array_get(self->messages, json_array_size(self->messages) - 1);
    const char *role = json_member_string(message, "role");
    if (!join || !role || !has_role(last, role)) {
        end_joining(self);
        self->messages = json_appended(self->messages, message);
        return;
    }
    if (!self->joined.size)
        append_content(&self->joined, last);
    buffer_puts(&self->joined, "\n\n");
    append_content(&self->joined, message);
    json_decref(message);
}

/* Many templates insist that turns alternate, so this joins the user's messages on both sides. */
static void add_as_user(adapter *self, buffer *text) {
    json_t *message = json_pack("{s:s}", "role", "user");
    put_content(&message, text);
    add(self, message, true);
    self->joins_next = true;
}

/* A late one stays in its place: moving it to the top would change the prompt's start, and miss the cache. */
static void add_system(adapter *self, buffer *text, bool leading) {
    if (!self->format->takes_system || !(leading || self->format->takes_late_system)) {
        add_as_user(self, text);
        return;
    }
    json_t *message = json_pack("{s:s}", "role", "system");
    put_content(&message, text);
    add(self, message, self->generic || !self->format->takes_late_system);
}

static void write_generic_call(buffer *out, const char *name, const char *arguments) {
    const call_syntax *syntax = call_syntaxes;
    buffer_printf(out, "%s%s%s%s%s%s", syntax->open.forms[0], syntax->head.forms[0], name ? name : "",
                  syntax->middle.forms[0], arguments, syntax->tail.forms[0]);
}

static void describe_tools(adapter *self, const json_t *tools) {
    buffer text = {0};
    buffer_puts(&text, "You can call these tools:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_write(&text, json_object_get(json_array_get(tools, i), "function"), 0);
        buffer_putc(&text, '\n');
    }
    buffer_puts(&text, "\nTo call a tool, reply in exactly this form:\n");
    write_generic_call(&text, "tool_name", "{\"parameter\": \"value\"}");
    buffer_puts(&text, "\nThe result comes back in <tool_response>. Use it to answer the user.");
    add_system(self, &text, true);
}

static void shorten_id(const adapter *self, json_t **holder, const char *key) {
    const char *id = json_member_string(*holder, key);
    if (!id || !self->format->calls.short_ids)
        return;
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, mix64(fnv1a(FNV1A_START, id, strlen(id))));
    json_put(holder, key, json_stringn(digits, SHORT_ID_SIZE));
}

static json_t *with_native_calls(adapter *self, json_t *message, const json_t *calls) {
    json_t *adapted = json_array();
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_copy(json_array_get(calls, i));
        const char *id = json_member_string(call, "id");
        if (id)
            json_object_set(self->call_names, id, function_member(call, "name"));
        shorten_id(self, &call, "id");
        adapted = json_appended(adapted, call);
    }
    json_put(&message, "tool_calls", adapted);
    return message;
}

static json_t *with_generic_calls(json_t *message, const json_t *calls) {
    buffer text = {0};
    append_content(&text, message);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        buffer arguments = {0};
        json_write(&arguments, function_member(call, "arguments"), 0);
        buffer_puts(&text, text.size ? "\n" : "");
        write_generic_call(&text, function_name(call), buffer_text(&arguments));
        text.failed |= arguments.failed;
        buffer_free(&arguments);
    }
    json_object_del(message, "tool_calls");
    put_content(&message, &text);
    return message;
}

static void add_result(adapter *self, json_t *original) {
    if (self->generic) {
        buffer text = {0};
        buffer_puts(&text, "<tool_response>\n");
        append_content(&text, original);
        buffer_puts(&text, "\n</tool_response>");
        add_as_user(self, &text);
        return;
    }
    json_t *message = json_copy(original);
    const char *id = json_member_string(message, "tool_call_id");
    json_t *name = id ? json_object_get(self->call_names, id) : NULL;
    if (name)
        json_put(&message, "name", json_incref(name));
    shorten_id(self, &message, "tool_call_id");
    add(self, message, false);
}

static void adapt_message(adapter *self, json_t *original, bool leading) {
    bool joins = self->joins_next && has_role(original, "user");
    const json_t *calls = json_member(original, "tool_calls");
    self->joins_next = false;
    if (has_role(original, "system")) {
        buffer text = {0};
        append_content(&text, original);
        add_system(self, &text, leading);
    } else if (has_role(original, "tool")) {
        add_result(self, original);
    } else if (calls && self->generic) {
        add(self, with_generic_calls(json_copy(original), calls), false);
    } else if (calls) {
        add(self, with_native_calls(self, json_copy(original), calls), false);
    } else {
        add(self, json_copy(original), joins);
    }
}

static json_t *adapt_messages(const chat_format *format, const json_t *messages, const json_t *tools,
                              bool generic) {
    adapter self = {
        .format = format, .generic = generic, .messages = json_array(), .call_names = json_object()};
    size_t at = 0;
    for (; has_role(json_array_get(messages, at), "system"); at++)
        adapt_message(&self, json_array_get(messages, at), true);
    if (generic && tools)
        describe_tools(&self, tools);
    for (; at < json_array_size(messages); at++)
        adapt_message(&self, json_array_get(messages, at), false);
    end_joining(&self);
    json_decref(self.call_names);
    return self.messages;
}

/* Templates have two names for the switch. The request's own variables have the last word. */
static json_t *make_variables(const json_t *given, const char *effort) {
    bool thinks = effort && strcmp(effort, "none") != 0;
    json_t *variables = effort ? json_pack("{s:b, s:b, s:s}", "enable_thinking", thinks, "thinking", thinks,
                                           "reasoning_effort", thinks ? effort : "low")
                               : json_object();
    if (!given || json_object_update(variables, (json_t *)given) == 0)
        return variables;
    json_decref(variables);
    return NULL;
}

static bool render(const chat_format *format, const chat_template *chat, chat_input input,
                   const reply_options *options, bool generic, chat_prompt *out, error *err) {
    json_t *messages = adapt_messages(format, input.messages, options->tools, generic);
    json_t *variables = make_variables(input.variables, options->effort);
    input.messages = messages;
    input.variables = variables;
    input.tools = generic ? NULL : options->tools;
    bool ok = messages && variables ? chat_template_render(chat, &input, out, err) : fail_memory(err);
    json_decref(messages);
    json_decref(variables);
    return ok;
}

/* Whether the template's own text ends the prompt with this, whitespace aside. */
static bool ends_with(const chat_prompt *prompt, const char *ending) {
    size_t end = prompt->text.size, size = strlen(ending);
    while (end && isspace((uint8_t)prompt->text.data[end - 1]))
        end--;
    return end >= size && memcmp(prompt->text.data + end - size, ending, size) == 0 &&
           !prompt->mask.data[end - size];
}

static reply_opening find_opening(const thinking_syntax *syntax, const chat_input *input,
                                  const chat_prompt *prompt) {
    if (!syntax || input->continue_final_message)
        return OPENING_ANSWER;
    if (ends_with(prompt, syntax->open.forms[0]))
        return OPENING_THINKING;
    /* Where every message of a reply ends alike, that ending also precedes the first. */
    bool closed = !phrase_is_set(&syntax->answer) && ends_with(prompt, syntax->close.forms[0]);
    return closed ? OPENING_AFTER_THINKING : OPENING_MAY_THINK;
}

bool reply_render_prompt(const chat_format *format, const chat_template *chat, const chat_input *input,
                         const reply_options *options, chat_prompt *out, reply_setting *setting, error *err) {
    setting->generic_calls = !format->calls.name;
    if (!render(format, chat, *input, options, setting->generic_calls, out, err)) {
        /* Templates trip over schemas and histories that their authors didn't foresee. */
        error again;
        if (setting->generic_calls || !options->tools ||
            !render(format, chat, *input, options, true, out, &again))
            return false;
        log_line(LOG_WARN,
                 "the chat template refused the tools or their calls, so they are in the generic form");
        setting->generic_calls = true;
    }
    setting->opening = find_opening(format->spelled_thinking, input, out);
    return true;
}
