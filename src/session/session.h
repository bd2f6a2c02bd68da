/* A GGUF file made ready to generate: its model, tokenizer, chat template, backend and engine. To generate,
 * see submission.h. */
#pragma once

#include "chat/plan.h"
#include "engine/embedder.h"
#include "session/image_inputs.h"

/* A model that does not simply run from one file on this machine. */
typedef struct model_provider {
    model *model; /* may hold only the first layers; session_open() takes it over, even on failure */
    /* Stands in for model_start(). */
    backend *(*start)(void *context, const backend_options *options, error *err);
    void *context;
    digest weights; /* the identity of them all */
} model_provider;

/* Where drafts come from. */
typedef enum draft_source {
    DRAFTS_AUTO, /* n-grams, and the draft model or else the model's MTP head, if there is one */
    DRAFTS_NONE,
    DRAFTS_NGRAM,
    DRAFTS_MODEL,
    DRAFTS_MTP,
} draft_source;

#define DRAFT_SOURCE_NAMES "auto|none|ngram-simple|draft-simple|draft-mtp"

typedef struct session_options {
    backend_options backend;
    engine_options engine;
    const char *template_path; /* a Jinja file to use instead of the model's chat template, or NULL */
    draft_source drafts;
    bool no_speculation;            /* whatever `drafts` says */
    const char *draft_path;         /* of a smaller GGUF with the same tokens, or NULL */
    bool may_embed;                 /* else a model that cannot generate is refused */
    const model_provider *provider; /* NULL, or what to run instead of the file */
    vision_options vision;
    const lora_adapter *adapters; /* that requests may choose from; they must outlive the session */
    int adapter_count;
} session_options;

/* Any number of threads may use one at once. */
typedef struct session {
    model *model;
    tokenizer *tok;
    chat_template *chat; /* NULL if the model has no usable one */
    error no_chat;       /* then why, as an ERROR_USAGE */
    chat_format *format;
    vision_encoder *vision_encoder; /* NULL if it takes no images */
    error no_images;                /* then why, as an ERROR_USAGE */
    backend *device;                /* the engine's: only read its fields */
    model *draft_model;             /* or NULL */
    backend *pair;                  /* NULL, or what owns `device` together with the backend that drafts */
    engine *engine;                 /* NULL if the model gives embeddings or scores, */
    embedder *embedder;             /* and then this is set */
    sampling defaults;
    const struct request_defaults *chosen; /* NULL, unless its owner sets it before the first request */
} session;

session *session_open(const char *gguf_path, const session_options *options, error *err);
/* Fails for whatever session_open() would refuse in these files and options, but loads no weights. */
bool session_check(model *m, const session_options *options, error *err);
/* After every submission is freed. NULL is fine. */
void session_close(session *run);

/* NULL if it has none of this name. */
const lora_adapter *session_find_adapter(const session *run, const char *name);
/* The most tokens in one sequence. */
int session_context(const session *run);
engine_stats session_stats(const session *run);
