/* JSON objects that carry their own hash. */
#pragma once

#include "base/json.h"
#include "base/sha256.h"
#include "format/metadata.h"

/* A digest as a JSON string. */
json_t *json_digest(const digest *value);
/* A key's strings as a JSON array, which is empty if the key is absent. */
json_t *json_string_list(const metadata *meta, const char *key);

/* The SHA-256 of a value as compact JSON, with sorted keys. */
bool json_hash(const json_t *value, char out[DIGEST_HEX_SIZE], error *err);
/* Adds to an object its own hash, as "sha256", and returns it. NULL, in or out, means that memory ran out. */
json_t *content_hash_add(json_t *object);
/* Whether an object's "sha256" is the hash of its other members. */
bool content_hash_matches(const json_t *object);

/* Returns the value, and reports that memory ran out if it is NULL. */
json_t *json_made(json_t *value, error *err);
/* Writes indented JSON, as atomic_file_save() does. */
bool json_save(const char *path, const json_t *value, unsigned mode, error *err);
