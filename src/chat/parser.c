#include "chat/parser.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"

static reply_part *last_part(const reply_parser *parser) {
    return parser->parts.items && parser->parts.count ? &parser->parts.items[parser->parts.count - 1] : NULL;
}

static reply_part *begin_part(reply_parser *parser, part_kind kind, const char *name) {
    if (array_push(&parser->parts, (reply_part){.kind = kind, .name = name}))
        return last_part(parser);
    parser->failed = true;
    return NULL;
}

/* Adds the spaces that were held back, and then `size` bytes. */
static void extend_part(reply_parser *parser, part_kind kind, const char *text, size_t size) {
    reply_part *part = last_part(parser);
    if (!part || part->kind != kind) {
        part = begin_part(parser, kind, NULL);
        if (kind == PART_REASONING)
            buffer_truncate(&parser->spaces, 0);
    }
    if (!part)
        return;
    buffer_append(&part->text, buffer_text(&parser->spaces), parser->spaces.size);
    buffer_append(&part->text, text, size);
    buffer_truncate(&parser->spaces, 0);
    parser->failed |= part->text.failed;
}

static bool calls_follow_text(const reply_plan *plan) {
    return plan->calls && !plan->calls_start_answer;
}

/* Templates put whitespace around the thinking and before a call, and will add it again next turn. */
static void take_text(reply_parser *parser, part_kind kind, unread *in, size_t size) {
    bool trims = kind == PART_REASONING || calls_follow_text(parser->plan);
    for (const char *c = in->text; c < in->text + size; c++) {
        if (trims && isspace((uint8_t)*c))
            buffer_putc(&parser->spaces, *c);
        else if (!is_symbol(*c))
            extend_part(parser, kind, c, 1);
    }
    unread_skip(in, size);
}

/* The name, and what stands between it and the arguments. */
static presence take_name(const call_syntax *syntax, const char *name, unread *in) {
    presence found = unread_take_text(in, name);
    if (found == PRESENT)
        found = unread_take(in, &syntax->middle);
    unread ahead = *in;
    return found == PRESENT && !phrase_is_set(&syntax->key) ? unread_take_text(&ahead, "{") : found;
}

/* A call begins only with a tool's whole name, so whatever merely looks like one stays text. */
static presence begin_call(reply_parser *parser, unread *in, const phrase *opener) {
    const reply_plan *plan = parser->plan;
    unread named = *in;
    presence found = unread_take(&named, opener);
    if (found == PRESENT)
        found = unread_take(&named, &plan->calls->head);
    if (found != PRESENT)
        return found;
    found = ABSENT;
    for (size_t i = 0; i < json_array_size(plan->tools) && found == ABSENT; i++) {
        const json_t *tool = json_array_get(plan->tools, i);
        unread rest = named;
        found = take_name(plan->calls, function_name(tool), &rest);
        if (found != PRESENT)
            continue;
        *in = rest;
        buffer_truncate(&parser->spaces, 0);
        begin_part(parser, PART_CALL, function_name(tool));
        parser->arguments =
            (argument_reader){.syntax = plan->calls, .schema = function_member(tool, "parameters")};
        parser->phase = PHASE_ARGUMENTS;
    }
    return found;
}

/* Each step takes something from the text or changes the phase, and is false if it must wait. */

static bool step_may_think(reply_parser *parser, unread *in) {
    presence found = unread_take(in, &parser->plan->format->thinking.open);
    if (found != UNDECIDED)
        parser->phase = found == PRESENT ? PHASE_THINKING : PHASE_ANSWER_START;
    return found != UNDECIDED;
}

static bool step_thinking(reply_parser *parser, unread *in) {
    const phrase *close = &parser->plan->format->thinking.close;
    take_text(parser, PART_REASONING, in, unread_before(*in, close));
    if (unread_take(in, close) != PRESENT)
        return false;
    buffer_truncate(&parser->spaces, 0);
    parser->phase = PHASE_GAP;
    return true;
}

static bool step_gap(reply_parser *parser, unread *in) {
    if (in->text[0] == '\n' && parser->newlines++ < NEWLINES_AFTER_THINKING)
        unread_skip(in, 1);
    else
        parser->phase = PHASE_ANSWER_START;
    return true;
}

static bool step_answer_start(reply_parser *parser, unread *in) {
    const reply_plan *plan = parser->plan;
    presence found = plan->calls ? begin_call(parser, in, &plan->calls->open) : ABSENT;
    if (found != ABSENT)
        return found == PRESENT;
    if (unread_take(in, &plan->format->thinking.answer) == UNDECIDED)
        return false;
    parser->phase = PHASE_TEXT;
    return true;
}

static bool step_text(reply_parser *parser, unread *in) {
    const reply_plan *plan = parser->plan;
    size_t size = calls_follow_text(plan) ? unread_before(*in, &plan->calls->open) : in->size;
    take_text(parser, PART_TEXT, in, size);
    presence found = in->size ? begin_call(parser, in, &plan->calls->open) : UNDECIDED;
    if (found == ABSENT)
        take_text(parser, PART_TEXT, in, 1);
    return found != UNDECIDED;
}

static bool step_arguments(reply_parser *parser, unread *in) {
    buffer *json = &last_part(parser)->text;
    arguments_read(&parser->arguments, in, json);
    parser->failed |= json->failed;
    if (!parser->arguments.finished || unread_take(in, &parser->plan->calls->tail) == UNDECIDED)
        return false;
    parser->phase = PHASE_AFTER_CALL;
    return true;
}

static bool step_after_call(reply_parser *parser, unread *in) {
    const phrase *between = &parser->plan->calls->between;
    presence found = phrase_is_set(between) ? begin_call(parser, in, between) : ABSENT;
    if (found == ABSENT)
        parser->phase = PHASE_OVER;
    return found != UNDECIDED;
}

static bool step_over(reply_parser *parser, unread *in) {
    (void)parser;
    unread_skip(in, in->size);
    return true;
}

static bool step_unstarted(reply_parser *parser, unread *in) {
    static const reply_phase first[] = {[OPENING_ANSWER] = PHASE_ANSWER_START,
                                        [OPENING_MAY_THINK] = PHASE_MAY_THINK,
                                        [OPENING_THINKING] = PHASE_THINKING,
                                        [OPENING_AFTER_THINKING] = PHASE_GAP};
    (void)in;
    parser->phase = first[parser->plan->opening];
    return true;
}

static void advance(reply_parser *parser, bool last) {
    static bool (*const steps[])(reply_parser *, unread *) = {
        [PHASE_UNSTARTED] = step_unstarted,
        [PHASE_MAY_THINK] = step_may_think,
        [PHASE_THINKING] = step_thinking,
        [PHASE_GAP] = step_gap,
        [PHASE_ANSWER_START] = step_answer_start,
        [PHASE_TEXT] = step_text,
        [PHASE_ARGUMENTS] = step_arguments,
        [PHASE_AFTER_CALL] = step_after_call,
        [PHASE_OVER] = step_over,
    };
    unread in = {buffer_text(&parser->pending), parser->pending.size, last};
    for (bool moved = true; moved && in.size && !parser->failed;)
        moved = steps[parser->phase](parser, &in);
    buffer_consume(&parser->pending, parser->pending.size - in.size);
    parser->failed |= parser->partial.failed || parser->pending.failed || parser->spaces.failed;
}

/* Repairing the text also ensures that none of its bytes is taken for a symbol. */
static void take_characters(reply_parser *parser, bool all) {
    buffer *partial = &parser->partial;
    buffer_consume(partial, utf8_append_repaired(&parser->pending, buffer_text(partial), partial->size, all));
}

void reply_parser_add_text(reply_parser *parser, const char *text, size_t size) {
    buffer_append(&parser->partial, text, size);
    take_characters(parser, false);
    advance(parser, false);
}

void reply_parser_add_token(reply_parser *parser, int32_t token) {
    char symbol = symbol_of(&parser->plan->format->symbols, token);
    if (!symbol)
        return;
    take_characters(parser, true);
    buffer_putc(&parser->pending, symbol);
    advance(parser, false);
}

void reply_parser_finish(reply_parser *parser) {
    take_characters(parser, true);
    advance(parser, true);
    if (parser->phase == PHASE_TEXT && parser->spaces.size)
        extend_part(parser, PART_TEXT, "", 0);
}

void reply_parser_free(reply_parser *parser) {
    for (size_t i = 0; i < parser->parts.count; i++)
        buffer_free(&parser->parts.items[i].text);
    free(parser->parts.items);
    buffer_free(&parser->partial);
    buffer_free(&parser->pending);
    buffer_free(&parser->spaces);
}

bool reply_parser_is_thinking(const reply_parser *parser) {
    return parser->phase == PHASE_THINKING ||
           (parser->phase == PHASE_UNSTARTED && parser->plan->opening == OPENING_THINKING);
}

json_t *reply_part_arguments(const reply_part *part) {
    error ignored;
    return json_parse(buffer_text(&part->text), part->text.size, "arguments", &ignored);
}
