/* POST /v1/chat/completions */
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "server/fields.h"
#include "server/openai.h"

static const openai_names names = {"chatcmpl-", "chat.completion", "chat.completion.chunk"};

static const unsupported_field unsupported[] = {{"echo", {"false"}}, {"best_of", {"1"}}, {0}};
static const unsupported_field unsupported_in_message[] = {
    {"tool_calls", {"[]"}}, {"function_call", {NULL}}, {"audio", {NULL}}, {0}};

static bool append_part(const json_t *part, buffer *text, problem *why) {
    const char *type = json_member_string(part, "type");
    if (type && strcmp(type, "text") != 0 && strcmp(type, "refusal") != 0)
        return refuse_field(why, "content", "has a part of type '%.40s', but only text is supported", type);
    const json_t *words = type ? json_member(part, type) : NULL;
    if (!json_is_string(words))
        return refuse_field(why, "content", "has a part that is not {\"type\": \"text\", \"text\": STRING}");
    buffer_append(text, json_string_value(words), json_string_length(words));
    return true;
}

/* Templates of text models expect one string, so parts are joined, a line each. */
static bool read_content(const json_t *content, buffer *text, problem *why) {
    if (json_is_string(content))
        buffer_append(text, json_string_value(content), json_string_length(content));
    else if (!json_is_array(content))
        return refuse_field(why, "content", "must be a string or an array of parts");
    for (size_t i = 0; i < json_array_size(content); i++) {
        if (i > 0)
            buffer_putc(text, '\n');
        if (!append_part(json_array_get(content, i), text, why))
            return false;
    }
    return !text->failed || refuse_memory(why);
}

/* The role as templates know it, or NULL. */
static const char *template_role(const char *role) {
    static const char *const roles[][2] = {
        {"system", "system"}, {"developer", "system"}, {"user", "user"}, {"assistant", "assistant"}};
    for (size_t i = 0; role && i < COUNT_OF(roles); i++)
        if (strcmp(role, roles[i][0]) == 0)
            return roles[i][1];
    return NULL;
}

static bool add_message(const json_t *message, json_t *messages, problem *why) {
    const char *role = template_role(json_member_string(message, "role")), *name = NULL;
    if (!role)
        return refuse_field(why, "role", "must be system, developer, user or assistant");
    const json_t *content = json_member(message, "content");
    bool may_be_empty = strcmp(role, "assistant") == 0;
    buffer text = {0};
    bool ok = fields_check_unsupported(message, unsupported_in_message, why) &&
              field_string(message, "name", &name, why) &&
              ((may_be_empty && !content) || read_content(content, &text, why));
    if (ok) {
        json_t *plain = json_pack("{s:s, s:s%, s:s*}", "role", role, "content", buffer_text(&text), text.size,
                                  "name", name);
        ok = json_array_append_new(messages, plain) == 0 || refuse_memory(why);
    }
    buffer_free(&text);
    return ok;
}

/* Makes a refusal of a message's field say which message it is. */
static bool blame_message(problem *why, size_t index) {
    if (why->status != 400)
        return false;
    problem inner = *why;
    char field[sizeof inner.param];
    snprintf(field, sizeof field, "messages[%zu].%.24s", index, inner.param);
    refuse_field(why, field, "%s", strchr(inner.message, ' ') + 1);
    why->code = inner.code;
    return false;
}

static bool read_conversation(const json_t *body, api_request *out, problem *why) {
    const json_t *messages = json_member(body, "messages");
    if (json_array_size(messages) == 0)
        return refuse_field(why, "messages", "must be an array of at least one message");
    out->messages = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!add_message(json_array_get(messages, i), out->messages, why))
            return blame_message(why, i);
    chat_input *chat = &out->chat;
    if (!field_bool(body, "continue_final_message", &chat->continue_final_message, why))
        return false;
    chat->add_generation_prompt = !chat->continue_final_message;
    return field_bool(body, "add_generation_prompt", &chat->add_generation_prompt, why) &&
           field_object(body, "chat_template_kwargs", &chat->variables, why);
}

static bool read_request(const json_t *body, api_request *out, problem *why) {
    engine_request *settings = &out->settings;
    if (!openai_read_common(body, out, why) || !fields_check_unsupported(body, unsupported, why) ||
        !read_conversation(body, out, why) ||
        !field_limit(body, "max_tokens", 1, &settings->max_tokens, why) ||
        !field_limit(body, "max_completion_tokens", 1, &settings->max_tokens, why) ||
        !field_bool(body, "logprobs", &settings->logprobs, why) ||
        !field_int(body, "top_logprobs", 0, REQUEST_MAX_TOP_LOGPROBS, &settings->top_logprobs, why))
        return false;
    return settings->logprobs || settings->top_logprobs == 0 ||
           refuse_field(why, "top_logprobs", "needs 'logprobs' to be true");
}

/* `alternatives` is NULL to leave them out. */
static json_t *token_object(const tokenizer *tok, int32_t token, float logprob, json_t *alternatives) {
    meta_string text = tokenizer_bytes(tok, token);
    json_t *bytes = json_array();
    for (size_t i = 0; i < text.size; i++)
        bytes = json_appended(bytes, json_integer((uint8_t)text.data[i]));
    return json_pack("{s:o, s:o, s:o, s:o*}", "token", openai_token_name(tok, token), "logprob",
                     openai_logprob(logprob), "bytes", bytes, "top_logprobs", alternatives);
}

static json_t *logprobs_object(const reply_header *header, const reply_piece *piece) {
    if (!header->request->settings.logprobs)
        return json_null();
    json_t *content = json_array();
    for (size_t i = 0; i < piece->tokens.count; i++) {
        const scored_token *scored = &piece->tokens.items[i];
        json_t *top = json_array();
        for (const token_logprob *other = scored->top; other < scored->top + scored->top_count; other++)
            top = json_appended(top, token_object(header->tok, other->token, other->logprob, NULL));
        content = json_appended(content, token_object(header->tok, scored->token, scored->logprob, top));
    }
    return json_pack("{s:o, s:n}", "content", content, "refusal");
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    json_t *list = json_array();
    for (const reply_piece *piece = choices; piece < choices + count; piece++) {
        json_t *message = json_pack("{s:s, s:o, s:n}", "role", "assistant", "content",
                                    json_text(piece->text.data, piece->text.size), "refusal");
        list = json_appended(list, json_pack("{s:i, s:o, s:o, s:s}", "index", piece->choice, "message",
                                             message, "logprobs", logprobs_object(header, piece),
                                             "finish_reason", openai_finish_reason(piece)));
    }
    openai_write_whole(out, &names, header, list);
}

static void write_delta(buffer *out, const reply_header *header, int choice, json_t *delta, json_t *logprobs,
                        const char *finish) {
    openai_write_chunk(out, &names, header,
                       json_pack("{s:i, s:o, s:o, s:s?}", "index", choice, "delta", delta, "logprobs",
                                 logprobs, "finish_reason", finish));
}

/* The role, the content and the finish each get a chunk of their own, as they do at OpenAI. */
static void write_piece(buffer *out, const reply_header *header, const reply_piece *piece) {
    if (piece->first)
        write_delta(out, header, piece->choice, json_pack("{s:s, s:s}", "role", "assistant", "content", ""),
                    json_null(), NULL);
    if (piece->text.size > 0 || piece->tokens.count > 0)
        write_delta(out, header, piece->choice,
                    json_pack("{s:o}", "content", json_text(piece->text.data, piece->text.size)),
                    logprobs_object(header, piece), NULL);
    if (piece->last)
        write_delta(out, header, piece->choice, json_object(), json_null(), openai_finish_reason(piece));
}

static void write_end(buffer *out, const reply_header *header, const problem *why) {
    openai_write_end(out, &names, header, why);
}

const dialect openai_chat = {read_request, write_whole, write_piece, write_end};
