/* What transformers' apply_chat_template() does around the template: prepares the variables, and cuts the
 * prompt short when the final message is to be continued. */
#pragma once

#include "chat/chat_template.h"
#include "chat/template_tokens.h"
#include "jinja/syntax.h"

/* With `as_parts`, a content that is a string becomes a list of one text part. */
value conversation_render(interpreter *interp, const node *statements, const chat_input *input,
                          const template_tokens *tokens, bool as_parts);
