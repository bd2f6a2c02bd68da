/* POST /v1/responses, without stored state */
#include <string.h>

#include "server/conversation.h"
#include "server/events.h"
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

static bool read_request(const json_t *body, api_request *out, problem *why) {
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

typedef struct item_names {
    const char *id_prefix;
    const char *events; /* response.EVENTS.delta and response.EVENTS.done; also the type of its content; NULL
                           if it has none */
    const char *key;    /* of its whole text */
} item_names;

static const item_names reasoning_names = {"rs", "reasoning_text", "text"},
                        text_names = {"msg", "output_text", "text"},
                        function_names = {"fc", "function_call_arguments", "arguments"},
                        custom_names = {"ctc", "custom_tool_call_input", "input"},
                        search_names = {"tsc", NULL, "arguments"};

static const item_names *names_of(const reply_header *header, const reply_part *part) {
    if (part->kind != PART_CALL)
        return part->kind == PART_TEXT ? &text_names : &reasoning_names;
    const json_t *fields = json_object_get(header->request->call_fields, part->name);
    if (field_is(fields, "type", "tool_search_call"))
        return &search_names;
    return field_is(fields, "type", "function_call") ? &function_names : &custom_names;
}

static json_t *whole_text(const item_names *names, const reply_part *part) {
    if (names != &custom_names)
        return events_part_text(part);
    json_t *arguments = reply_part_arguments(part), *input = json_incref(json_member(arguments, "input"));
    json_decref(arguments);
    return input ? input : json_string("");
}

static json_t *content_object(const reply_part *part, bool empty) {
    json_t *text = empty ? json_string("") : events_part_text(part);
    if (part->kind == PART_REASONING)
        return json_pack("{s:s, s:o}", "type", reasoning_names.events, "text", text);
    return json_pack("{s:s, s:o, s:[], s:[]}", "type", text_names.events, "text", text, "annotations",
                     "logprobs");
}

/* A stream starts each item empty. */
static json_t *item_object(const reply_header *header, size_t index, bool empty) {
    const reply_piece *piece = header->choices;
    const reply_part *part = &piece->parser.parts.items[index];
    const item_names *names = names_of(header, part);
    json_t *item;
    if (part->kind == PART_CALL) {
        item = json_copy(json_object_get(header->request->call_fields, part->name));
        json_put(&item, "call_id", events_part_id("call", header, 0, index));
        if (names == &search_names) {
            json_t *arguments = empty ? NULL : reply_part_arguments(part);
            json_put(&item, names->key, arguments ? arguments : json_object());
        } else {
            json_put(&item, names->key, empty ? json_string("") : whole_text(names, part));
        }
    } else {
        item = part->kind == PART_TEXT ? json_pack("{s:s, s:s}", "type", "message", "role", "assistant")
                                       : json_pack("{s:s, s:[]}", "type", "reasoning", "summary");
        json_put(&item, "content", empty ? json_array() : json_pack("[o]", content_object(part, false)));
    }
    bool cut_off = index + 1 == piece->parser.parts.count && (!piece->last || piece->finish == FINISH_LENGTH);
    const char *status = cut_off ? "incomplete" : "completed";
    json_put(&item, "id", events_part_id(names->id_prefix, header, 0, index));
    json_put(&item, "status", json_string(empty ? "in_progress" : status));
    return item;
}

static json_t *usage_object(const reply_header *header) {
    token_counts usage = header->usage;
    return json_pack("{s:i, s:{s:i, s:i}, s:i, s:{s:i}, s:i}", "input_tokens", usage.prompt,
                     "input_tokens_details", "cached_tokens", usage.cached, "cache_write_tokens", 0,
                     "output_tokens", usage.generated, "output_tokens_details", "reasoning_tokens",
                     header->reasoning_tokens, "total_tokens", usage.prompt + usage.generated);
}

/* The request's own value, or else `fallback`, which it takes over. */
static void echo(json_t **response, const json_t *body, const char *key, json_t *fallback) {
    json_t *given = json_member(body, key);
    json_put(response, key, json_incref(given ? given : fallback));
    json_decref(fallback);
}

/* A function tool in a reply has these two members, even if the request left them out. */
static json_t *echoed_tools(const json_t *given) {
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *tool = json_copy(json_array_get(given, i));
        if (field_is(tool, "type", "function")) {
            echo(&tool, tool, "strict", json_false());
            echo(&tool, tool, "parameters", json_null());
        }
        tools = json_appended(tools, tool);
    }
    return tools;
}

static json_t *response_object(const reply_header *header, const char *status) {
    const json_t *body = header->request->body;
    const sampling *how = &header->request->settings.sampling;
    bool ended = strcmp(status, "in_progress") != 0;
    json_t *output = json_array();
    for (size_t i = 0; ended && i < header->choices->parser.parts.count; i++)
        output = json_appended(output, item_object(header, i, false));
    json_t *cut =
        strcmp(status, "incomplete") == 0 ? json_pack("{s:s}", "reason", "max_output_tokens") : json_null();
    json_t *response =
        json_pack("{s:s+, s:s, s:I, s:s, s:o, s:o, s:n, s:o, s:o*, s:o, s:b}", "id", "resp_", header->id,
                  "object", "response", "created_at", (json_int_t)header->created, "status", status, "model",
                  json_text_of(header->model), "output", output, "error", "incomplete_details", cut, "usage",
                  ended ? usage_object(header) : NULL, "tools", echoed_tools(json_member(body, "tools")),
                  "store", false);
    echo(&response, body, "instructions", json_null());
    echo(&response, body, "max_output_tokens", json_null());
    echo(&response, body, "metadata", json_object());
    echo(&response, body, "parallel_tool_calls", json_true());
    echo(&response, body, "tool_choice", json_string("auto"));
    echo(&response, body, "text", json_pack("{s:{s:s}}", "format", "type", "text"));
    echo(&response, body, "temperature", json_real(how->temperature));
    echo(&response, body, "top_p", json_real(how->top_p));
    return response;
}

static const char *final_status(const reply_header *header) {
    return header->choices->finish == FINISH_LENGTH ? "incomplete" : "completed";
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    (void)choices;
    (void)count;
    events_write_json(out, response_object(header, final_status(header)));
}

/* The event is named response.SUBJECT or response.SUBJECT.VERB. */
static void write_event(buffer *out, reply_header *header, const char *subject, const char *verb,
                        json_t *fields) {
    char type[64];
    snprintf(type, sizeof type, "response.%s%s%s", subject, verb ? "." : "", verb ? verb : "");
    json_put(&fields, "sequence_number", json_integer(header->events_sent++));
    events_write(out, type, fields);
}

static void write_item(buffer *out, reply_header *header, size_t index, bool empty) {
    write_event(out, header, "output_item", empty ? "added" : "done",
                json_pack("{s:I, s:o}", "output_index", (json_int_t)index, "item",
                          item_object(header, index, empty)));
}

/* The fields of an event within an item, with `value`, which it takes over. */
static json_t *within(const reply_header *header, const part_growth *grown, const char *key, json_t *value) {
    const reply_part *part = grown->part;
    json_t *fields = json_pack("{s:o, s:I, s:o}", "item_id",
                               events_part_id(names_of(header, part)->id_prefix, header, 0, grown->index),
                               "output_index", (json_int_t)grown->index, key, value);
    if (part->kind != PART_CALL)
        json_put(&fields, "content_index", json_integer(0));
    if (part->kind == PART_TEXT && strcmp(key, "part") != 0)
        json_put(&fields, "logprobs", json_array());
    if (strcmp(key, "arguments") == 0)
        echo(&fields, json_object_get(header->request->call_fields, part->name), "name", json_null());
    return fields;
}

static void write_growth(buffer *out, reply_header *header, const part_growth *grown) {
    const reply_part *part = grown->part;
    const item_names *names = names_of(header, part);
    bool has_content = part->kind != PART_CALL;
    if (grown->begins)
        write_item(out, header, grown->index, true);
    if (grown->begins && has_content)
        write_event(out, header, "content_part", "added",
                    within(header, grown, "part", content_object(part, true)));
    /* A custom tool's input is known only once the JSON around it is whole. */
    if (names->events && (names == &custom_names ? grown->ends : grown->text.size > 0)) {
        json_t *delta =
            names == &custom_names ? whole_text(names, part) : json_text(grown->text.data, grown->text.size);
        write_event(out, header, names->events, "delta", within(header, grown, "delta", delta));
    }
    if (!grown->ends)
        return;
    if (names->events)
        write_event(out, header, names->events, "done",
                    within(header, grown, names->key, whole_text(names, part)));
    if (has_content)
        write_event(out, header, "content_part", "done",
                    within(header, grown, "part", content_object(part, false)));
    write_item(out, header, grown->index, false);
}

static void write_state(buffer *out, reply_header *header, const char *event, json_t *response) {
    write_event(out, header, event, NULL, json_pack("{s:o}", "response", response));
}

static void write_start(buffer *out, reply_header *header) {
    if (header->events_sent > 0)
        return;
    write_state(out, header, "created", response_object(header, "in_progress"));
    write_state(out, header, "in_progress", response_object(header, "in_progress"));
}

/* Codex ignores comment lines, and gives up after five minutes without an event. */
static void write_waiting(buffer *out, reply_header *header) {
    if (header->events_sent > 0)
        write_state(out, header, "in_progress", response_object(header, "in_progress"));
    write_start(out, header);
}

static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    write_start(out, header);
    for (size_t i = 0; i < piece->growth.count; i++)
        write_growth(out, header, &piece->growth.items[i]);
}

static void write_end(buffer *out, reply_header *header, const problem *why) {
    const char *status = why ? "failed" : final_status(header);
    json_t *response = response_object(header, status);
    if (why)
        json_put(&response, "error",
                 json_pack("{s:s, s:o}", "code", why->status == 400 ? "invalid_prompt" : "server_error",
                           "message", json_text_of(why->message)));
    write_start(out, header);
    write_state(out, header, status, response);
}

const dialect openai_responses = {
    .read = read_request,
    .write_whole = write_whole,
    .write_piece = write_piece,
    .write_end = write_end,
    .write_problem = problem_write,
    .write_waiting = write_waiting,
    .count_object = "response.input_tokens",
};
