/* Loads what drafts tokens for a session: a draft model, or the model's own MTP head. */
#pragma once

#include "session/session.h"

bool draft_is_wanted(const session_options *options, draft_source source);
/* Adds the memory that drafting for this model will take. */
bool draft_measure(const model *m, const session_options *options, int context, uint64_t *weights,
                   sequence_bytes *cache, error *err);
/* Opens the draft model, if there is one. A draft model with other tokens is ERROR_USAGE. */
bool draft_open(session *run, const session_options *options, error *err);
/* Starts the model's backend, and the one that drafts for it, if any. Both go into `parts`. */
bool draft_start_backends(session *run, const session_options *options, const backend_options *wanted,
                          engine_model *parts, error *err);
/* About what the drafter would take on the GPU; 0 if there is none, or it could not run there. */
uint64_t draft_gpu_bytes(model *m, const session_options *options);
