/* A receipt: everything that was measured on one file, bound by hashes to what it was measured with.
 * docs/internals/measuring.md gives the format. */
#pragma once

#include "backend/backend.h"
#include "eval/contract/contract.h"
#include "format/gguf.h"

#define RECEIPT_FORMAT "ingot receipt"

enum {
    RECEIPT_VERSION = 1,
};

/* Fails only if the file is no receipt of this version; whether it holds up is for selection.h to say. */
json_t *receipt_read(const char *path, error *err);
/* Fails unless the receipt's artifact, and its mmproj if it names one, are still there, with the same bytes.
 */
bool receipt_check_artifact(const json_t *receipt, const char *receipt_path, error *err);
/* Whether the receipt's artifact is a file that exists, other than this one. */
bool receipt_is_of_another(const json_t *receipt, const char *receipt_path, const char *gguf_path);

/* A receipt's "build" and "hardware", as they would be now. */
json_t *receipt_describe_build(error *err);
json_t *receipt_describe_hardware(const backend_options *options, error *err);

/* Its "artifact" or "mmproj", and its "recipe". */
json_t *receipt_describe_artifact(const gguf *file, const char *receipt_path, error *err);
json_t *receipt_describe_recipe(const gguf *file, error *err);
/* The hash that one of its members states, or "". */
static inline const char *receipt_identity(const json_t *receipt, const char *member) {
    const char *hex = json_member_string(json_member(receipt, member), "sha256");
    return hex ? hex : "";
}

enum {
    SPREAD_SIZE = 64,
};

/* A benchmark's range as " (41.2 to 44.0)". It is empty for a receipt from before ranges were kept. Returns
 * `out`. */
const char *receipt_format_spread(const json_t *range, int decimals, char out[SPREAD_SIZE]);
