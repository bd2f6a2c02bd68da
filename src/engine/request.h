/* What a caller asks of the engine, and what it is told. */
#pragma once

#include "backend/constants.h"
#include "base/sha256.h"
#include "format/tensor.h"
#include "tokenizer/tokenizer.h"

enum {
    REQUEST_MAX_TOP_LOGPROBS = SAMPLE_MAX_TOP,
    REQUEST_MAX_STOPS = 64,
    REQUEST_MAX_STOP_SIZE = 1024,
    REQUEST_MAX_STOP_TOKENS = 16,
    REQUEST_MAX_SALT_SIZE = 1024,
};

typedef struct token_bias {
    int32_t token;
    float bias; /* -infinity bans the token */
} token_bias;

/* Start from sampling_defaults(): a zeroed one is not valid. */
typedef struct sampling {
    float temperature;                         /* 0: the most likely token */
    int top_k;                                 /* 0: no limit */
    float top_p, min_p;                        /* 1 and 0: no limit */
    float repetition_penalty;                  /* 1: none. Counts the prompt too, as transformers does. */
    int repetition_window;                     /* the last tokens that it counts; 0 for all */
    float presence_penalty, frequency_penalty; /* count generated tokens only, as OpenAI does */
    float dry_multiplier, dry_base;            /* see dry.h; a multiplier of 0 is off */
    int dry_allowed_length, dry_window;        /* a window of 0 is all tokens */
    const uint64_t *dry_breakers;         /* NULL, or one bit a token: whether no repeat runs across it */
    float xtc_probability, xtc_threshold; /* see xtc.h */
    int min_tokens;                       /* no token or stop string ends the reply before it has this many */
    int32_t stop_tokens[REQUEST_MAX_STOP_TOKENS]; /* end the reply as the model's end tokens do */
    int stop_token_count;
    const token_bias *biases;
    size_t bias_count;
    uint64_t seed; /* a sampled token depends on this and on its index alone */
} sampling;

/* The model's general.sampling.* keys, where they are valid; otherwise temperature 1 and no filter. */
sampling sampling_defaults(const metadata *meta);

/* Makes an image's embeddings. The engine asks for them only if the prefix cache does not cover the image. */
typedef struct image_source image_source;
struct image_source {
    /* On the engine's thread: whether `advance` may be called. If not, this asks another thread to get the
     * image ready and then to call engine_wake(). NULL if it always is. */
    bool (*ask)(image_source *self);
    /* On the engine's thread: does one slice of the work, and sets *rows once all of it is done. They are one
     * row of `batch.input_embeds` a token, and last until the last release. An error fails only the request.
     */
    bool (*advance)(image_source *self, const float **rows, error *err);
    /* From any thread. */
    void (*retain)(image_source *self);
    void (*release)(image_source *self);
};

/* prompt[start] and the height x width - 1 tokens after it stand for an image, row by row. If the first has
 * the M-RoPE position p, the one at (y, x) has (p, p + y, p + x), and the text goes on at p + max(height,
 * width). */
typedef struct image_span {
    int start, height, width;
    digest identity; /* of all that shapes the embeddings */
    image_source *source;
    bool flat; /* the model has no M-RoPE, so the tokens have positions as text has */
    /* The tokens see each other, as bidirectional_range defines it. They must fit in one batch. */
    bool bidirectional, windows_only;
} image_span;

/* The engine copies all of it, and retains the images' sources. */
typedef struct engine_request {
    const int32_t *prompt;
    size_t prompt_size;
    uint64_t group; /* requests with the same one, unless 0, count as one where slots and pages are short */
    int max_tokens; /* clamped to the context that is left; may be 0 */
    sampling sampling;
    const meta_string *stops; /* non-empty UTF-8; the text ends before the first that is completed */
    size_t stop_count;
    /* NULL, or what the reply may look like. Stop strings then count only in its free text, and no text is
     * held back past a control token, so a parser can take each event's text and then its token. */
    struct reply_plan *plan;
    bool ignore_eos;   /* an end token is a token like any other */
    bool show_control; /* control tokens put their names in the text */
    /* Log probabilities are the model's own, before penalties, temperature and filters. */
    bool logprobs;
    bool prompt_logprobs; /* one EVENT_PROMPT for each prompt token; nothing is taken from the cache */
    int top_logprobs;     /* alternatives that go with each of those */
    const char *salt;     /* or NULL; requests share cached state only if their salts are equal */
    const struct lora_adapter *adapter; /* NULL, or one that the model was loaded with */
    const image_span *images;           /* in ascending order */
    size_t image_count;
    /* Whatever else shapes the state from its start. Name, type, dims, size and data count. */
    const tensor *inputs;
    size_t input_count;
} engine_request;

typedef enum event_kind {
    EVENT_PROMPT, /* a prompt token, without text; the first one's logprob is NaN and it has no alternatives
                   */
    EVENT_TOKEN,  /* a generated token; an end token that stops the reply is counted but not sent */
    EVENT_END,    /* always the last; its text is what was still held back */
} event_kind;

typedef enum finish_reason {
    FINISH_END_TOKEN, /* or the grammar allows nothing more */
    FINISH_STOP_STRING,
    FINISH_LENGTH, /* max_tokens, or the context is full */
    FINISH_FAILED,
} finish_reason;

typedef struct token_counts {
    int prompt;
    int cached;            /* of the prompt's, those that were not computed for this request */
    int generated;         /* so far */
    int drafted, accepted; /* tokens that speculation proposed, and those of them that were right */
} token_counts;

typedef struct engine_event {
    event_kind kind;
    /* Whole UTF-8 characters that can't be part of a stop string, so often not this token's own bytes. It is
     * NUL-terminated, may be empty, and lasts until the generation is next read or released. */
    meta_string text;
    token_counts counts;
    size_t grammar_bytes; /* what following the grammar takes by now */
    double seconds;       /* from the submission to this event */

    int32_t token;
    float logprob; /* if asked for */
    int top_count;
    token_logprob top[REQUEST_MAX_TOP_LOGPROBS]; /* the most likely first */

    finish_reason finish;    /* this and the rest: only in EVENT_END */
    int stop_index;          /* with FINISH_STOP_STRING */
    const char *failure;     /* with FINISH_FAILED; lasts until the generation is released */
    error_kind failure_kind; /* ERROR_USAGE if the request's grammar is to blame */
} engine_event;
