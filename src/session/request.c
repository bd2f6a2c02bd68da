#include "session/request.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/system.h"
#include "base/util.h"
#include "chat/history.h"
#include "session/request_defaults.h"

session_request session_request_defaults(const session *run) {
    session_request request = {.chat.add_generation_prompt = true,
                               .settings = {.max_tokens = INT_MAX, .sampling = run->defaults},
                               .choices = 1};
    request.settings.sampling.seed = system_random();
    if (run->chosen)
        request_defaults_apply(run->chosen, &request.settings);
    return request;
}

session_request session_request_greedy(const session *run, int max_tokens) {
    session_request request = session_request_defaults(run);
    request.settings.max_tokens = max_tokens;
    request.settings.sampling.temperature = 0;
    return request;
}

void session_request_set_stops(session_request *request, meta_string storage[REQUEST_MAX_STOPS],
                               const char *const *words, size_t count) {
    /* The engine refuses too many before it reads any. */
    for (size_t i = 0; i < MIN(count, REQUEST_MAX_STOPS); i++)
        storage[i] = (meta_string){words[i], strlen(words[i])};
    request->settings.stops = storage;
    request->settings.stop_count = count;
}

bool session_add_message(json_t *messages, const char *role, const char *content, size_t size, error *err) {
    json_t *message =
        json_pack("{soso}", "role", json_text(role, strlen(role)), "content", json_text(content, size));
    return json_array_append_new(messages, message) == 0 || fail_memory(err);
}

static bool has_known_role(const json_t *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (message_has_role(message, roles[i]))
            return true;
    return false;
}

static bool has_only_text(const json_t *message) {
    const json_t *content = json_member(message, "content");
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!json_member_string(json_array_get(content, i), "text"))
            return false;
    return !content || json_is_string(content) || json_is_array(content);
}

/* Many templates would leave such a message out without a word. */
static bool check_messages(const json_t *messages, error *err) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (!has_known_role(message))
            return fail_as(err, ERROR_USAGE,
                           "the role of message %zu must be system, developer, user, assistant or tool",
                           i + 1);
        if (!has_only_text(message))
            return fail_as(err, ERROR_USAGE, "the content of message %zu must be a string or text parts",
                           i + 1);
    }
    return json_array_size(messages) ||
           fail_as(err, ERROR_USAGE, "a conversation needs at least one message");
}

static const char *token_text(const tokenizer *tok, int32_t id) {
    return id == TOKEN_NONE ? NULL : tokenizer_bytes(tok, id).data;
}

static bool encode_conversation(const session *run, const session_request *request, token_list *out,
                                reply_setting *setting, error *err) {
    if (!run->chat)
        return fail_as(err, ERROR_USAGE, "%s", run->no_chat.message);
    chat_input input = request->chat;
    input.bos_token = token_text(run->tok, tokenizer_bos(run->tok));
    input.eos_token = token_text(run->tok, tokenizer_eos(run->tok));
    chat_prompt prompt = {0};
    uint64_t mark = account_mark();
    bool ok = check_messages(input.messages, err) &&
              reply_render_prompt(run->format, run->chat, &input, &request->wanted, &prompt, setting, err) &&
              image_inputs_encode(request->images, run->tok, &prompt, out, err);
    chat_prompt_free(&prompt);
    account_refund_to(mark);
    return ok;
}

static bool encode_text(const tokenizer *tok, meta_string text, token_list *out, error *err) {
    size_t before = out->count;
    encode_options how = {.add_special = true, .parse_special = true};
    if (!tokenizer_encode(tok, text.data, text.size, how, out, err))
        return false;
    int32_t start = tokenizer_bos(tok) != TOKEN_NONE ? tokenizer_bos(tok) : tokenizer_eos(tok);
    return out->count > before || start == TOKEN_NONE || array_push(out, start) || fail_memory(err);
}

bool session_encode(const session *run, const session_request *request, token_list *out,
                    reply_setting *setting, error *err) {
    *setting = (reply_setting){0};
    if (request->chat.messages)
        return encode_conversation(run, request, out, setting, err);
    if (request->text.data)
        return encode_text(run->tok, request->text, out, err);
    for (size_t i = 0; i < request->tokens->count; i++)
        if (!array_push(out, request->tokens->items[i]))
            return fail_memory(err);
    return true;
}
