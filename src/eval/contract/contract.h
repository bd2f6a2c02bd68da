/* What a user needs of a model file: quality gates, speed and memory by regime, and their own test cases. */
#pragma once

#include <string.h>

#include "base/arena.h"
#include "eval/contract/content_hash.h"

enum {
    CONTRACT_VERSION = 1,
    REGIME_MOST_USERS = 256,
    REGIME_MOST_RUNS = 1000,
    REGIME_MOST_IMAGE_SIDE = 8192,
};

typedef enum regime {
    REGIME_PREFILL,
    REGIME_DECODE,
    REGIME_MANY_USERS,
    REGIME_LONG_CONTEXT,
    REGIME_MULTIMODAL_PREFILL,
    REGIME_COUNT,
} regime;

extern const char *const regime_names[REGIME_COUNT];
/* REGIME_COUNT if the name, which may be NULL, is none. */
regime regime_find(const char *name);

/* What the members of a receipt with these names must hash to. */
typedef enum identity {
    IDENTITY_SOURCE,
    IDENTITY_TEACHER,
    IDENTITY_BUILD,
    IDENTITY_HARDWARE,
    IDENTITY_COUNT,
} identity;

extern const char *const identity_names[IDENTITY_COUNT];

/* The key is "max_" or "min_", and then the name of a figure in a receipt's "quality". */
typedef struct gate {
    const char *key;
    double limit;
} gate;

enum {
    GATE_KL_MEAN = 0,
    GATE_COUNT = 8,
    GATE_PREFIX = 4,
};

static inline bool gate_is_ceiling(const gate *g) {
    return strncmp(g->key, "max_", GATE_PREFIX) == 0;
}

typedef struct regime_terms {
    bool required;
    int prompt_tokens, output_tokens, users;
    int image_width, image_height; /* in pixels; 0 in a regime without an image */
    int warmups, runs, min_tokens;
    double min_tokens_per_second, max_first_token_seconds; /* 0: no limit, as for the memory */
    uint64_t max_memory;
} regime_terms;

/* It passes if every expectation that is not NULL holds. */
typedef struct suite_case {
    const char *prompt;
    const json_t *messages; /* instead of the prompt */
    const char *equals, *contains, *matches;
    int max_tokens;
} suite_case;

typedef struct suite {
    const char *name;
    suite_case *cases;
    size_t count;
    char sha256[DIGEST_HEX_SIZE];
    char sha256_as_written[DIGEST_HEX_SIZE]; /* which receipts of version 0.1.0 hold */
} suite;

/* A zeroed one is empty. */
typedef struct contract {
    json_t *document;                 /* with the cases of suite files put in; it owns the strings here */
    const char *pins[IDENTITY_COUNT]; /* NULL where any will do */
    gate gates[GATE_COUNT];           /* a limit is NaN where there is none */
    int max_leaked_tokens;
    bool require_known_calibration;
    regime primary;
    regime_terms regimes[REGIME_COUNT];
    suite *suites;
    size_t suite_count;
    arena mem;
} contract;

/* Takes over the document, which may be NULL if memory ran out. `path` is for messages, and suite files are
 * found beside it. Failures are ERROR_USAGE. Free the contract whether these succeed or not. */
bool contract_parse(contract *c, json_t *document, const char *path, error *err);
bool contract_read(contract *c, const char *path, error *err);
void contract_free(contract *c);
