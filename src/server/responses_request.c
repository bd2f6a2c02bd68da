/* Reads a request of POST /v1/responses. */
#include "server/responses_request.h"

#include <string.h>

#include "server/conversation.h"
#include "server/fields.h"
#include "server/openai.h"

static const unsupported_field unsupported[] = {
    {"previous_response_id", {NULL}}, {"conversation", {NULL}}, {"prompt", {NULL}},
    {"background", {"false"}},        {"top_logprobs", {"0"}},  {0},
};

#define TOOL_SEARCH "tool_search" /* the name under which the model knows that tool */

/* Chat templates have no namespaces, so the two names are joined. NULL if memory ran out. */
static const char *full_name(api_request *out, const char *space, const char *name) {
    return space && name ? arena_printf(&out->mem, "%s__%s", space, name) : name;
}

/* A custom tool takes free text. To the model it is a function of one string. */
static json_t *custom_as_function(const json_t *tool) {
    const json_t *format = json_member(tool, "format");
    const char *definition = json_member_string(format, "definition");
    json_t *input = json_pack("{s:s, s:s}", "type", "string", "description", "The whole input.");
    if (definition && field_is(format, "syntax", "regex"))
        json_put(&input, "pattern", json_sprintf("^(?:%s)$", definition));
    else if (definition)
        json_put(&input, "description", json_sprintf("The whole input, in this grammar:\n%s", definition));
    return json_pack("{s:O*, s:O*, s:{s:s, s:{s:o}, s:[s], s:b}}", "description",
                     json_member(tool, "description"), "defer_loading", json_member(tool, "defer_loading"),
                     "parameters", "type", "object", "properties", "input", input, "required", "input",
                     "additionalProperties", false);
}

static const char *call_type(const json_t *tool) {
    if (field_is(tool, "type", "tool_search"))
        return field_is(tool, "execution", "client") ? "tool_search_call" : NULL;
    return field_is(tool, "type", "custom")     ? "custom_tool_call"
           : field_is(tool, "type", "function") ? "function_call"
                                                : NULL;
}

/* `shown_in` is NULL for one of the request's tools, or else the message that loads this one. */
static bool add_tool(const json_t *tool, const char *space, json_t *shown_in, api_request *out,
                     problem *why) {
    const char *type = call_type(tool);
    if (!json_member_string(tool, "type"))
        return refuse_field(why, "type", "must be a string, such as \"function\"");
    if (!type)
        return conversation_skip_tool(tool);
    bool searches = field_is(tool, "type", "tool_search");
    const char *name = searches ? TOOL_SEARCH : json_member_string(tool, "name"),
               *known_as = full_name(out, space, name);
    json_t *function =
        field_is(tool, "type", "custom") ? custom_as_function(tool) : json_incref((json_t *)tool);
    bool ok = function ? (shown_in ? conversation_load_tool : conversation_add_tool)(out, known_as, function,
                                                                                     "parameters", why)
                       : refuse_memory(why);
    json_decref(function);
    if (!ok)
        return false;
    if (!out->call_fields)
        out->call_fields = json_object();
    json_put(&out->call_fields, known_as,
             searches ? json_pack("{s:s, s:s}", "type", type, "execution", "client")
                      : json_pack("{s:s, s:s, s:s*}", "type", type, "name", name, "namespace", space));
    json_t *line = shown_in ? conversation_describe_tool(out, known_as) : NULL;
    ok = out->call_fields && (line || !shown_in)
             ? !line || conversation_extend(out, shown_in, "content", line, "tools", why)
             : refuse_memory(why);
    json_decref(line);
    return ok;
}

static bool add_tool_or_namespace(const json_t *tool, json_t *shown_in, api_request *out, problem *why) {
    if (!field_is(tool, "type", "namespace"))
        return add_tool(tool, NULL, shown_in, out, why);
    const json_t *members = json_member(tool, "tools");
    for (size_t i = 0; i < json_array_size(members); i++)
        if (!add_tool(json_array_get(members, i), json_member_string(tool, "name"), shown_in, out, why))
            return false;
    return true;
}

static bool read_tool(const json_t *tool, api_request *out, problem *why) {
    return add_tool_or_namespace(tool, NULL, out, why);
}

static bool load_tool(const json_t *tool, api_request *out, problem *why) {
    return add_tool_or_namespace(tool, conversation_last(out), out, why);
}

static bool read_tools(const json_t *holder, api_request *out, problem *why) {
    if (!conversation_read_each(holder, "tools", read_tool, out, why))
        return false;
    const json_t *tools = json_member(holder, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (field_is(json_array_get(tools, i), "type", "tool_search") && !call_type(json_array_get(tools, i)))
            conversation_list_deferred_tools(out);
    return true;
}

/* A request without tools of its own may open with them in this form, and the template then lists them. */
static bool read_additional_tools(const json_t *item, api_request *out, problem *why) {
    if (!out->wanted.tools)
        return read_tools(item, out, why);
    return conversation_add(out, "system", why) && conversation_read_each(item, "tools", load_tool, out, why);
}

/* A search that the provider ran has no call id. */
static const char *search_id(const json_t *item) {
    const char *id = json_member_string(item, "call_id");
    return id ? id : TOOL_SEARCH;
}

/* The reasoning, the text and the calls of one reply come back as items of their own. */
static json_t *assistant_turn(api_request *out, problem *why) {
    json_t *last = conversation_last(out);
    return field_is(last, "role", "assistant") ? last : conversation_add(out, "assistant", why);
}

static bool read_call(const json_t *item, api_request *out, problem *why) {
    const char *id, *name;
    if (!field_needed(item, "call_id", &id, why) || !field_needed(item, "name", &name, why))
        return false;
    json_t *arguments = field_is(item, "type", "function_call")
                            ? json_incref(json_member(item, "arguments"))
                            : json_pack("{s:O?}", "input", json_member(item, "input"));
    json_t *message = assistant_turn(out, why);
    bool ok = message &&
              conversation_add_call(message, id, full_name(out, json_member_string(item, "namespace"), name),
                                    arguments, why);
    json_decref(arguments);
    return ok;
}

/* Another server's encrypted reasoning is of no use here, but its summary is. */
static bool read_reasoning(const json_t *item, api_request *out, problem *why) {
    const char *field = json_array_size(json_member(item, "content")) ? "content" : "summary";
    if (json_array_size(json_member(item, field)) == 0)
        return true;
    json_t *message = assistant_turn(out, why);
    return message &&
           conversation_extend(out, message, "reasoning_content", json_member(item, field), field, why);
}

static bool read_message(const json_t *item, api_request *out, problem *why) {
    const char *role = conversation_role(json_member_string(item, "role"));
    if (!role)
        return refuse_field(why, "role", "must be system, developer, user or assistant");
    json_t *message =
        strcmp(role, "assistant") == 0 ? assistant_turn(out, why) : conversation_add(out, role, why);
    return message &&
           conversation_extend(out, message, "content", json_member(item, "content"), "content", why);
}

static bool read_item(const json_t *item, api_request *out, problem *why) {
    const char *id;
    if (!json_member(item, "type") || field_is(item, "type", "message"))
        return read_message(item, out, why);
    if (field_is(item, "type", "reasoning"))
        return read_reasoning(item, out, why);
    if (field_is(item, "type", "function_call") || field_is(item, "type", "custom_tool_call"))
        return read_call(item, out, why);
    if (field_is(item, "type", "function_call_output") || field_is(item, "type", "custom_tool_call_output"))
        return field_needed(item, "call_id", &id, why) &&
               conversation_add_result(out, id, item, "output", why);
    if (field_is(item, "type", "additional_tools"))
        return read_additional_tools(item, out, why);
    if (field_is(item, "type", "tool_search_call"))
        return assistant_turn(out, why) &&
               conversation_add_call(conversation_last(out), search_id(item), TOOL_SEARCH,
                                     json_member(item, "arguments"), why);
    if (field_is(item, "type", "tool_search_output"))
        return conversation_add_result(out, search_id(item), item, "output", why) &&
               conversation_read_each(item, "tools", load_tool, out, why);
    if (field_is(item, "type", "web_search_call")) /* it has no result to show */
        return true;
    return refuse_field(why, "type",
                        "must be a message, reasoning, a call or its output; nothing is stored here, so send "
                        "whole items, and set \"store\" to false");
}

static bool read_input(const json_t *body, api_request *out, problem *why) {
    const json_t *instructions = json_member(body, "instructions"), *input = json_member(body, "input");
    out->chat.add_generation_prompt = true;
    if (json_string_length(instructions) &&
        !conversation_add_text(out, "system", instructions, "instructions", why))
        return false;
    if (json_is_string(input))
        return conversation_add_text(out, "user", input, "input", why);
    return conversation_read_history(body, "input", read_item, out, why) &&
           (out->messages || refuse_field(why, "input", "must be a string, or an array with a message"));
}

bool responses_read_request(const json_t *body, api_request *out, problem *why) {
    const char *instructions = NULL;
    return fields_check_unsupported(body, unsupported, why) &&
           field_string(body, "instructions", &instructions, why) && read_tools(body, out, why) &&
           read_input(body, out, why) && conversation_read_choice(body, out, why) &&
           conversation_read_thinking(body, json_member(body, "reasoning"), "effort", out, why) &&
           conversation_read_format(json_member(json_member(body, "text"), "format"), "text.format", out,
                                    why) &&
           conversation_read_constraint(body, out, why) && openai_read_sampling(body, "stop", out, why) &&
           field_limit(body, "max_output_tokens", 1, &out->settings.max_tokens, why);
}
