/* The flags that say how a reply is sampled, and how long it may get. */
#pragma once

#include "cli/command.h"
#include "session/request_defaults.h"

extern const option sampling_flag_group[]; /* fills a request_defaults */
