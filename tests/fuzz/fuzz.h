/* What the fuzz targets share. A target takes any bytes, and must neither crash nor leak. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/util.h"
#include "model/model.h"

/* `json` is the input parsed, or NULL unless it is an array or an object. A target may change it. */
typedef void fuzz_target(const uint8_t *data, size_t size, json_t *json);

fuzz_target fuzz_folder, fuzz_gguf, fuzz_grammar, fuzz_hub, fuzz_message, fuzz_parts, fuzz_request,
    fuzz_shard, fuzz_state, fuzz_teacher, fuzz_template, fuzz_tokenizer;

/* Ends the program if there is no such target. */
fuzz_target *target_find(const char *name);
void target_run(fuzz_target *target, const uint8_t *data, size_t size);
/* NULL unless the bytes are a JSON array or object. */
json_t *parse_structure(const uint8_t *data, size_t size);

/* Changes one value of `data`, perhaps to a part of `other`. Returns the new size, or 0 unless it is JSON. */
size_t mutate_json(uint8_t *data, size_t size, size_t room, const uint8_t *other, size_t other_size,
                   uint64_t seed);

/* Every call that can fail is given this one. */
extern error failure;

void check_failed(const char *condition, const char *file, int line) __attribute__((noreturn));
#define check(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
/* Returns `ok`, having checked that a failure left a message. */
bool explained(bool ok);

#define FIXTURE(name) FIXTURES "/" name
#define FIXTURE_MODEL FIXTURE("tiny-q8_0.gguf")

/* Open until the program ends. */
model *fixture_model(void);
struct tokenizer *fixture_tokenizer(void);

/* Memory that lasts for one input, as do the paths and files below. */
extern arena input_memory;
/* Makes the folders on the way. */
const char *scratch_path(const char *name);
const char *scratch_file(const char *name, const void *data, size_t size);
const char *scratch_json(const char *name, const json_t *value);
/* Writes each member as a file, a string as it is and the rest as JSON, and returns their folder. */
const char *scratch_folder(json_t *files);

extern const backend_options small_backend;

/* A model with these keys and all the tensors that they call for, each byte of which is `fill`. Matrices have
 * `type` where it fits. NULL if the keys are refused or the model is not tiny. */
model *model_invent(const metadata *meta, int vocabulary, tensor_type type, uint8_t fill);
/* Whether a model is small enough to be worth running. */
bool specs_are_tiny(const tensor_specs *specs);
/* Runs a few tokens from `position` on. */
void backend_exercise(backend *runner, const model *m, int position);
/* Starts a backend, and runs it. */
void model_exercise(model *m);
/* Loads a tokenizer and a template from a model's keys, and uses them. */
void tokenizer_exercise(const metadata *meta);
