/* One request inside the engine. Its caller touches only the mailbox; the rest is the engine thread's. */
#pragma once

#include "base/arena.h"
#include "chat/grammar_sampler.h"
#include "engine/checkpoint_positions.h"
#include "engine/images.h"
#include "engine/mailbox.h"
#include "engine/speculative/forced_draft.h"
#include "engine/speculative/ngram_draft.h"
#include "kvcache/disk_cache.h"

/* The state of a draft that a draft model or MTP head makes, a token at a time. */
typedef struct model_draft {
    bool asked;                          /* it drafts in this step */
    int checked, accepted;               /* of the last draft's tokens, until the rates are updated */
    acceptance_rate acceptance_rate;     /* of any token */
    float reach;                         /* the chance that all of its tokens so far are right */
    float least_to_check;                /* the `reach` below which verifying a token does not pay */
    float least_to_go_on;                /* and that below which drafting another does not */
    float confidences[ENGINE_MAX_DRAFT]; /* the drafter's own probability of each token; -1 if unknown */
} model_draft;

typedef enum sequence_status {
    SEQUENCE_WAITING,    /* for pages: it is new, or it was preempted */
    SEQUENCE_RESTORING,  /* it has pages, and the disk cache may hold more of its prefix */
    SEQUENCE_PREFILLING, /* it has generated no token since it got its pages */
    SEQUENCE_DECODING,
    SEQUENCE_FINISHED, /* `end` says why. It keeps its pages until no batch with it is in flight. */
} sequence_status;

/* Callers know it as a `generation`. */
typedef struct generation {
    sequence_status status;
    mailbox box;
    arena mem;
    engine_request request; /* a copy, without the salt and the inputs: those are in the table's namespace */
    int32_t *tokens;        /* the prompt, then the reply */
    int size;
    image_list images;
    int echoed; /* prompt tokens that were sent as events */
    token_counts counts;
    token_decoder decoder;
    grammar_sampler *grammar_sampler; /* or NULL */
    buffer held;                      /* text that may be the start of a stop string */
    engine_event end;

    /* The scheduler owns these. */
    struct generation *next;
    int group_running; /* the sequences of its request's group that have pages, itself included */
    bool passed_over;  /* in this round of placing */
    page_table table;
    state_hold state;
    checkpoint_positions checkpoint_positions;
    int branch;    /* where it diverges from the cached pages, if no snapshot is near; else 0 */
    int meeting;   /* the first position at which a sequence that waits for its prefix diverges from it */
    bool is_long;  /* it has outgrown the backend's short_context */
    int steps;     /* that it has been in */
    int in_flight; /* of those, the ones whose results are still due */
    int from_disk; /* tokens that were restored */
    restore_progress restore;
    int room;    /* for events in the mailbox, as of this step; 0 means paused */
    int backlog; /* the fewest rows that it, or a sequence that waits for its state, still needs */
    int rows;    /* in this step, without the draft */

    /* The runner owns these. While a batch that samples its next token is in flight, the next batch may take
     * that token from the device. */
    int32_t carried; /* then what stands for it, a carried_token(); else 0. The scheduler may clear it. */
    bool ran_ahead;  /* such a row is in flight too */

    /* Speculative decoding owns these. */
    int32_t draft[ENGINE_MAX_DRAFT];
    int draft_count; /* from the planning of a step until it is collected */
    ngram_draft ngram_draft;
    forced_draft forced_draft;
    model_draft model_draft;
    float *hidden; /* for an MTP head: the hidden states before table.filled and before the last token */
} sequence;

/* Checks and copies a request whose prompt fits in `context`. With `shared` it may use the prefix cache. */
sequence *sequence_create(const engine_model *parts, const engine_request *request, int context, bool shared,
                          wakeup *engine_wakeup, error *err);
/* After its table and its namespace are released. */
void sequence_free(sequence *seq);

static inline bool sequence_has_pages(const sequence *seq) {
    return seq->table.count > 0;
}

/* Whether the scheduler may give it rows. */
static inline bool sequence_is_running(const sequence *seq) {
    return seq->status == SEQUENCE_PREFILLING || seq->status == SEQUENCE_DECODING;
}

/* The first position whose logits are still needed. The state before it may come from a cache. */
static inline int sequence_first_output(const sequence *seq) {
    return seq->request.prompt_logprobs && seq->echoed < seq->counts.prompt ? seq->echoed - 1 : seq->size - 1;
}

/* The tokens that it has rows for. */
static inline int sequence_length(const sequence *seq) {
    return seq->size + (seq->carried != 0);
}

static inline int sequence_rows_left(const sequence *seq) {
    return sequence_length(seq) - seq->table.filled;
}

/* One of its tokens or, past those, the carried one or one of its draft. */
static inline int32_t sequence_token(const sequence *seq, int position) {
    if (position < seq->size)
        return seq->tokens[position];
    return seq->carried ? seq->carried : seq->draft[position - seq->size];
}

/* The place in the reply of the token that a position's logits give. Its random numbers depend on that alone.
 */
static inline int sequence_reply_index(const sequence *seq, int position) {
    return position + 1 - seq->counts.prompt;
}

/* What the disk cache sees of it. */
cached_sequence sequence_cache_view(sequence *seq);

/* These two take an event with its token and log probabilities filled in, and send it. */
void sequence_echo(sequence *seq, engine_event *event);
void sequence_extend(sequence *seq, engine_event *event);

/* The first reason stands. `failure` goes with FINISH_FAILED, and must outlive the sequence. */
void sequence_end(sequence *seq, finish_reason reason, const char *failure);
/* Ends this sequence alone, with a copy of the error. */
void sequence_fail(sequence *seq, const error *err);
/* Sends EVENT_END. From then on the sequence is its caller's alone, or freed if the caller has left. */
void sequence_hand_back(sequence *seq);
