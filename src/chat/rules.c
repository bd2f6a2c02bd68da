#include "chat/rules.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"

#define ANY_TEXT "[\\s\\S]*"

enum {
    /* Text that spells the start of a call up to its arguments must be a call. With many tools, fewer bytes
     * of each name decide that, so that the automaton stays small. */
    NAME_BYTES_IN_ALL = 4096,
    MIN_NAME_BYTES = 8,
};

typedef ARRAY(meta_string) text_list;

static bool allocated(rule_writer *w, bool ok) {
    if (!ok && !w->failed)
        w->failed = !fail_memory(w->err);
    return ok;
}

/* Room for a list that lasts as long as the writer, or NULL. */
static piece *new_pieces(rule_writer *w, size_t count) {
    piece *list = ARENA_NEW(&w->mem, piece, count + 1);
    return allocated(w, list) ? list : NULL;
}

static piece pattern(rule_writer *w, const char *regex) {
    return piece_regex(w->builder, regex, strlen(regex));
}

static piece form_piece(rule_writer *w, const char *form) {
    size_t size = strlen(form);
    piece *parts = new_pieces(w, size);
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
        forms[count] = form_piece(w, words->forms[count]);
    return count ? piece_choice(w->builder, forms, count) : piece_literal(w->builder, "");
}

/* Text can't contain a control token, so a part that has one needs no ban. */
static void ban(rule_writer *w, text_list *banned, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (is_symbol(text[i]))
            return;
    allocated(w, array_push(banned, (meta_string){text, size}));
}

static void ban_phrase(rule_writer *w, text_list *banned, const phrase *words) {
    for (int i = 0; i < PHRASE_FORMS && words->forms[i]; i++)
        ban(w, banned, words->forms[i], strlen(words->forms[i]));
}

static int form_count(const phrase *words) {
    int count = 1;
    while (count < PHRASE_FORMS && words->forms[count])
        count++;
    return count;
}

static const char *form_at(const phrase *words, int index) {
    return phrase_is_set(words) ? words->forms[index] : "";
}

/* Bans whatever the parser would take for the start of a call. */
static void ban_calls(rule_writer *w, text_list *banned, const reply_plan *plan) {
    const call_syntax *syntax = w->syntax;
    size_t tools = plan->calls ? json_array_size(plan->tools) : 0;
    const phrase *after_name = phrase_is_set(&syntax->repeat) ? &syntax->repeat : &syntax->middle;
    int opens = form_count(&syntax->open), heads = form_count(&syntax->head);
    for (int way = 0; way < opens * heads * form_count(after_name); way++) {
        const char *open = form_at(&syntax->open, way % opens),
                   *head = form_at(&syntax->head, way / opens % heads),
                   *middle = form_at(after_name, way / opens / heads);
        for (size_t i = 0; i < tools && !w->failed; i++) {
            const char *name = function_name(json_array_get(plan->tools, i));
            int fixed = (int)strcspn(middle, (char[]){PHRASE_WILDCARD, 0});
            char *text = arena_printf(&w->mem, "%s%s%s%.*s", open, head, name, fixed, middle);
            size_t most =
                strlen(open) + strlen(head) + MAX(NAME_BYTES_IN_ALL / tools, (size_t)MIN_NAME_BYTES);
            if (allocated(w, text))
                ban(w, banned, text, MIN(strlen(text), most));
        }
    }
}

/* Frees the list. */
static piece text_without(rule_writer *w, text_list banned, bool at_start) {
    piece text = piece_text_without(w->builder, banned.items, banned.count, at_start);
    free(banned.items);
    return text;
}

piece rules_text_before(rule_writer *w, const phrase *words) {
    text_list banned = {0};
    ban_phrase(w, &banned, words);
    return text_without(w, banned, false);
}

/* The inside of a thought, which its closing or a call ends. */
static piece thought(rule_writer *w, const reply_plan *plan) {
    text_list banned = {0};
    ban_phrase(w, &banned, &w->format->thinking.close);
    ban_calls(w, &banned, plan);
    return text_without(w, banned, false);
}

/* An unconstrained answer that holds no call. */
static piece free_text(rule_writer *w, const reply_plan *plan) {
    text_list banned = {0};
    const char *marker = w->syntax->open.forms[0];
    ban_calls(w, &banned, plan);
    if (plan->tools && !w->syntax->starts_answer) {
        ban(w, &banned, marker, strcspn(marker, "\n"));
    } else if (plan->calls && plan->opening != OPENING_ANSWER) {
        /* The parser would look for a call after these too. */
        ban_phrase(w, &banned, &w->format->thinking.open);
        ban(w, &banned, "\n", 1);
    }
    return text_without(w, banned, w->syntax->starts_answer);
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
    else
        text = has_lead && w->syntax->starts_answer ? pattern(w, ANY_TEXT) : free_text(w, plan);
    return has_lead ? PIECE_SEQUENCE(w->builder, rules_phrase(w, lead), text) : text;
}

static bool may_call(const reply_options *options, const char *name) {
    return (!options->allowed || json_object_get(options->allowed, name)) &&
           (!options->only_tool || strcmp(options->only_tool, name) == 0);
}

static piece call_list(rule_writer *w, reply_plan *plan, const reply_options *options) {
    grammar_builder *b = w->builder;
    const call_syntax *syntax = w->syntax;
    size_t tools = json_array_size(options->tools), count = 0;
    piece *each = new_pieces(w, tools), middle = rules_phrase(w, &syntax->middle);
    if (phrase_is_set(&syntax->key)) {
        plan->json_arguments = calloc(tools + 1, sizeof *plan->json_arguments);
        allocated(w, plan->json_arguments);
    }
    rules_begin_arguments(w);
    for (size_t i = 0; each && !w->failed && i < tools; i++) {
        const json_t *tool = json_array_get(options->tools, i);
        if (!may_call(options, function_name(tool)))
            continue;
        piece unused,
            arguments = rules_arguments(w, tool, plan->json_arguments ? &plan->json_arguments[i] : &unused);
        piece name = piece_literal(b, function_name(tool));
        if (phrase_is_set(&syntax->repeat))
            name = PIECE_SEQUENCE(b, name, rules_phrase(w, &syntax->repeat), name);
        each[count++] = PIECE_SEQUENCE(b, name, middle, arguments);
    }
    piece call = PIECE_SEQUENCE(b, rules_phrase(w, &syntax->head), piece_choice(b, each, count),
                                rules_phrase(w, &syntax->tail));
    if (phrase_is_set(&syntax->between) && !options->single_call && !options->only_tool) {
        piece next = PIECE_SEQUENCE(b, rules_phrase(w, &syntax->between), call);
        call = PIECE_SEQUENCE(b, call, piece_repeat(b, next, 0, PIECE_UNBOUNDED));
    }
    return PIECE_SEQUENCE(b, rules_phrase(w, &syntax->open), call, rules_phrase(w, &syntax->close));
}

/* What a reply is put together from. A piece that the request rules out is PIECE_NOTHING. */
typedef struct reply_pieces {
    piece thought, text, calls;
} reply_pieces;

static piece answer(rule_writer *w, const reply_plan *plan, reply_pieces parts) {
    grammar_builder *b = w->builder;
    const thinking_syntax *syntax = &w->format->thinking;
    if (!parts.text || (plan->calls && plan->calls_start_answer))
        return PIECE_CHOICE(b, parts.text, parts.calls);
    if (plan->thinks_again) {
        piece opened = PIECE_SEQUENCE(b, rules_phrase(w, &syntax->open), parts.thought);
        piece more = PIECE_SEQUENCE(b, opened, rules_phrase(w, &syntax->close), parts.text);
        parts.text = PIECE_SEQUENCE(b, parts.text, piece_repeat(b, more, 0, PIECE_UNBOUNDED));
        parts.calls = PIECE_SEQUENCE(b, piece_repeat(b, opened, 0, 1), parts.calls);
    }
    piece both = PIECE_SEQUENCE(b, parts.text, piece_repeat(b, parts.calls, 0, 1));
    /* Text that has a lead is never empty. */
    return phrase_is_set(&syntax->answer) ? PIECE_CHOICE(b, both, parts.calls) : both;
}

/* A model that may never think must open a thought with the marker's own token. Otherwise a constraint that
 * masks its first choices could lead it into one by way of "<" or a line end. */
static piece thought_opener(rule_writer *w, const reply_plan *plan) {
    const thinking_syntax *spelled = w->format->spelled_thinking;
    if (!w->format->thinking_guessed || plan->continued.size)
        return rules_phrase(w, &w->format->thinking.open);
    size_t size = strlen(spelled->markers[0]);
    piece marker = piece_token(w->builder, tokenizer_find(w->format->tok, spelled->markers[0], size));
    return PIECE_SEQUENCE(w->builder, marker, piece_literal(w->builder, spelled->open.forms[0] + size));
}

static piece with_thinking(rule_writer *w, const reply_plan *plan, reply_pieces parts, piece answer) {
    grammar_builder *b = w->builder;
    const thinking_syntax *syntax = &w->format->thinking;
    reply_opening opening = plan->opening;
    if (opening == OPENING_ANSWER)
        return answer;
    piece gap = piece_repeat(b, piece_literal(b, "\n"), 0, NEWLINES_AFTER_THINKING);
    piece after = PIECE_SEQUENCE(b, gap, answer);
    if (opening == OPENING_AFTER_THINKING)
        return after;
    piece closed = PIECE_SEQUENCE(b, rules_phrase(w, &syntax->close), after);
    /* A model that calls within its thought may still close that. With the tag masked, it might invent
     * another call instead. The parser drops it. */
    piece late_close = PIECE_SEQUENCE(b, gap, rules_phrase(w, &syntax->close), gap);
    piece called =
        PIECE_SEQUENCE(b, parts.calls, piece_repeat(b, late_close, 0, !phrase_is_set(&syntax->answer)));
    piece rest = PIECE_SEQUENCE(b, parts.thought, PIECE_CHOICE(b, closed, called));
    if (opening == OPENING_THINKING)
        return rest;
    return PIECE_CHOICE(b, answer, PIECE_SEQUENCE(b, thought_opener(w, plan), rest));
}

static piece whole_reply(rule_writer *w, reply_plan *plan, const reply_options *options) {
    reply_pieces parts = {PIECE_NOTHING, PIECE_NOTHING, PIECE_NOTHING};
    if (plan->opening != OPENING_ANSWER)
        parts.thought = thought(w, plan);
    if (options->choice != TOOLS_REQUIRED)
        parts.text = answer_text(w, plan, options);
    if (plan->calls)
        parts.calls = call_list(w, plan, options);
    piece last = answer(w, plan, parts), whole = with_thinking(w, plan, parts, last);
    meta_string continued = {buffer_text(&plan->continued), plan->continued.size};
    if (w->failed || !continued.size || piece_skip_text(w->builder, &whole, continued))
        return whole;
    if (parts.text && options->answer.kind != CONSTRAINT_NONE)
        w->failed = !fail_as(w->err, ERROR_USAGE,
                             "%s: the message to be continued is not the beginning of an answer that fits it",
                             options->answer.name ? options->answer.name : "the constraint");
    buffer_free(&plan->continued);
    plan->opening = OPENING_ANSWER;
    return last;
}

grammar *rules_compile(reply_plan *plan, const call_syntax *syntax, const reply_options *options,
                       error *err) {
    rule_writer w = {.builder = grammar_begin(), .format = plan->format, .syntax = syntax, .err = err};
    error cause;
    grammar *rules = grammar_finish(w.builder, whole_reply(&w, plan, options), &cause);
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
