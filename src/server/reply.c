#include "server/reply.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "server/conversation.h"
#include "server/tokens.h"
#include "session/request_defaults.h"

enum {
    EVENTS_AT_ONCE = 64,
    MAX_PROMPT_LOGPROBS = 2 << 20, /* with their alternatives; they are all held until the reply is sent */
    MAX_REPLY_LOGPROBS = 4 << 20,  /* likewise, of generated tokens in a reply that is not streamed */
    BYTES_FOR_A_LOGPROB = 64,      /* stored and written, apart from its token */
    BYTES_FOR_A_TOKEN_BYTE = 6,    /* in a log probability: spelled, and as a number */
    COPIES_OF_A_TEXT = 8,          /* the engine's, the parser's, and in the last events of /v1/responses */
};

/* What a choice needs besides its piece. */
typedef struct choice_state {
    /* Follows the tokens only to count characters: an event's text lags when it might start a stop string. */
    token_decoder decoder;
    size_t characters, prompt_characters;
    bool skips_bos; /* the prompt's first token was added, and is no part of the echoed text */
} choice_state;

struct reply {
    const dialect *api;
    session *run;
    api_request request;
    reply_header header;
    submission work;
    int count;
    reply_piece *pieces;
    choice_state *states;
    size_t prompt_logprobs, reply_logprobs;
    buffer scratch;
};

static size_t count_characters(const buffer *text) {
    size_t count = 0;
    for (size_t i = 0; i < text->size; i++)
        count += ((uint8_t)text->data[i] & 0xc0) != 0x80;
    return count;
}

/* For a conversation, or else with the prompt still to be set. */
static session_request request_for_session(api_request *request) {
    session_request out = {.chat = request->chat,
                           .images = &request->images,
                           .wanted = request->wanted,
                           .settings = request->settings,
                           .breakers = request->breakers,
                           .breaker_count = request->breaker_count,
                           .choices = request->choices};
    out.chat.messages = request->messages;
    return out;
}

/* Names the field of the request that a failed step is about. */
static bool refuse_submission(const reply *self, const error *err, problem *why) {
    const api_request *request = &self->request;
    if (self->work.step == SUBMIT_CHECKING_LENGTH) {
        const char *conversation = json_member(request->body, "input") ? "input" : "messages";
        refuse(why, 400, "context_length_exceeded", "%s", err->message);
        snprintf(why->param, sizeof why->param, "%s", request->messages ? conversation : "prompt");
        return false;
    }
    refuse_error(why, err);
    if (self->work.step == SUBMIT_COMPILING_GRAMMAR) {
        const char *name = request->wanted.answer.name;
        bool blames_answer = name && strncmp(err->message, name, strlen(name)) == 0;
        snprintf(why->param, sizeof why->param, "%s", blames_answer ? name : "tools");
    }
    return false;
}

static bool count_prompt_logprobs(reply *self, problem *why) {
    const api_request *request = &self->request;
    if (request->settings.prompt_logprobs)
        self->prompt_logprobs +=
            self->work.prompt.count * request->choices * (request->settings.top_logprobs + 1);
    return self->prompt_logprobs <= MAX_PROMPT_LOGPROBS ||
           refuse_field(why, "echo", "asks for more than %d log probabilities; send fewer prompts at a time",
                        MAX_PROMPT_LOGPROBS);
}

static bool check_reply_logprobs(const reply *self, size_t count, problem *why) {
    return self->request.stream || count <= MAX_REPLY_LOGPROBS ||
           refuse_field(why, "logprobs",
                        "makes more than %d log probabilities in one reply; stream it, or lower 'n', "
                        "'max_tokens' or the number of alternatives",
                        MAX_REPLY_LOGPROBS);
}

/* Only a reply that can't end early is sure to pass the limit. Any other is refused once it does. */
static bool foresee_reply_logprobs(const reply *self, problem *why) {
    const engine_request *settings = &self->request.settings;
    if (!settings->logprobs || !settings->ignore_eos || settings->stop_count || self->work.plan->rules)
        return true;
    size_t tokens = 0;
    for (int i = 0; i < self->count; i++)
        tokens += (size_t)MIN(settings->max_tokens,
                              session_context(self->run) - self->work.replies.items[i].counts.prompt);
    return check_reply_logprobs(self, tokens * (size_t)(settings->top_logprobs + 1), why);
}

static void echo_prompt(reply *self, int choice, const json_t *prompt, const token_list *tokens) {
    const tokenizer *tok = self->run->tok;
    choice_state *state = &self->states[choice];
    buffer *text = &self->pieces[choice].text;
    if (json_is_string(prompt)) {
        buffer_append(text, json_string_value(prompt), json_string_length(prompt));
        meta_string first = tokenizer_bytes(tok, tokens->items[0]);
        state->skips_bos =
            tokenizer_kind(tok, tokens->items[0]) == TOKEN_CONTROL &&
            (text->size < first.size || memcmp(buffer_text(text), first.data, first.size) != 0);
    } else {
        tokenizer_decode(tok, tokens->items, tokens->count, true, text);
    }
    state->prompt_characters = count_characters(text);
    state->decoder.show_control = state->decoder.at_start = true;
}

/* The submission copies the tokens. */
static bool encode_gap(const reply *self, const infill_input *gap, token_list *out, problem *why) {
    error err;
    return (infill_encode(self->run->tok, gap, out, &err) || refuse_error(why, &err)) &&
           charge_or_refuse(2 * out->count * sizeof *out->items, why);
}

/* `prompt` is NULL for a conversation. */
static bool submit_prompt(reply *self, const json_t *prompt, problem *why) {
    token_list ids = {0};
    session_request request = request_for_session(&self->request);
    request.settings.adapter = session_find_adapter(self->run, self->header.model);
    infill_input gap = self->request.infill;
    gap.prefix = (meta_string){json_string_value(prompt), json_string_length(prompt)};
    request.text = gap.suffix.data ? (meta_string){0} : gap.prefix;
    request.tokens = &ids;
    error err;
    bool ok =
        (!json_is_array(prompt) || tokens_read_ids(prompt, "prompt", self->run->tok, &ids, why)) &&
        (!gap.suffix.data || encode_gap(self, &gap, &ids, why)) &&
        (session_submit(self->run, &request, &self->work, &err) || refuse_submission(self, &err, why)) &&
        count_prompt_logprobs(self, why);
    free(ids.items);
    for (; ok && self->count < (int)self->work.replies.count; self->count++) {
        self->pieces[self->count] = (reply_piece){.choice = self->count, .first = true};
        self->states[self->count] = (choice_state){.decoder.tok = self->run->tok};
        if (self->request.echo)
            echo_prompt(self, self->count, prompt, &self->work.prompt);
        ok = charge_or_refuse(self->pieces[self->count].text.size * COPIES_OF_A_TEXT / 2, why);
    }
    return ok;
}

static bool submit(reply *self, problem *why) {
    api_request *request = &self->request;
    size_t prompts = request->messages ? 1 : json_array_size(request->prompts);
    size_t count = prompts * (size_t)request->choices;
    /* More than the engine's queue holds would be refused as busy, however often it came again. */
    int most = (int)MIN(REPLY_MAX_CHOICES, engine_capacity(self->run->engine));
    if (count > (size_t)most)
        return refuse_field(why, prompts > 1 ? "prompt" : "n",
                            "%smakes %zu choices, and one request may have %d",
                            prompts > 1 ? "times 'n' " : "", count, most);
    self->pieces = ARENA_NEW(&request->mem, reply_piece, count);
    self->states = ARENA_NEW(&request->mem, choice_state, count);
    if (!self->pieces || !self->states)
        return refuse_memory(why);
    self->header.choices = self->pieces;
    for (size_t i = 0; i < prompts; i++)
        if (!submit_prompt(self, json_array_get(request->prompts, i), why))
            return false;
    for (int i = 0; i < self->count; i++)
        self->pieces[i].parser = &self->work.replies.items[i].parser;
    return foresee_reply_logprobs(self, why);
}

static bool add_default_thinking(api_request *request, problem *why) {
    const request_defaults *chosen = request->run->chosen;
    if (!chosen || !request->messages)
        return true;
    bool has_budget = request->has_budget || request->wanted.limits_thinking;
    json_t *variables =
        request_defaults_complete(chosen, &request->wanted, has_budget, request->chat.variables);
    request->chat.variables = conversation_keep(request, variables, why);
    return request->chat.variables != NULL;
}

static reply *read_request(const dialect *api, const json_t *body, session *run, problem *why) {
    reply *self = calloc(1, sizeof *self);
    if (!self) {
        refuse_memory(why);
        return NULL;
    }
    self->api = api;
    self->run = run;
    self->request = (api_request){
        .body = body,
        .run = run,
        .vocabulary = tokenizer_size(run->tok),
        .settings = session_request_defaults(run).settings,
        .kept = json_array(),
        .tools_by_name = json_object(),
        .described_tools = json_object(),
        .choices = 1,
    };
    if (api->read(body, &self->request, why) && conversation_finish(&self->request, why) &&
        add_default_thinking(&self->request, why))
        return self;
    reply_free(self);
    return NULL;
}

bool reply_count_prompt(const dialect *api, const json_t *body, session *run, size_t *count, problem *why) {
    reply *self = read_request(api, body, run, why);
    if (!self)
        return false;
    session_request request = request_for_session(&self->request);
    token_list tokens = {0};
    error err;
    bool ok = session_encode(run, &request, &tokens, &(reply_setting){0}, &err) || refuse_error(why, &err);
    *count = tokens.count;
    free(tokens.items);
    reply_free(self);
    return ok;
}

reply *reply_start(const dialect *api, const json_t *body, session *run, const char *model_name,
                   problem *why) {
    double now = system_seconds();
    reply *self = read_request(api, body, run, why);
    if (!self)
        return NULL;
    self->header = (reply_header){.request = &self->request,
                                  .tok = run->tok,
                                  .model = model_name,
                                  .created = time(NULL),
                                  .api = api,
                                  .arrived = now,
                                  .started = now};
    snprintf(self->header.id, sizeof self->header.id, "%016" PRIx64 "%08" PRIx32, system_random(),
             (uint32_t)system_random());
    if (submit(self, why))
        return self;
    reply_free(self);
    return NULL;
}

void reply_free(reply *self) {
    if (!self)
        return;
    for (int i = 0; i < self->count; i++) {
        buffer_free(&self->pieces[i].text);
        free(self->pieces[i].tokens.items);
        free(self->pieces[i].alternatives.items);
    }
    submission_free(&self->work);
    json_decref(self->request.wanted.tools);
    json_decref(self->request.wanted.allowed);
    json_decref(self->request.kept);
    json_decref(self->request.call_fields);
    json_decref(self->request.tools_by_name);
    json_decref(self->request.described_tools);
    json_decref(self->request.messages);
    json_decref(self->request.prompts);
    image_inputs_free(&self->request.images);
    arena_free(&self->request.mem);
    buffer_free(&self->scratch);
    free(self);
}

/* Returns where the event's token starts in the choice's text. */
static size_t locate_token(reply *self, choice_state *state, const engine_event *event) {
    if (event->kind == EVENT_TOKEN && event->counts.generated == 1) {
        state->decoder = (token_decoder){.tok = self->run->tok};
        state->characters = state->prompt_characters;
    }
    size_t offset = state->characters;
    buffer_truncate(&self->scratch, 0);
    if (!state->skips_bos)
        token_decoder_push(&state->decoder, event->token, &self->scratch);
    state->skips_bos = false;
    state->characters += count_characters(&self->scratch);
    return offset;
}

/* A stream's log probabilities are sent as they come, but for those of its prompt. */
static bool charge_score(reply *self, const engine_event *event, problem *why) {
    if (self->request.stream && event->kind == EVENT_TOKEN)
        return true;
    size_t count = (size_t)event->top_count + 1, spelled = tokenizer_bytes(self->run->tok, event->token).size;
    for (int i = 0; i < event->top_count; i++)
        spelled += tokenizer_bytes(self->run->tok, event->top[i].token).size;
    self->reply_logprobs += event->kind == EVENT_TOKEN ? count : 0;
    return check_reply_logprobs(self, self->reply_logprobs, why) &&
           charge_or_refuse(
               sizeof(scored_token) + count * BYTES_FOR_A_LOGPROB + spelled * BYTES_FOR_A_TOKEN_BYTE, why);
}

static bool add_score(reply *self, int choice, const engine_event *event) {
    reply_piece *piece = &self->pieces[choice];
    scored_token scored = {
        .token = event->token,
        .logprob = event->logprob,
        .offset = locate_token(self, &self->states[choice], event),
        .first_top = (uint32_t)piece->alternatives.count,
        .top_count = (uint32_t)event->top_count,
    };
    for (int i = 0; i < event->top_count; i++)
        if (!array_push(&piece->alternatives, event->top[i]))
            return false;
    return array_push(&piece->tokens, scored);
}

static void send_piece(reply *self, reply_piece *piece, buffer *out) {
    if (piece->first)
        self->header.usage = reply_counts(self);
    else if (!piece->last && piece->text.size == 0 && piece->tokens.count == 0 && piece->growth.count == 0)
        return;
    self->api->write_piece(out, &self->header, piece);
    piece->first = false;
    piece->tokens.count = piece->alternatives.count = 0;
    buffer_truncate(&piece->text, 0);
}

static void take_text(reply *self, reply_piece *piece, meta_string text) {
    line_limits *lines = &self->request.lines;
    double seconds = self->header.first_token ? system_seconds() - self->header.first_token : 0;
    buffer_append(&piece->text, text.data, line_limits_take(lines, text, seconds));
    if (lines->reached)
        session_cancel(&self->work);
}

static bool take_event(reply *self, const session_event *event, buffer *out, problem *why) {
    reply_piece *piece = &self->pieces[event->index];
    const engine_event *raw = &event->raw;
    if (self->request.messages)
        piece->growth = event->growth;
    else
        take_text(self, piece, raw->text);
    bool scored = raw->kind != EVENT_END && self->request.settings.logprobs;
    if (!charge_or_refuse(raw->text.size * COPIES_OF_A_TEXT, why) ||
        (scored && !charge_score(self, raw, why)))
        return false;
    if (piece->text.failed || (scored && !add_score(self, event->index, raw)))
        return refuse_memory(why);
    if (raw->kind == EVENT_PROMPT)
        return true;
    if (self->header.first_token == 0)
        self->header.first_token = system_seconds();
    if (raw->kind == EVENT_END) {
        piece->last = true;
        piece->finish = self->request.lines.reached ? FINISH_LENGTH : raw->finish;
        piece->stop_index = raw->stop_index;
        self->header.reasoning_tokens += event->reply->reasoning_tokens;
    }
    if (self->request.stream)
        send_piece(self, piece, out);
    return true;
}

bool reply_advance(reply *self, double timeout, buffer *out, problem *why) {
    for (int i = 0; i < EVENTS_AT_ONCE && !reply_is_complete(self); i++) {
        session_event event;
        error err;
        if (!session_read(&self->work, i == 0 ? timeout : 0, &event, &err))
            return refuse_error(why, &err);
        if (event.index < 0)
            return true;
        if (!take_event(self, &event, out, why))
            return false;
    }
    if (!reply_is_complete(self))
        return true;
    self->header.usage = reply_counts(self);
    if (self->request.stream)
        self->api->write_end(out, &self->header, NULL);
    else
        self->api->write_whole(out, &self->header, self->pieces, self->count);
    return !out->failed || refuse_memory(why);
}

void reply_keep_alive(reply *self, buffer *out) {
    if (self->api->write_waiting)
        self->api->write_waiting(out, &self->header);
    else
        buffer_puts(out, ": waiting\n\n");
}

void reply_break_off(reply *self, const problem *why, buffer *out) {
    self->api->write_end(out, &self->header, why);
}

void reply_set_arrival(reply *self, double seconds) {
    self->header.arrived = seconds;
}

bool reply_is_streamed(const reply *self) {
    return self->request.stream;
}

bool reply_is_complete(const reply *self) {
    return self->work.unfinished == 0;
}

token_counts reply_counts(const reply *self) {
    const session_reply *replies = self->work.replies.items;
    token_counts total = {0};
    for (int first = 0; first < self->count; first += self->request.choices) {
        /* Later choices reuse the first one's prefill, which is no cache hit of the request's. */
        int cached = INT_MAX;
        for (int i = first; i < first + self->request.choices; i++) {
            cached = MIN(cached, replies[i].counts.cached);
            total.generated += replies[i].counts.generated;
        }
        total.prompt += replies[first].counts.prompt;
        total.cached += cached;
    }
    return total;
}

double reply_first_token_time(const reply *self) {
    return self->header.first_token;
}
