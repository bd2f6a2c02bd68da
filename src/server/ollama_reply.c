/* The replies of POST /api/chat and /api/generate. A stream is one JSON object a line. */
#include "base/system.h"
#include "server/events.h"
#include "server/ollama.h"
#include "server/openai.h"

/* What one object tells: the whole reply, or what is new in it. */
typedef struct reply_news {
    buffer text, thinking;
    json_t *calls;             /* NULL without any */
    const reply_piece *scored; /* or NULL */
} reply_news;

/* A call that was cut off has no arguments to give, and is left out. */
static void add_call(reply_news *news, const reply_header *header, const reply_parser *parser, size_t index) {
    const reply_part *part = &parser->parts.items[index];
    json_t *arguments = reply_part_arguments(part);
    if (!arguments)
        return;
    int earlier = 0;
    for (size_t i = index; i > 0 && parser->parts.items[i - 1].kind == PART_CALL; i--)
        earlier++;
    json_t *call = json_pack("{s:o, s:{s:i, s:s, s:o}}", "id", events_part_id("call", header, 0, index),
                             "function", "index", earlier, "name", part->name, "arguments", arguments);
    news->calls = json_appended(news->calls ? news->calls : json_array(), call);
    news->text.failed |= !news->calls;
}

static void add_growth(reply_news *news, const reply_header *header, const reply_parser *parser,
                       part_growth grown) {
    if (grown.part->kind != PART_CALL)
        buffer_append(grown.part->kind == PART_TEXT ? &news->text : &news->thinking, grown.text.data,
                      grown.text.size);
    else if (grown.ends)
        add_call(news, header, parser, grown.index);
}

/* Empties *news. */
static json_t *news_object(bool is_chat, const char *model_name, reply_news *news) {
    json_t *text =
        news->text.failed || news->thinking.failed ? NULL : json_text(news->text.data, news->text.size);
    json_t *object =
        json_pack("{s:o, s:o}", "model", json_text_of(model_name), "created_at", events_time(time(NULL)));
    json_t *message = is_chat ? json_pack("{s:s}", "role", "assistant") : NULL,
           **holder = is_chat ? &message : &object;
    json_put(holder, is_chat ? "content" : "response", text);
    if (news->thinking.size)
        json_put(holder, "thinking", json_text(news->thinking.data, news->thinking.size));
    if (news->calls)
        json_put(holder, "tool_calls", news->calls);
    if (is_chat)
        json_put(&object, "message", message);
    buffer_free(&news->text);
    buffer_free(&news->thinking);
    return object;
}

static json_int_t nanoseconds(double from, double to) {
    return to > from ? (json_int_t)((to - from) * 1e9) : 1; /* clients divide by these */
}

static json_t *totals_object(const reply_header *header) {
    double now = system_seconds();
    return json_pack("{s:s, s:I, s:I, s:i, s:I, s:i, s:I}", "done_reason",
                     header->choices->finish == FINISH_LENGTH ? "length" : "stop", "total_duration",
                     nanoseconds(header->arrived, now), "load_duration",
                     nanoseconds(header->arrived, header->started), "prompt_eval_count", header->usage.prompt,
                     "prompt_eval_duration", nanoseconds(header->started, header->first_token), "eval_count",
                     header->usage.generated, "eval_duration", nanoseconds(header->first_token, now));
}

static void write_news(buffer *out, const reply_header *header, reply_news *news, bool done) {
    json_t *object = news_object(header->api == &ollama_chat, header->model, news);
    json_put(&object, "done", json_boolean(done));
    out->failed |= done && json_object_update_new(object, totals_object(header)) != 0;
    events_write_unclosed(out, object);
    if (news->scored && news->scored->tokens.count) {
        buffer_puts(out, ",\"logprobs\":");
        openai_write_scored_tokens(out, header->tok, news->scored);
    }
    buffer_puts(out, header->request->stream ? "}\n" : "}");
}

static void write_whole(buffer *out, const reply_header *header, const reply_piece *choices, int count) {
    (void)count;
    const reply_parser *parser = choices->parser;
    reply_news news = {.scored = choices};
    for (size_t i = 0; i < parser->parts.count; i++) {
        const reply_part *part = &parser->parts.items[i];
        add_growth(&news, header, parser,
                   (part_growth){part, i, {buffer_text(&part->text), part->text.size}, true, true});
    }
    write_news(out, header, &news, true);
}

static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    reply_news news = {.scored = piece};
    buffer_append(&news.text, buffer_text(&piece->text), piece->text.size);
    for (size_t i = 0; i < piece->growth.count; i++)
        add_growth(&news, header, piece->parser, piece->growth.items[i]);
    out->failed |= news.text.failed || news.thinking.failed;
    if (news.text.size || news.thinking.size || news.calls || piece->tokens.count)
        write_news(out, header, &news, false);
    buffer_free(&news.text);
    buffer_free(&news.thinking);
}

static void write_problem(buffer *out, const problem *why) {
    events_write_json(out, json_pack("{s:o}", "error", json_text_of(why->message)));
}

static void write_end(buffer *out, reply_header *header, const problem *why) {
    if (!why) {
        write_news(out, header, &(reply_news){0}, true);
        return;
    }
    write_problem(out, why);
    buffer_putc(out, '\n');
}

static void write_waiting(buffer *out, reply_header *header) {
    write_news(out, header, &(reply_news){0}, false);
}

json_t *ollama_empty_reply(const dialect *api, const char *model_name, const char *reason) {
    json_t *object = news_object(api == &ollama_chat, model_name, &(reply_news){0});
    json_put(&object, "done", json_true());
    json_put(&object, "done_reason", json_string(reason));
    return object;
}

#define OLLAMA_WRITERS                                                                                       \
    .write_whole = write_whole, .write_piece = write_piece, .write_end = write_end,                          \
    .write_problem = write_problem, .write_waiting = write_waiting, .stream_type = "application/x-ndjson"

const dialect ollama_chat = {.read = ollama_read_chat, OLLAMA_WRITERS};
const dialect ollama_generate = {.read = ollama_read_generate, OLLAMA_WRITERS};
const dialect ollama_errors = {.write_problem = write_problem};
