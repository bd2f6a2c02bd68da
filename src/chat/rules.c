#include "chat/rules.h"

#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"

#define ANY_TEXT "[\\s\\S]*"

void *rules_alloc(rule_writer *w, size_t count, size_t size) {
    void *memory = w->failed ? NULL : arena_alloc(&w->mem, count + 1, size);
    if (!memory && !w->failed)
        w->failed = !fail_memory(w->err);
    return memory;
}

static piece pattern(rule_writer *w, const char *regex) {
    return piece_regex(w->builder, regex, strlen(regex));
}

/* The first `size` bytes of a form. */
static piece form_piece(rule_writer *w, const char *form, size_t size) {
    piece *parts = rules_alloc(w, size, sizeof *parts);
    for (size_t i = 0; parts && i < size; i++) {
        if (is_symbol(form[i]))
            parts[i] = piece_token(w->builder, symbol_token(&w->format->symbols, form[i]));
        else if (form[i] == PHRASE_WILDCARD)
            parts[i] = pattern(w, "[A-Za-z0-9]");
        else
            parts[i] = piece_literal(w->builder, (char[]){form[i], 0});
    }
    return parts && size ? piece_sequence(w->builder, parts, size) : piece_literal(w->builder, "");
}

piece rules_phrase(rule_writer *w, const phrase *words) {
    piece forms[PHRASE_FORMS];
    size_t count = 0;
    for (; count < PHRASE_FORMS && words->forms[count]; count++)
        forms[count] = form_piece(w, words->forms[count], strlen(words->forms[count]));
    return count ? piece_choice(w->builder, forms, count) : piece_literal(w->builder, "");
}

const char *rules_leading_text(rule_writer *w, const phrase *words) {
    const char *form = words->forms[0];
    if (is_symbol(form[0]))
        return tokenizer_bytes(w->format->tok, symbol_token(&w->format->symbols, form[0])).data;
    size_t size = 0;
    while (form[size] && !is_symbol(form[size]))
        size++;
    char *text = rules_alloc(w, size, 1);
    return text ? memcpy(text, form, size) : "?";
}

/* Any text up to the phrase. */
static piece text_before(rule_writer *w, const phrase *words) {
    return is_symbol(words->forms[0][0]) ? pattern(w, ANY_TEXT)
                                         : piece_text_without(w->builder, rules_leading_text(w, words));
}

/* Text that follows a form for `size` bytes, and there ends or leaves every form. */
static piece text_leaving(rule_writer *w, const phrase *words, const char *form, size_t size) {
    char regex[64] = "([^";
    size_t used = strlen(regex);
    for (int i = 0; i < PHRASE_FORMS && words->forms[i]; i++)
        if (strncmp(words->forms[i], form, size) == 0 && !is_symbol(words->forms[i][size]))
            used += (size_t)snprintf(regex + used, sizeof regex - used, "\\x%02x", words->forms[i][size]);
    snprintf(regex + used, sizeof regex - used, "]" ANY_TEXT ")?");
    return PIECE_SEQUENCE(w->builder, form_piece(w, form, size), pattern(w, regex));
}

static piece text_not_starting_with(rule_writer *w, const phrase *words) {
    piece text = piece_literal(w->builder, "");
    for (int i = 0; i < PHRASE_FORMS && words->forms[i]; i++)
        for (size_t size = 0; words->forms[i][size] && !is_symbol(words->forms[i][size]); size++)
            text = PIECE_CHOICE(w->builder, text, text_leaving(w, words, words->forms[i], size));
    return text;
}

static piece constrained_text(rule_writer *w, const constraint *wanted) {
    meta_string source = wanted->source;
    if (wanted->kind == CONSTRAINT_OBJECT)
        return piece_any_object(w->builder);
    if (wanted->kind == CONSTRAINT_SCHEMA)
        return piece_schema(w->builder, wanted->schema, (schema_options){.in_order = true});
    if (wanted->kind == CONSTRAINT_GBNF)
        return piece_gbnf(w->builder, source.data, source.size, w->format->tok);
    return piece_regex(w->builder, source.data, source.size);
}

static piece answer_text(rule_writer *w, const reply_plan *plan, const reply_options *options) {
    const phrase *lead = &w->format->thinking.answer;
    bool has_lead = plan->opening != OPENING_ANSWER && phrase_is_set(lead);
    piece text;
    if (options->answer.kind != CONSTRAINT_NONE)
        text = constrained_text(w, &options->answer);
    else if (!options->tools || (w->syntax->starts_answer && (has_lead || !plan->calls)))
        text = pattern(w, ANY_TEXT);
    else if (w->syntax->starts_answer)
        text = text_not_starting_with(w, &w->syntax->open);
    else
        text = text_before(w, &w->syntax->open);
    return has_lead ? PIECE_SEQUENCE(w->builder, rules_phrase(w, lead), text) : text;
}

static piece calls(rule_writer *w, const reply_options *options) {
    grammar_builder *b = w->builder;
    const call_syntax *syntax = w->syntax;
    piece *each = rules_alloc(w, json_array_size(options->tools), sizeof *each);
    piece middle = rules_phrase(w, &syntax->middle);
    size_t count = 0;
    for (size_t i = 0; each && !w->failed && i < json_array_size(options->tools); i++) {
        const json_t *tool = json_array_get(options->tools, i);
        if (options->allowed && !json_object_get(options->allowed, function_name(tool)))
            continue;
        if (!options->only_tool || strcmp(options->only_tool, function_name(tool)) == 0)
            each[count++] =
                PIECE_SEQUENCE(b, piece_literal(b, function_name(tool)), middle, rules_arguments(w, tool));
    }
    piece call = PIECE_SEQUENCE(b, rules_phrase(w, &syntax->head), piece_choice(b, each, count),
                                rules_phrase(w, &syntax->tail));
    if (phrase_is_set(&syntax->between) && !options->single_call && !options->only_tool) {
        piece next = PIECE_SEQUENCE(b, rules_phrase(w, &syntax->between), call);
        call = PIECE_SEQUENCE(b, call, piece_repeat(b, next, 0, PIECE_UNBOUNDED));
    }
    return PIECE_SEQUENCE(b, rules_phrase(w, &syntax->open), call, rules_phrase(w, &syntax->close));
}

static piece answer(rule_writer *w, const reply_plan *plan, const reply_options *options) {
    grammar_builder *b = w->builder;
    if (options->choice == TOOLS_REQUIRED)
        return calls(w, options);
    piece text = answer_text(w, plan, options);
    if (!plan->calls)
        return text;
    return plan->calls_start_answer ? PIECE_CHOICE(b, text, calls(w, options))
                                    : PIECE_SEQUENCE(b, text, piece_repeat(b, calls(w, options), 0, 1));
}

static piece thinking(rule_writer *w, reply_opening opening) {
    grammar_builder *b = w->builder;
    const thinking_syntax *syntax = &w->format->thinking;
    if (opening == OPENING_ANSWER)
        return piece_literal(b, "");
    piece gap = piece_repeat(b, piece_literal(b, "\n"), 0, NEWLINES_AFTER_THINKING);
    if (opening == OPENING_AFTER_THINKING)
        return gap;
    piece rest = PIECE_SEQUENCE(b, text_before(w, &syntax->close), rules_phrase(w, &syntax->close), gap);
    if (opening == OPENING_THINKING)
        return rest;
    return piece_repeat(b, PIECE_SEQUENCE(b, rules_phrase(w, &syntax->open), rest), 0, 1);
}

grammar *rules_compile(const reply_plan *plan, const call_syntax *syntax, const reply_options *options,
                       error *err) {
    rule_writer w = {.builder = grammar_begin(), .format = plan->format, .syntax = syntax, .err = err};
    piece before = thinking(&w, plan->opening), after = answer(&w, plan, options);
    error cause;
    grammar *rules = grammar_finish(w.builder, PIECE_SEQUENCE(w.builder, before, after), &cause);
    if (w.failed) {
        grammar_free(rules);
        rules = NULL;
    } else if (!rules) {
        fail_as(err, cause.kind, "%s: %s", options->answer.name ? options->answer.name : "tools",
                cause.message);
    } else if (w.unenforced.size) {
        log_line(LOG_NOTE, "not enforced in the tools' schemas: %s", w.unenforced.data);
    }
    buffer_free(&w.unenforced);
    arena_free(&w.mem);
    return rules;
}
