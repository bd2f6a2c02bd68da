/* parse_reply TOKENIZER_FOLDER TEMPLATE.jinja < CASES.jsonl
 * Plays replies as if a model had written them, and answers each line with a line. A case has:
 *   "messages", "tools", "variables"   the request
 *   "shown"      tools to render in the prompt instead, for schemas that the template can't print
 *   "required"   true if the reply must be calls
 *   "schema"     a constraint on the answer
 *   "continues"  true to continue the last message
 *   "reply"      the text to play; the mask must allow each of its tokens, and then the end token
 * The answer has "prompt", "generic", and the reply's parts as [label, text]: "parts" if the parser gets
 * whole runs of text, and "streamed" if it gets single bytes. A refusal gives "error" instead of the parts.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "chat/grammar_sampler.h"
#include "chat/parser.h"
#include "grammar/matcher.h"

static error err;

static void check(bool ok) {
    if (!ok) {
        fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
}

static bool follow_grammar(reply_plan *plan, const token_list *tokens) {
    const tokenizer *tok = plan->format->tok;
    grammar_sampler *sampler = grammar_sampler_create(plan, &err);
    check(sampler);
    bool ok = true;
    for (size_t i = 0; ok && i <= tokens->count; i++) {
        int32_t token = i < tokens->count ? tokens->items[i] : tokenizer_eos(tok);
        if (grammar_sampler_restricts(sampler)) {
            const uint64_t *mask = grammar_sampler_mask(sampler, &err);
            ok = mask && (mask_allows(mask, token) ||
                          fail(&err, "token %zu, %s, is masked", i, tokenizer_bytes(tok, token).data));
        }
        ok = ok && grammar_sampler_accept(sampler, token, &err);
    }
    grammar_sampler_free(sampler);
    return ok;
}

static void add_run(reply_parser *parser, buffer *run, bool streamed) {
    for (size_t at = 0, size = streamed ? 1 : run->size; at < run->size; at += size)
        reply_parser_add_text(parser, run->data + at, size);
    buffer_truncate(run, 0);
}

static json_t *parse(const reply_plan *plan, const token_list *tokens, bool streamed) {
    const tokenizer *tok = plan->format->tok;
    reply_parser parser = {.plan = plan};
    buffer run = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        meta_string bytes = tokenizer_bytes(tok, tokens->items[i]);
        if (tokenizer_kind(tok, tokens->items[i]) != TOKEN_CONTROL) {
            buffer_append(&run, bytes.data, bytes.size);
            continue;
        }
        add_run(&parser, &run, streamed);
        reply_parser_add_token(&parser, tokens->items[i]);
    }
    add_run(&parser, &run, streamed);
    reply_parser_finish(&parser);
    check(!parser.failed || fail_memory(&err));
    json_t *parts = json_array();
    for (size_t i = 0; i < parser.parts.count; i++) {
        const reply_part *part = &parser.parts.items[i];
        const char *label = part->kind == PART_TEXT ? "text" : "reasoning";
        json_t *text = json_text(buffer_text(&part->text), part->text.size);
        parts = json_appended(parts, json_pack("[so]", part->name ? part->name : label, text));
    }
    reply_parser_free(&parser);
    buffer_free(&run);
    return parts;
}

static bool play(reply_plan *plan, const json_t *reply, json_t **result) {
    token_list tokens = {0};
    encode_options how = {.parse_special = true};
    check(tokenizer_encode(plan->format->tok, json_string_value(reply), json_string_length(reply), how,
                           &tokens, &err));
    bool ok = follow_grammar(plan, &tokens);
    if (ok) {
        json_put(result, "parts", parse(plan, &tokens, false));
        json_put(result, "streamed", parse(plan, &tokens, true));
    }
    free(tokens.items);
    return ok;
}

static json_t *answer(chat_format *format, const chat_template *chat, const json_t *request) {
    bool continues = json_is_true(json_member(request, "continues"));
    chat_input input = {.messages = json_member(request, "messages"),
                        .variables = json_member(request, "variables"),
                        .add_generation_prompt = !continues,
                        .continue_final_message = continues,
                        .bos_token = "",
                        .eos_token = ""};
    const json_t *schema = json_member(request, "schema"), *reply = json_member(request, "reply");
    reply_options options = {.tools = json_member(request, "tools"),
                             .choice =
                                 json_is_true(json_member(request, "required")) ? TOOLS_REQUIRED : TOOLS_AUTO,
                             .answer = {schema ? CONSTRAINT_SCHEMA : CONSTRAINT_NONE, .schema = schema}};
    reply_options shown = options;
    if (json_member(request, "shown"))
        shown.tools = json_member(request, "shown");
    chat_prompt prompt = {0};
    reply_setting setting;
    check(reply_render_prompt(format, chat, &input, &shown, &prompt, &setting, &err));
    json_t *result = json_pack("{s:o, s:b}", "prompt", json_text(prompt.text.data, prompt.text.size),
                               "generic", setting.generic_calls);
    reply_plan *plan = reply_plan_create(format, &options, setting, &err);
    if (!plan || (reply && !play(plan, reply, &result)))
        json_put(&result, "error", json_text_of(err.message));
    reply_plan_release(plan);
    chat_prompt_free(&prompt);
    return result;
}

int main(int argc, char **argv) {
    check(argc == 3 || fail(&err, "usage: parse_reply TOKENIZER_FOLDER TEMPLATE.jinja < CASES.jsonl"));
    metadata meta = {0};
    buffer source = {0};
    check(tokenizer_import(&meta, argv[1], 0, &err) && file_read_text(&source, argv[2], 1 << 20, &err));
    tokenizer *tok = tokenizer_load(&meta, &err);
    chat_template *chat = chat_template_compile(source.data, source.size, argv[2], &err);
    chat_format *format = tok && chat ? chat_format_create(tok, chat, &err) : NULL;
    check(format);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_parse(line, (size_t)size, "a case", &err);
        check(request);
        json_t *result = answer(format, chat, request);
        buffer out = {0};
        json_write(&out, result, 0);
        puts(buffer_text(&out));
        buffer_free(&out);
        json_decref(result);
        json_decref(request);
    }
    free(line);
    chat_format_free(format);
    chat_template_free(chat);
    tokenizer_free(tok);
    meta_free(&meta);
    buffer_free(&source);
    return 0;
}
