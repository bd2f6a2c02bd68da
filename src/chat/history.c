#include "chat/history.h"

#include <string.h>

#include "chat/options.h"

#define NO_RESULT "[This call has no result.]"

typedef struct normaliser {
    json_t *messages;      /* the result; NULL once memory has run out */
    json_t *calls;         /* by id: the latest call that had it */
    json_t *waiting;       /* by id: the calls that a result may still answer, the first of them last */
    const json_t *latest;  /* the calls of the last assistant message */
    size_t first_unpaired; /* among `latest`, for results without an id */
    bool failed;
} normaliser;

bool message_has_role(const json_t *message, const char *role) {
    const char *own = json_member_string(message, "role");
    return own && strcmp(own, role) == 0;
}

static void append_string(buffer *out, const json_t *string, const char *separator) {
    if (!json_string_length(string))
        return;
    buffer_puts(out, out->size ? separator : "");
    buffer_append(out, json_string_value(string), json_string_length(string));
}

void message_append_text(buffer *out, const json_t *message, const char *key, const char *separator) {
    const json_t *text = json_member(message, key);
    append_string(out, text, separator);
    for (size_t i = 0; i < json_array_size(text); i++)
        append_string(out, json_member(json_array_get(text, i), "text"), i ? "\n" : separator);
}

void message_put_text(json_t **message, const char *key, buffer *text) {
    json_put(message, key, text->failed ? NULL : json_text(text->data, text->size));
    buffer_free(text);
}

void message_ensure_reasoning(json_t **message) {
    if (message_has_role(*message, "assistant") && !json_member(*message, "reasoning_content") &&
        !json_member(*message, "reasoning") && !json_member(*message, "thinking"))
        json_put(message, "reasoning_content", json_string(""));
}

/* A call that was cut off comes back with every later request, so bad JSON is kept rather than refused. */
static json_t *as_object(json_t *arguments) {
    if (json_is_object(arguments))
        return json_incref(arguments);
    if (!arguments || (json_is_string(arguments) && !json_string_length(arguments)))
        return json_object();
    error ignored;
    json_t *parsed =
        json_parse(json_string_value(arguments), json_string_length(arguments), "arguments", &ignored);
    if (json_is_object(parsed))
        return parsed;
    json_decref(parsed);
    return json_pack("{s:O}", "invalid_json", arguments);
}

static json_t *copy_call(const json_t *call) {
    const char *name = function_name(call);
    return json_pack("{s:s*, s:s, s:{s:s, s:o}}", "id", json_member_string(call, "id"), "type", "function",
                     "function", "name", name ? name : "", "arguments",
                     as_object(function_member(call, "arguments")));
}

/* Some clients use the same ids in every turn, or one id for all calls: the latest turn has the first claim
 * on an id, and within a turn the calls are answered in order. */
static void await_results(normaliser *self, const json_t *calls) {
    json_t *by_id = json_object();
    for (size_t i = json_array_size(calls); i-- > 0;) {
        json_t *call = json_array_get(calls, i);
        const char *id = json_member_string(call, "id");
        if (!id)
            continue;
        if (!json_object_get(by_id, id))
            json_put(&by_id, id, json_array());
        self->failed |= json_array_append(json_object_get(by_id, id), call) != 0;
        json_put(&self->calls, id, json_incref(call));
    }
    self->failed |= json_object_update_new(self->waiting, by_id) != 0;
}

/* Joins the assistant messages from `at` on, and returns the index after them. */
static size_t add_assistant(normaliser *self, const json_t *messages, size_t at) {
    json_t *joined = json_copy(json_array_get(messages, at)), *calls = json_array();
    buffer text = {0}, reasoning = {0};
    for (const json_t *next; message_has_role(next = json_array_get(messages, at), "assistant"); at++) {
        message_append_text(&text, next, "content", "\n\n");
        message_append_text(&reasoning, next, "reasoning_content", "\n\n");
        const json_t *own = json_member(next, "tool_calls");
        for (size_t i = 0; i < json_array_size(own); i++)
            calls = json_appended(calls, copy_call(json_array_get(own, i)));
    }
    message_put_text(&joined, "content", &text);
    if (reasoning.size || reasoning.failed)
        message_put_text(&joined, "reasoning_content", &reasoning);
    json_object_del(joined, "tool_calls");
    if (json_array_size(calls) || !calls) {
        await_results(self, calls);
        json_put(&joined, "tool_calls", json_incref(calls));
    } else {
        /* The model has answered without those results, so it must not seem to have had them. */
        json_object_clear(self->waiting);
    }
    json_decref(calls);
    self->messages = json_appended(self->messages, joined);
    self->latest = self->messages ? json_member(joined, "tool_calls") : NULL;
    self->first_unpaired = 0;
    return at;
}

static json_t *take_waiting_call(normaliser *self, const char *id) {
    json_t *call = NULL, *queue = id ? json_object_get(self->waiting, id) : NULL;
    while (!id && (call = json_array_get(self->latest, self->first_unpaired)) && json_member(call, "result"))
        self->first_unpaired++;
    for (size_t left = json_array_size(queue); left-- > 0 && !call; json_array_remove(queue, left))
        if (!json_member(json_array_get(queue, left), "result"))
            call = json_array_get(queue, left);
    return call;
}

static void add_result(normaliser *self, const json_t *result) {
    const char *id = json_member_string(result, "tool_call_id");
    json_t *call = take_waiting_call(self, id);
    const json_t *earlier = id ? json_object_get(self->calls, id) : NULL;
    buffer text = {0};
    if (!call && earlier)
        buffer_printf(&text, "[A later result of the call of %.128s with the id %.128s:]\n",
                      function_name(earlier), id);
    else if (!call && id)
        buffer_puts(&text, "[The result of a call that is not in this conversation:]\n");
    if (json_is_true(json_member(result, "is_error")))
        buffer_puts(&text, "Error: ");
    message_append_text(&text, result, "content", "");
    if (call) {
        self->failed |=
            text.failed || json_object_set_new(call, "result", json_text(text.data, text.size)) != 0;
        buffer_free(&text);
        return;
    }
    json_t *message = id ? json_pack("{s:s}", "role", "user") : json_copy((json_t *)result);
    message_put_text(&message, "content", &text);
    self->messages = json_appended(self->messages, message);
}

static void add_other(normaliser *self, json_t *original) {
    json_t *message = json_copy(original);
    json_object_del(message, "tool_calls");
    if (message_has_role(message, "developer"))
        json_put(&message, "role", json_string("system"));
    if (json_is_object(message) && !json_is_string(json_member(message, "content"))) {
        buffer text = {0};
        message_append_text(&text, message, "content", "");
        message_put_text(&message, "content", &text);
    }
    self->messages = json_appended(self->messages, message);
}

/* Most templates pair results with calls by position, so a gap would give one call the result of the next. */
static void fill_gaps(normaliser *self, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const json_t *calls = json_member(json_array_get(self->messages, i), "tool_calls");
        for (size_t k = 0; k < json_array_size(calls); k++)
            if (!json_member(json_array_get(calls, k), "result"))
                self->failed |=
                    json_object_set_new(json_array_get(calls, k), "result", json_string(NO_RESULT)) != 0;
    }
}

json_t *history_normalise(const json_t *messages, bool awaiting_reply) {
    normaliser self = {.messages = json_array(), .calls = json_object(), .waiting = json_object()};
    size_t count = json_array_size(messages);
    for (size_t at = 0; at < count && self.messages;) {
        json_t *message = json_array_get(messages, at);
        if (message_has_role(message, "assistant")) {
            at = add_assistant(&self, messages, at);
            continue;
        }
        if (message_has_role(message, "tool"))
            add_result(&self, message);
        else
            add_other(&self, message);
        at++;
    }
    bool ends_open = !awaiting_reply && message_has_role(json_array_get(messages, count - 1), "assistant");
    if (self.messages)
        fill_gaps(&self, json_array_size(self.messages) - ends_open);
    bool ok = !self.failed && self.calls;
    json_decref(self.calls);
    json_decref(self.waiting);
    if (ok)
        return self.messages;
    json_decref(self.messages);
    return NULL;
}
