/* parse_reply TOKENIZER_FOLDER TEMPLATE.jinja < {"messages", "tools", "variables", "reply"}
 * Plays the reply as if a model had written it after that conversation: each token must pass the grammar.
 * Prints the prompt and the reply's parts. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "chat/grammar_sampler.h"
#include "chat/parser.h"

static error err;

static void check(bool ok) {
    if (!ok) {
        fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
}

static json_t *play(reply_plan *plan, const tokenizer *tok, const json_t *reply) {
    token_list tokens = {0};
    encode_options how = {.parse_special = true};
    check(tokenizer_encode(tok, json_string_value(reply), json_string_length(reply), how, &tokens, &err));
    grammar_sampler *sampler = grammar_sampler_create(plan, &err);
    check(sampler);
    reply_parser parser = {.plan = plan};
    for (size_t i = 0; i < tokens.count; i++) {
        meta_string bytes = tokenizer_bytes(tok, tokens.items[i]);
        check(grammar_sampler_accept(sampler, tokens.items[i], &err) ||
              fail_in(&err, "token %zu, %s", i, bytes.data));
        if (tokenizer_kind(tok, tokens.items[i]) != TOKEN_CONTROL)
            reply_parser_add_text(&parser, bytes.data, bytes.size);
        reply_parser_add_token(&parser, tokens.items[i]);
    }
    check(grammar_sampler_accept(sampler, tokenizer_eos(tok), &err));
    reply_parser_finish(&parser);
    json_t *parts = json_array();
    for (size_t i = 0; i < parser.parts.count; i++) {
        const reply_part *part = &parser.parts.items[i];
        const char *label = part->kind == PART_TEXT ? "text" : "reasoning";
        json_t *value = part->name ? reply_part_arguments(part) : json_text(part->text.data, part->text.size);
        parts = json_appended(parts, json_pack("[s, o?]", part->name ? part->name : label, value));
    }
    reply_parser_free(&parser);
    grammar_sampler_free(sampler);
    free(tokens.items);
    return parts;
}

int main(int argc, char **argv) {
    check(argc == 3 || fail(&err, "usage: parse_reply TOKENIZER_FOLDER TEMPLATE.jinja < REQUEST.json"));
    metadata meta = {0};
    buffer source = {0}, out = {0};
    check(tokenizer_import(&meta, argv[1], 0, &err) && file_read_text(&source, argv[2], 1 << 20, &err));
    tokenizer *tok = tokenizer_load(&meta, &err);
    chat_template *chat = chat_template_compile(source.data, source.size, argv[2], &err);
    json_t *request = json_read_object("-", &err);
    chat_format *format = tok && chat && request ? chat_format_create(tok, chat, &err) : NULL;
    check(format);
    chat_input input = {.messages = json_member(request, "messages"),
                        .variables = json_member(request, "variables"),
                        .add_generation_prompt = true,
                        .bos_token = "",
                        .eos_token = ""};
    reply_options options = {.tools = json_member(request, "tools")};
    chat_prompt prompt = {0};
    reply_setting setting;
    check(reply_render_prompt(format, chat, &input, &options, &prompt, &setting, &err));
    reply_plan *plan = reply_plan_create(format, &options, setting, &err);
    check(plan);
    const json_t *reply = json_member(request, "reply");
    json_t *result =
        json_pack("{s:o, s:b, s:o*}", "prompt", json_text(prompt.text.data, prompt.text.size), "generic",
                  setting.generic_calls, "parts", reply ? play(plan, tok, reply) : NULL);
    json_write(&out, result, 0);
    puts(buffer_text(&out));
    json_decref(result);
    reply_plan_release(plan);
    chat_prompt_free(&prompt);
    chat_format_free(format);
    json_decref(request);
    chat_template_free(chat);
    tokenizer_free(tok);
    meta_free(&meta);
    buffer_free(&source);
    buffer_free(&out);
    return 0;
}
