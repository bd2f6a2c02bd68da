/* Generation for many callers at once. One thread, started here, owns the backend; any thread may submit a
 * request and read its events. */
#pragma once

#include "backend/backend.h"
#include "base/sha256.h"
#include "engine/request.h"

typedef struct engine engine;
typedef struct generation generation;

enum {
    ENGINE_DEFAULT_RUNNING = 64,
    ENGINE_DEFAULT_RUNNING_ON_GPU = 256, /* for one that holds the whole model */
    ENGINE_MAX_DRAFT = 64,
};

/* A zeroed one gives the defaults. */
typedef struct engine_options {
    int max_running;          /* sequences in one step; 0: the default, or what the backend allows */
    int max_waiting;          /* further requests that may queue; 0: 1024 */
    bool no_prefix_cache;     /* never reuse a state */
    const char *cache_dir;    /* where states outlive the process; NULL: nowhere */
    uint64_t cache_size;      /* the most bytes in that folder; 0: 10 GB */
    uint64_t snapshot_memory; /* bytes for snapshots; 0: a quarter of what is free */
    bool no_ngram_draft;      /* never draft tokens from the context, earlier requests or a grammar */
    int max_draft;            /* tokens in one draft; 0: 16 */
    int min_draft; /* tokens that are drafted, where there are any, even if that is expected to cost time */
} engine_options;

/* The draft model or MTP head for speculative decoding. Its batches may be as large as the main backend's. */
typedef struct engine_draft {
    backend *device; /* NULL if there is none */
    int vocabulary;
    /* For an MTP head, else 0: the width of the main model's hidden states, which are its input. */
    int hidden_width;
} engine_draft;

/* What the engine runs. It owns none of it, and all of it must outlive the engine. */
typedef struct engine_model {
    backend *device;
    engine_draft draft;
    backend *store; /* with a draft: a chain of both, whose pages and states are those of the two together */
    const tokenizer *tok;
    int vocabulary;
    int input_embeds_width; /* of a row of an image's embeddings; 0 if the model takes no images */
    digest weights;         /* their identity; needed only with a cache_dir */
    /* The non-token inputs that shape this model's state. A request that lacks one of them, or that has
     * another, neither takes from the prefix cache nor adds to it. */
    const char *const *input_names;
    size_t input_count;
    bool needs_whole_input; /* the state at a position depends on the later prompt tokens too */
} engine_model;

engine *engine_create(const engine_model *parts, const engine_options *options, error *err);
/* After every generation is released. Waits until the cache folder holds what is due to it. */
void engine_destroy(engine *eng);

/* The most tokens, prompt and reply together, that a sequence can have. */
int engine_context(const engine *eng);
/* The most generations that may be open at once, running or waiting. */
int64_t engine_capacity(const engine *eng);
/* Whether a prompt leaves room for a reply (or, with max_tokens 0, fits). If not, the error is ERROR_USAGE
 * and gives both numbers. engine_submit() checks this too; call it first to tell this case from the others.
 */
bool engine_check_length(const engine *eng, size_t prompt_size, int max_tokens, error *err);
/* The message of that error. Claude Code, litellm and LangChain recognise a full context by these words. */
#define PROMPT_TOO_LONG                                                                                      \
    "prompt is too long: %zu tokens > %zu maximum; this model's maximum context length is %zu tokens"

/* ERROR_USAGE for a value out of range, which it names; ERROR_BUSY if the queue is full; ERROR_FAILED once
 * the backend has failed. Requests with equal prompts that are in flight together share one prefill. */
generation *engine_submit(engine *eng, const engine_request *request, error *err);

/* Says that an image which the engine asked for is ready. */
void engine_wake(engine *eng);

/* Waits up to `timeout` seconds for the next event of any generation in the list, and returns that one's
 * index, or -1. They belong to one engine; NULL entries and those that have given EVENT_END are skipped. A
 * generation whose events are not read is paused, and no other waits for it. */
int generation_read_any(generation *const *list, int count, double timeout, engine_event *out);

/* Frees a generation, and cancels it if it has not ended. Never waits for a step. NULL is fine. */
void generation_release(generation *gen);

typedef struct engine_stats {
    bool healthy; /* false for good once the backend has failed */
    int running, waiting;
    int pages, pages_in_use; /* the pool, and what running sequences hold */
    int pages_cached;        /* held by the prefix cache alone */
    int snapshots;           /* of recurrent and window state */
    /* Totals since the start. */
    uint64_t steps, preemptions;
    uint64_t prompt_tokens, generated_tokens;
    uint64_t cached_tokens, disk_tokens; /* of the prompt tokens; those from disk are among the cached */
    uint64_t drafted_tokens, accepted_tokens;
    double busy_seconds;
} engine_stats;

engine_stats engine_get_stats(engine *eng);
