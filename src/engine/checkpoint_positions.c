#include "engine/checkpoint_positions.h"

#include <limits.h>

#include "base/util.h"

enum {
    HEADER_TOKENS = 8,   /* control tokens this near each other are one piece of a template */
    OLDER_SPACING = 256, /* between the boundaries of older messages */
    ESSENTIAL = 2,       /* the last positions, which get a snapshot however near another is */
};

/* Whether tokens[at] closes a message, or starts a template's header. The header's later tokens don't count:
 * that is where templates open the thinking, which the next turn may leave out. */
static bool is_boundary(const tokenizer *tok, const int32_t *tokens, int at) {
    if (tokenizer_is_end(tok, tokens[at]))
        return true;
    if (tokenizer_kind(tok, tokens[at]) != TOKEN_CONTROL)
        return false;
    for (int i = MAX(at - HEADER_TOKENS, 0); i < at; i++)
        if (tokenizer_kind(tok, tokens[i]) == TOKEN_CONTROL)
            return false;
    return true;
}

bool checkpoint_positions_find(checkpoint_positions *out, const tokenizer *tok, const int32_t *prompt,
                               int size, arena *mem) {
    int *positions = ARENA_NEW(mem, int, size / OLDER_SPACING + 4), count = 0, first = 0;
    if (!positions)
        return false;
    positions[count++] = size - 1; /* the same prompt again must compute its last token, for the logits */
    for (int at = size - 2; at > 0; at--) {
        if (!is_boundary(tok, prompt, at))
            continue;
        /* The last message's end and start are for a next turn and for an edit. */
        int spacing = count == 1 ? 0 : count == 2 ? CHECKPOINT_SPACING : OLDER_SPACING;
        if (positions[count - 1] - (at + 1) >= spacing)
            positions[count++] = at + 1;
        if (at >= CHECKPOINT_SPACING)
            first = at + 1;
    }
    if (first && first < positions[count - 1]) /* a system prompt's end */
        positions[count++] = first;
    *out = (checkpoint_positions){positions, count};
    return true;
}

int checkpoint_positions_next(const checkpoint_positions *marks, int from, int last_snapshot) {
    for (int i = marks->count - 1; i >= 0; i--) {
        int position = marks->positions[i];
        if (position >= from && position - last_snapshot >= (i < ESSENTIAL ? 1 : CHECKPOINT_SPACING))
            return position;
    }
    return INT_MAX;
}
