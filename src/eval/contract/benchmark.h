/* Timing a model as a user meets it: real text through the engine, with checks on what comes out. */
#pragma once

#include "eval/contract/contract.h"
#include "session/session.h"

/* Stands for the regime, its sizes and the text of its prompts. */
bool benchmark_workload_hash(regime kind, const regime_terms *terms, char out[DIGEST_HEX_SIZE], error *err);

/* Fails if a required regime needs more context than the model has, or images that it does not take. */
bool benchmark_check_fit(const contract *c, const model *m, error *err);

/* One entry of a receipt's "benchmarks". The model is loaded afresh, so that the peak memory is this
 * regime's, less `held_memory`. The options' context, pool and outputs are set here. Only a regime with an
 * image reads `mmproj_path`. */
json_t *benchmark_run(const char *gguf_path, const char *mmproj_path, regime kind, const regime_terms *terms,
                      backend_options options, uint64_t held_memory, error *err);
