/* A chat's turns from standard input: edited with libedit on a terminal, and otherwise one a line. */
#pragma once

#include "base/buffer.h"

typedef struct line_input line_input;

typedef enum line_result {
    LINE_READ,
    LINE_END,
    LINE_INTERRUPTED, /* Ctrl-C */
    LINE_FAILED,
} line_result;

line_input *line_input_open(error *err);
void line_input_close(line_input *input);
bool line_input_is_terminal(const line_input *input);
/* Replaces `turn` with the next line, without its end. A line that ends in a backslash goes on in the next.
 */
line_result line_input_read(line_input *input, buffer *turn, error *err);
