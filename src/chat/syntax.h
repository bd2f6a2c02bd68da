/* How models write their thinking and their tool calls. One row gives both the parser and the grammar. */
#pragma once

#include "chat/phrase.h"

enum {
    NEWLINES_AFTER_THINKING = 2, /* up to this many belong to neither the thinking nor the answer */
    SHORT_ID_SIZE = 9,
};

#define NAMED_ID "functions.%s:%zu" /* the tool, and the number of earlier calls */

typedef struct thinking_syntax {
    /* A model thinks so if its template mentions one of these, or else if its vocabulary has both. The usual
     * form of `open` starts with the first. */
    const char *markers[2];
    phrase open, close;
    phrase answer; /* if set, it starts any answer that is not a call */
    bool reopens;  /* another thought may begin in the middle of the answer */
} thinking_syntax;

/* open  head NAME middle ARGUMENTS tail  (between  head NAME middle ARGUMENTS tail)...  close
 *
 * ARGUMENTS is a JSON object, unless `key` or `quote` is set. */
typedef struct call_syntax {
    const char *name;
    /* The first line of open's usual form is the call marker: in an answer, a call must follow it. */
    phrase open, head, middle, tail;
    phrase repeat;  /* if set, NAME is the name twice, with this between */
    phrase between; /* not set if a reply has one call at most */
    phrase close;
    /* Each argument is: key KEY value VALUE value_end member_end. Strings have no quotes; arrays and objects
     * are JSON. */
    phrase key, value, value_end, member_end;
    /* The object's keys are bare, and its strings stand unescaped between two of these. */
    phrase quote;
    const char *evidence; /* if set, a template has this syntax only if its sample call contains this */
    bool typed_values;  /* `value` has two forms: the first announces a string, the second any other value */
    bool starts_answer; /* `open` could be ordinary text, and begins a call only at the start of an answer */
    bool short_ids;     /* the template insists on ids of SHORT_ID_SIZE letters and digits */
    bool named_ids;     /* it writes an id as the call's name, so that must be NAMED_ID */
    /* Its templates list no tools, and some garble a second round of calls. So both are written into the
     * messages, in this syntax. */
    bool in_messages;
} call_syntax;

/* Both end with a zeroed row. The first call syntax is also taught to models that have none. */
extern const thinking_syntax thinking_syntaxes[];
extern const call_syntax call_syntaxes[];
