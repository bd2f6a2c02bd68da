/* Takes a reply apart as it arrives: its thinking, then its text, then its tool calls. Parts only ever grow,
 * and the result does not depend on where the text was cut, so a stream adds up to the whole reply. If the
 * model can think again within its answer, thinking and text may alternate.
 *
 * The parts leave out what a continued message already holds, except for a call that it stops within. */
#pragma once

#include "chat/arguments.h"
#include "chat/plan.h"

typedef enum part_kind {
    PART_REASONING,
    PART_TEXT,
    PART_CALL,
} part_kind;

typedef struct reply_part {
    part_kind kind;
    const char *name; /* of the tool; it lasts as long as the plan */
    buffer text;      /* for a call, its arguments as JSON */
} reply_part;

typedef enum reply_phase {
    PHASE_UNSTARTED,
    PHASE_MAY_THINK,
    PHASE_THINKING,
    PHASE_GAP,
    PHASE_ANSWER_START,
    PHASE_TEXT,
    PHASE_ARGUMENTS,
    PHASE_AFTER_CALL,
    PHASE_OVER, /* what follows the last call is dropped */
} reply_phase;

/* Set `plan` and zero the rest. */
typedef struct reply_parser {
    const reply_plan *plan;
    ARRAY(reply_part) parts; /* only the last can still grow */
    bool failed;             /* memory ran out */

    reply_phase phase;
    buffer partial;   /* an unfinished character */
    buffer pending;   /* text and symbols whose meaning depends on what follows */
    buffer spaces;    /* whitespace that is held back, and dropped if the part ends here */
    size_t inherited; /* the leading bytes of `pending` that came from the continued message */
    bool thought_begun, text_begun;
    int newlines; /* dropped after the thinking */
    argument_reader arguments;
} reply_parser;

void reply_parser_add_text(reply_parser *parser, const char *text, size_t size);
/* Call it for each token, after the text so far. Only control tokens that the syntax uses have an effect. */
void reply_parser_add_token(reply_parser *parser, int32_t token);
/* Parses whatever was held back, now that nothing more will come. */
void reply_parser_finish(reply_parser *parser);
void reply_parser_free(reply_parser *parser);

bool reply_parser_is_thinking(const reply_parser *parser);
/* All the thinking or all the text so far, as a new string. */
json_t *reply_parser_joined(const reply_parser *parser, part_kind kind);
/* A call's arguments as a new object; NULL if the call was cut off. */
json_t *reply_part_arguments(const reply_part *part);
