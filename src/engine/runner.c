#include "engine/runner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

bool runner_init(runner *r, backend *compute, int vocabulary, error *err) {
    size_t rows = (size_t)compute->max_rows;
    *r = (runner){.device = compute,
                  .segments = calloc(rows, sizeof *r->segments),
                  .tokens = calloc(rows, sizeof *r->tokens),
                  .outputs = calloc(rows, sizeof *r->outputs),
                  .draws = calloc(rows, sizeof *r->draws),
                  .allowed = calloc((size_t)vocabulary, sizeof *r->allowed)};
    if (!r->segments || !r->tokens || !r->outputs || !r->draws || !r->allowed)
        return fail_memory(err);
    return sampler_init(&r->sampler, vocabulary, err);
}

void runner_free(runner *r) {
    sampler_free(&r->sampler);
    free(r->segments);
    free(r->tokens);
    free(r->outputs);
    free(r->draws);
    free(r->allowed);
}

/* The positions in this step whose logits are needed. */
typedef struct span {
    int first, end;
} span;

static span outputs_of(const sequence *seq) {
    int last_useful = seq->request.max_tokens ? seq->size : seq->size - 1;
    return (span){sequence_first_output(seq), MIN(seq->table.filled + seq->rows, last_useful)};
}

static batch gather(runner *r, const sequence *list) {
    batch work = {.segments = r->segments, .tokens = r->tokens, .outputs = r->outputs, .draws = r->draws};
    for (const sequence *seq = list; seq; seq = seq->next) {
        if (!seq->rows)
            continue;
        const engine_request *request = &seq->request;
        int start = seq->table.filled;
        span wanted = outputs_of(seq);
        for (int position = wanted.first; position < wanted.end; position++) {
            if (position < seq->size - 1 || request->logprobs || sampling_adjusts(&request->sampling) ||
                reply_guide_restricts(seq->guide))
                work.draws = NULL;
            r->draws[work.output_count] = sampling_draw(&request->sampling, seq->counts.generated);
            r->outputs[work.output_count++] = work.rows + position - start;
        }
        r->segments[work.segment_count++] = (segment){seq->rows, start, seq->table.pages, 0};
        memcpy(r->tokens + work.rows, seq->tokens + start, (size_t)seq->rows * sizeof *r->tokens);
        work.rows += seq->rows;
    }
    return work;
}

static void take_logits(runner *r, sequence *seq, int position, const float *logits) {
    const engine_request *request = &seq->request;
    bool in_prompt = position < seq->size - 1;
    bool restricted = !in_prompt && reply_guide_restricts(seq->guide);
    error err;
    if (restricted && !reply_guide_restrict(seq->guide, logits, r->sampler.vocabulary, r->allowed, &err)) {
        sequence_fail(seq, &err);
        return;
    }
    const float *choices = restricted ? r->allowed : logits;
    history past = {seq->tokens, seq->counts.prompt, seq->size};
    engine_event event = {.token = in_prompt ? seq->tokens[position + 1]
                                             : sampler_pick(&r->sampler, &request->sampling, past, choices)};
    if (in_prompt || request->logprobs)
        sampler_score(&r->sampler, logits, request->top_logprobs, &event);
    if (in_prompt)
        sequence_echo(seq, &event);
    else
        sequence_extend(seq, &event);
}

/* A NaN in the stream reaches every logit, and would draw token 0 until the context is full. */
static bool is_damaged(const runner *r, const batch_result *result, size_t output) {
    return result->logits && isnan(result->logits[output * (size_t)r->sampler.vocabulary]);
}

bool runner_step(runner *r, sequence *list, page_pool *pool, error *err) {
    batch work = gather(r, list);
    batch_result result = {0};
    if (!r->device->calls->run(r->device, &work, &result, err))
        return false;
    size_t output = 0;
    for (sequence *seq = list; seq; seq = seq->next) {
        if (!seq->rows)
            continue;
        span wanted = outputs_of(seq);
        pages_record(pool, &seq->table, seq->tokens, seq->table.filled + seq->rows);
        int before = seq->size;
        for (int position = wanted.first; position < wanted.end; position++, output++) {
            if (seq->ended)
                continue;
            if (is_damaged(r, &result, output))
                sequence_end(seq, FINISH_FAILED,
                             "the model computes NaN, so it is damaged; download it again");
            else if (work.draws)
                sequence_extend(seq, &(engine_event){.token = result.drawn[output]});
            else
                take_logits(r, seq, position, result.logits + output * (size_t)r->sampler.vocabulary);
        }
        r->generated += (uint64_t)(seq->size - before);
        if (!sequence_rows_left(seq)) /* max_tokens is 0 */
            sequence_end(seq, FINISH_LENGTH, NULL);
    }
    return true;
}
