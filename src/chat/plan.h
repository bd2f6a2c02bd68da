/* What one request's replies may look like: all that the parser needs to take one apart, and the grammar
 * that constrains it. */
#pragma once

#include <stdatomic.h>

#include "chat/prompt.h"

/* Never changes once made, so any number of threads may share it. */
typedef struct reply_plan {
    atomic_int references;
    reply_opening opening;
    int thinking_budget;     /* INT_MAX for none */
    bool starts_thinking;    /* the first token is part of a thought */
    bool thinks_again;       /* a thought may begin in the middle of the answer */
    bool calls_start_answer; /* no text comes before the calls */
    bool answer_is_json;
    const chat_format *format;
    buffer continued;         /* the part of the reply that the prompt already holds */
    const call_syntax *calls; /* NULL if there can be none */
    json_t *tools;
    struct grammar *rules; /* of the whole reply, thinking included; NULL if it is free */
    /* With tagged arguments, a piece of `rules` for each tool: its arguments as JSON. Otherwise NULL. */
    uint32_t *json_arguments;
    const struct token_trie *trie;
    token_list closing; /* the tokens that are forced once the thinking budget is spent */
} reply_plan;

/* Compiles the constraints; what can't be enforced is ERROR_USAGE. Only the format must outlast the plan. */
reply_plan *reply_plan_create(chat_format *format, const reply_options *options, reply_setting setting,
                              error *err);
/* Grammar samplers keep their plan alive. Takes NULL. */
void reply_plan_release(reply_plan *plan);
