#include "engine/runner.h"

#include <string.h>

#include "backend/sample.h"
#include "base/pool.h"
#include "base/system.h"
#include "base/util.h"
#include "engine/xtc.h"

#define NAN_FAILURE                                                                                          \
    "the model computes NaN: it is damaged, so download it again, or its activations pass the "              \
    "range of f16, so use --device cpu --kv-type f32"

enum {
    MOST_MASK_THREADS = 16,
};

bool runner_init(runner *r, const engine_model *parts, error *err) {
    backend *compute = parts->device;
    size_t rows = (size_t)compute->max_rows;
    *r = (runner){.device = compute,
                  .hidden_width = parts->draft.hidden_width,
                  .depth = compute->calls->submit ? MAX(compute->depth, 1) : 1};
    r->segments = ARENA_NEW(&r->mem, segment, rows);
    r->tokens = ARENA_NEW(&r->mem, int32_t, rows);
    r->outputs = ARENA_NEW(&r->mem, int32_t, rows);
    r->mrope_positions = ARENA_NEW(&r->mem, int32_t, rows * ROPE_AXES);
    r->input_embeds = ARENA_NEW(&r->mem, const float *, rows);
    r->ranges = ARENA_NEW(&r->mem, bidirectional_range, rows);
    r->adapters = ARENA_NEW(&r->mem, const lora_adapter *, rows);
    r->sampling_params = ARENA_NEW(&r->mem, sample_params, rows);
    r->requests = ARENA_NEW(&r->mem, sample_request, rows);
    r->edits = ARENA_NEW(&r->mem, logit_edit, SAMPLE_MAX_EDITS);
    r->inflight_batches = ARENA_NEW(&r->mem, inflight_batch, r->depth);
    inflight_part *all_parts = ARENA_NEW(&r->mem, inflight_part, rows * (size_t)r->depth);
    if (!r->segments || !r->tokens || !r->outputs || !r->mrope_positions || !r->input_embeds || !r->ranges ||
        !r->adapters || !r->sampling_params || !r->requests || !r->edits || !r->inflight_batches ||
        !all_parts)
        return fail_memory(err);
    for (int i = 0; i < r->depth; i++)
        r->inflight_batches[i].parts = all_parts + (size_t)i * rows;
    if (compute->device_bytes && compute->stream_seconds == 0 &&
        !(r->mask_workers = pool_create(MIN(system_thread_count(), MOST_MASK_THREADS), err)))
        return false;
    if (parts->draft.device)
        r->drafter = drafter_create(parts, err);
    return (r->drafter || !parts->draft.device) && sampler_init(&r->sampler, parts->vocabulary, err) &&
           sampler_find_end_tokens(&r->sampler, parts->tok, err);
}

void runner_free(runner *r) {
    pool_destroy(r->mask_workers);
    sampler_free(&r->sampler);
    drafter_destroy(r->drafter);
    arena_free(&r->mem);
}

static inflight_part part_of(sequence *seq) {
    int position = seq->table.filled, rows = seq->rows + seq->draft_count;
    int first = MAX(position, sequence_first_output(seq));
    int end = MIN(position + rows, seq->request.max_tokens ? INT32_MAX : seq->size - 1);
    return (inflight_part){seq, position, rows, MAX(end - first, 0), first};
}

/* The place in the reply of the token that a position's logits give. Its random numbers depend on that alone.
 */
static int index_of(const sequence *seq, int position) {
    return position + 1 - seq->counts.prompt;
}

/* Whether sample_params are not enough. A grammar may come into force in the middle of a draft. */
static bool needs_requests(const inflight_part *part) {
    const sequence *seq = part->seq;
    return part->first_output < seq->size - 1 || seq->request.logprobs ||
           sampling_adjusts(&seq->request.sampling) || grammar_sampler_restricts(seq->grammar_sampler) ||
           (seq->grammar_sampler && seq->draft_count);
}

/* NULL if any token may come, or if the sequence has ended. It fails with its grammar. */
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

static void prepare_mask(void *context, size_t index, int worker) {
    (void)worker;
    const inflight_part *part = (const inflight_part *)context + index;
    if (samples_under_grammar(part))
        mask_of(part->seq);
}

static void prepare_masks(const runner *r, const inflight_batch *running) {
    int masks = 0;
    for (int i = 0; i < running->part_count; i++)
        masks += samples_under_grammar(&running->parts[i]);
    if (r->mask_workers && masks > 1)
        pool_run(r->mask_workers, (size_t)running->part_count, prepare_mask, running->parts);
}

/* For the logits of a position, given the sequence's draft up to there. The edits are the sampler's. */
static sample_request request_at(runner *r, sequence *seq, int position) {
    const engine_request *asked = &seq->request;
    if (position < seq->size - 1)
        return (sample_request){.token = seq->tokens[position + 1],
                                .top_count = asked->top_logprobs,
                                .has_token = true,
                                .scores = true};
    history past = {seq->tokens, seq->counts.prompt, seq->size, seq->draft, position - (seq->size - 1)};
    return (sample_request){.edits = r->sampler.edits,
                            .mask = mask_of(seq),
                            .edit_count = sampler_list_edits(&r->sampler, &asked->sampling, past),
                            .top_count = asked->top_logprobs,
                            .scores = asked->logprobs};
}

/* A grammar cannot follow a draft before it is accepted, so such rows are sampled here, later. So are those
 * that XTC acts on, and those whose edits find no room. */
static const sample_request *make_requests(void *context) {
    runner *r = context;
    const inflight_batch *running = &r->inflight_batches[r->oldest];
    sample_request *next = r->requests;
    int edits = 0;
    prepare_masks(r, running);
    for (const inflight_part *part = running->parts; part < running->parts + running->part_count; part++) {
        sequence *seq = part->seq;
        for (int position = part->first_output; position < part->first_output + part->outputs;
             position++, next++) {
            bool waits =
                (seq->grammar_sampler && position >= seq->size) ||
                (position >= seq->size - 1 && xtc_applies(&seq->request.sampling, index_of(seq, position)));
            if (!waits)
                *next = request_at(r, seq, position);
            if (waits || next->edit_count > SAMPLE_MAX_EDITS - edits)
                *next = (sample_request){.wants_logits = true};
            if (next->edit_count)
                next->edits =
                    memcpy(r->edits + edits, next->edits, (size_t)next->edit_count * sizeof *r->edits);
            edits += next->edit_count;
        }
    }
    return r->requests;
}

/* A GPU's log probabilities differ from the host's in their last bits, and which of the two a row gets
 * depends on drafts. So a GPU that promises the same bits leaves them all to the host. */
static bool takes_requests(const backend *compute) {
    return compute->takes_requests && !compute->calls->submit &&
           !(compute->device_bytes && compute->same_bits);
}

static void add_part(runner *r, batch *work, const inflight_part *part) {
    const sequence *seq = part->seq;
    bool needs_more = part->outputs && needs_requests(part);
    if (needs_more && takes_requests(r->device))
        work->make_requests = make_requests;
    else if (needs_more)
        work->sampling_params = NULL;
    for (int i = 0; i < part->outputs; i++) {
        r->sampling_params[work->output_count] =
            sampling_at(&seq->request.sampling, index_of(seq, part->first_output + i));
        r->outputs[work->output_count++] = work->rows + part->first_output + i - part->position;
    }
    bidirectional_range range = images_next_range(&seq->images, part->position);
    bool has_range = range.end && range.start < part->position + part->rows;
    r->ranges[work->segment_count] = has_range ? range : (bidirectional_range){0};
    if (has_range)
        work->ranges = r->ranges;
    r->adapters[work->segment_count] = seq->request.adapter;
    if (seq->request.adapter)
        work->adapters = r->adapters;
    r->segments[work->segment_count++] =
        (segment){part->rows, part->position, seq->table.pages, seq->state.index, seq->size};
    for (int i = 0; i < part->rows; i++)
        r->tokens[work->rows + i] = sequence_token(seq, part->position + i);
    images_describe(&seq->images, part->position, part->rows, r->tokens + work->rows,
                    r->input_embeds + work->rows, r->mrope_positions + (size_t)work->rows * ROPE_AXES);
    for (int i = 0; i < part->rows; i++)
        if (r->input_embeds[work->rows + i])
            work->input_embeds = r->input_embeds;
    if (seq->images.count)
        work->mrope_positions = r->mrope_positions;
    work->rows += part->rows;
}

bool runner_submit(runner *r, scheduler *s, error *err) {
    inflight_batch *next = &r->inflight_batches[(r->oldest + r->in_flight++) % r->depth];
    *next = (inflight_batch){.plan = s->step, .started = system_seconds(), .parts = next->parts};
    batch work = {.segments = r->segments,
                  .tokens = r->tokens,
                  .outputs = r->outputs,
                  .sampling_params = r->sampling_params,
                  .requests_context = r,
                  .wants_hidden = r->hidden_width > 0};
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (!seq->rows)
            continue;
        next->parts[next->part_count] = part_of(seq);
        add_part(r, &work, &next->parts[next->part_count++]);
    }
    next->samples = work.sampling_params != NULL;
    next->has_requests = work.make_requests != NULL;
    const backend_calls *calls = r->device->calls;
    if (!(calls->submit ? calls->submit(r->device, &work, err)
                        : calls->run(r->device, &work, &next->result, err)) ||
        (r->drafter && !drafter_follow(r->drafter, s->list, &work, &next->result, err)))
        return false;
    /* Whatever uses these pages next comes after this batch, so they count as filled already. */
    for (const inflight_part *part = next->parts; part < next->parts + next->part_count; part++) {
        part->seq->in_flight++;
        if (!part->seq->draft_count)
            scheduler_record(s, part->seq, part->position + part->rows, part->position + part->rows);
    }
    return true;
}

static void take_token(sequence *seq, int position, int32_t token, const token_scores *scores) {
    bool in_prompt = position < seq->size - 1;
    engine_event event = {.token = token};
    /* A NaN in the residual reaches every logit, and would sample token 0 until the context is full. */
    if (token == SAMPLE_DAMAGED) {
        sequence_end(seq, FINISH_FAILED, NAN_FAILURE);
        return;
    }
    if (scores && (in_prompt || seq->request.logprobs)) {
        event.logprob = scores->logprob;
        event.top_count = scores->top_count;
        memcpy(event.top, scores->top, (size_t)scores->top_count * sizeof *event.top);
    }
    (in_prompt ? sequence_echo : sequence_extend)(seq, &event);
}

static void take_output(runner *r, const inflight_batch *finished, sequence *seq, int position,
                        size_t output) {
    const batch_result *result = &finished->result;
    if (finished->samples && !(finished->has_requests && r->requests[output].wants_logits)) {
        take_token(seq, position, result->sampled[output],
                   finished->has_requests ? &result->scores[output] : NULL);
        return;
    }
    sample_request request = request_at(r, seq, position);
    if (seq->status == SEQUENCE_FINISHED)
        return;
    token_scores scores;
    int32_t token = sampler_sample(&r->sampler, &seq->request.sampling, index_of(seq, position), &request,
                                   result->logits + output * (size_t)r->sampler.vocabulary, &scores);
    take_token(seq, position, token, &scores);
}

/* Each token is sampled as it would be without a draft. The draft only decides whether the next row's logits
 * are for the tokens that really came. Returns how many draft tokens were accepted. */
static int take_outputs(runner *r, const inflight_batch *finished, const inflight_part *part, size_t output) {
    sequence *seq = part->seq;
    int before = seq->size, accepted = 0;
    for (int i = 0; i < part->outputs && seq->status != SEQUENCE_FINISHED; i++) {
        take_output(r, finished, seq, part->first_output + i, output + (size_t)i);
        if (i >= seq->draft_count)
            continue;
        if (seq->size == before + i || seq->tokens[before + i] != seq->draft[i])
            break;
        accepted++;
    }
    r->generated += (uint64_t)(seq->size - before);
    if (seq->size > before && seq->status == SEQUENCE_PREFILLING)
        seq->status = SEQUENCE_DECODING;
    return accepted;
}

static void count_draft(runner *r, sequence *seq, int accepted) {
    r->drafted += (uint64_t)seq->draft_count;
    r->accepted += (uint64_t)accepted;
    seq->counts.drafted += seq->draft_count;
    seq->counts.accepted += accepted;
    if (seq->model_draft.asked) {
        seq->model_draft.checked = MIN(accepted + 1, seq->draft_count);
        seq->model_draft.accepted = accepted;
    }
    seq->draft_count = 0;
}

const inflight_batch *runner_collect(runner *r, scheduler *s, error *err) {
    inflight_batch *finished = &r->inflight_batches[r->oldest];
    r->oldest = (r->oldest + 1) % r->depth;
    r->in_flight--;
    if (r->device->calls->submit && !r->device->calls->collect(r->device, &finished->result, err))
        return NULL;
    size_t output = 0, row = 0;
    for (const inflight_part *part = finished->parts; part < finished->parts + finished->part_count; part++) {
        sequence *seq = part->seq;
        int accepted = take_outputs(r, finished, part, output);
        int valid = part->rows - seq->draft_count + accepted;
        if (seq->draft_count) {
            scheduler_record(s, seq, part->position + valid, part->position + part->rows);
            count_draft(r, seq, accepted);
        }
        if (r->hidden_width)
            drafter_remember(r->drafter, seq, finished->result.hidden + row * (size_t)r->hidden_width,
                             part->position, valid);
        if (!--seq->in_flight && !sequence_rows_left(seq)) /* max_tokens is 0 */
            sequence_end(seq, FINISH_LENGTH, NULL);
        output += (size_t)part->outputs;
        row += (size_t)part->rows;
    }
    return finished;
}
