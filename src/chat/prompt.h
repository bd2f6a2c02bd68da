/* The one way from a conversation to the prompt that a model answers. */
#pragma once

#include "chat/opening.h"
#include "chat/options.h"

/* Renders `input` with the tools and the effort of `options`. The messages have the shape of OpenAI's chat
 * completions; history.h and adapter.h say what becomes of them. */
bool reply_render_prompt(const chat_format *format, const chat_template *chat, const chat_input *input,
                         const reply_options *options, chat_prompt *out, reply_setting *setting, error *err);
