#include "server/line_limits.h"

#include <ctype.h>

size_t line_limits_take(line_limits *self, meta_string text, double seconds) {
    size_t kept = 0;
    while (kept < text.size && !self->reached) {
        char c = text.data[kept];
        if (c == '\n') {
            self->in_indent = true;
            self->indent = 0;
            self->reached = self->most_seconds > 0 && seconds > self->most_seconds;
        } else if (self->in_indent && isspace((uint8_t)c)) {
            self->indent++;
        } else if (self->in_indent && self->indent < self->least_indent) {
            self->reached = true;
            break;
        } else {
            self->in_indent = false;
        }
        kept++;
    }
    return kept;
}
