/* Builds the grammar of a whole reply. With the thinking and the free text inside it, a token that straddles
 * the start of a call or of the answer is checked like any other. */
#pragma once

#include "chat/plan.h"
#include "grammar/grammar.h"

/* Sets the plan's `json_arguments`. If the continued message is not the beginning of a reply that the tools
 * allow, as with text before a required call, it also makes the plan start afresh after that message. */
grammar *rules_compile(reply_plan *plan, const call_syntax *syntax, const reply_options *options, error *err);

typedef struct rule_writer {
    grammar_builder *builder;
    const chat_format *format;
    const call_syntax *syntax;
    arena mem;
    notation spelling;             /* of the syntax's arguments, unless they are JSON */
    piece any_arguments, any_json; /* for a tool whose schema is of no use */
    buffer unenforced;             /* for the log */
    bool failed;                   /* then *err says why; the builder keeps its own failures */
    error *err;
} rule_writer;

piece rules_phrase(rule_writer *w, const phrase *words);
/* Any text that does not contain the phrase. */
piece rules_text_before(rule_writer *w, const phrase *words);

/* Call it once, before rules_arguments(). */
void rules_begin_arguments(rule_writer *w);
/* The ARGUMENTS of the writer's syntax, for one tool. If they are tagged, *as_json gets their JSON form. */
piece rules_arguments(rule_writer *w, const json_t *tool, piece *as_json);
