/* Speculative decoding's policy. A step verifies the drafts that are expected to save more time than their
 * rows cost. */
#pragma once

#include "engine/scheduler.h"
#include "engine/speculative/drafter.h"

enum {
    CONFIDENCE_CLASSES = 5,
};

typedef struct speculator {
    bool uses_text;  /* n-grams, and what a grammar forces */
    bool overlapped; /* steps are, unless they have drafts */
    ngram_corpus corpus;
    drafter *model;                                    /* or NULL */
    acceptance_rate by_confidence[CONFIDENCE_CLASSES]; /* of its tokens */
    int least, most;                                   /* tokens in a draft */
    double plain_seconds;                              /* of a step that only decodes, */
    int plain_rows;                                    /* with this many rows; 0 at first */
    int since_plain;                                   /* steps since one without drafts */
    double extra_seconds, extra_rows;                  /* that drafts have lately added to such steps */
} speculator;

speculator speculator_of(const engine_options *options, drafter *model, bool overlapped);
void speculator_free(speculator *self);
/* Keeps an ended sequence's text, as a source of drafts for others that could share its cache. */
void speculator_remember(speculator *self, const sequence *seq);
/* Whether drafts are likely to pay in the next step, which then needs the tokens of the one in flight. */
bool speculator_awaits_tokens(const speculator *self, const scheduler *s);
/* Adds drafts to the step that the scheduler has planned. Only a backend can fail. */
bool speculator_plan(speculator *self, scheduler *s, error *err);
/* Learns from the time that a step took. */
void speculator_measure(speculator *self, const step_plan *step, double seconds);
