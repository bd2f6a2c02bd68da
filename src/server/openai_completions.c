/* POST /v1/completions */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "server/fields.h"
#include "server/openai.h"
#include "session/request_defaults.h"

enum {
    DEFAULT_MAX_TOKENS = 16,
};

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

static bool read_suffix(const json_t *body, api_request *out, problem *why) {
    meta_string suffix = {0};
    if (!field_text(body, "suffix", &suffix, why))
        return false;
    bool are_texts = !out->echo;
    for (size_t i = 0; i < json_array_size(out->prompts); i++)
        are_texts &= json_is_string(json_array_get(out->prompts, i));
    return !suffix.size ||
           (are_texts ? openai_fill_middle(suffix, "suffix", out, why)
                      : refuse_field(why, "suffix", "can't go with 'echo' or with token ids"));
}

static bool read_request(const json_t *body, api_request *out, problem *why) {
    engine_request *settings = &out->settings;
    int best_of = 1;
    if (!out->run->chosen || out->run->chosen->max_tokens == INT_MIN)
        settings->max_tokens = DEFAULT_MAX_TOKENS;
    settings->logprobs = json_member(body, "logprobs");
    if (!openai_read_common(body, out, why) || !fields_check_unsupported(body, unsupported, why) ||
        !read_prompts(body, out, why) || !field_limit(body, "max_tokens", 0, &settings->max_tokens, why) ||
        !field_limit(body, "max_completion_tokens", 0, &settings->max_tokens, why) ||
        !field_int(body, "logprobs", 0, REQUEST_MAX_TOP_LOGPROBS, &settings->top_logprobs, why) ||
        !field_bool(body, "echo", &out->echo, why) ||
        !field_int(body, "best_of", 0, INT_MAX, &best_of, why) || !read_suffix(body, out, why))
        return false;
    settings->prompt_logprobs = out->echo && settings->logprobs;
    return best_of <= out->choices ||
           refuse_field(why, "best_of", "above 'n' is not supported; leave it out");
}

static bool have_one_name(const tokenizer *tok, int32_t a, int32_t b) {
    meta_string first = tokenizer_bytes(tok, a), second = tokenizer_bytes(tok, b);
    return first.size == second.size && (!first.size || memcmp(first.data, second.data, first.size) == 0);
}

/* The token itself is always among them. Of two tokens with one name, the more likely keeps it. */
static void write_alternatives(buffer *out, const tokenizer *tok, const reply_piece *piece,
                               const scored_token *scored) {
    token_logprob all[REQUEST_MAX_TOP_LOGPROBS + 1];
    for (size_t i = 0; i < scored->top_count; i++)
        all[i] = piece->alternatives.items[scored->first_top + i];
    all[scored->top_count] = (token_logprob){scored->token, scored->logprob};
    for (size_t i = 0; i <= scored->top_count; i++) {
        size_t namesake = 0;
        while (namesake < i && !have_one_name(tok, all[namesake].token, all[i].token))
            namesake++;
        if (namesake < i)
            continue;
        buffer_putc(out, i ? ',' : '{');
        openai_write_token(out, tok, all[i].token);
        buffer_putc(out, ':');
        openai_write_logprob(out, all[i].logprob);
    }
    buffer_putc(out, '}');
}

typedef enum column {
    COLUMN_TOKENS,
    COLUMN_LOGPROBS,
    COLUMN_ALTERNATIVES,
    COLUMN_OFFSETS,
    COLUMN_COUNT,
} column;

static void write_cell(buffer *out, const tokenizer *tok, const reply_piece *piece,
                       const scored_token *scored, column which) {
    if (which == COLUMN_TOKENS)
        openai_write_token(out, tok, scored->token);
    else if (which == COLUMN_OFFSETS)
        buffer_printf(out, "%zu", scored->offset);
    else if (isnan(scored->logprob))
        buffer_puts(out, "null");
    else if (which == COLUMN_LOGPROBS)
        openai_write_logprob(out, scored->logprob);
    else
        write_alternatives(out, tok, piece, scored);
}

static void write_logprobs(buffer *out, const tokenizer *tok, const reply_piece *piece) {
    static const char *const keys[COLUMN_COUNT] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    for (column which = 0; which < COLUMN_COUNT; which++) {
        buffer_printf(out, "%c\"%s\":[", which ? ',' : '{', keys[which]);
        for (size_t i = 0; i < piece->tokens.count; i++) {
            buffer_puts(out, i ? "," : "");
            write_cell(out, tok, piece, &piece->tokens.items[i], which);
        }
        buffer_putc(out, ']');
    }
    buffer_putc(out, '}');
}

static const openai_names names = {"cmpl-", "text_completion", "text_completion", write_logprobs};

static json_t *choice_object(const reply_header *header, const reply_piece *piece) {
    (void)header;
    return json_pack("{s:i, s:o, s:s?}", "index", piece->choice, "text",
                     json_text(piece->text.data, piece->text.size), "finish_reason",
                     openai_finish_reason(piece));
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    openai_write_whole(out, &names, header, choices, count, choice_object);
}

static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    openai_write_chunk(out, &names, header, choice_object(header, piece), piece);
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
