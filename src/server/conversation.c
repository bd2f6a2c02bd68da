#include "server/conversation.h"

#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "server/fields.h"
#include "server/images.h"

#define LEFT_OUT "[This part of the result is not text, and was left out.]"

/* A mark is kept in an array of its own, since no line break goes beside it. */
static bool add_image(api_request *out, const json_t *part, const char *field, bool is_result, json_t *lines,
                      problem *why) {
    buffer mark = {0};
    problem refusal = {0};
    bool taken = images_read_part(part, field, out, &mark, &refusal);
    json_t *line = taken ? json_pack("[s]", buffer_text(&mark)) : NULL;
    buffer_free(&mark);
    if (!taken && (!is_result || strcmp(refusal.code, "invalid_value") != 0)) {
        *why = refusal;
        return false;
    }
    if (!taken && out->run->vision_encoder)
        log_line(LOG_NOTE, "left out of a tool's result: %s", refusal.message);
    return json_array_append_new(lines, taken ? line : json_string(LEFT_OUT)) == 0 || refuse_memory(why);
}

static bool add_part(api_request *out, const json_t *message, const json_t *part, const char *field,
                     json_t *lines, problem *why) {
    static const char *const text_types[] = {"text",         "input_text",     "output_text",
                                             "summary_text", "reasoning_text", "refusal"};
    const char *type = json_member_string(part, "type");
    bool is_result = field_is(message, "role", "tool"), is_text = false;
    if (images_is_part(part))
        return is_result || field_is(message, "role", "user")
                   ? add_image(out, part, field, is_result, lines, why)
                   : refuse_field(why, field,
                                  "has an image, which only a user's message or a tool's result may");
    for (size_t i = 0; i < COUNT_OF(text_types); i++)
        is_text |= field_is(part, "type", text_types[i]);
    if (type && !is_text && is_result)
        return json_array_append_new(lines, json_string(LEFT_OUT)) == 0 || refuse_memory(why);
    if (type && !is_text)
        return refuse_field(why, field, "has a part of type '%.40s', but only text %s supported", type,
                            out->run->vision_encoder ? "and images are" : "is");
    json_t *words = json_member(part, field_is(part, "type", "refusal") ? "refusal" : "text");
    if (!type || !json_is_string(words))
        return refuse_field(why, field, "has a part that is not {\"type\": \"text\", \"text\": STRING}");
    return json_array_append(lines, words) == 0 || refuse_memory(why);
}

/* Until conversation_finish(), a text is an array of its lines, so that adding one copies nothing. */
bool conversation_extend(api_request *out, json_t *message, const char *key, const json_t *content,
                         const char *field, problem *why) {
    if (!json_is_array(json_object_get(message, key)) && json_object_set_new(message, key, json_array()) != 0)
        return refuse_memory(why);
    json_t *lines = json_object_get(message, key);
    if (json_is_string(content))
        return json_array_append(lines, (json_t *)content) == 0 || refuse_memory(why);
    if (json_is_object(content))
        return add_part(out, message, content, field, lines, why);
    if (!json_is_array(content))
        return refuse_field(why, field, "must be a string or an array of parts");
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!add_part(out, message, json_array_get(content, i), field, lines, why))
            return false;
    return true;
}

static bool join_lines(json_t *message, const char *key) {
    const json_t *lines = json_object_get(message, key);
    if (!json_is_array(lines))
        return true;
    buffer text = {0};
    for (size_t i = 0; i < json_array_size(lines); i++) {
        const json_t *line = json_array_get(lines, i);
        buffer_puts(&text,
                    i && json_is_string(line) && json_is_string(json_array_get(lines, i - 1)) ? "\n" : "");
        line = json_is_array(line) ? json_array_get(line, 0) : line;
        buffer_append(&text, json_string_value(line), json_string_length(line));
    }
    bool ok = !text.failed &&
              json_object_set_new(message, key, json_stringn_nocheck(buffer_text(&text), text.size)) == 0;
    buffer_free(&text);
    return ok;
}

bool conversation_finish(api_request *out, problem *why) {
    for (size_t i = 0; i < json_array_size(out->messages); i++) {
        json_t *message = json_array_get(out->messages, i);
        if (!join_lines(message, "content") || !join_lines(message, "reasoning_content"))
            return refuse_memory(why);
    }
    return true;
}

const char *conversation_role(const char *role) {
    static const char *const roles[][2] = {
        {"system", "system"}, {"developer", "system"}, {"user", "user"}, {"assistant", "assistant"}};
    for (size_t i = 0; role && i < COUNT_OF(roles); i++)
        if (strcmp(role, roles[i][0]) == 0)
            return roles[i][1];
    return NULL;
}

json_t *conversation_add(api_request *out, const char *role, problem *why) {
    json_t *message = json_pack("{s:s, s:s}", "role", role, "content", "");
    if (!out->messages)
        out->messages = json_array();
    if (json_array_append_new(out->messages, message) == 0)
        return message;
    refuse_memory(why);
    return NULL;
}

bool conversation_add_text(api_request *out, const char *role, const json_t *content, const char *field,
                           problem *why) {
    json_t *message = conversation_add(out, role, why);
    return message && conversation_extend(out, message, "content", content, field, why);
}

json_t *conversation_last(const api_request *out) {
    return json_array_get(out->messages, json_array_size(out->messages) - 1);
}

bool conversation_add_result(api_request *out, const char *call_id, const json_t *content, const char *field,
                             problem *why) {
    json_t *message = conversation_add(out, "tool", why);
    return message &&
           (json_object_set_new(message, "tool_call_id", json_string(call_id)) == 0 || refuse_memory(why)) &&
           (!content || conversation_extend(out, message, "content", content, field, why));
}

/* A call that was cut off comes back with every later request, so bad JSON is kept rather than refused. */
static json_t *as_object(const json_t *arguments) {
    if (json_is_object(arguments))
        return json_incref((json_t *)arguments);
    if (json_string_length(arguments) == 0)
        return json_object();
    error ignored;
    json_t *parsed =
        json_parse(json_string_value(arguments), json_string_length(arguments), "arguments", &ignored);
    if (json_is_object(parsed))
        return parsed;
    json_decref(parsed);
    return json_pack("{s:O}", "invalid_json", arguments);
}

bool conversation_add_call(json_t *message, const char *id, const char *name, const json_t *arguments,
                           problem *why) {
    json_t *call = json_pack("{s:s, s:s, s:{s:s, s:o}}", "id", id, "type", "function", "function", "name",
                             name, "arguments", as_object(arguments));
    if (!json_object_get(message, "tool_calls"))
        json_object_set_new(message, "tool_calls", json_array());
    return json_array_append_new(json_object_get(message, "tool_calls"), call) == 0 || refuse_memory(why);
}

static bool blame_item(problem *why, const char *list, size_t index) {
    if (why->status != 400)
        return false;
    problem inner = *why;
    char field[sizeof inner.param];
    snprintf(field, sizeof field, "%.12s[%u].%.36s", list, (unsigned)index, inner.param);
    refuse_field(why, field, "%s", strchr(inner.message, ' ') + 1);
    why->code = inner.code;
    return false;
}

bool conversation_read_each(const json_t *body, const char *field, item_reader *read, api_request *out,
                            problem *why) {
    const json_t *list = json_member(body, field);
    if (list && !json_is_array(list))
        return refuse_field(why, field, "must be an array");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!read(json_array_get(list, i), out, why))
            return blame_item(why, field, i);
    return true;
}
