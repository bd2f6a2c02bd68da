/* POST /v1/messages, Anthropic's API */
#include <limits.h>
#include <string.h>

#include "base/util.h"
#include "server/conversation.h"
#include "server/events.h"
#include "server/fields.h"
#include "server/openai.h"

/* Claude Code starts its system prompt with a line that changes each time, and would defeat the cache. */
#define BILLING_LINE "x-anthropic-billing-header:"
/* How the types of the tool searches that Anthropic runs start. */
#define TOOL_SEARCH "tool_search_tool"

static bool read_system(const json_t *body, api_request *out, problem *why) {
    const json_t *system = json_member(body, "system");
    if (!json_is_array(system))
        return !system || conversation_add_text(out, "system", system, "system", why);
    for (size_t i = 0; i < json_array_size(system); i++) {
        const json_t *block = json_array_get(system, i);
        const char *text = json_member_string(block, "text");
        if (text && strncmp(text, BILLING_LINE, strlen(BILLING_LINE)) == 0 && !strchr(text, '\n'))
            continue;
        json_t *message = out->messages ? conversation_last(out) : conversation_add(out, "system", why);
        if (!message || !conversation_extend(out, message, "content", block, "system", why))
            return false;
    }
    return true;
}

/* Adds to the last message, if that has this role: Anthropic joins neighbours too. */
static json_t *turn_of(api_request *out, const char *role, problem *why) {
    json_t *last = conversation_last(out);
    return field_is(last, "role", role) ? last : conversation_add(out, role, why);
}

static bool is_providers(const json_t *tool) {
    return json_member(tool, "type") && !field_is(tool, "type", "custom");
}

static bool read_tool(const json_t *tool, api_request *out, problem *why) {
    if (is_providers(tool))
        return conversation_skip_tool(tool);
    return conversation_add_tool(out, json_member_string(tool, "name"), tool, "input_schema", why);
}

static bool read_tools(const json_t *body, api_request *out, problem *why) {
    if (!conversation_read_each(body, "tools", read_tool, out, why))
        return false;
    const json_t *tools = json_member(body, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const char *type = json_member_string(json_array_get(tools, i), "type");
        if (type && strncmp(type, TOOL_SEARCH, strlen(TOOL_SEARCH)) == 0)
            conversation_list_deferred_tools(out);
    }
    return true;
}

/* A "tool_addition" or a "tool_removal" block. */
static bool read_tool_change(const json_t *block, json_t *message, api_request *out, problem *why) {
    const json_t *tool = json_member(block, "tool"), *definition = json_member(tool, "definition");
    if (definition ? is_providers(definition) : !field_is(tool, "type", "tool_reference"))
        return conversation_skip_tool(definition ? definition : tool);
    const char *name;
    if (!field_needed(definition ? definition : tool, "name", &name, why) ||
        (definition && !conversation_load_tool(out, name, definition, "input_schema", why)))
        return false;
    json_t *line = field_is(block, "type", "tool_addition") ? conversation_describe_tool(out, name)
                                                            : conversation_remove_tool(out, name);
    bool ok = line ? conversation_extend(out, message, "content", line, "content", why) : refuse_memory(why);
    json_decref(line);
    return ok;
}

static bool read_block(const json_t *block, const char *role, api_request *out, problem *why) {
    const char *id, *name;
    if (field_is(block, "type", "tool_result"))
        return field_needed(block, "tool_use_id", &id, why) &&
               conversation_add_result(out, id, block, "content", why);
    if (field_is(block, "type", "redacted_thinking"))
        return true;
    json_t *message = turn_of(out, role, why);
    if (!message)
        return false;
    if (field_is(block, "type", "thinking"))
        return conversation_extend(out, message, "reasoning_content", json_member(block, "thinking"),
                                   "content", why);
    if (field_is(block, "type", "tool_use"))
        return field_needed(block, "id", &id, why) && field_needed(block, "name", &name, why) &&
               conversation_add_call(message, id, name, json_member(block, "input"), why);
    if (field_is(block, "type", "tool_addition") || field_is(block, "type", "tool_removal"))
        return read_tool_change(block, message, out, why);
    return conversation_extend(out, message, "content", block, "content", why);
}

static bool read_message(const json_t *message, api_request *out, problem *why) {
    const char *role = conversation_role(json_member_string(message, "role"));
    const json_t *content = json_member(message, "content");
    if (!role)
        return refuse_field(why, "role", "must be user, assistant or system");
    if (!json_is_array(content))
        return read_block(content, role, out, why);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!read_block(json_array_get(content, i), role, out, why))
            return false;
    return true;
}

static bool read_choice(const json_t *body, api_request *out, problem *why) {
    const json_t *choice = json_member(body, "tool_choice");
    const char *name = field_is(choice, "type", "tool") ? json_member_string(choice, "name") : NULL;
    if (!choice)
        return true;
    if (!name && !field_is(choice, "type", "auto") && !field_is(choice, "type", "any") &&
        !field_is(choice, "type", "none"))
        return refuse_field(why, "tool_choice", "must have the type auto, any or none, or tool and a name");
    const char *mode = field_is(choice, "type", "any") ? "required" : json_member_string(choice, "type");
    return field_bool(choice, "disable_parallel_tool_use", &out->wanted.single_call, why) &&
           conversation_choose_tool(out, mode, name, why);
}

/* In this API a model thinks only when it is asked to. */
static bool read_thinking(const json_t *body, api_request *out, problem *why) {
    reply_options *wanted = &out->wanted;
    const json_t *thinking = NULL;
    if (!field_object(body, "thinking", &thinking, why) ||
        !conversation_read_thinking(body, json_member(body, "output_config"), "effort", out, why))
        return false;
    conversation_switch_thinking(out, thinking && !field_is(thinking, "type", "disabled"));
    wanted->limits_thinking |= json_member(thinking, "budget_tokens") != NULL;
    return field_int(thinking, "budget_tokens", 0, INT_MAX, &wanted->thinking_budget, why);
}

static bool read_conversation(const json_t *body, api_request *out, problem *why) {
    if (!read_system(body, out, why) || !conversation_read_history(body, "messages", read_message, out, why))
        return false;
    if (!conversation_last(out) || json_array_size(json_member(body, "messages")) == 0)
        return refuse_field(why, "messages", "must be an array of at least one message");
    conversation_continue_assistant(out);
    return true;
}

static bool read_request(const json_t *body, api_request *out, problem *why) {
    static const unsupported_field unsupported[] = {{"mcp_servers", {"[]"}}, {"container", {NULL}}, {0}};
    return fields_check_unsupported(body, unsupported, why) && read_tools(body, out, why) &&
           read_conversation(body, out, why) && read_choice(body, out, why) &&
           read_thinking(body, out, why) && openai_read_sampling(body, "stop_sequences", out, why) &&
           conversation_read_format(json_member(body, "output_format"), "output_format", out, why) &&
           conversation_read_format(json_member(json_member(body, "output_config"), "format"),
                                    "output_config.format", out, why) &&
           conversation_read_constraint(body, out, why) &&
           field_limit(body, "max_tokens", 0, &out->settings.max_tokens, why);
}

/* `empty` is for content_block_start, which is sent before the block's text. */
static json_t *block_object(const reply_header *header, const reply_part *part, size_t index, bool empty) {
    if (part->kind == PART_CALL) {
        json_t *input = empty ? NULL : reply_part_arguments(part);
        return json_pack("{s:s, s:o, s:s, s:o}", "type", "tool_use", "id",
                         events_part_id("toolu", header, 0, index), "name", part->name, "input",
                         input ? input : json_object());
    }
    json_t *text = empty ? json_string("") : events_part_text(part);
    if (part->kind == PART_TEXT)
        return json_pack("{s:s, s:o}", "type", "text", "text", text);
    return json_pack("{s:s, s:o, s:s}", "type", "thinking", "thinking", text, "signature", "");
}

static json_t *usage_object(token_counts usage) {
    return json_pack("{s:i, s:i, s:i, s:i}", "input_tokens", usage.prompt - usage.cached,
                     "cache_read_input_tokens", usage.cached, "cache_creation_input_tokens", 0,
                     "output_tokens", usage.generated);
}

static const char *stop_reason(const reply_header *header, const reply_piece *ended) {
    if (events_awaits_results(ended))
        return "tool_use";
    if (ended->finish != FINISH_LENGTH)
        return ended->finish == FINISH_STOP_STRING ? "stop_sequence" : "end_turn";
    return header->usage.generated < header->request->settings.max_tokens ? "model_context_window_exceeded"
                                                                          : "max_tokens";
}

/* `ended` is NULL until the reply has ended. */
static json_t *stop_fields(const reply_header *header, const reply_piece *ended) {
    if (!ended)
        return json_pack("{s:n, s:n}", "stop_reason", "stop_sequence");
    const char *stop =
        ended->finish == FINISH_STOP_STRING ? header->request->settings.stops[ended->stop_index].data : NULL;
    return json_pack("{s:s, s:s?}", "stop_reason", stop_reason(header, ended), "stop_sequence", stop);
}

static json_t *message_object(const reply_header *header, const reply_piece *ended) {
    json_t *content = json_array(), *message = stop_fields(header, ended);
    for (size_t i = 0; ended && i < ended->parser->parts.count; i++)
        content = json_appended(content, block_object(header, &ended->parser->parts.items[i], i, false));
    json_put(&message, "id", json_sprintf("msg_%s", header->id));
    json_put(&message, "type", json_string("message"));
    json_put(&message, "role", json_string("assistant"));
    json_put(&message, "model", json_text_of(header->model));
    json_put(&message, "content", content);
    json_put(&message, "usage", usage_object(header->usage));
    return message;
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    (void)count;
    events_write_json(out, message_object(header, choices));
}

static void write_growth(buffer *out, const reply_header *header, const part_growth *grown) {
    static const char *const deltas[][2] = {[PART_REASONING] = {"thinking_delta", "thinking"},
                                            [PART_TEXT] = {"text_delta", "text"},
                                            [PART_CALL] = {"input_json_delta", "partial_json"}};
    const char *const *delta = deltas[grown->part->kind];
    json_int_t index = (json_int_t)grown->index;
    if (grown->begins)
        events_write(out, "content_block_start",
                     json_pack("{s:I, s:o}", "index", index, "content_block",
                               block_object(header, grown->part, grown->index, true)));
    if (grown->text.size)
        events_write(out, "content_block_delta",
                     json_pack("{s:I, s:{s:s, s:o}}", "index", index, "delta", "type", delta[0], delta[1],
                               json_text(grown->text.data, grown->text.size)));
    if (grown->ends)
        events_write(out, "content_block_stop", json_pack("{s:I}", "index", index));
}

static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    if (piece->first)
        events_write(out, "message_start", json_pack("{s:o}", "message", message_object(header, NULL)));
    for (size_t i = 0; i < piece->growth.count; i++)
        write_growth(out, header, &piece->growth.items[i]);
}

static json_t *error_object(const problem *why) {
    static const struct {
        int status;
        const char *type;
    } types[] = {{401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
                 {413, "request_too_large"},    {500, "api_error"},        {503, "overloaded_error"}};
    const char *type = "invalid_request_error";
    for (size_t i = 0; i < COUNT_OF(types); i++)
        type = types[i].status == why->status ? types[i].type : type;
    return json_pack("{s:s, s:{s:s, s:o}}", "type", "error", "error", "type", type, "message",
                     json_text_of(why->message));
}

static void write_problem(buffer *out, const problem *why) {
    events_write_json(out, error_object(why));
}

static void write_end(buffer *out, reply_header *header, const problem *why) {
    if (why) {
        events_write(out, "error", error_object(why));
        return;
    }
    events_write(out, "message_delta",
                 json_pack("{s:o, s:o}", "delta", stop_fields(header, header->choices), "usage",
                           usage_object(header->usage)));
    events_write(out, "message_stop", json_object());
}

const dialect anthropic_messages = {
    .read = read_request,
    .write_whole = write_whole,
    .write_piece = write_piece,
    .write_end = write_end,
    .write_problem = write_problem,
};
