#include "server/routes.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "server/embeddings.h"
#include "server/events.h"
#include "server/fields.h"
#include "server/ollama.h"
#include "server/ollama_routes.h"
#include "server/page.h"
#include "server/tokens.h"

enum {
    KEEP_ALIVE_SECONDS =
        5, /* the longest that a stream is silent, so that proxies and clients keep it open */
};

bool call_send_json(call *self, json_t *value) {
    json_write(&self->http->reply, value, 0);
    json_decref(value);
    return !self->why->status && (!self->http->reply.failed || refuse_memory(self->why));
}

/* False, with the reason, once the client has left, the server has stopped draining or the call was refused
 * memory. */
static bool still_wanted(call *self) {
    if (self->memory.status == ACCOUNT_TOO_LARGE)
        return refuse(
            self->why, 413, "request_too_large",
            "the request needs more memory than the server has for all requests (--request-memory); "
            "send less at a time");
    if (self->memory.status == ACCOUNT_BUSY)
        return refuse(
            self->why, 503, "server_busy",
            "other requests take the memory that this one needs (--request-memory); try again later");
    if (self->server->stage == STAGE_ABORTING)
        return refuse(self->why, 503, "shutting_down", "the server shut down before the reply was complete");
    return !http_client_left(self->http) ||
           refuse(self->why, STATUS_CLIENT_LEFT, "client_left", "the client closed the connection");
}

static bool cancel_requested(void *self) {
    return !still_wanted(self);
}

/* Whatever a step made of a refused charge, even a success, the refusal is the answer. */
static bool check_account(call *self) {
    return self->memory.status == ACCOUNT_OPEN || (still_wanted(self) && refuse_memory(self->why));
}

void call_release(call *self) {
    if (self->reply) {
        self->had_reply = true;
        self->is_complete = reply_is_complete(self->reply);
        self->counts = reply_counts(self->reply);
        self->first_token_time = reply_first_token_time(self->reply);
    }
    reply_free(self->reply);
    self->reply = NULL;
    if (self->run)
        registry_release(self->server->models, self->model, self->idle_seconds);
    self->run = NULL;
    json_decref(self->body);
    self->body = NULL;
    account_switch(NULL);
    account_settle(&self->memory, self->http->reply.size);
}

void route_answer(http_exchange *http) {
    call *self = http->state;
    http->status = 200;
    http->content_type = "application/json";
    self->memory = (account){.budget = &self->server->memory, .cancel = {cancel_requested, self}};
    self->idle_seconds = NAN;
    account_switch(&self->memory);
    bool ok = self->route->answer(self);
    if (!check_account(self) || !ok)
        http_refuse(http);
    http_drop_body(http);
    if (!http->streamed)
        call_release(self);
}

bool call_find_model(call *self, const char *name) {
    self->model = registry_find(self->server->models, name, self->route->job);
    if (self->model >= 0) {
        self->model_name = registry_proper_name(self->server->models, self->model, name);
        return true;
    }
    refuse(self->why, 404, "model_not_found", "there is no model '%.100s'; GET /v1/models lists them", name);
    snprintf(self->why->param, sizeof self->why->param, "model");
    return false;
}

bool call_read_body(call *self) {
    static const char bom[] = "\xef\xbb\xbf";
    buffer *text = &self->http->body;
    if (strncmp(buffer_text(text), bom, strlen(bom)) == 0)
        buffer_consume(text, strlen(bom));
    error err;
    self->body = json_parse(text->data, text->size, "the request's body", &err);
    http_drop_body(self->http);
    if (!self->body)
        return refuse_error(self->why, &err);
    return json_is_object(self->body) ||
           refuse(self->why, 400, "invalid_request", "the request's body must be a JSON object");
}

bool call_choose_model(call *self) {
    const char *name = NULL;
    return (strcmp(self->route->method, "POST") != 0 || call_read_body(self)) &&
           field_string(self->body, "model", &name, self->why) && call_find_model(self, name);
}

bool call_acquire_model(call *self) {
    error err;
    account_switch(NULL); /* loading a model is not this request's cost */
    self->run =
        registry_acquire(self->server->models, self->model, (cancel_token){cancel_requested, self}, &err);
    account_switch(&self->memory);
    self->had_model = self->run;
    if (self->run || self->why->status)
        return self->run;
    log_line(LOG_WARN, "%s", err.message); /* it names files, which are no business of the client's */
    return refuse(self->why, 503, "model_not_loaded",
                  "the model could not be loaded; the server's log says why");
}

static bool prepare(call *self) {
    return call_choose_model(self) && call_acquire_model(self);
}

static bool advance(call *self) {
    bool ok = still_wanted(self) && reply_advance(self->reply, TICK_SECONDS, &self->http->reply, self->why);
    return check_account(self) && ok;
}

static bool check_generates(call *self) {
    error err;
    return model_check_generates(self->run->model, &err) || refuse_model(self->why, err.message);
}

bool call_generate(call *self) {
    if (!check_generates(self))
        return false;
    self->reply = reply_start(self->route->api, self->body, self->run, self->model_name, self->why);
    if (!self->reply)
        return false;
    reply_set_arrival(self->reply, self->http->started);
    if (reply_is_streamed(self->reply)) {
        const char *type = self->route->api->stream_type;
        self->http->streamed = true;
        self->http->content_type = type ? type : "text/event-stream; charset=utf-8";
        http_add_header(self->http, "Cache-Control", "no-cache");
        http_add_header(self->http, "X-Accel-Buffering", "no"); /* or nginx holds the stream back */
        return true;
    }
    while (!reply_is_complete(self->reply))
        if (!advance(self))
            return false;
    return true;
}

static bool answer_generation(call *self) {
    return prepare(self) && call_generate(self);
}

bool route_continue_stream(http_exchange *http) {
    call *self = http->state;
    double since = system_seconds();
    while (http->reply.size == 0 && !http->reply.failed) {
        if (!advance(self)) {
            reply_break_off(self->reply, self->why, &http->reply);
            call_release(self);
            return false;
        }
        if (http->reply.size == 0 && system_seconds() - since > KEEP_ALIVE_SECONDS)
            reply_keep_alive(self->reply, &http->reply);
    }
    if (reply_is_complete(self->reply))
        call_release(self);
    return self->reply;
}

static bool answer_count(call *self) {
    size_t count;
    return prepare(self) && check_generates(self) &&
           reply_count_prompt(self->route->api, self->body, self->run, &count, self->why) &&
           call_send_json(self, json_pack("{s:s*, s:I}", "object", self->route->api->count_object,
                                          "input_tokens", (json_int_t)count));
}

static bool answer_tokens(call *self) {
    return prepare(self) && call_send_json(self, self->route->convert(self->run, self->body, self->why));
}

static void drop_parsed_body(void *context) {
    call *self = context;
    json_decref(self->body);
    self->body = NULL;
    account_refund_to(0);
}

bool call_pool(call *self, bool (*answer)(const pooled_call *call)) {
    return answer(&(pooled_call){self->run,
                                 registry_name(self->server->models, self->model),
                                 self->body,
                                 {cancel_requested, self},
                                 &self->http->reply,
                                 self->why,
                                 drop_parsed_body});
}

static bool answer_embeddings(call *self) {
    return prepare(self) && call_pool(self, embeddings_answer);
}

static bool answer_rerank(call *self) {
    return prepare(self) && call_pool(self, rerank_answer);
}

/* Has OpenAI's fields and Anthropic's, since both APIs use this path. */
static json_t *model_object(const server *self, int index, const char *name) {
    bool is_adapter = name != registry_name(self->models, index);
    model_status status = registry_status(self->models, index);
    name_list aliases = is_adapter ? (name_list){0} : registry_listing(self->models, index)->aliases;
    json_t *others = json_array();
    for (size_t i = 0; i < aliases.count; i++)
        others = json_appended(others, json_text_of(aliases.items[i]));
    return json_pack("{s:o, s:b, s:b, s:s, s:I, s:s, s:i, s:b, s:s, s:o, s:o, s:s, s:i, s:i, s:o, s:o*}",
                     "id", json_text_of(name), "chats", status.chats, "takes_images", status.takes_images,
                     "object", "model", "created", (json_int_t)self->started, "owned_by", "ingot",
                     "max_model_len", status.context, "loaded", status.loaded, "type", "model",
                     "display_name", json_text_of(name), "created_at", events_time(self->started),
                     "lifecycle", "active", "max_input_tokens", status.context, "max_tokens", status.context,
                     "aliases", others, "parent",
                     is_adapter ? json_text_of(registry_name(self->models, index)) : NULL);
}

static bool answer_models(call *self) {
    const registry *models = self->server->models;
    json_t *list = json_array();
    const char *last = NULL;
    for (int i = 0; i < registry_count(models); i++)
        for (int k = 0; registry_listed_name(models, i, k); k++)
            list =
                json_appended(list, model_object(self->server, i, last = registry_listed_name(models, i, k)));
    return call_send_json(
        self, json_pack("{s:s, s:o, s:b, s:o, s:o}", "object", "list", "data", list, "has_more", false,
                        "first_id", json_text_of(registry_name(models, 0)), "last_id", json_text_of(last)));
}

static bool answer_model(call *self) {
    return call_find_model(self, self->http->path + strlen(self->route->path)) &&
           call_send_json(self, model_object(self->server, self->model, self->model_name));
}

static bool answer_metrics(call *self) {
    server *owner = self->server;
    self->http->content_type = "text/plain; version=0.0.4; charset=utf-8";
    server_gauges now = {http_connection_count(owner->http),
                         http_body_memory(owner->http) + memory_budget_held(&owner->memory)};
    metrics_write(owner->counters, owner->models, now, &self->http->reply);
    return true;
}

bool call_check_stage(call *self, stage latest) {
    stage now = self->server->stage;
    if (now == STAGE_LOADING)
        return refuse(self->why, 503, "loading", "the model is still loading");
    return now <= latest || refuse(self->why, 503, "shutting_down", "the server is shutting down");
}

bool server_has_failed_backend(const server *self) {
    for (int i = 0; i < registry_count(self->models); i++) {
        model_status status = registry_status(self->models, i);
        if (status.loaded && !status.engine.healthy)
            return true;
    }
    return false;
}

static bool answer_health(call *self) {
    if (!call_check_stage(self, STAGE_DRAINING))
        return false;
    if (server_has_failed_backend(self->server))
        return refuse(self->why, 503, "backend_failed", "a model's backend has failed; restart the server");
    return call_send_json(self, json_pack("{s:s}", "status", "ok"));
}

static bool answer_ready(call *self) {
    return call_check_stage(self, STAGE_SERVING) && answer_health(self);
}

static bool answer_page(call *self) {
    return page_answer(self->http);
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", answer_generation, .api = &openai_chat, .job = JOB_GENERATE},
    {"POST", "/v1/completions", answer_generation, .api = &openai_completions, .job = JOB_GENERATE},
    {"POST", "/v1/responses", answer_generation, .api = &openai_responses, .job = JOB_GENERATE},
    {"POST", "/v1/responses/input_tokens", answer_count, .api = &openai_responses, .job = JOB_GENERATE},
    {"POST", "/v1/messages", answer_generation, .api = &anthropic_messages, .job = JOB_GENERATE},
    {"POST", "/v1/messages/count_tokens", answer_count, .api = &anthropic_messages, .job = JOB_GENERATE},
    {"POST", "/v1/embeddings", answer_embeddings, .job = JOB_EMBED},
    {"POST", "/v1/rerank", answer_rerank, .job = JOB_RERANK},
    {"POST", "/v2/rerank", answer_rerank, .job = JOB_RERANK},
    {"POST", "/rerank", answer_rerank, .job = JOB_RERANK},
    {"GET", "/v1/models", .answer = answer_models},
    {"GET", "/v1/models/", .answer = answer_model},
    {"POST", "/infill", answer_generation, .api = &editor_infill, .job = JOB_GENERATE},
    {"POST", "/api/chat", ollama_answer_generation, .api = &ollama_chat, .job = JOB_GENERATE},
    {"POST", "/api/generate", ollama_answer_generation, .api = &ollama_generate, .job = JOB_GENERATE},
    {"POST", "/api/embed", ollama_answer_embed, .api = &ollama_errors, .job = JOB_EMBED},
    {"POST", "/api/embeddings", ollama_answer_embeddings, .api = &ollama_errors, .job = JOB_EMBED},
    {"POST", "/api/show", ollama_answer_show, .api = &ollama_errors},
    {"POST", "/api/pull", ollama_answer_pull, .api = &ollama_errors},
    {"GET", "/api/tags", ollama_answer_tags, .api = &ollama_errors},
    {"GET", "/api/ps", ollama_answer_ps, .api = &ollama_errors},
    {"GET", "/api/version", ollama_answer_version, .api = &ollama_errors},
    {"POST", "/tokenize", answer_tokens, .convert = tokens_encode},
    {"POST", "/detokenize", answer_tokens, .convert = tokens_decode},
    {"GET", "/tokenizer_info", answer_tokens, .convert = tokens_describe},
    {"GET", "/metrics", answer_metrics, .is_routine = true},
    {"GET", "/health", answer_health, .is_open = true},
    {"GET", "/readyz", answer_ready, .is_open = true},
    {"GET", "/", answer_page, .is_open = true},
    {"GET", "/page/", answer_page, .is_open = true},
};

const route *route_find(const char *path) {
    for (const route *row = routes; row < routes + COUNT_OF(routes); row++) {
        size_t length = strlen(row->path);
        bool takes_name = length > 1 && row->path[length - 1] == '/';
        if (strncmp(path, row->path, length) == 0 && (takes_name || !path[length]))
            return row;
    }
    return NULL;
}
