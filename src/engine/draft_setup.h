/* Loads what drafts tokens for a runtime: a second model, or the model's own prediction head. */
#pragma once

#include "engine/runtime.h"

bool draft_is_wanted(const runtime_options *options, draft_source source);
/* Before the model's backend starts. A draft model with other tokens is ERROR_USAGE. */
bool draft_open(runtime *run, const runtime_options *options, error *err);
/* After it has started with these options. Fills in parts->draft and parts->store, if anything drafts. */
bool draft_start(runtime *run, const backend_options *options, engine_model *parts, error *err);
