/* Running the user's own cases: prompts with expected answers, decoded greedily. */
#pragma once

#include "backend/backend.h"
#include "eval/contract/contract.h"

/* A receipt's "suites". */
json_t *suites_run(const char *gguf_path, const contract *c, backend_options options, error *err);
