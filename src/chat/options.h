/* What a request wants of a reply, besides its prompt and its sampling. */
#pragma once

#include "base/json.h"
#include "format/metadata.h"

typedef enum tool_choice {
    TOOLS_AUTO,
    TOOLS_NONE,
    TOOLS_REQUIRED,
} tool_choice;

typedef enum constraint_kind {
    CONSTRAINT_NONE,
    CONSTRAINT_OBJECT, /* any JSON object */
    CONSTRAINT_SCHEMA,
    CONSTRAINT_GBNF,
    CONSTRAINT_REGEX,
} constraint_kind;

typedef struct constraint {
    constraint_kind kind;
    const char *name; /* where it came from, for messages */
    const json_t *schema;
    meta_string source; /* of a grammar or a regex */
} constraint;

typedef enum thinking_switch {
    THINKING_UNSET,
    THINKING_OFF,
    THINKING_ON,
} thinking_switch;

/* A zeroed one asks for nothing. */
typedef struct reply_options {
    /* NULL, or an array of {"type": "function", "function": {"name", "description", "parameters"}}, as
     * templates take it. A function may also have "strict". A tool with "defer_loading" can be called, but
     * the prompt does not list it: the conversation describes it where it is loaded. */
    json_t *tools;
    tool_choice choice;    /* TOOLS_REQUIRED needs tools */
    const char *only_tool; /* with TOOLS_REQUIRED: one call, of this one among them */
    json_t *allowed;       /* NULL, or an object whose keys name the only tools that may be called */
    bool single_call;
    constraint answer;        /* on the text; with tools, the reply is either that or calls */
    const char *effort;       /* NULL, or one of REPLY_EFFORTS */
    thinking_switch thinking; /* without it, any effort but "none" turns the thinking on */
    bool limits_thinking;
    int thinking_budget; /* tokens */
} reply_options;

#define REPLY_EFFORTS "none, minimal, low, medium, high, xhigh or max"

/* The ranks of REPLY_EFFORTS. */
enum {
    EFFORT_NONE = 0,
    EFFORT_LOW = 2,
    EFFORT_HIGH = 4,
    EFFORT_COUNT = 7,
};

const char *effort_word(int rank);
/* -1 if the word is none of REPLY_EFFORTS. */
int effort_rank(const char *word);
/* The thinking that an effort allows: INT_MAX for any amount, and -1 if the word is none of REPLY_EFFORTS. */
int reply_effort_tokens(const char *effort);

/* A member of a tool's function, or of a call's. */
static inline json_t *function_member(const json_t *holder, const char *key) {
    return json_member(json_object_get(holder, "function"), key);
}

static inline const char *function_name(const json_t *holder) {
    return json_string_value(function_member(holder, "name"));
}
