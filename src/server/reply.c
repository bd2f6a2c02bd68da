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

enum {
    EVENTS_AT_ONCE = 64,
    MAX_PROMPT_LOGPROBS = 2 << 20, /* with their alternatives; they are all held until the reply is sent */
};

/* What a choice needs besides its piece. */
typedef struct choice_state {
    token_counts counts;
    /* Follows the tokens only to count characters: an event's text lags when it might start a stop string. */
    token_decoder decoder;
    size_t characters, prompt_characters;
    bool skips_bos;                /* the prompt's first token was added, and is no part of the echoed text */
    size_t sent_parts, sent_bytes; /* those that have ended, and of the next */
    bool part_begun;
} choice_state;

struct reply {
    const dialect *api;
    session *run;
    api_request request;
    reply_header header;
    reply_setting setting;
    reply_plan *plan;
    int count, unfinished;
    generation **generations;
    reply_piece *pieces;
    choice_state *states;
    size_t prompt_logprobs;
    double first_token_time;
    buffer scratch;
};

static size_t count_characters(const buffer *text) {
    size_t count = 0;
    for (size_t i = 0; i < text->size; i++)
        count += ((uint8_t)text->data[i] & 0xc0) != 0x80;
    return count;
}

/* `prompt` is NULL for a conversation. */
static bool encode(reply *self, const json_t *prompt, token_list *out, problem *why) {
    if (json_is_array(prompt))
        return tokens_read_ids(prompt, "prompt", self->run->tok, out, why);
    error err;
    chat_input chat = self->request.chat;
    chat.messages = self->request.messages;
    bool ok = prompt ? session_encode_text(self->run, json_string_value(prompt), json_string_length(prompt),
                                           out, &err)
                     : session_encode_conversation(self->run, &chat, &self->request.wanted,
                                                   &self->request.images, out, &self->setting, &err);
    return ok || refuse_error(why, &err);
}

static bool check_size(reply *self, size_t tokens, problem *why) {
    const api_request *request = &self->request;
    error err;
    if (!engine_check_length(self->run->engine, tokens, request->settings.max_tokens, &err)) {
        refuse(why, 400, "context_length_exceeded", "%s", err.message);
        snprintf(why->param, sizeof why->param, "%s",
                 !request->messages                    ? "prompt"
                 : json_member(request->body, "input") ? "input"
                                                       : "messages");
        return false;
    }
    if (request->settings.prompt_logprobs)
        self->prompt_logprobs += tokens * request->choices * (request->settings.top_logprobs + 1);
    return self->prompt_logprobs <= MAX_PROMPT_LOGPROBS ||
           refuse_field(why, "echo", "asks for more than %d log probabilities; send fewer prompts at a time",
                        MAX_PROMPT_LOGPROBS);
}

/* One plan serves every prompt and choice. */
static bool make_plan(reply *self, problem *why) {
    const reply_options *wanted = &self->request.wanted;
    error err;
    if (!self->plan)
        self->plan = reply_plan_create(self->run->format, wanted, self->setting, &err);
    if (self->plan)
        return true;
    refuse_error(why, &err);
    const char *name = wanted->answer.name;
    bool blames_answer = name && strncmp(err.message, name, strlen(name)) == 0;
    snprintf(why->param, sizeof why->param, "%s", blames_answer ? name : "tools");
    return false;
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

static bool submit_choices(reply *self, int first, const json_t *prompt, const token_list *tokens,
                           problem *why) {
    engine_request work = self->request.settings;
    work.plan = self->plan;
    work.prompt = tokens->items;
    work.prompt_size = tokens->count;
    work.images = self->request.images.spans.items;
    work.image_count = self->request.images.spans.count;
    for (int i = 0; i < self->request.choices; i++) {
        int choice = first + i;
        error err;
        /* The first choice keeps the seed. Adding i would repeat the reply of a request with seed + i. */
        work.sampling.seed = self->request.settings.sampling.seed ^ mix64((uint64_t)i);
        self->generations[choice] = engine_submit(self->run->engine, &work, &err);
        if (!self->generations[choice])
            return refuse_error(why, &err);
        self->pieces[choice] = (reply_piece){.choice = choice, .first = true, .parser.plan = self->plan};
        self->states[choice] =
            (choice_state){.counts.prompt = (int)tokens->count, .decoder.tok = self->run->tok};
        if (self->request.echo)
            echo_prompt(self, choice, prompt, tokens);
    }
    return true;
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
    self->generations = ARENA_NEW(&request->mem, generation *, count);
    self->pieces = ARENA_NEW(&request->mem, reply_piece, count);
    self->states = ARENA_NEW(&request->mem, choice_state, count);
    if (!self->generations || !self->pieces || !self->states)
        return refuse_memory(why);
    self->header.choices = self->pieces;
    self->count = self->unfinished = (int)count;
    token_list tokens = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < prompts; i++) {
        const json_t *prompt = json_array_get(request->prompts, i);
        tokens.count = 0;
        ok = encode(self, prompt, &tokens, why) && check_size(self, tokens.count, why) &&
             make_plan(self, why) && submit_choices(self, (int)i * request->choices, prompt, &tokens, why);
    }
    free(tokens.items);
    return ok;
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
        .settings = {.sampling = run->defaults, .max_tokens = INT_MAX},
        .tools_by_name = json_object(),
        .described_tools = json_object(),
        .choices = 1,
    };
    self->request.settings.sampling.seed = system_random();
    if (api->read(body, &self->request, why) && conversation_finish(&self->request, why))
        return self;
    reply_free(self);
    return NULL;
}

bool reply_count_prompt(const dialect *api, const json_t *body, session *run, size_t *count, problem *why) {
    reply *self = read_request(api, body, run, why);
    token_list tokens = {0};
    bool ok = self && encode(self, NULL, &tokens, why);
    *count = tokens.count;
    free(tokens.items);
    reply_free(self);
    return ok;
}

reply *reply_start(const dialect *api, const json_t *body, session *run, const char *model_name,
                   problem *why) {
    reply *self = read_request(api, body, run, why);
    if (!self)
        return NULL;
    self->header = (reply_header){
        .request = &self->request, .tok = run->tok, .model = model_name, .created = time(NULL)};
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
        generation_release(self->generations[i]);
        buffer_free(&self->pieces[i].text);
        reply_parser_free(&self->pieces[i].parser);
        free(self->pieces[i].growth.items);
        free(self->pieces[i].tokens.items);
    }
    reply_plan_release(self->plan);
    json_decref(self->request.wanted.tools);
    json_decref(self->request.wanted.allowed);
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

static bool add_score(reply *self, int choice, const engine_event *event) {
    scored_token scored = {
        .token = event->token,
        .logprob = event->logprob,
        .offset = locate_token(self, &self->states[choice], event),
        .top_count = event->top_count,
    };
    memcpy(scored.top, event->top, (size_t)event->top_count * sizeof *scored.top);
    return array_push(&self->pieces[choice].tokens, scored);
}

/* Lists what the parts have gained since the last call. */
static bool find_growth(choice_state *state, reply_piece *piece) {
    piece->growth.count = 0;
    for (size_t i = state->sent_parts; i < piece->parser.parts.count; i++) {
        const reply_part *part = &piece->parser.parts.items[i];
        meta_string text = {buffer_text(&part->text) + state->sent_bytes,
                            part->text.size - state->sent_bytes};
        bool begins = !state->part_begun, ends = piece->last || i + 1 < piece->parser.parts.count;
        if ((begins || ends || text.size) &&
            !array_push(&piece->growth, (part_growth){part, i, text, begins, ends}))
            return false;
        state->sent_parts += ends;
        state->sent_bytes = ends ? 0 : part->text.size;
        state->part_begun = !ends;
    }
    return true;
}

static bool send_piece(reply *self, reply_piece *piece, buffer *out) {
    if (!find_growth(&self->states[piece->choice], piece))
        return false;
    if (piece->first)
        self->header.usage = reply_counts(self);
    else if (!piece->last && piece->text.size == 0 && piece->tokens.count == 0 && piece->growth.count == 0)
        return true;
    self->api->write_piece(out, &self->header, piece);
    piece->first = false;
    piece->tokens.count = 0;
    buffer_truncate(&piece->text, 0);
    return true;
}

static bool add_text(reply *self, reply_piece *piece, const engine_event *event) {
    reply_parser *parser = &piece->parser;
    if (!self->request.messages) {
        buffer_append(&piece->text, event->text.data, event->text.size);
        return !piece->text.failed;
    }
    self->header.reasoning_tokens += event->kind == EVENT_TOKEN && reply_parser_is_thinking(parser);
    reply_parser_add_text(parser, event->text.data, event->text.size);
    if (event->kind == EVENT_END)
        reply_parser_finish(parser);
    else
        reply_parser_add_token(parser, event->token);
    return !parser->failed;
}

static bool take_event(reply *self, int choice, const engine_event *event, buffer *out, problem *why) {
    reply_piece *piece = &self->pieces[choice];
    self->states[choice].counts = event->counts;
    if (event->kind == EVENT_END && event->finish == FINISH_FAILED) {
        error err;
        fail_as(&err, event->failure_kind, "%s", event->failure);
        return refuse_error(why, &err);
    }
    bool scored = event->kind != EVENT_END && self->request.settings.logprobs;
    if (!add_text(self, piece, event) || (scored && !add_score(self, choice, event)))
        return refuse_memory(why);
    if (event->kind == EVENT_PROMPT)
        return true;
    if (self->first_token_time == 0)
        self->first_token_time = system_seconds();
    if (event->kind == EVENT_END) {
        piece->last = true;
        piece->finish = event->finish;
        piece->stop_index = event->stop_index;
        self->unfinished--;
    }
    return !self->request.stream || send_piece(self, piece, out) || refuse_memory(why);
}

bool reply_advance(reply *self, double timeout, buffer *out, problem *why) {
    for (int i = 0; i < EVENTS_AT_ONCE && self->unfinished > 0; i++) {
        engine_event event;
        int choice = generation_read_any(self->generations, self->count, i == 0 ? timeout : 0, &event);
        if (choice < 0)
            return true;
        if (!take_event(self, choice, &event, out, why))
            return false;
    }
    if (self->unfinished > 0)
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

bool reply_is_streamed(const reply *self) {
    return self->request.stream;
}

bool reply_is_complete(const reply *self) {
    return self->unfinished == 0;
}

token_counts reply_counts(const reply *self) {
    token_counts total = {0};
    for (int first = 0; first < self->count; first += self->request.choices) {
        /* Later choices reuse the first one's prefill, which is no cache hit of the request's. */
        int cached = INT_MAX;
        for (int i = first; i < first + self->request.choices; i++) {
            cached = MIN(cached, self->states[i].counts.cached);
            total.generated += self->states[i].counts.generated;
        }
        total.prompt += self->states[first].counts.prompt;
        total.cached += cached;
    }
    return total;
}

double reply_first_token_time(const reply *self) {
    return self->first_token_time;
}
