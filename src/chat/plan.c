#include "chat/plan.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "chat/parser.h"
#include "chat/rules.h"

static int thinking_budget(const chat_format *format, const reply_options *options, reply_opening opening) {
    if (opening != OPENING_MAY_THINK && opening != OPENING_THINKING)
        return INT_MAX;
    if (options->limits_thinking)
        return options->thinking_budget;
    int tokens = options->effort ? reply_effort_tokens(options->effort) : INT_MAX;
    return tokens > 0 && format->takes_effort ? INT_MAX : tokens;
}

/* Unlike encoding, this never adds the space that some tokenizers put before a text. */
static bool spell_closing(reply_plan *plan, error *err) {
    const chat_format *format = plan->format;
    const char *text = format->thinking.close.forms[0];
    for (size_t size; *text; text += size) {
        int32_t token = is_symbol(*text) ? symbol_token(&format->symbols, *text) : TOKEN_NONE;
        size = token == TOKEN_NONE ? strlen(text) : 1;
        while (token == TOKEN_NONE && size && (token = tokenizer_find(format->tok, text, size)) == TOKEN_NONE)
            size--;
        if (!size)
            return fail_as(err, ERROR_USAGE, "the model has no token to end its thinking; set no budget");
        if (!array_push(&plan->closing, token))
            return fail_memory(err);
    }
    return true;
}

static bool fill(reply_plan *plan, chat_format *format, const reply_options *options, reply_setting setting,
                 error *err) {
    constraint_kind kind = options->answer.kind;
    const call_syntax *syntax = setting.generic_calls ? call_syntaxes : &format->calls;
    plan->format = format;
    plan->opening = setting.opening;
    plan->thinks_again =
        format->thinking.reopens && setting.opening != OPENING_ANSWER && kind == CONSTRAINT_NONE;
    if (setting.continued.size)
        buffer_append(&plan->continued, setting.continued.data, setting.continued.size);
    if (!buffer_ok(&plan->continued, err))
        return false;
    plan->tools = json_incref(options->tools);
    plan->calls = options->tools && options->choice != TOOLS_NONE ? syntax : NULL;
    plan->calls_start_answer = syntax->starts_answer || kind != CONSTRAINT_NONE;
    plan->answer_is_json = kind == CONSTRAINT_OBJECT || kind == CONSTRAINT_SCHEMA;
    plan->thinking_budget = thinking_budget(format, options, setting.opening);
    if (plan->thinking_budget < INT_MAX) {
        if (!spell_closing(plan, err))
            return false;
    } else if (!options->tools && kind == CONSTRAINT_NONE) {
        return true;
    }
    plan->rules = rules_compile(plan, syntax, options, err);
    plan->trie = plan->rules ? chat_format_trie(format, err) : NULL;
    return plan->trie != NULL;
}

static bool find_start(reply_plan *plan, error *err) {
    reply_parser parser = {.plan = plan};
    reply_parser_add_text(&parser, "", 0);
    plan->starts_thinking = reply_parser_is_thinking(&parser);
    bool ok = !parser.failed || fail_memory(err);
    reply_parser_free(&parser);
    return ok;
}

reply_plan *reply_plan_create(chat_format *format, const reply_options *options, reply_setting setting,
                              error *err) {
    reply_plan *plan = calloc(1, sizeof *plan);
    if (!plan) {
        fail_memory(err);
        return NULL;
    }
    atomic_init(&plan->references, 1);
    if (fill(plan, format, options, setting, err) && find_start(plan, err))
        return plan;
    reply_plan_release(plan);
    return NULL;
}

void reply_plan_release(reply_plan *plan) {
    if (!plan || atomic_fetch_sub(&plan->references, 1) > 1)
        return;
    grammar_free(plan->rules);
    json_decref(plan->tools);
    buffer_free(&plan->continued);
    free(plan->json_arguments);
    free(plan->closing.items);
    free(plan);
}
