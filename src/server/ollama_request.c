/* The requests of POST /api/chat and /api/generate. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "server/conversation.h"
#include "server/fields.h"
#include "server/ollama.h"
#include "server/openai.h"
#include "server/repeat_window.h"

enum {
    MAX_CALLS = 1024,   /* in one message */
    IMAGE_BYTES = 1024, /* for its part of a message, which can be far larger than its JSON */
    SEARCHED_CALLS = 64,
};

static const unsupported_field unsupported_options[] = {
    {"typical_p", {"1"}}, {"tfs_z", {"1"}}, {"mirostat", {"0"}}, {0}};

/* Those that say how to load a model, such as num_ctx, are the server's to decide. */
static bool read_options(const json_t *body, api_request *out, problem *why) {
    const json_t *options = NULL;
    int length = INT_MIN;
    assume_repeat_window(json_member(body, "options"), out);
    bool ok = field_object(body, "options", &options, why) &&
              fields_check_unsupported(options, unsupported_options, why) &&
              openai_read_sampling(options, "stop", out, why) &&
              field_int(options, "num_predict", -2, INT_MAX, &length, why);
    if (length != INT_MIN)
        out->settings.max_tokens = length > 0 ? length : INT_MAX;
    out->stream = true;
    return ok && field_bool(body, "stream", &out->stream, why) &&
           field_string(body, "cache_salt", &out->settings.salt, why) && openai_read_logprobs(body, out, why);
}

static bool read_format(const json_t *body, api_request *out, problem *why) {
    const json_t *format = json_member(body, "format");
    if (!format || field_is(body, "format", ""))
        return true;
    if (field_is(body, "format", "json"))
        return conversation_set_constraint(out, CONSTRAINT_OBJECT, NULL, "format", why);
    return json_is_object(format) ? conversation_set_constraint(out, CONSTRAINT_SCHEMA, format, "format", why)
                                  : refuse_field(why, "format", "must be \"json\" or a JSON Schema");
}

static bool read_thinking(const json_t *body, api_request *out, problem *why) {
    const json_t *think = json_member(body, "think");
    if (think && !json_is_boolean(think) && !json_is_string(think))
        return refuse_field(why, "think", "must be true, false, or an effort such as \"low\"");
    if (!conversation_read_thinking(body, json_is_string(think) ? body : NULL, "think", out, why))
        return false;
    if (json_is_boolean(think))
        conversation_switch_thinking(out, json_is_true(think));
    return true;
}

static bool read_image(const json_t *data, api_request *out, problem *why) {
    if (!json_is_string(data))
        return refuse_field(why, "images", "must hold base64 strings");
    json_t *part = json_pack("{s:s, s:{s:O}}", "type", "image", "source", "data", data);
    bool ok = (part || refuse_memory(why)) &&
              conversation_extend(out, conversation_last(out), "content", part, "images", why);
    json_decref(part);
    return ok;
}

/* Adds `holder`'s images, and then its text, to the last message. */
static bool read_content(const json_t *holder, const char *text_key, api_request *out, problem *why) {
    const json_t *images = json_member(holder, "images");
    meta_string text = {0};
    bool ok = !images || json_is_array(images) || refuse_field(why, "images", "must be an array");
    for (size_t i = 0; ok && i < json_array_size(images); i++)
        ok = charge_or_refuse(IMAGE_BYTES, why) && read_image(json_array_get(images, i), out, why);
    return ok && field_text(holder, text_key, &text, why) &&
           (!text.size || conversation_extend(out, conversation_last(out), "content",
                                              json_member(holder, text_key), text_key, why));
}

/* Clients need not give a call an id, and the history matches results by it. */
static bool read_call(const json_t *call, api_request *out, problem *why) {
    const char *id = NULL, *name;
    json_t *message = conversation_last(out);
    size_t index = json_array_size(json_member(message, "tool_calls"));
    if (index == MAX_CALLS)
        return refuse_field(why, "function", "is one call more than the %d that a message may have",
                            MAX_CALLS);
    if (!field_string(call, "id", &id, why) ||
        !field_needed(json_member(call, "function"), "name", &name, why))
        return false;
    if (!id || !*id)
        id = arena_printf(&out->mem, "call_%zu_%zu", json_array_size(out->messages), index);
    return (id || refuse_memory(why)) &&
           conversation_add_call(message, id, name, function_member(call, "arguments"), why);
}

static bool read_assistant(const json_t *given, api_request *out, problem *why) {
    json_t *message = conversation_last(out);
    meta_string thinking = {0};
    if (!field_text(given, "thinking", &thinking, why) ||
        (thinking.size && !conversation_extend(out, message, "reasoning_content",
                                               json_member(given, "thinking"), "thinking", why)) ||
        !conversation_read_each(given, "tool_calls", read_call, out, why))
        return false;
    json_t *calls = json_member(message, "tool_calls");
    return !calls || (out->open_calls = conversation_keep(out, json_copy(calls), why));
}

/* A result answers the call with its id, or the first open one of its tool, or else the first open one. */
static const char *take_call_id(const char *id, const char *name, api_request *out) {
    size_t count = MIN(json_array_size(out->open_calls), SEARCHED_CALLS), at = 0;
    for (; at < count; at++) {
        const json_t *call = json_array_get(out->open_calls, at);
        if (*id ? field_is(call, "id", id) : strcmp(function_name(call), name) == 0)
            break;
    }
    if (!count || (*id && at == count))
        return *id ? id : "unknown";
    at %= count;
    id = json_member_string(json_array_get(out->open_calls, at), "id"); /* the message still holds it */
    json_array_remove(out->open_calls, at);
    return id;
}

static bool read_result(const json_t *given, api_request *out, problem *why) {
    const char *id = "", *name = "";
    return field_string(given, "tool_call_id", &id, why) && field_string(given, "name", &name, why) &&
           field_string(given, "tool_name", &name, why) &&
           conversation_add_result(out, take_call_id(id, name, out), NULL, "content", why) &&
           read_content(given, "content", out, why);
}

static bool read_message(const json_t *given, api_request *out, problem *why) {
    const char *role = conversation_role(json_member_string(given, "role"));
    if (field_is(given, "role", "tool"))
        return read_result(given, out, why);
    if (!role)
        return refuse_field(why, "role", "must be system, user, assistant or tool");
    return conversation_add(out, role, why) && read_content(given, "content", out, why) &&
           (!field_is(given, "role", "assistant") || read_assistant(given, out, why));
}

static bool read_tool(const json_t *tool, api_request *out, problem *why) {
    return conversation_add_tool(out, function_name(tool), json_member(tool, "function"), "parameters", why);
}

bool ollama_read_chat(const json_t *body, api_request *out, problem *why) {
    if (json_array_size(json_member(body, "messages")) == 0)
        return refuse_field(why, "messages", "must be an array of messages");
    if (!read_options(body, out, why) || !read_format(body, out, why) || !read_thinking(body, out, why) ||
        !conversation_read_each(body, "tools", read_tool, out, why) ||
        !conversation_read_history(body, "messages", read_message, out, why))
        return false;
    conversation_list_deferred_tools(out);
    conversation_continue_assistant(out);
    return true;
}

static bool has_images(const json_t *body) {
    const json_t *images = json_member(body, "images");
    return images && !(json_is_array(images) && json_array_size(images) == 0);
}

bool ollama_read_generate(const json_t *body, api_request *out, problem *why) {
    static const unsupported_field unsupported[] = {
        {"context", {"[]"}}, {"template", {"\"\"", "\"{{ .Prompt }}\""}}, {0}};
    meta_string prompt = {"", 0}, suffix = {0}, system = {0};
    bool raw = false;
    if (!fields_check_unsupported(body, unsupported, why) || !read_options(body, out, why) ||
        !read_format(body, out, why) || !field_text(body, "prompt", &prompt, why) ||
        !field_text(body, "suffix", &suffix, why) || !field_text(body, "system", &system, why) ||
        !field_bool(body, "raw", &raw, why))
        return false;
    raw |= json_string_length(json_member(body, "template")) > 0;
    if (!raw && !suffix.size && (out->run->chat || system.size)) {
        out->chat.add_generation_prompt = true;
        return read_thinking(body, out, why) &&
               (!system.size ||
                conversation_add_text(out, "system", json_member(body, "system"), "system", why)) &&
               conversation_add(out, "user", why) && read_content(body, "prompt", out, why);
    }
    if (has_images(body) || system.size)
        return refuse_field(why, system.size ? "system" : "images",
                            "needs the chat template, so it can't go with 'raw' or 'suffix'");
    out->prompts = prompt.size ? json_pack("[O]", json_member(body, "prompt")) : json_pack("[s]", "");
    return (out->prompts || refuse_memory(why)) &&
           (!suffix.size || openai_fill_middle(suffix, "suffix", out, why));
}

static bool is_blank(const json_t *body, const char *field) {
    return !json_member(body, field) || field_is(body, field, "");
}

bool ollama_is_empty(const dialect *api, const json_t *body) {
    const json_t *messages = json_member(body, "messages");
    if (api == &ollama_chat)
        return !messages || (json_is_array(messages) && json_array_size(messages) == 0);
    return is_blank(body, "prompt") && is_blank(body, "suffix") && !has_images(body);
}

/* Adds one number and its unit to *seconds, and returns what follows them; NULL if there are none. */
static const char *read_term(const char *text, double *seconds) {
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
    char *end;
    double number = strtod(text, &end);
    if (end == text || (size_t)(end - text) != strspn(text, "0123456789."))
        return NULL;
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        if (strncmp(end, units[i].name, strlen(units[i].name)) == 0) {
            *seconds += number * units[i].seconds;
            return end + strlen(units[i].name);
        }
    }
    *seconds += number;
    return *end ? NULL : end;
}

bool ollama_read_keep_alive(const json_t *body, double *seconds, problem *why) {
    const json_t *value = json_member(body, "keep_alive");
    const char *text = json_string_value(value);
    if (is_blank(body, "keep_alive"))
        return true;
    double total = json_number_value(value);
    const char *rest = text ? text + (*text == '-') : NULL;
    while (rest && (rest = read_term(rest, &total)) && *rest)
        continue;
    if (!rest && !json_is_number(value))
        return refuse_field(why, "keep_alive", "must be a number of seconds, or a duration such as \"10m\"");
    *seconds = text && *text == '-' ? -total : total;
    return true;
}
