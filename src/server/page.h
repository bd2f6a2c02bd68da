/* The chat page: the files in page/, which the build puts into the program. */
#pragma once

#include "server/http.h"

/* Answers for / and /page/NAME. */
bool page_answer(http_exchange *http);
