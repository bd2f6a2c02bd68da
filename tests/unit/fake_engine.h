/* An engine on a backend whose logits are a hash of what its pages really hold, so that any mistake in paging
 * or caching changes the output. */
#pragma once

#include <stdatomic.h>

#include "engine/engine.h"
#include "support.h"

enum {
    FAKE_END = 256, /* the tokens below it are bytes */
    FAKE_CONTROL,   /* <|tool|> */
    FAKE_WORD,      /* "hello" */
    FAKE_VOCABULARY,
    FAKE_CONTEXT = 2048,
    FAKE_LOGGED_STEPS = 64,
    FAKE_MAX_DEPTH = 4,
    FAKE_WIDTH = 4, /* of a hidden row, which spells the hash */
};

typedef enum fake_drafts {
    FAKE_NO_DRAFTER,
    FAKE_DRAFT_MODEL, /* the same model, but wrong at every seventh position */
    FAKE_DRAFT_HEAD,  /* likewise, and right only if it is given the right hidden rows */
} fake_drafts;

/* A zeroed one gives the defaults. */
typedef struct fake_setup {
    int pages, max_rows, max_outputs;
    bool needs_whole_input;
    bool overlaps; /* the engine sees it through overlapping_create(); not with `depth` */
    uint64_t weights;
    const char *profile, *draft_profile;
    size_t page_padding;
    const int32_t *script; /* if set, script[p + 1] is by far the most likely token after position p */
    float script_logit;    /* 0: 100. About 13 makes it likely but not sure. */
    int states, rewind;    /* a run fails unless its state is that of its pages */
    int depth;             /* if set, it has submit and collect */
    fake_drafts drafts;
    bool draft_has_states; /* with the same rewind */
    engine_options options;
    const char *const *input_names;
    size_t input_count;
} fake_setup;

typedef struct fake_step {
    int rows, segments, outputs;
    bool samples;
    int in_flight; /* when it was submitted */
} fake_step;

typedef struct fake_engine {
    backend base;
    engine *engine;
    tokenizer *tok;
    fake_setup setup;
    atomic_int gate;    /* the step with this number waits until the number is raised */
    atomic_int entered; /* steps that have reached the gate */
    atomic_int rows;    /* in all steps */
    atomic_bool broken; /* every step fails */
    fake_step steps[FAKE_LOGGED_STEPS];
    uint64_t *pages;
    struct fake_state *states;
    float *logits, *hidden, scratch[FAKE_VOCABULARY];
    int32_t *sampled;
    batch_result results[FAKE_MAX_DEPTH];
    int submitted, collected;
    bool is_draft;
    struct fake_engine *draft;
    backend *device, *store;
} fake_engine;

/* NULL if the engine can't be created. */
fake_engine *fake_try_open(fake_setup setup, error *err);
fake_engine *fake_open(fake_setup setup);
void fake_close(fake_engine *fake);
/* Lets the steps before this one run, and returns when the engine is held up in it. */
void fake_run_until(fake_engine *fake, int step);
void fake_run_on(fake_engine *fake);
void fake_pause_briefly(void);

/* Byte tokens. Prompts with the same seed start alike. They last until 64 more are made. */
int32_t *fake_prompt(uint64_t seed, int size);
/* Sampled with a seed, with log probabilities, and never ended early. */
engine_request fake_request(const int32_t *prompt, int size, int max_tokens);
generation *fake_submit(fake_engine *fake, const engine_request *request);

static inline bool generation_read(generation *gen, double timeout, engine_event *out) {
    return generation_read_any(&gen, 1, timeout, out) == 0;
}

/* An image whose rows are made in three slices. It must outlive its requests. */
typedef struct fake_image {
    image_source source;
    atomic_int users, slices;
    bool broken;
    float rows[256];
} fake_image;

/* Images with the same seed have the same identity. */
image_span fake_image_at(fake_image *image, uint8_t seed, int start, int height, int width);
/* Submits them at once, reads them side by side and checks each. */
void fake_check_together(fake_engine *fake, const engine_request *requests, int count);
/* Holds the engine in a step of its own, so that what is submitted next arrives together. */
generation *fake_block(fake_engine *fake);
/* Runs and checks one request in an engine of its own, and returns how many tokens came from the disk. */
int fake_after_restart(fake_setup setup, engine_request request);
/* The cached tokens of each request in turn must be as expected, in one engine and with a restart after each.
 */
void fake_assert_reuse(fake_setup setup, const char *folder, const engine_request *requests,
                       const int *expected, size_t count);

/* All that a generation told. */
typedef struct transcript {
    int count;     /* events before the end */
    uint64_t hash; /* of their kinds, tokens and log probabilities, bit for bit */
    int32_t tokens[FAKE_CONTEXT];
    char text[256]; /* its start */
    engine_event end;
} transcript;

void transcript_add(transcript *so_far, const engine_event *event);
/* Reads a generation to its end and releases it. */
transcript fake_finish(generation *gen);
/* Stops the test unless the transcript is what the request gives without any engine, page or cache. */
void assert_correct(const fake_engine *fake, const engine_request *request, const transcript *got);
/* Runs a request, checks it so, and returns how many of its prompt's tokens were cached. */
int fake_check(fake_engine *fake, engine_request request);
