/* The forms in which data sets hold a text or a chat, all brought to one. */
#pragma once

#include "base/json.h"

/* With neither a text nor messages, the record is empty. */
typedef struct record {
    buffer text;
    json_t *messages; /* in OpenAI's form, with each content a string and each call's arguments an object */
    json_t *tools;    /* or NULL */
    /* A prompt and its answer have both: `text` is the two joined, for a model that has no template. */
} record;

/* Free `out` whether this succeeds or not. */
bool record_read(record *out, const json_t *value, error *err);
void record_free(record *r);

/* Whether a value is one message, rather than a record. */
bool record_is_message(const json_t *value);
