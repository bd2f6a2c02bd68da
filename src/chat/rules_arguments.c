/* The grammar of a tool's arguments. The schema compiler does the work; a syntax only tells it how keys and
 * strings are spelled. */
#include <string.h>

#include "chat/rules.h"

/* The parser ends a bare key at the last colon before the value, so what follows a colon within the key must
 * not look like the end of a value or the start of one. */
#define BARE_KEY "([^}:][^:]*)?(:[^:,{}\\[\\]]*)*"

enum {
    MAX_LOGGED = 600,
};

static notation tagged_notation(rule_writer *w) {
    const call_syntax *syntax = w->syntax;
    piece nothing = piece_literal(w->builder, "");
    char key_end = syntax->value.forms[0][0];
    return (notation){
        .key = {rules_phrase(w, &syntax->key), rules_phrase(w, &syntax->value),
                rules_text_before(w, &syntax->value)},
        .string = {nothing, nothing, rules_text_before(w, &syntax->value_end)},
        .key_end = (char)(is_symbol(key_end) ? 0 : key_end),
        .member_end = PIECE_SEQUENCE(w->builder, rules_phrase(w, &syntax->value_end),
                                     rules_phrase(w, &syntax->member_end)),
    };
}

static notation bare_notation(rule_writer *w) {
    grammar_builder *b = w->builder;
    piece quote = rules_phrase(w, &w->syntax->quote);
    return (notation){
        .key = {piece_literal(b, ""), piece_literal(b, ":"), piece_regex(b, BARE_KEY, strlen(BARE_KEY))},
        .string = {quote, quote, rules_text_before(w, &w->syntax->quote)},
        .key_end = ':',
    };
}

static schema_options options_for(const rule_writer *w, piece *as_json) {
    return (schema_options){
        .only_objects = true, .notation = w->spelling.key.allowed ? &w->spelling : NULL, .as_json = as_json};
}

void rules_begin_arguments(rule_writer *w) {
    if (phrase_is_set(&w->syntax->key))
        w->spelling = tagged_notation(w);
    else if (phrase_is_set(&w->syntax->quote))
        w->spelling = bare_notation(w);
    /* This comes first, as the tools' schemas may use up the builder's budget. */
    w->any_arguments = piece_schema(w->builder, json_true(), options_for(w, &w->any_json));
}

static void log_unenforced(rule_writer *w, const json_t *tool, const char *what, size_t size) {
    if (w->unenforced.size < MAX_LOGGED)
        buffer_printf(&w->unenforced, "%s%s: %.*s", w->unenforced.size ? "; " : "", function_name(tool),
                      (int)size, what);
}

piece rules_arguments(rule_writer *w, const json_t *tool, piece *as_json) {
    const json_t *schema = function_member(tool, "parameters");
    bool strict = json_is_true(function_member(tool, "strict"));
    buffer dropped = {0};
    schema_options how = options_for(w, as_json);
    how.dropped = strict ? NULL : &dropped;
    piece arguments;
    error why;
    if (!piece_try_schema(w->builder, schema ? schema : json_true(), how, &arguments, &why)) {
        if (strict)
            w->failed =
                !fail_as(w->err, ERROR_USAGE, "the strict tool %s: %s", function_name(tool), why.message);
        log_unenforced(w, tool, why.message, strlen(why.message));
        arguments = w->any_arguments;
        *as_json = w->any_json;
    }
    for (size_t at = 0, size; at < dropped.size; at += size + 1) {
        size = strcspn(dropped.data + at, "\n");
        log_unenforced(w, tool, dropped.data + at, size);
    }
    buffer_free(&dropped);
    return arguments;
}
