/* ingot as a library: open a model, then continue a text or a conversation. A function that can fail returns
 * false or NULL and fills *err, which may be NULL. Any number of threads may use one model at once; their
 * requests are batched. */
#ifndef INGOT_H
#define INGOT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ingot_model ingot_model;

typedef struct ingot_error {
    char message[1024];
} ingot_error;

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
/* After every call on the model has returned. NULL is fine. */
void ingot_close(ingot_model *handle);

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

#ifdef __cplusplus
}
#endif

#endif
