#include "engine/runner.h"

#include <math.h>

#include "base/system.h"
#include "base/util.h"

#define NAN_FAILURE                                                                                          \
    "the model computes NaN: it is damaged, so download it again, or its activations pass the "              \
    "range of f16, so use --device cpu --kv-type f32"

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
    r->sampling_params = ARENA_NEW(&r->mem, sample_params, rows);
    r->allowed = ARENA_NEW(&r->mem, float, parts->vocabulary);
    r->inflight_batches = ARENA_NEW(&r->mem, inflight_batch, r->depth);
    inflight_part *all_parts = ARENA_NEW(&r->mem, inflight_part, rows * (size_t)r->depth);
    if (!r->segments || !r->tokens || !r->outputs || !r->mrope_positions || !r->input_embeds ||
        !r->sampling_params || !r->allowed || !r->inflight_batches || !all_parts)
        return fail_memory(err);
    for (int i = 0; i < r->depth; i++)
        r->inflight_batches[i].parts = all_parts + (size_t)i * rows;
    if (parts->draft.device)
        r->drafter = drafter_create(parts, err);
    return (r->drafter || !parts->draft.device) && sampler_init(&r->sampler, parts->vocabulary, err);
}

void runner_free(runner *r) {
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

/* A grammar may come into force in the middle of a draft. */
static bool needs_logits(const inflight_part *part) {
    const sequence *seq = part->seq;
    return part->first_output < seq->size - 1 || seq->request.logprobs ||
           sampling_adjusts(&seq->request.sampling) || grammar_sampler_restricts(seq->grammar_sampler) ||
           (seq->grammar_sampler && seq->draft_count);
}

static void add_part(runner *r, batch *work, const inflight_part *part) {
    const sequence *seq = part->seq;
    if (part->outputs && needs_logits(part))
        work->sampling_params = NULL;
    for (int i = 0; i < part->outputs; i++) {
        r->sampling_params[work->output_count] =
            sampling_at(&seq->request.sampling, seq->counts.generated + i);
        r->outputs[work->output_count++] = work->rows + part->first_output + i - part->position;
    }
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
                  .wants_hidden = r->hidden_width > 0};
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (!seq->rows)
            continue;
        next->parts[next->part_count] = part_of(seq);
        add_part(r, &work, &next->parts[next->part_count++]);
    }
    next->samples = work.sampling_params != NULL;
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

static void take_logits(runner *r, sequence *seq, int position, const float *logits) {
    const engine_request *request = &seq->request;
    bool in_prompt = position < seq->size - 1;
    bool restricted = !in_prompt && grammar_sampler_restricts(seq->grammar_sampler);
    error err;
    if (restricted &&
        !grammar_sampler_restrict(seq->grammar_sampler, logits, r->sampler.vocabulary, r->allowed, &err)) {
        sequence_fail(seq, &err);
        return;
    }
    const float *choices = restricted ? r->allowed : logits;
    history past = {seq->tokens, seq->counts.prompt, seq->size};
    engine_event event = {.token = in_prompt ? seq->tokens[position + 1]
                                             : sampler_pick(&r->sampler, &request->sampling, past, choices)};
    if (event.token < 0) {
        sequence_end(seq, FINISH_FAILED, NAN_FAILURE);
        return;
    }
    if (in_prompt || request->logprobs)
        sampler_score(&r->sampler, logits, request->top_logprobs, &event);
    if (in_prompt)
        sequence_echo(seq, &event);
    else
        sequence_extend(seq, &event);
}

static void take_output(runner *r, const inflight_batch *finished, sequence *seq, int position,
                        size_t output) {
    const batch_result *result = &finished->result;
    const float *logits = result->logits ? result->logits + output * (size_t)r->sampler.vocabulary : NULL;
    /* A NaN in the residual reaches every logit, and would sample token 0 until the context is full. */
    if ((logits && isnan(logits[0])) || (finished->samples && result->sampled[output] == SAMPLE_DAMAGED))
        sequence_end(seq, FINISH_FAILED, NAN_FAILURE);
    else if (finished->samples)
        sequence_extend(seq, &(engine_event){.token = result->sampled[output]});
    else
        take_logits(r, seq, position, logits);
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
