/* Option groups for the commands that run a model. With each, a zeroed struct gives the defaults. */
#pragma once

#include "cli/command.h"
#include "session/session.h"

extern const option backend_option_group[]; /* fills a backend_options */
extern const option session_option_group[]; /* fills a session_options, its backend_options included */

/* Turns the name of a draft model into the path of a GGUF, which lasts until the next call. */
bool session_options_resolve(session_options *options, error *err);
