#include "chat/parser.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "base/util.h"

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
    if (!part || part->kind != kind)
        part = begin_part(parser, kind, NULL);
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
static void take_byte(reply_parser *parser, part_kind kind, unread *in) {
    const char *c = in->text;
    bool is_new = (size_t)(c - parser->pending.data) >= parser->inherited;
    bool thinking = kind == PART_REASONING;
    unread_skip(in, 1);
    if (isspace((uint8_t)*c) && (thinking || calls_follow_text(parser->plan))) {
        if (is_new && (!thinking || parser->thought_begun))
            buffer_putc(&parser->spaces, *c);
    } else if (!is_symbol(*c)) {
        *(thinking ? &parser->thought_begun : &parser->text_begun) = true;
        if (is_new)
            extend_part(parser, kind, c, 1);
    }
}

/* The name and what follows it, if the arguments begin after that. */
static presence take_name(const call_syntax *syntax, const char *name, unread *in) {
    presence found = unread_take_text(in, name);
    if (found == PRESENT && phrase_is_set(&syntax->repeat)) {
        found = unread_take(in, &syntax->repeat);
        found = found == PRESENT ? unread_take_text(in, name) : found;
    }
    if (found == PRESENT)
        found = unread_take(in, &syntax->middle);
    if (found != PRESENT)
        return found;
    unread ahead = *in;
    if (!phrase_is_set(&syntax->key))
        return unread_take_text(&ahead, "{");
    found = unread_take(&ahead, &syntax->key);
    return found == ABSENT ? unread_take(&ahead, &syntax->tail) : found;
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
        const char *name = function_name(json_array_get(plan->tools, i));
        unread rest = named;
        found = take_name(plan->calls, name, &rest);
        if (found != PRESENT)
            continue;
        *in = rest;
        buffer_truncate(&parser->spaces, 0);
        begin_part(parser, PART_CALL, name);
        arguments_begin(&parser->arguments, plan, i);
        parser->phase = PHASE_ARGUMENTS;
    }
    return found;
}

static presence begin_first_call(reply_parser *parser, unread *in) {
    return parser->plan->calls ? begin_call(parser, in, &parser->plan->calls->open) : ABSENT;
}

/* The text around a thought stays as the model wrote it. */
static presence think_again(reply_parser *parser, unread *in) {
    presence found = unread_take(in, &parser->plan->format->thinking.open);
    if (found != PRESENT)
        return found;
    if (parser->text_begun && parser->spaces.size)
        extend_part(parser, PART_TEXT, "", 0);
    buffer_truncate(&parser->spaces, 0);
    parser->newlines = parser->text_begun ? NEWLINES_AFTER_THINKING : 0;
    parser->thought_begun = false;
    parser->phase = PHASE_THINKING;
    return found;
}

/* Each step takes something from the text or changes the phase, and is false if it must wait. */

static bool step_may_think(reply_parser *parser, unread *in) {
    presence found = unread_take(in, &parser->plan->format->thinking.open);
    if (found != UNDECIDED)
        parser->phase = found == PRESENT ? PHASE_THINKING : PHASE_ANSWER_START;
    return found != UNDECIDED;
}

/* Models sometimes begin a call without closing their thought, so a call ends it too. */
static bool step_thinking(reply_parser *parser, unread *in) {
    presence found = unread_take(in, &parser->plan->format->thinking.close);
    if (found == PRESENT) {
        buffer_truncate(&parser->spaces, 0);
        parser->phase = PHASE_GAP;
    }
    if (found == ABSENT)
        found = begin_first_call(parser, in);
    if (found == ABSENT)
        take_byte(parser, PART_REASONING, in);
    return found != UNDECIDED;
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
    presence found = begin_first_call(parser, in);
    if (found != ABSENT)
        return found == PRESENT;
    if (unread_take(in, &plan->format->thinking.answer) == UNDECIDED)
        return false;
    parser->phase = PHASE_TEXT;
    return true;
}

static bool step_text(reply_parser *parser, unread *in) {
    presence found = calls_follow_text(parser->plan) ? begin_first_call(parser, in) : ABSENT;
    if (found == ABSENT && parser->plan->thinks_again)
        found = think_again(parser, in);
    if (found == ABSENT)
        take_byte(parser, PART_TEXT, in);
    return found != UNDECIDED;
}

static bool step_arguments(reply_parser *parser, unread *in) {
    buffer *json = &last_part(parser)->text;
    arguments_read(&parser->arguments, in, json);
    parser->failed |= json->failed || parser->arguments.failed;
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

static void advance(reply_parser *parser, bool last) {
    static bool (*const steps[])(reply_parser *, unread *) = {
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
    size_t taken = parser->pending.size - in.size;
    parser->inherited -= MIN(parser->inherited, taken);
    buffer_consume(&parser->pending, taken);
    parser->failed |= parser->partial.failed || parser->pending.failed || parser->spaces.failed;
}

/* Reads the continued message, and drops the calls that it finishes. */
static void start(reply_parser *parser) {
    static const reply_phase first[] = {[OPENING_ANSWER] = PHASE_ANSWER_START,
                                        [OPENING_MAY_THINK] = PHASE_MAY_THINK,
                                        [OPENING_THINKING] = PHASE_THINKING,
                                        [OPENING_AFTER_THINKING] = PHASE_GAP};
    const buffer *continued = &parser->plan->continued;
    parser->phase = first[parser->plan->opening];
    if (!continued->size)
        return;
    utf8_append_repaired(&parser->pending, continued->data, continued->size, true);
    parser->inherited = parser->pending.size;
    advance(parser, false);
    reply_part *parts = parser->parts.items;
    size_t count = parser->parts.count, kept = parser->phase == PHASE_ARGUMENTS && count;
    for (size_t i = 0; i + kept < count; i++)
        buffer_free(&parts[i].text);
    if (kept)
        parts[0] = parts[count - 1];
    parser->parts.count = kept;
}

/* Repairing the text also ensures that none of its bytes is taken for a symbol. */
static void take_characters(reply_parser *parser, bool all) {
    buffer *partial = &parser->partial;
    if (parser->phase == PHASE_UNSTARTED)
        start(parser);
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
    arguments_free(&parser->arguments);
}

bool reply_parser_is_thinking(const reply_parser *parser) {
    return parser->phase == PHASE_THINKING ||
           (parser->phase == PHASE_UNSTARTED && parser->plan->starts_thinking);
}

json_t *reply_parser_joined(const reply_parser *parser, part_kind kind) {
    buffer text = {0};
    for (size_t i = 0; i < parser->parts.count; i++) {
        const reply_part *part = &parser->parts.items[i];
        if (part->kind == kind)
            buffer_append(&text, buffer_text(&part->text), part->text.size);
    }
    json_t *joined = text.failed ? NULL : json_text(buffer_text(&text), text.size);
    buffer_free(&text);
    return joined;
}

json_t *reply_part_arguments(const reply_part *part) {
    error ignored;
    return json_parse(buffer_text(&part->text), part->text.size, "arguments", &ignored);
}
