/* What clients are told of a listed model, without loading it. */
#pragma once

#include <time.h>

#include "session/session.h"

typedef struct model_facts {
    char family[64], quant[16];
    uint64_t parameters, file_bytes;
    time_t modified;
    digest identity; /* of the file's path, size and time: reading all of it would take too long */
} model_facts;

bool model_facts_read(model_facts *out, const model *m, error *err);
/* The "capabilities", "template" and "model_info" of Ollama's /api/show. It loads the tokenizer. */
json_t *model_card_read(const model *m, const session_options *options, error *err);
