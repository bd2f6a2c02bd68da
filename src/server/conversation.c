#include "server/conversation.h"

#include <stdio.h>
#include <string.h>

#include "base/account.h"
#include "base/report.h"
#include "base/util.h"
#include "server/fields.h"
#include "server/images.h"

#define LEFT_OUT "[%s was here, but could not be read.]"

enum {
    MESSAGE_BYTES = 1280, /* of the internal copies, apart from their text */
    RESULT_BYTES = 1024,  /* what a tool's result adds to that */
    CALL_BYTES = 3072,
};

static bool add_line(json_t *lines, json_t *line, problem *why) {
    return json_array_append_new(lines, line) == 0 || refuse_memory(why);
}

/* A mark is kept in an array of its own, since no line break goes beside it. */
static bool add_image(api_request *out, const json_t *message, const json_t *part, const char *field,
                      json_t *lines, problem *why) {
    if (!field_is(message, "role", "tool") && !field_is(message, "role", "user"))
        return refuse_field(why, field, "has an image, which only a user's message or a tool's result may");
    buffer mark = {0};
    bool ok = images_read_part(part, field, out, &mark, why) &&
              add_line(lines, json_pack("[s]", buffer_text(&mark)), why);
    buffer_free(&mark);
    return ok;
}

static bool add_parts(api_request *out, const json_t *message, const json_t *content, const char *field,
                      json_t *lines, problem *why);

/* Anthropic's "document" with text in it, or its "search_result". */
static bool add_document(api_request *out, const json_t *message, const json_t *part, const char *field,
                         json_t *lines, problem *why) {
    static const char *const headings[] = {"title", "source", "context"};
    const json_t *source = json_member(part, "source");
    const json_t *body = field_is(source, "type", "text")
                             ? json_member(source, "data")
                             : json_member(json_is_object(source) ? source : part, "content");
    if (!body)
        return refuse_field(why, field, "has a document that is not text; send a source of the type text");
    if (!add_line(lines, json_string("<document>"), why))
        return false;
    for (size_t i = 0; i < COUNT_OF(headings); i++) {
        const char *text = json_member_string(part, headings[i]);
        if (text && !add_line(lines, json_sprintf("%s: %s", headings[i], text), why))
            return false;
    }
    return add_parts(out, message, body, field, lines, why) &&
           add_line(lines, json_string("</document>"), why);
}

static bool add_tool_reference(api_request *out, const json_t *part, json_t *lines, problem *why) {
    const char *name;
    return field_needed(part, "tool_name", &name, why) &&
           add_line(lines, conversation_describe_tool(out, name), why);
}

static bool is_text_part(const json_t *part) {
    static const char *const text_types[] = {"text",         "input_text",     "output_text",
                                             "summary_text", "reasoning_text", "refusal"};
    for (size_t i = 0; i < COUNT_OF(text_types); i++)
        if (field_is(part, "type", text_types[i]))
            return true;
    return false;
}

static bool add_usable_part(api_request *out, const json_t *message, const json_t *part, const char *field,
                            json_t *lines, problem *why) {
    const char *type = json_member_string(part, "type");
    if (images_is_part(part))
        return add_image(out, message, part, field, lines, why);
    if (field_is(part, "type", "document") || field_is(part, "type", "search_result"))
        return add_document(out, message, part, field, lines, why);
    if (field_is(part, "type", "tool_reference"))
        return add_tool_reference(out, part, lines, why);
    if (type && !is_text_part(part))
        return refuse_field(why, field, "has a part of type '%.40s', but only text %s supported", type,
                            out->run->vision_encoder ? "and images are" : "is");
    json_t *words = json_member(part, field_is(part, "type", "refusal") ? "refusal" : "text");
    if (!type || !json_is_string(words))
        return refuse_field(why, field, "has a part that is not {\"type\": \"text\", \"text\": STRING}");
    return add_line(lines, json_incref(words), why);
}

/* A client sends a tool's result or an earlier turn again with every request, so refusing a part of one would
 * end the conversation. */
static bool add_part(api_request *out, const json_t *message, const json_t *part, const char *field,
                     json_t *lines, problem *why) {
    problem refusal;
    if (add_usable_part(out, message, part, field, lines, &refusal))
        return true;
    const char *type = json_member_string(part, "type");
    bool is_lasting = out->in_earlier_turn || field_is(message, "role", "tool");
    if (!is_lasting || !type || is_text_part(part) || strcmp(refusal.code, "invalid_value") != 0) {
        *why = refusal;
        return false;
    }
    log_line(out->run->vision_encoder ? LOG_NOTE : LOG_DETAIL, "left out of the prompt: %s", refusal.message);
    return add_line(lines, json_sprintf(LEFT_OUT, images_is_part(part) ? "An image" : "An attachment"), why);
}

static bool add_parts(api_request *out, const json_t *message, const json_t *content, const char *field,
                      json_t *lines, problem *why) {
    if (json_is_string(content))
        return add_line(lines, json_incref((json_t *)content), why);
    if (json_is_object(content))
        return add_part(out, message, content, field, lines, why);
    if (!json_is_array(content))
        return refuse_field(why, field, "must be a string or an array of parts");
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!add_part(out, message, json_array_get(content, i), field, lines, why))
            return false;
    return true;
}

/* Until conversation_finish(), a text is an array of its lines, so that adding one copies nothing. */
bool conversation_extend(api_request *out, json_t *message, const char *key, const json_t *content,
                         const char *field, problem *why) {
    if (!json_is_array(json_object_get(message, key)) && json_object_set_new(message, key, json_array()) != 0)
        return refuse_memory(why);
    return add_parts(out, message, content, field, json_object_get(message, key), why);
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
    bool ok = !text.failed && account_charge(text.size, NULL) &&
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

json_t *conversation_keep(api_request *out, json_t *value, problem *why) {
    return json_array_append_new(out->kept, value) == 0 || refuse_memory(why) ? value : NULL;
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
    if (!charge_or_refuse(MESSAGE_BYTES, why))
        return NULL;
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

void conversation_continue_assistant(api_request *out) {
    const json_t *last = conversation_last(out);
    out->chat.continue_final_message =
        field_is(last, "role", "assistant") && !json_member(last, "tool_calls");
    out->chat.add_generation_prompt = !out->chat.continue_final_message;
}

bool conversation_add_result(api_request *out, const char *call_id, const json_t *result, const char *key,
                             problem *why) {
    bool is_error = field_is(result, "status", "failed");
    json_t *message = field_bool(result, "is_error", &is_error, why) && charge_or_refuse(RESULT_BYTES, why)
                          ? conversation_add(out, "tool", why)
                          : NULL;
    if (!message)
        return false;
    if (json_object_update_new(message,
                               json_pack("{s:s, s:b}", "tool_call_id", call_id, "is_error", is_error)) != 0)
        return refuse_memory(why);
    const json_t *content = json_member(result, key);
    return !content || conversation_extend(out, message, "content", content, key, why);
}

bool conversation_add_call(json_t *message, const char *id, const char *name, const json_t *arguments,
                           problem *why) {
    if (!charge_or_refuse(CALL_BYTES, why))
        return false;
    json_t *call = json_pack("{s:s, s:s, s:{s:s, s:O*}}", "id", id, "type", "function", "function", "name",
                             name, "arguments", arguments);
    if (!json_object_get(message, "tool_calls"))
        json_object_set_new(message, "tool_calls", json_array());
    return json_array_append_new(json_object_get(message, "tool_calls"), call) == 0 || refuse_memory(why);
}

static bool blame_item(problem *why, const char *list, size_t index) {
    if (why->status != 400 || why->message[0] != '\'')
        return false;
    problem inner = *why;
    char field[sizeof inner.param];
    snprintf(field, sizeof field, "%.12s[%u].%.36s", list, (unsigned)index, inner.param);
    refuse_field(why, field, "%s", strchr(inner.message, ' ') + 1);
    why->code = inner.code;
    return false;
}

/* The items before `current` are earlier turns. */
static bool read_items(const json_t *body, const char *field, item_reader *read, size_t current,
                       api_request *out, problem *why) {
    const json_t *list = json_member(body, field);
    if (list && !json_is_array(list))
        return refuse_field(why, field, "must be an array");
    bool outer = out->in_earlier_turn;
    for (size_t i = 0; i < json_array_size(list); i++) {
        out->in_earlier_turn = outer || i < current;
        if (!read(json_array_get(list, i), out, why))
            return blame_item(why, field, i);
    }
    out->in_earlier_turn = outer;
    return true;
}

bool conversation_read_each(const json_t *body, const char *field, item_reader *read, api_request *out,
                            problem *why) {
    return read_items(body, field, read, 0, out, why);
}

/* The current turn is the last message, apart from a reply to be continued and from system messages. */
bool conversation_read_history(const json_t *body, const char *field, item_reader *read, api_request *out,
                               problem *why) {
    const json_t *list = json_member(body, field);
    size_t current = MAX(json_array_size(list), 1) - 1;
    current -= current && field_is(json_array_get(list, current), "role", "assistant");
    while (current && (field_is(json_array_get(list, current), "role", "system") ||
                       field_is(json_array_get(list, current), "role", "developer")))
        current--;
    return read_items(body, field, read, current, out, why);
}
