/* POST /v1/chat/completions */

#include "server/conversation.h"
#include "server/events.h"
#include "server/fields.h"
#include "server/openai.h"

static const unsupported_field unsupported[] = {
    {"echo", {"false"}}, {"best_of", {"1"}}, {"suffix", {"\"\""}}, {0}};
static const unsupported_field unsupported_in_message[] = {{"function_call", {NULL}}, {"audio", {NULL}}, {0}};

static bool read_call(const json_t *call, api_request *out, problem *why) {
    const char *id, *name;
    return field_needed(call, "id", &id, why) &&
           field_needed(json_member(call, "function"), "name", &name, why) &&
           conversation_add_call(conversation_last(out), id, name, function_member(call, "arguments"), why);
}

static bool read_assistant(const json_t *given, json_t *message, api_request *out, problem *why) {
    const char *field = json_member(given, "reasoning_content") ? "reasoning_content" : "reasoning";
    const json_t *content = json_member(given, "content"), *reasoning = json_member(given, field);
    return (!content || conversation_extend(out, message, "content", content, "content", why)) &&
           (!reasoning || conversation_extend(out, message, "reasoning_content", reasoning, field, why)) &&
           conversation_read_each(given, "tool_calls", read_call, out, why);
}

static bool read_message(const json_t *given, api_request *out, problem *why) {
    const char *role = conversation_role(json_member_string(given, "role")), *name = NULL, *id;
    const json_t *content = json_member(given, "content");
    if (field_is(given, "role", "tool"))
        return field_needed(given, "tool_call_id", &id, why) &&
               conversation_add_result(out, id, given, "content", why);
    if (!role)
        return refuse_field(why, "role", "must be system, developer, user, assistant or tool");
    if (!fields_check_unsupported(given, unsupported_in_message, why) ||
        !field_string(given, "name", &name, why))
        return false;
    json_t *message = conversation_add(out, role, why);
    if (!message || (name && json_object_set_new(message, "name", json_string(name)) != 0))
        return refuse_memory(why);
    return field_is(given, "role", "assistant")
               ? read_assistant(given, message, out, why)
               : conversation_extend(out, message, "content", content, "content", why);
}

static bool read_tool(const json_t *tool, api_request *out, problem *why) {
    if (!field_is(tool, "type", "function"))
        return refuse_field(why, "type", "must be \"function\"");
    return conversation_add_tool(out, function_name(tool), json_member(tool, "function"), "parameters", why);
}

static bool read_conversation(const json_t *body, api_request *out, problem *why) {
    if (json_array_size(json_member(body, "messages")) == 0)
        return refuse_field(why, "messages", "must be an array of at least one message");
    if (!conversation_read_each(body, "tools", read_tool, out, why) ||
        !conversation_read_history(body, "messages", read_message, out, why) ||
        !conversation_read_choice(body, out, why))
        return false;
    chat_input *chat = &out->chat;
    if (!field_bool(body, "continue_final_message", &chat->continue_final_message, why))
        return false;
    chat->add_generation_prompt = !chat->continue_final_message;
    /* This API can't load a tool later. */
    conversation_list_deferred_tools(out);
    /* OpenRouter's clients send the effort as /v1/responses does. */
    bool nested = !json_member(body, "reasoning_effort");
    return field_bool(body, "add_generation_prompt", &chat->add_generation_prompt, why) &&
           conversation_read_thinking(body, nested ? json_member(body, "reasoning") : body,
                                      nested ? "effort" : "reasoning_effort", out, why);
}

static bool read_request(const json_t *body, api_request *out, problem *why) {
    engine_request *settings = &out->settings;
    return openai_read_common(body, out, why) && fields_check_unsupported(body, unsupported, why) &&
           read_conversation(body, out, why) &&
           field_limit(body, "max_tokens", 1, &settings->max_tokens, why) &&
           field_limit(body, "max_completion_tokens", 1, &settings->max_tokens, why) &&
           openai_read_logprobs(body, out, why);
}

static void write_logprobs(buffer *out, const tokenizer *tok, const reply_piece *piece) {
    buffer_puts(out, "{\"content\":");
    openai_write_scored_tokens(out, tok, piece);
    buffer_puts(out, ",\"refusal\":null}");
}

static const openai_names names = {"chatcmpl-", "chat.completion", "chat.completion.chunk", write_logprobs};

static const char *part_key(const reply_part *part) {
    return part->kind == PART_TEXT ? "content" : "reasoning_content";
}

/* Takes over `arguments`. */
static json_t *call_object(const reply_header *header, const reply_piece *piece, size_t index,
                           json_t *arguments) {
    return json_pack("{s:o, s:s, s:{s:s, s:o}}", "id", events_part_id("call", header, piece->choice, index),
                     "type", "function", "function", "name", piece->parser->parts.items[index].name,
                     "arguments", arguments);
}

static json_t *message_object(const reply_header *header, const reply_piece *piece) {
    json_t *message = json_pack("{s:s, s:s, s:n}", "role", "assistant", "content", "", "refusal"),
           *calls = json_array();
    for (size_t i = 0; i < piece->parser->parts.count; i++) {
        const reply_part *part = &piece->parser->parts.items[i];
        if (part->kind == PART_CALL)
            calls = json_appended(calls, call_object(header, piece, i, events_part_text(part)));
        else if (json_string_length(json_object_get(message, part_key(part))) == 0)
            json_put(&message, part_key(part), reply_parser_joined(piece->parser, part->kind));
    }
    if (calls && json_array_size(calls) == 0) {
        json_decref(calls);
        return message;
    }
    if (json_string_length(json_object_get(message, "content")) == 0)
        json_put(&message, "content", json_null());
    json_put(&message, "tool_calls", calls);
    return message;
}

static json_t *choice_object(const reply_header *header, const reply_piece *piece) {
    return json_pack("{s:i, s:o, s:s}", "index", piece->choice, "message", message_object(header, piece),
                     "finish_reason", openai_finish_reason(piece));
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    openai_write_whole(out, &names, header, choices, count, choice_object);
}

/* `scored` is NULL for a chunk without log probabilities. */
static void write_delta(buffer *out, const reply_header *header, int choice, json_t *delta,
                        const reply_piece *scored, const char *finish) {
    openai_write_chunk(
        out, &names, header,
        json_pack("{s:i, s:o, s:s?}", "index", choice, "delta", delta, "finish_reason", finish), scored);
}

static json_t *delta_object(const reply_header *header, const reply_piece *piece, const part_growth *grown) {
    json_t *text = json_text(grown->text.data, grown->text.size);
    if (grown->part->kind != PART_CALL)
        return json_pack("{s:o}", part_key(grown->part), text);
    json_t *call = grown->begins ? call_object(header, piece, grown->index, text)
                                 : json_pack("{s:{s:o}}", "function", "arguments", text);
    size_t first_call = 0;
    while (piece->parser->parts.items[first_call].kind != PART_CALL)
        first_call++;
    json_put(&call, "index", json_integer((json_int_t)(grown->index - first_call)));
    return json_pack("{s:[o]}", "tool_calls", call);
}

/* The role, the content and the finish each get a chunk of their own, as they do at OpenAI. */
static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    if (piece->first)
        write_delta(out, header, piece->choice, json_pack("{s:s, s:s}", "role", "assistant", "content", ""),
                    NULL, NULL);
    bool scores_due = piece->tokens.count > 0;
    for (size_t i = 0; i < piece->growth.count; i++) {
        const part_growth *grown = &piece->growth.items[i];
        if (!grown->begins && !grown->text.size)
            continue;
        write_delta(out, header, piece->choice, delta_object(header, piece, grown), scores_due ? piece : NULL,
                    NULL);
        scores_due = false;
    }
    if (scores_due)
        write_delta(out, header, piece->choice, json_pack("{s:s}", "content", ""), piece, NULL);
    if (piece->last)
        write_delta(out, header, piece->choice, json_object(), NULL, openai_finish_reason(piece));
}

static void write_end(buffer *out, reply_header *header, const problem *why) {
    openai_write_end(out, &names, header, why);
}

const dialect openai_chat = {
    .read = read_request,
    .write_whole = write_whole,
    .write_piece = write_piece,
    .write_end = write_end,
    .write_problem = problem_write,
};
