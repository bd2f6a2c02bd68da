/* Where a prompt leaves the reply: before, in or after the thinking, or in the middle of a message. */
#pragma once

#include "chat/chat_format.h"

typedef enum reply_opening {
    OPENING_ANSWER,         /* the model doesn't think here */
    OPENING_MAY_THINK,      /* it opens the block itself, or doesn't */
    OPENING_THINKING,       /* the prompt has opened it */
    OPENING_AFTER_THINKING, /* the prompt has closed it */
} reply_opening;

/* A zeroed one suits a raw prompt. */
typedef struct reply_setting {
    reply_opening opening;
    /* With continue_final_message, the text that follows the opening in the prompt. It points into the last
     * message, which must last until the plan is made. */
    meta_string continued;
    bool generic_calls; /* the tools were written into the messages, rather than by the template */
} reply_setting;

/* Sets `opening` and `continued`, for the prompt that was rendered from `input`. */
void reply_find_opening(const chat_format *format, const chat_input *input, const chat_prompt *prompt,
                        reply_setting *setting);
