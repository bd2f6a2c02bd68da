/* Fits a conversation to what a model's template can take, and sees where its prompt leaves the reply. */
#pragma once

#include "chat/chat_format.h"
#include "chat/options.h"

typedef enum reply_opening {
    OPENING_ANSWER,         /* the model doesn't think here */
    OPENING_MAY_THINK,      /* it opens the block itself, or doesn't */
    OPENING_THINKING,       /* the prompt has opened it */
    OPENING_AFTER_THINKING, /* the prompt has closed it */
} reply_opening;

/* A zeroed one suits a raw prompt. */
typedef struct reply_setting {
    reply_opening opening;
    bool generic_calls; /* the tools were written into the messages, rather than by the template */
} reply_setting;

/* Renders `input` with the tools and the effort of `options`. The messages have the shape of OpenAI's chat
 * completions; history.h and adapter.h say what becomes of them. */
bool reply_render_prompt(const chat_format *format, const chat_template *chat, const chat_input *input,
                         const reply_options *options, chat_prompt *out, reply_setting *setting, error *err);
