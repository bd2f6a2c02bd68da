/* ingot as a library: open a model, then continue a text or a conversation, or send it the requests of
 * OpenAI's API. A function that can fail returns false or NULL and fills *err, which may be NULL. Any number
 * of threads may use one model at once; their requests are batched. */
#ifndef INGOT_H
#define INGOT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ingot_model ingot_model;

/* Later versions may add kinds. */
typedef enum ingot_error_kind {
    INGOT_ERROR_FAILED,    /* anything without a kind of its own */
    INGOT_ERROR_INVALID,   /* a malformed option or request, or one that this model can't answer */
    INGOT_ERROR_NOT_FOUND, /* no such file, repository or GPU */
    INGOT_ERROR_MEMORY,
    INGOT_ERROR_BUSY, /* the same call may work later */
    INGOT_ERROR_CANCELLED,
    INGOT_ERROR_TOO_LONG, /* the prompt or input does not fit the context */
} ingot_error_kind;

typedef struct ingot_error {
    char message[1024];
} ingot_error;

/* Of an error that a call has filled, or a copy of the whole struct. */
ingot_error_kind ingot_error_kind_of(const ingot_error *err);

/* Of the library that is loaded, such as "0.1.0". */
const char *ingot_version(void);

typedef enum ingot_log_level {
    INGOT_LOG_DETAIL,
    INGOT_LOG_NOTE, /* also the progress of downloads and conversions, every few seconds */
    INGOT_LOG_WARNING,
} ingot_log_level;

/* Called on any thread, but for one line at a time. It must not call the library. */
typedef void ingot_log_callback(void *user, ingot_log_level level, const char *line);
/* Sets the process's log. Without one, or after NULL, the library is silent. Once this returns, the earlier
 * callback is no longer in use. */
void ingot_set_log(ingot_log_callback *callback, void *user);

/* A zeroed one gives the defaults. */
typedef struct ingot_options {
    const char *quant;     /* such as "q4_k_m", for a model that has to be converted */
    int threads;           /* 0: one a physical core */
    int context;           /* the most tokens in a sequence; 0: the model's own */
    const char *cache_dir; /* keeps prompt states for later processes */
    const char *draft;     /* NULL, or a smaller model with the same tokens, which speeds replies up */
    bool no_speculation;   /* the replies are the same either way */
} ingot_options;

/* `name` is a GGUF file, a Hugging Face folder, org/repo[:quant] or hf://org/repo@revision[/path]. Whatever
 * is not yet a GGUF is downloaded and converted once. `options` may be NULL. */
ingot_model *ingot_open(const char *name, const ingot_options *options, ingot_error *err);
/* The same, with options as a JSON object, such as {"device": "cuda", "context": 8192}; library.md lists
 * them. It also opens models that embed or rerank, and loads a vision tower if there is one. */
ingot_model *ingot_open_json(const char *name, const char *options, ingot_error *err);
/* After every call on the model has returned, and every request is freed. NULL is fine. */
void ingot_close(ingot_model *handle);

/* Says for people where the model runs. It lasts as long as the model. */
const char *ingot_device(const ingot_model *handle);
/* The most tokens that a prompt and its reply can have together. */
int ingot_context(const ingot_model *handle);
/* The tokens that ingot_generate() makes of a prompt. Release *tokens with free(). */
bool ingot_tokenize(const ingot_model *handle, const char *text, int32_t **tokens, size_t *count,
                    ingot_error *err);

/* Receives the next piece of a reply, as whole UTF-8 characters, on the thread that asked for it. Returning
 * false stops the reply. */
typedef bool ingot_text_callback(void *user, const char *text, size_t size);

/* Start from ingot_default_settings(). */
typedef struct ingot_settings {
    int max_tokens;    /* clamped to the context that is left */
    float temperature; /* 0: always the most likely token */
    int top_k;         /* 0: no limit */
    float top_p, min_p;
    float repetition_penalty;
    uint64_t seed;            /* equal requests with equal seeds get equal replies */
    const char *const *stops; /* the reply ends before the first of these */
    size_t stop_count;
    ingot_text_callback *on_text; /* or NULL */
    void *user;
} ingot_settings;

/* The model's own sampling defaults, a fresh seed and no limit on length. */
ingot_settings ingot_default_settings(const ingot_model *handle);

typedef enum ingot_finish {
    INGOT_FINISH_STOP,     /* the model ended its reply, or wrote a stop string */
    INGOT_FINISH_LENGTH,   /* max_tokens, or the context is full */
    INGOT_FINISH_CALLBACK, /* a callback returned false */
} ingot_finish;

typedef struct ingot_result {
    ingot_finish finish;
    int prompt_tokens;
    int cached_tokens; /* of the prompt's, those that an earlier request had computed */
    int reply_tokens;
    int drafted_tokens, accepted_tokens; /* that speculation proposed, and those of them that were right */
} ingot_result;

typedef struct ingot_message {
    const char *role; /* "system" (or "developer"), "user" or "assistant" */
    const char *content;
} ingot_message;

/* Both return when the reply has ended. `result` may be NULL. The first continues a text as it is; the second
 * answers a conversation, through the model's chat template: on_text gets what `ingot serve` would send as
 * the "content", without the model's reasoning. */
bool ingot_generate(ingot_model *handle, const char *prompt, const ingot_settings *settings,
                    ingot_result *result, ingot_error *err);
bool ingot_chat(ingot_model *handle, const ingot_message *messages, size_t count,
                const ingot_settings *settings, ingot_result *result, ingot_error *err);
/* The same, and `on_reasoning` gets the "reasoning_content", with the settings' `user`. */
bool ingot_chat_with_reasoning(ingot_model *handle, const ingot_message *messages, size_t count,
                               const ingot_settings *settings, ingot_text_callback *on_reasoning,
                               ingot_result *result, ingot_error *err);

/* A request and its reply are the JSON of these routes of `ingot serve`. Its "model" is ignored. */
typedef enum ingot_endpoint {
    INGOT_CHAT_COMPLETIONS,
    INGOT_COMPLETIONS,
    INGOT_RESPONSES,
    INGOT_EMBEDDINGS,
    INGOT_RERANK,
} ingot_endpoint;

typedef struct ingot_request ingot_request;

/* Starts a request and returns without waiting for it, so one thread can keep many running. What is wrong
 * with one to embed or rerank may show only in ingot_read(). */
ingot_request *ingot_submit(ingot_model *handle, ingot_endpoint endpoint, const char *json, ingot_error *err);

typedef enum ingot_read_status {
    INGOT_READ_JSON,    /* *json is the whole reply or, with "stream": true, its next chunk */
    INGOT_READ_TIMEOUT, /* nothing has come yet */
    INGOT_READ_END,     /* all of it has been read */
    INGOT_READ_FAILED,  /* *err says why, now and at every later read */
} ingot_read_status;

/* Waits up to `timeout` seconds, or without limit if that is negative. *json lasts until the next read. One
 * thread at a time may read a request, and one that nobody reads soon pauses. */
ingot_read_status ingot_read(ingot_request *request, double timeout, const char **json, ingot_error *err);
/* Stops the work. Any thread may call it, also during a read, which then fails as INGOT_ERROR_CANCELLED. */
void ingot_cancel(ingot_request *request);
/* Cancels too. After every other call on the request has returned. NULL is fine. */
void ingot_request_free(ingot_request *request);

#ifdef __cplusplus
}
#endif

#endif
