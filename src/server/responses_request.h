/* The reading half of the dialect of POST /v1/responses. */
#pragma once

#include "server/dialect.h"

bool responses_read_request(const json_t *body, api_request *out, problem *why);
