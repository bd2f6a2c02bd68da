/* Which conversations a chat template refuses or garbles, found by rendering samples. */
#pragma once

#include "chat/chat_template.h"
#include "chat/options.h"

/* A zeroed one takes everything. "Takes" means that each message is in the prompt, and in its order. */
typedef struct template_traits {
    bool needs_reasoning; /* in every assistant message, if only an empty one */
    bool no_system;
    bool no_late_system; /* or a second one */
    bool no_repeated_user;
    bool no_assistant_first;
    bool no_system_alone;
    bool no_empty_message;
    bool no_calls;
    bool text_arguments; /* it takes a call's arguments only as JSON text */
    bool no_parallel_calls;
    bool no_user_after_result;
    bool no_text_with_calls;
    bool no_text_with_calls_and_reasoning;
    bool python_constants; /* it writes an argument as None, True or False */
    char call_lead[64];    /* what it writes between the place of a reply's text and the first call's name */
} template_traits;

/* Whether the template has a variable for the reasoning effort. */
bool traits_reads_effort(const chat_template *chat);
/* Sets that variable under each of its names. */
void traits_put_effort(json_t **variables, const char *word);

/* Gives a message's arguments, in place, the form that the template needs. */
void traits_fit_calls(const template_traits *traits, json_t **message);

/* Many templates, and a model's template for tool use, behave differently once they are given tools. */
template_traits traits_probe(const chat_template *chat, bool with_tools);

/* For each effort, by its rank: the nearest value of `reasoning_effort` that the template knows. */
void traits_probe_efforts(const chat_template *chat, const char *nearest[EFFORT_COUNT]);
