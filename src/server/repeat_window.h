/* What `repeat_penalty` means in the APIs that come from llama.cpp. */
#pragma once

#include "server/dialect.h"
#include "session/request_defaults.h"

/* Their clients choose a penalty for the last 64 tokens. Over the whole prompt, the same one would keep a
 * reply from quoting a document or using the code's names. Call it before the sampling is read. */
static inline void assume_repeat_window(const json_t *fields, api_request *out) {
    const request_defaults *chosen = out->run->chosen;
    sampling *how = &out->settings.sampling;
    bool is_settled = how->repetition_window || (chosen && chosen->repetition_window == -1);
    if (json_member(fields, "repeat_penalty") && !is_settled)
        how->repetition_window = 64;
}
