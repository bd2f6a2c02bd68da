#include "engine/sequence.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "engine/dry.h"
#include "engine/stops.h"

static bool check_stops(const engine_request *request, error *err) {
    if (request->stop_count > REQUEST_MAX_STOPS)
        return fail_as(err, ERROR_USAGE, "stop has %zu strings but may have at most %d", request->stop_count,
                       REQUEST_MAX_STOPS);
    for (size_t i = 0; i < request->stop_count; i++) {
        meta_string stop = request->stops[i];
        if (!stop.size || stop.size > REQUEST_MAX_STOP_SIZE ||
            utf8_valid_prefix(stop.data, stop.size) < stop.size)
            return fail_as(err, ERROR_USAGE, "a stop string must be 1 to %d bytes of UTF-8",
                           REQUEST_MAX_STOP_SIZE);
    }
    return true;
}

static bool check_request(const engine_request *request, int vocabulary, error *err) {
    if (!request->prompt_size)
        return fail_as(err, ERROR_USAGE, "the prompt is empty; give at least one token");
    for (size_t i = 0; i < request->prompt_size; i++)
        if (request->prompt[i] < 0 || request->prompt[i] >= vocabulary)
            return fail_as(err, ERROR_USAGE, "the prompt has token %d, but ids go from 0 to %d",
                           request->prompt[i], vocabulary - 1);
    if (request->max_tokens < 0)
        return fail_as(err, ERROR_USAGE, "max_tokens is %d but must be 0 or more", request->max_tokens);
    if (request->top_logprobs < 0 || request->top_logprobs > REQUEST_MAX_TOP_LOGPROBS)
        return fail_as(err, ERROR_USAGE, "top_logprobs is %d but must be from 0 to %d", request->top_logprobs,
                       REQUEST_MAX_TOP_LOGPROBS);
    if (request->salt && strlen(request->salt) > REQUEST_MAX_SALT_SIZE)
        return fail_as(err, ERROR_USAGE, "cache_salt may have at most %d bytes", REQUEST_MAX_SALT_SIZE);
    for (size_t i = 0; i < request->input_count; i++) {
        const tensor *input = &request->inputs[i];
        if (!input->name || input->dim_count < 0 || input->dim_count > TENSOR_MAX_DIMS)
            return fail_as(err, ERROR_USAGE, "input %zu needs a name and at most %d dimensions", i,
                           TENSOR_MAX_DIMS);
    }
    return check_stops(request, err) && sampling_check(&request->sampling, vocabulary, err);
}

static bool copy_request(sequence *seq, const engine_request *request, int context) {
    int max_tokens = MIN(request->max_tokens, context - seq->size);
    size_t longest = (size_t)seq->size + (size_t)max_tokens;
    seq->tokens = malloc(longest * sizeof *seq->tokens); /* not zeroed: most of it is never touched */
    seq->table.pages = ARENA_NEW(&seq->mem, int32_t, CEIL_DIV(longest, PAGE_TOKENS));
    token_bias *biases = ARENA_NEW(&seq->mem, token_bias, request->sampling.bias_count);
    meta_string *stops = ARENA_NEW(&seq->mem, meta_string, request->stop_count);
    if (!seq->tokens || !seq->table.pages || !biases || !stops)
        return false;
    for (size_t i = 0; i < request->sampling.bias_count; i++)
        biases[i] = request->sampling.biases[i];
    for (size_t i = 0; i < request->stop_count; i++) {
        stops[i].size = request->stops[i].size;
        stops[i].data = arena_copy(&seq->mem, request->stops[i].data, stops[i].size);
        if (!stops[i].data)
            return false;
    }
    seq->request = *request;
    seq->request.prompt = memcpy(seq->tokens, request->prompt, request->prompt_size * sizeof *seq->tokens);
    seq->request.max_tokens = max_tokens;
    seq->request.sampling.biases = biases;
    seq->request.stops = stops;
    seq->request.plan = NULL;
    seq->request.salt = NULL;
    seq->request.inputs = NULL;
    seq->request.images = NULL;
    const uint64_t *breakers = request->sampling.dry_breakers;
    if (breakers)
        seq->request.sampling.dry_breakers =
            (void *)arena_copy(&seq->mem, breakers, dry_breakers_size(seq->decoder.tok));
    return !breakers || seq->request.sampling.dry_breakers;
}

static bool prepare(sequence *seq, const engine_model *parts) {
    seq->hidden = ARENA_NEW(&seq->mem, float, 2 * (size_t)parts->draft.hidden_width);
    /* An image's placeholders are control tokens, and must not be taken for the bounds of a message. */
    image_marks_hash_tokens(seq->images.marks, seq->images.count, seq->tokens, seq->size, seq->tokens);
    return seq->hidden &&
           (!parts->store->state_count || checkpoint_positions_find(&seq->checkpoint_positions, parts->tok,
                                                                    seq->tokens, seq->size, &seq->mem));
}

static bool start_grammar_sampler(sequence *seq, reply_plan *plan, error *err) {
    if (!plan || (!plan->rules && plan->opening == OPENING_ANSWER))
        return true;
    seq->grammar_sampler = grammar_sampler_create(plan, err);
    return seq->grammar_sampler != NULL;
}

static bool create_namespace(sequence *seq, const engine_model *parts, const engine_request *request,
                             error *err) {
    namespace_fields fields = {.salt = request->salt,
                               .prompt = request->prompt,
                               .prompt_size = parts->needs_whole_input ? request->prompt_size : 0,
                               .inputs = request->inputs,
                               .input_count = request->input_count,
                               .declared_inputs = parts->input_names,
                               .declared_count = parts->input_count,
                               .adapter = request->adapter ? &request->adapter->identity : NULL};
    return cache_namespace_create(&seq->table.cache_namespace, &fields, err);
}

sequence *sequence_create(const engine_model *parts, const engine_request *request, int context, bool shared,
                          wakeup *engine_wakeup, error *err) {
    if (!check_request(request, parts->vocabulary, err))
        return NULL;
    sequence *seq = calloc(1, sizeof *seq);
    if (!seq) {
        fail_memory(err);
        return NULL;
    }
    seq->size = seq->counts.prompt = (int)request->prompt_size;
    seq->decoder = (token_decoder){.tok = parts->tok, .show_control = request->show_control};
    if (!mailbox_open(&seq->box, engine_wakeup, err) ||
        !(copy_request(seq, request, context) || fail_memory(err)) ||
        !images_copy(&seq->images, request, parts, &seq->mem, err) ||
        !(prepare(seq, parts) || fail_memory(err)) || !start_grammar_sampler(seq, request->plan, err) ||
        (shared && !create_namespace(seq, parts, request, err))) {
        cache_namespace_release(seq->table.cache_namespace);
        sequence_free(seq);
        return NULL;
    }
    if (request->prompt_logprobs)
        sequence_echo(seq, &(engine_event){.token = seq->tokens[0], .logprob = NAN});
    return seq;
}

void sequence_free(sequence *seq) {
    mailbox_free(&seq->box);
    grammar_sampler_free(seq->grammar_sampler);
    images_release(&seq->images);
    ngram_draft_free(&seq->ngram_draft);
    arena_free(&seq->mem);
    buffer_free(&seq->held);
    free(seq->tokens);
    free(seq);
}

cached_sequence sequence_cache_view(sequence *seq) {
    return (cached_sequence){.tokens = seq->tokens,
                             .size = seq->size,
                             .limit = sequence_first_output(seq),
                             .images = seq->images.marks,
                             .image_count = seq->images.count,
                             .table = &seq->table,
                             .state = &seq->state};
}

static void post(sequence *seq, engine_event *event, event_kind kind, size_t text_size) {
    event->kind = kind;
    event->counts = seq->counts;
    event->grammar_bytes = grammar_sampler_bytes(seq->grammar_sampler);
    event->text = (meta_string){buffer_text(&seq->held), text_size};
    if (seq->held.failed || !mailbox_post(&seq->box, event))
        sequence_end(seq, FINISH_FAILED, "out of memory");
}

void sequence_echo(sequence *seq, engine_event *event) {
    seq->echoed++;
    post(seq, event, EVENT_PROMPT, 0);
}

static stop_result find_stop(const sequence *seq, int32_t token) {
    const engine_request *request = &seq->request;
    stop_rule rule = STOPS_APPLY;
    if (seq->grammar_sampler && request->stop_count)
        rule = tokenizer_kind(seq->decoder.tok, token) == TOKEN_CONTROL
                   ? STOPS_IGNORED
                   : grammar_sampler_stop_rule(seq->grammar_sampler);
    if (seq->counts.generated <= request->sampling.min_tokens)
        rule = STOPS_IGNORED;
    if (rule == STOPS_APPLY)
        return stops_search(request->stops, request->stop_count, buffer_text(&seq->held), seq->held.size);
    return (stop_result){.index = -1, .clear = rule == STOPS_WAIT ? 0 : seq->held.size};
}

void sequence_extend(sequence *seq, engine_event *event) {
    const engine_request *request = &seq->request;
    seq->tokens[seq->size++] = event->token;
    seq->counts.generated++;
    bool heeds_end = !request->ignore_eos || grammar_sampler_restricts(seq->grammar_sampler);
    error err;
    if (seq->grammar_sampler && !grammar_sampler_accept(seq->grammar_sampler, event->token, &err)) {
        sequence_fail(seq, &err);
        return;
    }
    if ((heeds_end && tokenizer_is_end(seq->decoder.tok, event->token)) ||
        sampling_stops_at(&request->sampling, event->token)) {
        sequence_end(seq, FINISH_END_TOKEN, NULL);
        return;
    }
    token_decoder_push(&seq->decoder, event->token, &seq->held);
    stop_result stop = find_stop(seq, event->token);
    post(seq, event, EVENT_TOKEN, stop.clear);
    buffer_consume(&seq->held, stop.clear);
    if (stop.index >= 0) {
        sequence_end(seq, FINISH_STOP_STRING, NULL);
        seq->end.stop_index = stop.index;
    } else if (seq->grammar_sampler && grammar_sampler_is_complete(seq->grammar_sampler)) {
        sequence_end(seq, FINISH_END_TOKEN, NULL);
    } else if (seq->counts.generated == request->max_tokens) {
        sequence_end(seq, FINISH_LENGTH, NULL);
    }
}

void sequence_end(sequence *seq, finish_reason reason, const char *failure) {
    if (seq->status != SEQUENCE_FINISHED)
        seq->end =
            (engine_event){.kind = EVENT_END, .token = TOKEN_NONE, .finish = reason, .failure = failure};
    seq->status = SEQUENCE_FINISHED;
}

void sequence_fail(sequence *seq, const error *err) {
    const char *message = arena_printf(&seq->mem, "%s", err->message);
    sequence_end(seq, FINISH_FAILED, message ? message : "out of memory");
    seq->end.failure_kind = err->kind;
}

void sequence_hand_back(sequence *seq) {
    images_release(&seq->images);
    grammar_sampler_free(seq->grammar_sampler);
    seq->grammar_sampler = NULL;
    token_decoder_finish(&seq->decoder, &seq->held);
    seq->end.counts = seq->counts;
    seq->end.text =
        (meta_string){buffer_text(&seq->held), seq->end.finish == FINISH_STOP_STRING ? 0 : seq->held.size};
    if (mailbox_close(&seq->box, &seq->end))
        sequence_free(seq);
}
