/* POST /v1/completions */
#include <limits.h>
#include <math.h>

#include "server/fields.h"
#include "server/openai.h"

enum {
    DEFAULT_MAX_TOKENS = 16,
};

static const openai_names names = {"cmpl-", "text_completion", "text_completion"};

static const unsupported_field unsupported[] = {
    {"tools", {"[]"}}, {"tool_choice", {"\"none\"", "\"auto\""}}, {"reasoning_effort", {NULL}}, {0}};

static bool is_prompt(const json_t *value) {
    return json_is_string(value) || json_is_number(json_array_get(value, 0));
}

static bool read_prompts(const json_t *body, api_request *out, problem *why) {
    json_t *prompt = json_member(body, "prompt");
    out->prompts = is_prompt(prompt) ? json_pack("[O]", prompt) : json_incref(prompt);
    bool ok = json_array_size(out->prompts) > 0;
    for (size_t i = 0; ok && i < json_array_size(out->prompts); i++)
        ok = is_prompt(json_array_get(out->prompts, i));
    return ok ||
           refuse_field(why, "prompt", "must be a string, an array of token ids, or an array of either");
}

static bool read_request(const json_t *body, api_request *out, problem *why) {
    engine_request *settings = &out->settings;
    int best_of = 1;
    settings->max_tokens = DEFAULT_MAX_TOKENS;
    settings->logprobs = json_member(body, "logprobs");
    if (!openai_read_common(body, out, why) || !fields_check_unsupported(body, unsupported, why) ||
        !read_prompts(body, out, why) || !field_limit(body, "max_tokens", 0, &settings->max_tokens, why) ||
        !field_limit(body, "max_completion_tokens", 0, &settings->max_tokens, why) ||
        !field_int(body, "logprobs", 0, REQUEST_MAX_TOP_LOGPROBS, &settings->top_logprobs, why) ||
        !field_bool(body, "echo", &out->echo, why) || !field_int(body, "best_of", 0, INT_MAX, &best_of, why))
        return false;
    settings->prompt_logprobs = out->echo && settings->logprobs;
    return best_of <= out->choices ||
           refuse_field(why, "best_of", "above 'n' is not supported; leave it out");
}

/* Two tokens can have one name. The more likely one, which comes first, keeps it. */
static json_t *add_alternative(json_t *top, const tokenizer *tok, int32_t token, float logprob) {
    json_t *name = openai_token_name(tok, token);
    const char *key = json_string_value(name);
    size_t size = json_string_length(name);
    if (!json_object_getn(top, key, size) &&
        json_object_setn_new(top, key, size, openai_logprob(logprob)) != 0) {
        json_decref(top);
        top = NULL;
    }
    json_decref(name);
    return top;
}

/* The token itself is always among them. */
static json_t *alternatives(const tokenizer *tok, const scored_token *scored) {
    json_t *top = json_object();
    for (int i = 0; i < scored->top_count; i++)
        top = add_alternative(top, tok, scored->top[i].token, scored->top[i].logprob);
    return add_alternative(top, tok, scored->token, scored->logprob);
}

static json_t *logprobs_object(const reply_header *header, const reply_piece *piece) {
    if (!header->request->settings.logprobs)
        return json_null();
    json_t *tokens = json_array(), *logprobs = json_array(), *tops = json_array(), *offsets = json_array();
    for (size_t i = 0; i < piece->tokens.count; i++) {
        const scored_token *scored = &piece->tokens.items[i];
        bool unscored = isnan(scored->logprob);
        tokens = json_appended(tokens, openai_token_name(header->tok, scored->token));
        logprobs = json_appended(logprobs, unscored ? json_null() : openai_logprob(scored->logprob));
        tops = json_appended(tops, unscored ? json_null() : alternatives(header->tok, scored));
        offsets = json_appended(offsets, json_integer((json_int_t)scored->offset));
    }
    return json_pack("{s:o, s:o, s:o, s:o}", "tokens", tokens, "token_logprobs", logprobs, "top_logprobs",
                     tops, "text_offset", offsets);
}

static json_t *choice_object(const reply_header *header, const reply_piece *piece) {
    return json_pack("{s:i, s:o, s:o, s:s?}", "index", piece->choice, "text",
                     json_text(piece->text.data, piece->text.size), "logprobs",
                     logprobs_object(header, piece), "finish_reason", openai_finish_reason(piece));
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        list = json_appended(list, choice_object(header, &choices[i]));
    openai_write_whole(out, &names, header, list);
}

static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    openai_write_chunk(out, &names, header, choice_object(header, piece));
}

static void write_end(buffer *out, reply_header *header, const problem *why) {
    openai_write_end(out, &names, header, why);
}

const dialect openai_completions = {
    .read = read_request,
    .write_whole = write_whole,
    .write_piece = write_piece,
    .write_end = write_end,
    .write_problem = problem_write,
};
