#include "chat/adapter.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "chat/history.h"

#define BLANK " " /* stands for a turn in which nothing was said, since some templates refuse "" */

enum {
    INDEX_DIGITS = 8,
};

typedef struct adapter {
    const chat_format *format;
    const template_traits *traits;
    bool generic;
    const call_syntax *written; /* of the calls that go into a message's text */
    bool describes_tools;       /* in a system message, since the template does not */
    size_t calls;               /* so far */
    adapted_history *out;       /* its arrays become NULL if memory runs out */
    buffer joined;              /* the last message's content, while others are added to it */
    bool joins_next;            /* the last message is a user's only because it was made one */
} adapter;

static json_t *last_message(const adapter *self) {
    return json_array_get(self->out->messages, json_array_size(self->out->messages) - 1);
}

/* Stores the text that was gathered for the last message. */
static void end_joining(adapter *self) {
    if (!self->joined.size && !self->joined.failed)
        return;
    json_t *last = json_incref(last_message(self));
    json_array_remove(self->out->messages, json_array_size(self->out->messages) - 1);
    message_put_text(&last, "content", &self->joined);
    self->out->messages = json_appended(self->out->messages, last);
}

/* This and the other functions that add a message take it over. */
static void add(adapter *self, json_t *message) {
    end_joining(self);
    const json_t *content = json_member(message, "content");
    if (self->traits->no_empty_message && content && !json_string_length(content) &&
        !json_member(message, "tool_calls") && !message_has_role(message, "tool"))
        json_put(&message, "content", json_string(BLANK));
    if (self->traits->needs_reasoning)
        message_ensure_reasoning(&message);
    self->out->messages = json_appended(self->out->messages, message);
    self->joins_next = false;
}

static void join_to_last(adapter *self, json_t *message) {
    if (!self->joined.size)
        message_append_text(&self->joined, last_message(self), "content", "");
    message_append_text(&self->joined, message, "content", "\n\n");
    self->joined.failed |= !message;
    json_decref(message);
}

static json_t *plain_message(const char *role, const char *content) {
    return json_pack("{s:s, s:s}", "role", role, "content", content);
}

static json_t *message_from(const char *role, buffer *text) {
    json_t *message = json_pack("{s:s}", "role", role);
    message_put_text(&message, "content", text);
    return message;
}

/* A `note` is system text or a result that has to go as a user's message. It joins those on both sides. */
static void add_user(adapter *self, json_t *message, bool note) {
    const json_t *last = last_message(self);
    bool after_result = self->traits->no_user_after_result && message_has_role(last, "tool");
    bool joins = note || self->joins_next || self->traits->no_repeated_user;
    if (after_result && !note)
        add(self, plain_message("assistant", BLANK));
    if (after_result ? note : joins && message_has_role(last, "user"))
        join_to_last(self, message);
    else
        add(self, message);
    self->joins_next = note;
}

/* A late one stays in its place: moving it to the top would change the prompt's start, and miss the cache. */
static void add_system(adapter *self, json_t *message, bool leading) {
    const template_traits *traits = self->traits;
    if (traits->no_system || (!leading && traits->no_late_system)) {
        json_put(&message, "role", json_string("user"));
        add_user(self, message, true);
    } else if (message_has_role(last_message(self), "system") &&
               (self->generic || self->describes_tools || traits->no_late_system)) {
        join_to_last(self, message);
    } else {
        add(self, message);
    }
}

static void write_phrase(buffer *out, const phrase *words) {
    buffer_puts(out, phrase_is_set(words) ? words->forms[0] : "");
}

/* One call of a list, in a syntax whose arguments are JSON. */
static void write_call(buffer *out, const call_syntax *syntax, const char *name, const char *arguments,
                       size_t index, size_t count) {
    write_phrase(out, index ? &syntax->between : &syntax->open);
    write_phrase(out, &syntax->head);
    buffer_puts(out, name);
    write_phrase(out, &syntax->middle);
    buffer_puts(out, arguments);
    write_phrase(out, &syntax->tail);
    if (index + 1 == count)
        write_phrase(out, &syntax->close);
}

static void describe_tools(adapter *self, const json_t *tools) {
    buffer text = {0};
    buffer_puts(&text, "You can call these tools:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_write(&text, json_object_get(json_array_get(tools, i), "function"), 0);
        buffer_putc(&text, '\n');
    }
    buffer_puts(&text, "\nTo call a tool, reply in exactly this form:\n");
    write_call(&text, self->written, "tool_name", "{\"parameter\": \"value\"}", 0, 1);
    if (self->generic)
        buffer_puts(&text, "\nThe result comes back in <tool_response>. Use it to answer the user.");
    add_system(self, message_from("system", &text), true);
}

static void add_written_result(adapter *self, const json_t *holder, const char *key) {
    buffer text = {0};
    if (self->written->in_messages) {
        message_append_text(&text, holder, key, "");
        add(self, message_from("tool", &text));
        return;
    }
    buffer_puts(&text, "<tool_response>\n");
    message_append_text(&text, holder, key, "");
    buffer_puts(&text, "\n</tool_response>");
    add_user(self, message_from("user", &text), true);
}

static void add_written_calls(adapter *self, json_t *message, const json_t *calls) {
    buffer text = {0};
    message_append_text(&text, message, "content", "");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        buffer arguments = {0};
        json_write(&arguments, function_member(call, "arguments"), 0);
        buffer_puts(&text, text.size && !i && !self->written->in_messages ? "\n" : "");
        write_call(&text, self->written, function_name(call), buffer_text(&arguments), i,
                   json_array_size(calls));
        text.failed |= arguments.failed;
        buffer_free(&arguments);
    }
    json_object_del(message, "tool_calls");
    message_put_text(&message, "content", &text);
    add(self, message);
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (json_member(json_array_get(calls, i), "result"))
            add_written_result(self, json_array_get(calls, i), "result");
}

/* Gemma 4 finds a result's tool by the id, so a call that has none, or shares one, gets a new one. */
static json_t *fitting_id(adapter *self, const json_t *call, json_t *taken) {
    if (self->format->calls.named_ids)
        return json_sprintf(NAMED_ID, function_name(call), self->calls++);
    const char *id = json_member_string(call, "id");
    bool unique = id && !json_object_get(taken, id);
    size_t place = json_array_size(self->out->messages) << 16 | json_object_size(taken);
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64,
             mix64(unique ? fnv1a(FNV1A_START, id, strlen(id)) : place));
    json_t *fitting =
        unique && !self->format->calls.short_ids ? json_string(id) : json_stringn(digits, SHORT_ID_SIZE);
    json_object_set_new(taken, unique ? id : digits, json_true());
    return fitting;
}

/* Adds the message with the calls from `first` to `end`, and then their results. `mark` goes before the first
 * one's name. */
static void add_calls(adapter *self, json_t *message, const json_t *calls, size_t first, size_t end,
                      const char *mark) {
    json_t *listed = json_array(), *taken = json_object();
    for (size_t i = first; i < end; i++) {
        const json_t *call = json_array_get(calls, i);
        listed = json_appended(listed, json_pack("{s:o, s:s, s:{s:s+, s:O}}", "id",
                                                 fitting_id(self, call, taken), "type", "function",
                                                 "function", "name", i ? "" : mark, function_name(call),
                                                 "arguments", function_member(call, "arguments")));
    }
    json_put(&message, "tool_calls", json_incref(listed));
    traits_fit_calls(self->traits, &message);
    add(self, message);
    for (size_t i = first; i < end; i++) {
        const json_t *call = json_array_get(calls, i);
        if (json_member(call, "result"))
            add(self,
                json_pack("{s:s, s:O, s:O, s:s}", "role", "tool", "content", json_member(call, "result"),
                          "tool_call_id", json_member(json_array_get(listed, i - first), "id"), "name",
                          function_name(call)));
    }
    json_decref(listed);
    json_decref(taken);
}

/* Moves the text that comes before a message's calls, if the template can't take it there. */
static void move_preamble(adapter *self, json_t **message, char *mark, size_t mark_size) {
    const template_traits *traits = self->traits;
    json_t *text = json_member(*message, "content");
    if (!json_string_length(text))
        return;
    if (traits->no_text_with_calls_and_reasoning && json_member(*message, "reasoning_content")) {
        buffer both = {0};
        message_append_text(&both, *message, "reasoning_content", "");
        message_append_text(&both, *message, "content", "\n\n");
        message_put_text(message, "reasoning_content", &both);
    } else if (!traits->no_text_with_calls) {
        return;
    } else if (self->format->calls.starts_answer || !traits->call_lead[0]) {
        add(self, json_pack("{s:s, s:O}", "role", "assistant", "content", text));
    } else {
        snprintf(mark, mark_size, "%s%0*x", self->out->mark, INDEX_DIGITS,
                 (unsigned)json_array_size(self->out->preambles));
        self->out->preambles = json_appended(self->out->preambles, json_incref(text));
    }
    json_put(message, "content", json_string(""));
}

static void add_native_calls(adapter *self, json_t *message, const json_t *calls) {
    char mark[sizeof self->out->mark + INDEX_DIGITS] = "";
    move_preamble(self, &message, mark, sizeof mark);
    size_t count = json_array_size(calls), step = self->traits->no_parallel_calls ? 1 : count;
    for (size_t i = 0; i < count; i += step)
        add_calls(self, i ? plain_message("assistant", "") : message, calls, i, i + step, mark);
}

static void adapt_message(adapter *self, json_t *original) {
    const json_t *calls = json_member(original, "tool_calls");
    bool as_text = self->generic || self->traits->no_calls || self->written->in_messages;
    if (message_has_role(original, "system"))
        add_system(self, json_copy(original), false);
    else if (message_has_role(original, "user"))
        add_user(self, json_copy(original), false);
    else if (message_has_role(original, "tool") && as_text)
        add_written_result(self, original, "content");
    else if (calls)
        (as_text ? add_written_calls : add_native_calls)(self, json_copy(original), calls);
    else
        add(self, json_copy(original));
}

/* Whether the template needs a user's message before those from `at` on. */
static bool lacks_user(const adapter *self, const json_t *history, size_t at) {
    if (!json_array_size(history) || message_has_role(last_message(self), "user"))
        return false;
    if (self->traits->no_assistant_first && message_has_role(json_array_get(history, at), "assistant"))
        return true;
    while (at < json_array_size(history) && !message_has_role(json_array_get(history, at), "user"))
        at++;
    return at == json_array_size(history) && self->traits->no_system_alone && !self->traits->no_system;
}

bool adapt_history(adapted_history *out, const chat_format *format, const json_t *history,
                   const json_t *tools, bool generic) {
    adapter self = {
        .format = format, .traits = &format->traits[tools && !generic], .generic = generic, .out = out};
    *out = (adapted_history){json_array(), json_array(), .call_lead = self.traits->call_lead};
    snprintf(out->mark, sizeof out->mark, "%016" PRIx64, system_random());
    /* An agent's system text varies between conversations and its tools don't, so the tools come first. */
    self.written = !generic && format->calls.in_messages ? format->spelled_calls : call_syntaxes;
    self.describes_tools = tools && (generic || !format->lists_tools);
    if (self.describes_tools)
        describe_tools(&self, tools);
    size_t at = 0;
    for (; message_has_role(json_array_get(history, at), "system"); at++)
        add_system(&self, json_copy(json_array_get(history, at)), true);
    if (lacks_user(&self, history, at))
        add(&self, plain_message("user", BLANK));
    for (; at < json_array_size(history); at++)
        adapt_message(&self, json_array_get(history, at));
    end_joining(&self);
    return out->messages && out->preambles;
}

static void copy_range(chat_prompt *to, const chat_prompt *from, size_t start, size_t end) {
    buffer_append(&to->text, from->text.data + start, end - start);
    buffer_append(&to->mask, from->mask.data + start, end - start);
}

bool adapted_history_place_preambles(const adapted_history *self, chat_prompt *prompt) {
    if (!json_array_size(self->preambles) || !prompt->text.size)
        return true;
    chat_prompt placed = {0};
    const char *text = prompt->text.data;
    size_t at = 0, size = prompt->text.size, mark_size = strlen(self->mark), lead = strlen(self->call_lead);
    for (const char *mark; (mark = memmem(text + at, size - at, self->mark, mark_size));) {
        size_t found = (size_t)(mark - text);
        char index[INDEX_DIGITS + 1];
        snprintf(index, sizeof index, "%.*s", INDEX_DIGITS, mark + mark_size);
        /* The name may be printed again with the result, and has no lead there. */
        if (found - at >= lead && memcmp(mark - lead, self->call_lead, lead) == 0) {
            const json_t *preamble = json_array_get(self->preambles, strtoul(index, NULL, 16));
            size_t length = json_string_length(preamble);
            copy_range(&placed, prompt, at, found - lead);
            buffer_append(&placed.text, json_string_value(preamble), length);
            for (size_t i = 0; i < length; i++)
                buffer_putc(&placed.mask, 1);
            at = found - lead;
        }
        copy_range(&placed, prompt, at, found);
        at = found + mark_size + strlen(index);
    }
    copy_range(&placed, prompt, at, size);
    chat_prompt_free(prompt);
    *prompt = placed;
    return !placed.text.failed && !placed.mask.failed;
}

void adapted_history_free(adapted_history *self) {
    json_decref(self->messages);
    json_decref(self->preambles);
}
