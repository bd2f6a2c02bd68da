/* Writes the replies of POST /v1/responses. Nothing is stored. */
#include <string.h>

#include "server/events.h"
#include "server/fields.h"
#include "server/responses_request.h"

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

/* `empty` is for output_item.added, which is sent before the item's text. */
static json_t *item_object(const reply_header *header, size_t index, bool empty) {
    const reply_piece *piece = header->choices;
    const reply_part *part = &piece->parser->parts.items[index];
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
    bool cut_off =
        index + 1 == piece->parser->parts.count && (!piece->last || piece->finish == FINISH_LENGTH);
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
    for (size_t i = 0; ended && i < header->choices->parser->parts.count; i++)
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
    .read = responses_read_request,
    .write_whole = write_whole,
    .write_piece = write_piece,
    .write_end = write_end,
    .write_problem = problem_write,
    .write_waiting = write_waiting,
    .count_object = "response.input_tokens",
};
