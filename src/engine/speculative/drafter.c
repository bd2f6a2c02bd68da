#include "engine/speculative/drafter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "engine/sampler.h"

/* The share of a speculating sequence's time that a head spends on the whole output matrix. A token that it
 * cannot draft loses about one token's time. */
#define MATRIX_COST 0.2

enum {
    RECENT_TOKENS = 256,
    MOST_PARTS = 8, /* the shortest vocabulary is this part of the whole */
    VOCABULARY_UNIT = 256,
};

struct drafter {
    backend *device;
    int vocabulary; /* that both models have */
    size_t width;   /* of a head's hidden rows; 0 for a model of its own */
    double step_seconds;
    bool in_flight; /* a batch that has no results is yet to be collected */
    arena mem;
    sequence **members; /* of a drafting step, one a segment */
    segment *segments;
    int32_t *tokens, *outputs;
    sample_params *sampling_params;
    sample_request *requests;
    float *residual;
};

drafter *drafter_create(const engine_model *parts, error *err) {
    drafter *self = calloc(1, sizeof *self);
    if (self) {
        size_t rows = (size_t)parts->device->max_rows;
        self->device = parts->draft.device;
        self->vocabulary = MIN(parts->vocabulary, parts->draft.vocabulary);
        self->width = (size_t)parts->draft.hidden_width;
        self->members = ARENA_NEW(&self->mem, sequence *, rows);
        self->segments = ARENA_NEW(&self->mem, segment, rows);
        self->tokens = ARENA_NEW(&self->mem, int32_t, rows);
        self->outputs = ARENA_NEW(&self->mem, int32_t, rows);
        self->sampling_params = ARENA_NEW(&self->mem, sample_params, rows);
        self->requests = ARENA_NEW(&self->mem, sample_request, rows);
        self->residual = ARENA_NEW(&self->mem, float, rows * self->width);
        if (self->members && self->segments && self->tokens && self->outputs && self->sampling_params &&
            self->requests && self->residual)
            return self;
    }
    drafter_destroy(self);
    fail_memory(err);
    return NULL;
}

void drafter_destroy(drafter *self) {
    if (self)
        arena_free(&self->mem);
    free(self);
}

double drafter_step_seconds(const drafter *self) {
    return self->step_seconds;
}

/* Without a `result` to wait for, a GPU runs the batch while the engine goes on. */
static bool run_batch(drafter *self, const batch *work, batch_result *result, error *err) {
    const backend_calls *calls = self->device->calls;
    batch_result unused = {0};
    if (!backend_overlaps(self->device))
        return calls->run(self->device, work, result ? result : &unused, err);
    if (!calls->submit(self->device, work, err) ||
        (self->in_flight && !calls->collect(self->device, &unused, err)))
        return false;
    self->in_flight = !result;
    return !result || calls->collect(self->device, result, err);
}

/* Vocabularies may differ in their padding. Any token does for a draft: a wrong one is only rejected. */
static int32_t shared_token(const drafter *self, int32_t token) {
    return token >= 0 && token < self->vocabulary ? token : 0;
}

static void copy_rows(const drafter *self, float *to, const float *from, int rows) {
    memcpy(to, from, (size_t)rows * self->width * sizeof *to);
}

/* Most of a head's time goes to the output matrix, and a vocabulary's common tokens come first. So a head
 * drafts from as much of the vocabulary as the sequence's latest tokens make worth reading. */
static int vocabulary_for(const drafter *self, const sequence *seq) {
    int first = MAX(seq->size - RECENT_TOKENS, 0), best = self->vocabulary;
    double least_loss = MATRIX_COST;
    for (int parts = 2; parts <= MOST_PARTS; parts *= 2) {
        int size = self->vocabulary / parts / VOCABULARY_UNIT * VOCABULARY_UNIT, beyond = 0;
        for (int i = first; i < seq->size; i++)
            beyond += seq->tokens[i] >= size;
        double loss = MATRIX_COST / parts + (double)beyond / (seq->size - first);
        if (size && loss < least_loss) {
            least_loss = loss;
            best = size;
        }
    }
    return best;
}

/* Adds the rows that give a sequence's draft token number `index`. */
static void add_member(drafter *self, batch *work, sequence *seq, int index) {
    int end = seq->size + index, start = index || self->width ? end - 1 : seq->table.filled;
    if (self->width) {
        copy_rows(self, self->residual + (size_t)work->rows * self->width, seq->hidden + self->width, 1);
        int vocabulary = vocabulary_for(self, seq);
        work->short_vocabulary = MAX(work->short_vocabulary, vocabulary);
    }
    for (int position = start; position < end; position++)
        self->tokens[work->rows++] = shared_token(self, sequence_token(seq, position));
    self->members[work->segment_count] = seq;
    self->segments[work->segment_count++] =
        (segment){end - start, start, seq->table.pages, seq->state.index, seq->size};
    /* With the same Gumbel noise as the main model's, the two sample the same token wherever their
     * probabilities are close. */
    self->sampling_params[work->output_count] =
        sampling_at(&seq->request.sampling, seq->counts.generated + index);
    self->requests[work->output_count] = (sample_request){.scores = true};
    self->outputs[work->output_count++] = work->rows - 1;
}

static const sample_request *ask_for_scores(void *context) {
    return ((drafter *)context)->requests;
}

static float confidence_of(const batch *work, const batch_result *result, int output) {
    return work->make_requests && result->sampled[output] >= 0 ? expf(result->scores[output].logprob) : -1;
}

bool drafter_draft(drafter *self, sequence *list, int index, error *err) {
    batch work = {.segments = self->segments,
                  .tokens = self->tokens,
                  .residual = self->width ? self->residual : NULL,
                  .outputs = self->outputs,
                  .sampling_params = self->sampling_params,
                  .make_requests = self->device->takes_requests ? ask_for_scores : NULL,
                  .requests_context = self,
                  .wants_hidden = self->width > 0};
    for (sequence *seq = list; seq; seq = seq->next)
        if (drafter_is_asked(seq, index))
            add_member(self, &work, seq, index);
    batch_result result = {0};
    double start = system_seconds(),
           most_growth = self->in_flight ? 1 : 1.1; /* that batch's time counts too */
    if (!run_batch(self, &work, &result, err))
        return false;
    for (int i = 0; i < work.segment_count; i++) {
        sequence *seq = self->members[i];
        seq->draft[index] = shared_token(self, result.sampled[i]);
        seq->model_draft.confidences[index] = confidence_of(&work, &result, i);
        if (self->width)
            copy_rows(self, seq->hidden + self->width, result.hidden + (size_t)i * self->width, 1);
    }
    double seconds = system_seconds() - start;
    self->step_seconds = self->step_seconds > 0 ? MIN(seconds, most_growth * self->step_seconds) : seconds;
    return true;
}

bool drafter_undo(drafter *self, const sequence *seq, error *err) {
    return !self->device->state_count || !seq->state.has_backup ||
           self->device->calls->copy_state(self->device, seq->state.index, seq->state.backup, err);
}

bool drafter_follow(drafter *self, const sequence *list, const batch *work, const batch_result *result,
                    error *err) {
    batch copy = {.segments = work->segments,
                  .segment_count = work->segment_count,
                  .rows = work->rows,
                  .tokens = self->tokens,
                  .residual = self->width ? self->residual : NULL};
    for (int row = 0; row < work->rows; row++)
        self->tokens[row] = shared_token(self, work->tokens[row]);
    /* A head's row has a token and the hidden row before it, so its pages depend on no later token. */
    size_t at = 0;
    for (const sequence *seq = list; seq && self->width; seq = seq->next) {
        int rows = seq->rows ? seq->rows + seq->draft_count : 0;
        if (rows) {
            copy_rows(self, self->residual + at, seq->hidden, 1);
            copy_rows(self, self->residual + at + self->width, result->hidden + at, rows - 1);
        }
        at += (size_t)rows * self->width;
    }
    /* A prompt's step and a plain one are timed with this batch, so they wait for it. */
    bool has_drafts = false;
    for (const sequence *seq = list; seq; seq = seq->next)
        has_drafts = has_drafts || (seq->rows && seq->draft_count);
    return run_batch(self, &copy, has_drafts ? NULL : &(batch_result){0}, err);
}

void drafter_remember(const drafter *self, sequence *seq, const float *hidden, int position, int valid) {
    if (!self->width)
        return;
    hidden += (size_t)(valid - 1) * self->width;
    if (seq->table.filled == position + valid)
        copy_rows(self, seq->hidden, hidden, 1);
    copy_rows(self, seq->hidden + self->width, hidden, 1);
}
