#include "engine/runner.h"

#include <string.h>

#include "backend/sample.h"
#include "base/system.h"
#include "base/util.h"
#include "engine/xtc.h"

#define NAN_FAILURE                                                                                          \
    "the model computes NaN: it is damaged, so download it again, or its activations pass the "              \
    "range of f16, so use --device cpu --kv-type f32"

/* A longer step gains nothing from the next one's early start, which would only delay a cancellation. */
#define LONGEST_OVERLAPPED_SECONDS 0.1

bool runner_init(runner *r, const engine_model *parts, error *err) {
    backend *compute = parts->device;
    size_t rows = (size_t)compute->max_rows;
    /* A drafter follows each step, for which the host needs its tokens. */
    bool overlaps = backend_overlaps(compute) && !parts->draft.device;
    bool submits = overlaps || (compute->calls->submit && !compute->calls->overlaps);
    *r = (runner){.device = compute,
                  .hidden_width = parts->draft.hidden_width,
                  .submits = submits,
                  .overlaps = overlaps,
                  .depth = submits ? MAX(compute->depth, 1) : 1};
    r->segments = ARENA_NEW(&r->mem, segment, rows);
    r->tokens = ARENA_NEW(&r->mem, int32_t, rows);
    r->outputs = ARENA_NEW(&r->mem, int32_t, rows);
    r->mrope_positions = ARENA_NEW(&r->mem, int32_t, rows * ROPE_AXES);
    r->input_embeds = ARENA_NEW(&r->mem, const float *, rows);
    r->ranges = ARENA_NEW(&r->mem, bidirectional_range, rows);
    r->adapters = ARENA_NEW(&r->mem, const lora_adapter *, rows);
    r->sampling_params = ARENA_NEW(&r->mem, sample_params, rows);
    r->inflight_batches = ARENA_NEW(&r->mem, inflight_batch, r->depth);
    inflight_part *all_parts = ARENA_NEW(&r->mem, inflight_part, rows * (size_t)r->depth);
    if (!r->segments || !r->tokens || !r->outputs || !r->mrope_positions || !r->input_embeds || !r->ranges ||
        !r->adapters || !r->sampling_params || !r->inflight_batches || !all_parts)
        return fail_memory(err);
    for (int i = 0; i < r->depth; i++)
        r->inflight_batches[i].parts.items = all_parts + (size_t)i * rows;
    if (parts->draft.device)
        r->drafter = drafter_create(parts, err);
    return (r->drafter || !parts->draft.device) && requester_init(&r->requester, parts, err);
}

void runner_free(runner *r) {
    requester_free(&r->requester);
    drafter_destroy(r->drafter);
    arena_free(&r->mem);
}

static inflight_part part_of(sequence *seq, int offset) {
    int position = seq->table.filled, rows = seq->rows + seq->draft_count;
    int first = MAX(position, sequence_first_output(seq));
    int end = MIN(position + rows, seq->request.max_tokens ? INT32_MAX : seq->size - 1);
    return (inflight_part){seq, position, rows, MAX(end - first, 0), first, offset, seq->draft_count};
}

/* A pipeline's last stage is on another machine. */
static bool takes_requests(const backend *compute) {
    return compute->takes_requests && (!compute->calls->submit || compute->calls->overlaps);
}

static void add_part(runner *r, batch *work, const inflight_part *part) {
    const sequence *seq = part->seq;
    bool needs_more = part->outputs && requester_is_needed(part);
    if (needs_more && takes_requests(r->device))
        work->make_requests = requester_make;
    else if (needs_more)
        work->sampling_params = NULL;
    for (int i = 0; i < part->outputs; i++) {
        r->sampling_params[work->output_count] =
            sampling_at(&seq->request.sampling, sequence_reply_index(seq, part->first_output + i));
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
    work->carries_tokens = work->carries_tokens || seq->carried;
    work->rows += part->rows;
}

/* Whether the sequence may go on with a row at this position. */
static bool may_reach(const runner *r, const sequence *seq, int position) {
    int short_context = r->device->short_context;
    return sequence_reply_index(seq, position) < seq->request.max_tokens &&
           (!short_context || seq->is_long || position < short_context);
}

/* Only the host can tell the next token after a draft, or where XTC acts. */
static void offer_token(const runner *r, inflight_batch *next, const inflight_part *part) {
    sequence *seq = part->seq;
    seq->carried = 0;
    int end = part->position + part->rows;
    if (end < seq->size)
        return;
    if (seq->draft_count || !next->samples ||
        xtc_applies(&seq->request.sampling, sequence_reply_index(seq, end - 1)))
        next->must_land = true;
    else if (may_reach(r, seq, end))
        seq->carried = carried_token(part->offset + part->outputs - 1);
}

bool runner_submit(runner *r, scheduler *s, error *err) {
    inflight_batch *next = &r->inflight_batches[(r->oldest + r->in_flight++) % r->depth];
    double seconds = s->work_seconds * s->step.work;
    *next = (inflight_batch){.plan = s->step,
                             .started = system_seconds(),
                             .parts = {.items = next->parts.items, .requester = &r->requester},
                             .must_land = s->step.prefill_rows && seconds > LONGEST_OVERLAPPED_SECONDS};
    batch work = {.segments = r->segments,
                  .tokens = r->tokens,
                  .outputs = r->outputs,
                  .sampling_params = r->sampling_params,
                  .requests_context = &next->parts,
                  .wants_hidden = r->hidden_width > 0};
    inflight_part *parts = next->parts.items;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (!seq->rows)
            continue;
        parts[next->parts.count] = part_of(seq, work.output_count);
        add_part(r, &work, &parts[next->parts.count++]);
    }
    next->samples = work.sampling_params != NULL;
    next->has_requests = work.make_requests != NULL;
    const backend_calls *calls = r->device->calls;
    if (!(r->submits ? calls->submit(r->device, &work, err)
                     : calls->run(r->device, &work, &next->result, err)) ||
        (r->drafter && !drafter_follow(r->drafter, s->list, &work, &next->result, err)))
        return false;
    /* Whatever uses these pages next comes after this batch, so they count as filled already. */
    for (const inflight_part *part = parts; part < parts + next->parts.count; part++) {
        sequence *seq = part->seq;
        seq->in_flight++;
        seq->ran_ahead = seq->carried != 0;
        if (!seq->draft_count && !seq->ran_ahead)
            scheduler_record(s, seq, part->position + part->rows, part->position + part->rows);
        if (r->overlaps)
            offer_token(r, next, part);
    }
    return true;
}

bool runner_must_land(const runner *r) {
    return r->inflight_batches[r->oldest].must_land;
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

static void take_output(runner *r, const inflight_batch *finished, const inflight_part *part, int index) {
    const batch_result *result = &finished->result;
    sequence *seq = part->seq;
    int position = part->first_output + index, output = part->offset + index;
    if (finished->samples && !(finished->has_requests && r->requester.requests[output].wants_logits)) {
        take_token(seq, position, result->sampled[output],
                   finished->has_requests ? &result->scores[output] : NULL);
        return;
    }
    const float *logits = result->logits + (size_t)output * (size_t)r->requester.sampler.vocabulary;
    token_scores scores;
    int32_t token = requester_sample_on_host(&r->requester, seq, position, logits, &scores);
    if (seq->status != SEQUENCE_FINISHED)
        take_token(seq, position, token, &scores);
}

/* Each token is sampled as it would be without a draft. The draft only decides whether the next row's logits
 * are for the tokens that really came, and were masked for them. Returns how many draft tokens were accepted.
 */
static int take_outputs(runner *r, const inflight_batch *finished, const inflight_part *part) {
    sequence *seq = part->seq;
    int before = seq->size, accepted = 0;
    for (int i = 0; i < part->outputs && seq->status != SEQUENCE_FINISHED; i++) {
        take_output(r, finished, part, i);
        if (i >= seq->draft_count)
            continue;
        if (seq->size == before + i || seq->tokens[before + i] != seq->draft[i] || i == part->usable_drafts ||
            grammar_sampler_is_closing(seq->grammar_sampler))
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

/* The next batch has a row for the token that this part gave. A sequence that has ended keeps that token all
 * the same, since its state will hold it. */
static void record_row_ahead(scheduler *s, const inflight_batch *finished, const inflight_part *part) {
    sequence *seq = part->seq;
    int position = part->position + part->rows;
    seq->tokens[position] = MAX(finished->result.sampled[part->offset + part->outputs - 1], 0);
    seq->size = position + 1;
    seq->ran_ahead = false;
    scheduler_record(s, seq, seq->size, seq->size);
}

const inflight_batch *runner_collect(runner *r, scheduler *s, error *err) {
    inflight_batch *finished = &r->inflight_batches[r->oldest];
    r->oldest = (r->oldest + 1) % r->depth;
    r->in_flight--;
    if (r->submits && !r->device->calls->collect(r->device, &finished->result, err))
        return NULL;
    size_t row = 0;
    const inflight_part *parts = finished->parts.items;
    for (const inflight_part *part = parts; part < parts + finished->parts.count; part++) {
        sequence *seq = part->seq;
        int accepted = take_outputs(r, finished, part);
        int valid = part->rows - seq->draft_count + accepted;
        if (seq->draft_count) {
            scheduler_record(s, seq, part->position + valid, part->position + part->rows);
            count_draft(r, seq, accepted);
        }
        if (seq->ran_ahead)
            record_row_ahead(s, finished, part);
        if (r->hidden_width)
            drafter_remember(r->drafter, seq, finished->result.hidden + row * (size_t)r->hidden_width,
                             part->position, valid);
        if (!--seq->in_flight)
            seq->carried = 0;
        if (!seq->in_flight && !sequence_rows_left(seq)) /* max_tokens is 0 */
            sequence_end(seq, FINISH_LENGTH, NULL);
        row += (size_t)part->rows;
    }
    return finished;
}
