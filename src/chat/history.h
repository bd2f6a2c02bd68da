/* Puts a conversation in one form, whichever API it came through and whichever model will read it. */
#pragma once

#include "base/json.h"

/* Returns new messages, or NULL if memory ran out. In them:
 * - "content" is a string, the role "developer" is "system", and neighbouring assistant messages are one.
 * - A call's "arguments" are an object.
 * - A result is no message of its own, but the "result" of the call whose id it has. Its text says so if it
 *   had "is_error". A result that no call is waiting for becomes a user's message that says what it is; only
 *   one without an id keeps the role "tool".
 * - A call that was never answered has a result that says so, except at the very end of a conversation that
 *   is not `awaiting_reply`. */
json_t *history_normalise(const json_t *messages, bool awaiting_reply);

bool message_has_role(const json_t *message, const char *role);
/* Appends a member's text, after `separator` if there is text on both sides of it. */
void message_append_text(buffer *out, const json_t *message, const char *key, const char *separator);
/* Gives an assistant message an empty reasoning if it has none. *message becomes NULL if memory ran out. */
void message_ensure_reasoning(json_t **message);
/* Sets a member to the text and frees that. *message becomes NULL if memory ran out. */
void message_put_text(json_t **message, const char *key, buffer *text);
