#include "session/submission.h"

#include <stdlib.h>

#include "base/account.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "engine/dry.h"
#include "grammar/grammar.h"

#define INTERRUPT_POLL_SECONDS 0.05
#define IMAGE_POLL_SECONDS 0.01

enum {
    SEQUENCE_BYTES = 48 << 10, /* its queue of events, mostly */
};

/* What the engine keeps for each choice. */
static uint64_t sequence_bytes_of(const engine_request *work) {
    uint64_t bytes =
        SEQUENCE_BYTES + work->prompt_size * sizeof(int32_t) + work->sampling.bias_count * sizeof(token_bias);
    for (size_t i = 0; i < MIN(work->stop_count, REQUEST_MAX_STOPS); i++)
        bytes += work->stops[i].size;
    return bytes;
}

static bool retain_undecoded(submission *self, const engine_request *work) {
    for (size_t i = 0; i < work->image_count; i++) {
        image_source *source = work->images[i].source;
        if (!image_source_is_undecoded(source))
            continue;
        if (!array_push(&self->undecoded, source))
            return false;
        source->retain(source);
    }
    return true;
}

static bool enqueue_choices(const session *run, const session_request *request, submission *into,
                            error *err) {
    size_t count = into->replies.count + (size_t)request->choices;
    if (!array_reserve(&into->replies, count) || !array_reserve(&into->generations, count))
        return fail_memory(err);
    engine_request work = request->settings;
    work.prompt = into->prompt.items;
    work.prompt_size = into->prompt.count;
    work.plan = into->plan;
    work.images = request->images ? request->images->spans.items : NULL;
    work.image_count = request->images ? request->images->spans.count : 0;
    if (!into->group)
        into->group = system_random() | 1;
    work.group = into->group;
    into->engine = run->engine;
    if (work.sampling.dry_multiplier > 0 && !into->dry_breakers &&
        !(into->dry_breakers = dry_find_breakers(run->tok, request->breakers, request->breaker_count, err)))
        return false;
    work.sampling.dry_breakers = into->dry_breakers;
    uint64_t bytes = sequence_bytes_of(&work) + (into->dry_breakers ? dry_breakers_size(run->tok) : 0);
    if (!account_charge(bytes * (uint64_t)request->choices, err))
        return false;
    if (!retain_undecoded(into, &work))
        return fail_memory(err);
    for (int i = 0; i < request->choices; i++) {
        /* The first choice keeps the seed. Adding i would repeat the reply of a request with seed + i. */
        work.sampling.seed = request->settings.sampling.seed ^ mix64((uint64_t)i);
        generation *started = engine_submit(run->engine, &work, err);
        if (!started)
            return false;
        into->generations.items[into->generations.count++] = started;
        into->replies.items[into->replies.count++] =
            (session_reply){.parser.plan = into->plan, .counts.prompt = (int)work.prompt_size};
        into->unfinished++;
    }
    return true;
}

static bool create_plan(const session *run, const session_request *request, reply_setting setting,
                        submission *into, error *err) {
    uint64_t mark = account_mark();
    into->plan = reply_plan_create(run->format, &request->wanted, setting, err);
    account_refund_to(mark);
    return into->plan && account_charge(grammar_bytes(into->plan->rules), err);
}

bool session_submit(const session *run, const session_request *request, submission *into, error *err) {
    reply_setting setting;
    into->is_chat = request->chat.messages != NULL;
    into->prompt.count = 0;
    into->step = SUBMIT_ENCODING;
    if (!session_encode(run, request, &into->prompt, &setting, err))
        return false;
    into->step = SUBMIT_CHECKING_LENGTH;
    if (!engine_check_length(run->engine, into->prompt.count, request->settings.max_tokens, err))
        return false;
    into->step = SUBMIT_COMPILING_GRAMMAR;
    if (!into->plan && !create_plan(run, request, setting, into, err))
        return false;
    into->step = SUBMIT_QUEUEING;
    return enqueue_choices(run, request, into, err);
}

static bool append_unparsed(reply_parser *parser, meta_string text) {
    if (!text.size)
        return true;
    if (!parser->parts.count && !array_push(&parser->parts, (reply_part){.kind = PART_TEXT}))
        return false;
    buffer_append(&parser->parts.items[0].text, text.data, text.size);
    return !parser->parts.items[0].text.failed;
}

static bool parse(session_reply *reply, const engine_event *event) {
    reply_parser *parser = &reply->parser;
    reply->reasoning_tokens += event->kind == EVENT_TOKEN && reply_parser_is_thinking(parser);
    reply_parser_add_text(parser, event->text.data, event->text.size);
    if (event->kind == EVENT_END)
        reply_parser_finish(parser);
    else
        reply_parser_add_token(parser, event->token);
    return !parser->failed;
}

/* Lists what the parts have gained since the last call. */
static bool find_growth(session_reply *reply, bool is_last, growth_list *out) {
    size_t count = reply->parser.parts.count;
    for (size_t i = reply->reported_parts; i < count; i++) {
        const reply_part *part = &reply->parser.parts.items[i];
        meta_string text = {buffer_text(&part->text) + reply->reported_bytes,
                            part->text.size - reply->reported_bytes};
        bool begins = !reply->part_begun, ends = is_last || i + 1 < count;
        if ((begins || ends || text.size) && !array_push(out, (part_growth){part, i, text, begins, ends}))
            return false;
        reply->reported_parts += ends;
        reply->reported_bytes = ends ? 0 : part->text.size;
        reply->part_begun = !ends;
    }
    return true;
}

static bool take_event(submission *self, session_reply *reply, const engine_event *event) {
    reply->counts = event->counts;
    reply->last_seconds = event->seconds;
    if (event->kind == EVENT_PROMPT)
        return true;
    if (reply->first_seconds == 0)
        reply->first_seconds = event->seconds;
    if (event->kind == EVENT_END) {
        reply->status = reply->status == REPLY_CANCELLING ? REPLY_CANCELLED : REPLY_FINISHED;
        reply->finish = event->finish;
        self->unfinished--;
    }
    return (self->is_chat ? parse(reply, event) : append_unparsed(&reply->parser, event->text)) &&
           find_growth(reply, event->kind == EVENT_END, &self->growth);
}

/* The engine sends nothing after a cancellation, so that reply's last event is made here. */
static int next_event(submission *self, double timeout, engine_event *out) {
    for (size_t i = 0; i < self->replies.count; i++) {
        const session_reply *reply = &self->replies.items[i];
        if (reply->status != REPLY_CANCELLING)
            continue;
        *out = (engine_event){.kind = EVENT_END,
                              .text = {"", 0},
                              .counts = reply->counts,
                              .seconds = reply->last_seconds,
                              .token = TOKEN_NONE};
        return (int)i;
    }
    return generation_read_any(self->generations.items, (int)self->generations.count, timeout, out);
}

static bool decode_wanted_images(submission *self, error *err) {
    for (size_t i = 0; i < self->undecoded.count; i++)
        if (!image_source_decode_if_wanted(self->undecoded.items[i], self->engine, err))
            return false;
    return true;
}

/* The engine can't wake a reader for an image, so while it may want one, the wait is cut into slices. */
static bool wait_for_event(submission *self, double timeout, session_event *out, error *err) {
    do {
        double slice = self->undecoded.count ? MIN(timeout, IMAGE_POLL_SECONDS) : timeout;
        if (!decode_wanted_images(self, err))
            return false;
        out->index = next_event(self, slice, &out->raw);
        timeout -= slice;
    } while (out->index < 0 && timeout > 0);
    return true;
}

static bool charge_grammar(session_reply *reply, size_t bytes, error *err) {
    size_t growth = bytes - MIN(bytes, reply->grammar_bytes);
    reply->grammar_bytes += growth;
    return account_charge(growth, err);
}

bool session_read(submission *self, double timeout, session_event *out, error *err) {
    self->growth.count = 0;
    if (!wait_for_event(self, timeout, out, err))
        return false;
    if (out->index < 0)
        return true;
    session_reply *reply = &self->replies.items[out->index];
    if (out->raw.kind == EVENT_END && out->raw.finish == FINISH_FAILED) {
        reply->counts = out->raw.counts;
        return fail_as(err, out->raw.failure_kind, "%s", out->raw.failure);
    }
    if (!charge_grammar(reply, out->raw.grammar_bytes, err))
        return false;
    if (!take_event(self, reply, &out->raw))
        return fail_memory(err);
    out->reply = reply;
    out->growth = self->growth;
    return true;
}

void session_cancel(submission *self) {
    for (size_t i = 0; i < self->replies.count; i++) {
        generation_release(self->generations.items[i]);
        self->generations.items[i] = NULL;
        if (self->replies.items[i].status == REPLY_RUNNING)
            self->replies.items[i].status = REPLY_CANCELLING;
    }
}

bool session_read_all(submission *self, event_handler *handle, void *context, error *err) {
    while (self->unfinished > 0) {
        if (report_cancelled())
            session_cancel(self);
        session_event event;
        if (!session_read(self, INTERRUPT_POLL_SECONDS, &event, err) ||
            (event.index >= 0 && handle && !handle(context, &event, err)))
            return false;
    }
    return true;
}

void submission_free(submission *self) {
    session_cancel(self);
    for (size_t i = 0; i < self->replies.count; i++)
        reply_parser_free(&self->replies.items[i].parser);
    for (size_t i = 0; i < self->undecoded.count; i++)
        self->undecoded.items[i]->release(self->undecoded.items[i]);
    free(self->undecoded.items);
    reply_plan_release(self->plan);
    free(self->dry_breakers);
    free(self->replies.items);
    free(self->generations.items);
    free(self->prompt.items);
    free(self->growth.items);
    *self = (submission){0};
}
