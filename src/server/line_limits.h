/* Where an editor wants a completion to end: at a line that leaves the block, or at a line's end once time is
 * up. */
#pragma once

#include "format/metadata.h"

/* Set the first two fields, where 0 is no limit, and zero the rest. */
typedef struct line_limits {
    int least_indent; /* in blanks, of every line but the first */
    float most_seconds;
    int indent;
    bool in_indent, reached;
} line_limits;

/* Follows a reply's text, `seconds` after its first token. Returns how much of this part to keep. */
size_t line_limits_take(line_limits *self, meta_string text, double seconds);
