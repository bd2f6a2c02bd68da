/* Builds the grammar of a whole reply. With the thinking and the free text inside it, a token that straddles
 * the start of a call or of the answer is checked like any other. */
#pragma once

#include "chat/plan.h"
#include "grammar/grammar.h"

grammar *rules_compile(const reply_plan *plan, const call_syntax *syntax, const reply_options *options,
                       error *err);

typedef struct rule_writer {
    grammar_builder *builder;
    const chat_format *format;
    const call_syntax *syntax;
    arena mem;
    int schemas;       /* compiled so far */
    buffer unenforced; /* for the log */
    bool failed;       /* then *err says why; the builder keeps its own failures */
    error *err;
} rule_writer;

piece rules_phrase(rule_writer *w, const phrase *words);
/* The text that the phrase's usual form starts with: up to a control token, or else that token's name. */
const char *rules_leading_text(rule_writer *w, const phrase *words);
/* Room for a list that lasts as long as the writer. NULL once that has failed. */
void *rules_alloc(rule_writer *w, size_t count, size_t size);
/* The ARGUMENTS of the writer's syntax, for one tool. */
piece rules_arguments(rule_writer *w, const json_t *tool);
