/* The chat page: the files in page/, which the build puts into the program. */
#pragma once

#include "server/http.h"

/* Answers for / and /page/NAME. */
bool page_answer(http_exchange *http);
/* Whether a request's Origin is the address that the request went to, as our own page's is. */
bool page_is_origin(const char *origin, const char *host);
