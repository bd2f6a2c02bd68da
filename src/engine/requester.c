#include "engine/requester.h"

#include <stdlib.h>
#include <string.h>

#include "base/pool.h"
#include "base/system.h"
#include "base/util.h"
#include "engine/xtc.h"

enum {
    MOST_MASK_THREADS = 8,
};

static size_t mask_words(const requester *self) {
    return CEIL_DIV((size_t)self->sampler.vocabulary, 64);
}

bool requester_init(requester *self, const engine_model *parts, error *err) {
    const backend *compute = parts->device;
    size_t outputs = (size_t)compute->max_outputs;
    *self = (requester){0};
    if (!sampler_init(&self->sampler, parts->vocabulary, err) ||
        !sampler_find_end_tokens(&self->sampler, parts->tok, err))
        return false;
    self->requests = calloc(outputs, sizeof *self->requests);
    self->draft_masks = calloc(outputs * mask_words(self), sizeof *self->draft_masks);
    if (!self->requests || !self->draft_masks)
        return fail_memory(err);
    return !compute->device_bytes || compute->stream_seconds != 0 ||
           (self->mask_workers = pool_create(MIN(system_thread_count(), MOST_MASK_THREADS), err));
}

void requester_free(requester *self) {
    pool_destroy(self->mask_workers);
    sampler_free(&self->sampler);
    free(self->requests);
    free(self->edits.items);
    free(self->draft_masks);
}

bool requester_is_needed(const inflight_part *part) {
    const sequence *seq = part->seq;
    return part->first_output < seq->size - 1 || seq->request.logprobs ||
           sampling_adjusts(&seq->request.sampling) || grammar_sampler_restricts(seq->grammar_sampler);
}

/* For the token after a sequence's last. NULL if any may come, or if the sequence has ended. It fails with
 * its grammar. */
static const uint64_t *mask_of(sequence *seq) {
    if (seq->status == SEQUENCE_FINISHED || !grammar_sampler_restricts(seq->grammar_sampler))
        return NULL;
    error err;
    const uint64_t *mask = grammar_sampler_mask(seq->grammar_sampler, &err);
    if (!mask)
        sequence_fail(seq, &err);
    return mask;
}

static bool samples_under_grammar(const inflight_part *part) {
    return part->first_output + part->outputs >= part->seq->size && part->outputs &&
           grammar_sampler_restricts(part->seq->grammar_sampler);
}

/* For the row of a draft's token. */
static uint64_t *draft_mask(const requester *self, const inflight_part *part, int index) {
    return self->draft_masks + (size_t)(part->offset + index) * mask_words(self);
}

static void prepare_masks(void *context, size_t index, int worker) {
    (void)worker;
    const part_list *parts = context;
    inflight_part *part = &parts->items[index];
    sequence *seq = part->seq;
    if (samples_under_grammar(part) && mask_of(seq) && part->usable_drafts)
        part->usable_drafts = grammar_sampler_masks_ahead(
            seq->grammar_sampler, seq->draft, part->usable_drafts, draft_mask(parts->requester, part, 0));
}

static void prepare_all_masks(part_list *parts) {
    int masks = 0;
    for (int i = 0; i < parts->count; i++)
        masks += samples_under_grammar(&parts->items[i]);
    if (parts->requester->mask_workers && masks > 1)
        pool_run(parts->requester->mask_workers, (size_t)parts->count, prepare_masks, parts);
    else
        for (int i = 0; i < parts->count; i++)
            prepare_masks(parts, (size_t)i, 0);
}

/* For the logits of a position, given the sequence's draft up to there. The edits are the sampler's, and a
 * draft's row gets no mask. */
static sample_request request_at(requester *self, sequence *seq, int position) {
    const engine_request *asked = &seq->request;
    if (position < seq->size - 1)
        return (sample_request){.token = seq->tokens[position + 1],
                                .top_count = asked->top_logprobs,
                                .has_token = true,
                                .scores = true};
    history past = {seq->tokens, seq->counts.prompt, seq->size, seq->draft, position - (seq->size - 1)};
    return (sample_request){.edits = self->sampler.edits,
                            .mask = past.draft_size ? NULL : mask_of(seq),
                            .edit_count = sampler_list_edits(&self->sampler, &asked->sampling, past),
                            .top_count = asked->top_logprobs,
                            .scores = asked->logprobs};
}

/* The host samples where XTC acts. Its log probabilities differ from a GPU's in their last bits, so nothing
 * but the request itself may send a row there. */
static sample_request request_for(requester *self, const inflight_part *part, int position) {
    sequence *seq = part->seq;
    int drafted = position - seq->size;
    if (seq->status == SEQUENCE_FINISHED || drafted >= part->usable_drafts)
        return (sample_request){0};
    if (position >= seq->size - 1 && xtc_applies(&seq->request.sampling, sequence_reply_index(seq, position)))
        return (sample_request){.wants_logits = true};
    sample_request request = request_at(self, seq, position);
    if (drafted >= 0 && grammar_sampler_restricts(seq->grammar_sampler))
        request.mask = draft_mask(self, part, drafted);
    size_t count = (size_t)request.edit_count;
    if (!array_reserve(&self->edits, self->edits.count + count)) {
        sequence_end(seq, FINISH_FAILED, "out of memory");
        return (sample_request){0};
    }
    if (count)
        memcpy(self->edits.items + self->edits.count, request.edits, count * sizeof *request.edits);
    self->edits.count += count;
    return request;
}

const sample_request *requester_make(void *context) {
    part_list *parts = context;
    requester *self = parts->requester;
    sample_request *end = self->requests;
    prepare_all_masks(parts);
    self->edits.count = 0;
    for (const inflight_part *part = parts->items; part < parts->items + parts->count; part++)
        for (int i = 0; i < part->outputs; i++)
            *end++ = request_for(self, part, part->first_output + i);
    /* The edits may have moved while they grew. */
    size_t first = 0;
    for (sample_request *request = self->requests; request < end; first += (size_t)request++->edit_count)
        request->edits = request->edit_count ? self->edits.items + first : NULL;
    return self->requests;
}

int32_t requester_sample_on_host(requester *self, sequence *seq, int position, const float *logits,
                                 token_scores *scores) {
    sample_request request = request_at(self, seq, position);
    return sampler_sample(&self->sampler, &seq->request.sampling, sequence_reply_index(seq, position),
                          &request, logits, scores);
}
