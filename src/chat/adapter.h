/* Fits a normalised conversation to what one model's template takes. */
#pragma once

#include "chat/chat_format.h"

/* Some templates drop the text that comes before a reply's calls, or print it after their results. There the
 * first call's name carries a mark, and the text is put in its place once the prompt is rendered. */
typedef struct adapted_history {
    json_t *messages;
    json_t *preambles; /* those texts */
    char mark[17];     /* random; an index into `preambles` follows it */
    const char *call_lead;
} adapted_history;

/* `history` is from history_normalise(), and `tools` are those that the prompt lists, or NULL. In the
 * `generic` form, tools, calls and results are written into ordinary messages. False if memory ran out; free
 * *out in either case. */
bool adapt_history(adapted_history *out, const chat_format *format, const json_t *history,
                   const json_t *tools, bool generic);
/* Takes the prompt that was rendered from the messages. False if memory ran out. */
bool adapted_history_place_preambles(const adapted_history *self, chat_prompt *prompt);
void adapted_history_free(adapted_history *self);
