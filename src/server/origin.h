/* Requests from web pages: which are let in, and the headers that tell the browser so. */
#pragma once

#include "server/guard.h"
#include "server/http.h"

/* Checks Host and Origin. Our own chat page passes, and so do the origins that the guard lists. */
bool origin_admit(const guard *access, bool on_loopback, http_exchange *http);
void origin_answer_preflight(http_exchange *http);
