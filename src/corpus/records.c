#include "corpus/records.h"

#include <string.h>
#include <strings.h>

#include "base/util.h"

/* ShareGPT's names for the roles, in any case. */
static const struct {
    const char *given, *role;
} role_names[] = {
    {"system", "system"},          {"user", "user"},
    {"assistant", "assistant"},    {"human", "user"},
    {"gpt", "assistant"},          {"chatgpt", "assistant"},
    {"bot", "assistant"},          {"model", "assistant"},
    {"observation", "tool"},       {"function_call", "assistant"},
    {"function_response", "tool"},
};

/* The members of a record that is one exchange. `context` follows the prompt in the user's message, and
 * `joint` goes between the prompt and the answer when they become plain text. */
typedef struct pair_form {
    const char *prompt, *context, *answer, *joint;
} pair_form;

static const pair_form pair_forms[] = {
    {"instruction", "input", "output", "\n\n"}, {"instruction", "context", "response", "\n\n"},
    {"prompt", NULL, "completion", ""},         {"prompt", NULL, "response", "\n\n"},
    {"question", NULL, "answer", "\n\n"},       {"input", NULL, "output", "\n\n"},
};

static json_t *either_member(const json_t *object, const char *key, const char *other) {
    json_t *value = json_member(object, key);
    return value ? value : json_member(object, other);
}

bool record_is_message(const json_t *value) {
    return json_member(value, "role") || (json_member(value, "from") && json_object_get(value, "value"));
}

static void append_string(buffer *out, const json_t *string) {
    if (json_is_string(string))
        buffer_append(out, json_string_value(string), json_string_length(string));
}

/* A new reference. Data sets often keep JSON in a string, which is parsed if it holds a value of this type.
 */
static json_t *unquoted(json_t *value, json_type type) {
    json_t *parsed = json_is_string(value)
                         ? json_parse(json_string_value(value), json_string_length(value), "", NULL)
                         : NULL;
    if (parsed && json_typeof(parsed) == type)
        return parsed;
    json_decref(parsed);
    return json_incref(value);
}

/* The text parts, one a line, as the server joins them. An image or a sound has no text. */
static json_t *flatten_content(json_t *content) {
    if (!json_is_array(content))
        return content ? json_incref(content) : json_string("");
    buffer text = {0};
    for (size_t i = 0, found = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i);
        const json_t *words = json_is_string(part) ? part : json_member(part, "text");
        buffer_puts(&text, json_is_string(words) && found++ ? "\n" : "");
        append_string(&text, words);
    }
    json_t *joined = text.failed ? NULL : json_text(buffer_text(&text), text.size);
    buffer_free(&text);
    return joined;
}

static void parse_arguments(json_t *calls) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *function = json_member(call, "function");
        json_t *arguments = json_member(function ? function : call, "arguments");
        if (arguments)
            json_object_set_new(function ? function : call, "arguments", unquoted(arguments, JSON_OBJECT));
    }
}

/* ShareGPT writes a call as a message whose text is {"name": ..., "arguments": ...}. */
static void move_call_out_of_content(json_t *message) {
    json_t *call = unquoted(json_member(message, "content"), JSON_OBJECT);
    if (json_member_string(call, "name")) {
        json_object_set_new(message, "tool_calls",
                            json_pack("[{ss sO}]", "type", "function", "function", call));
        json_object_set_new(message, "content", json_string(""));
    }
    json_decref(call);
}

static bool add_message(record *out, const json_t *given, error *err) {
    const char *name = json_string_value(either_member(given, "role", "from")), *role = name;
    if (!name)
        return fail(err, "message %zu has no \"role\" or \"from\"", json_array_size(out->messages) + 1);
    for (size_t i = 0; !json_member(given, "role") && i < COUNT_OF(role_names); i++)
        role = strcasecmp(name, role_names[i].given) == 0 ? role_names[i].role : role;
    json_t *message = json_deep_copy(given);
    json_put(&message, "role", json_text_of(role));
    json_put(&message, "content", flatten_content(either_member(given, "content", "value")));
    json_object_del(message, "from");
    json_object_del(message, "value");
    if (strcmp(name, "function_call") == 0 && role != name)
        move_call_out_of_content(message);
    parse_arguments(json_member(message, "tool_calls"));
    return json_array_append_new(out->messages, message) == 0 || fail_memory(err);
}

static bool add_turn(record *out, const char *role, const json_t *content, error *err) {
    json_t *message = json_pack("{ss sO?}", "role", role, "content", content);
    bool ok = (message || fail_memory(err)) && add_message(out, message, err);
    json_decref(message);
    return ok;
}

/* `value` is a list of messages, or what one role says. */
static bool add_turns(record *out, const char *role, const json_t *value, error *err) {
    if (!json_is_array(value))
        return add_turn(out, role, value, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!add_message(out, json_array_get(value, i), err))
            return false;
    return true;
}

/* The members that go with the messages: a system prompt, alpaca's earlier exchanges, and tools. */
static bool begin_chat(record *out, const json_t *value, const json_t *first_message, error *err) {
    const json_t *system = json_member(value, "system"), *history = json_member(value, "history");
    const char *first_role = json_string_value(either_member(first_message, "role", "from"));
    json_t *tools = json_member(value, "tools");
    out->tools = json_is_string(tools) && !json_string_length(tools) ? NULL : unquoted(tools, JSON_ARRAY);
    out->messages = json_array();
    bool ok = out->messages || fail_memory(err);
    if (ok && json_string_length(system) && !(first_role && strcmp(first_role, "system") == 0))
        ok = add_turn(out, "system", system, err);
    for (size_t i = 0; ok && !first_message && i < json_array_size(history); i++)
        ok = add_turn(out, "user", json_array_get(json_array_get(history, i), 0), err) &&
             add_turn(out, "assistant", json_array_get(json_array_get(history, i), 1), err);
    return ok;
}

static bool read_pair(record *out, const json_t *value, const pair_form *form, error *err) {
    const json_t *prompt = json_member(value, form->prompt), *answer = json_member(value, form->answer);
    const json_t *context = form->context ? json_member(value, form->context) : NULL;
    if (json_is_array(prompt))
        return begin_chat(out, value, json_array_get(prompt, 0), err) &&
               add_turns(out, "user", prompt, err) && add_turns(out, "assistant", answer, err);
    append_string(&out->text, prompt);
    buffer_puts(&out->text, out->text.size && json_string_length(context) ? "\n\n" : "");
    append_string(&out->text, context);
    json_t *question = json_text(buffer_text(&out->text), out->text.size);
    bool ok = begin_chat(out, value, NULL, err) && add_turn(out, "user", question, err) &&
              add_turns(out, "assistant", answer, err);
    json_decref(question);
    buffer_puts(&out->text, form->joint);
    append_string(&out->text, answer);
    return ok;
}

static const json_t *messages_of(const json_t *value) {
    static const char *const keys[] = {"messages", "conversations", "conversation"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_is_array(json_member(value, keys[i])))
            return json_member(value, keys[i]);
    return json_is_array(value) ? value : NULL;
}

static bool read_any_form(record *out, const json_t *value, error *err) {
    const json_t *messages = messages_of(value),
                 *text = json_is_string(value) ? value : json_member(value, "text");
    if (messages)
        return !json_array_size(messages) || (begin_chat(out, value, json_array_get(messages, 0), err) &&
                                              add_turns(out, NULL, messages, err));
    if (json_is_string(text)) {
        append_string(&out->text, text);
        return true;
    }
    for (const pair_form *form = pair_forms; form < pair_forms + COUNT_OF(pair_forms); form++)
        if (json_object_get(value, form->prompt) && json_object_get(value, form->answer) &&
            (json_member(value, form->prompt) || json_member(value, form->answer)))
            return read_pair(out, value, form, err);
    /* A table with missing values is exported with nulls. */
    static const char *const keys[] = {"text", "messages", "conversations", "instruction", "prompt"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_is_null(value) || json_is_null(json_object_get(value, keys[i])))
            return true;
    return fail(err, "is neither a text nor a chat; it needs \"text\", \"messages\", \"conversations\", "
                     "\"instruction\" and \"output\", or \"prompt\" and \"completion\"");
}

bool record_read(record *out, const json_t *value, error *err) {
    *out = (record){0};
    return read_any_form(out, value, err) && buffer_ok(&out->text, err);
}

void record_free(record *r) {
    buffer_free(&r->text);
    json_decref(r->messages);
    json_decref(r->tools);
}
