#include "server/server.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "server/allowance.h"
#include "server/embeddings.h"
#include "server/fields.h"
#include "server/listener.h"
#include "server/metrics.h"
#include "server/origin.h"
#include "server/page.h"
#include "server/reply.h"
#include "server/tokens.h"

#define TICK_SECONDS 0.1 /* how soon a deadline, a signal or a client that left is noticed */

enum {
    KEEP_ALIVE_SECONDS = 10, /* a silent stream gets a comment, so that proxies keep it open */
    STATUS_CLIENT_LEFT = 499,
};

typedef enum stage {
    STAGE_LOADING,
    STAGE_SERVING,
    STAGE_DRAINING,
    STAGE_ABORTING, /* the time to drain is over */
} stage;

struct server {
    server_options options;
    listener socket;
    http_server *http;
    metrics *counters;
    allowance bodies;
    time_t started;
    registry *models; /* set before the stage leaves STAGE_LOADING */
    _Atomic stage stage;
    atomic_int in_flight;
};

typedef struct call call;

typedef struct route {
    const char *method;
    const char *path; /* one that ends in a second slash is followed by a name */
    bool (*answer)(call *self);
    const dialect *api; /* of the request and its errors */
    json_t *(*convert)(const runtime *run, const json_t *body, problem *why); /* for answer_tokens() */
    bool is_open; /* needs no key, and is answered at every stage */
} route;

/* One request, from its headers to its log line. */
struct call {
    server *server;
    http_exchange *http;
    problem *why;
    const route *route; /* NULL if there is none for the path */
    char label[96];     /* the method and path */
    json_t *body;
    allowance_share share;
    int model;
    runtime *run; /* acquired, or NULL */
    reply *reply;
};

static bool send_json(call *self, json_t *value) {
    json_write(&self->http->reply, value, 0);
    json_decref(value);
    return !self->why->status && (!self->http->reply.failed || refuse_memory(self->why));
}

/* False, with the reason, once nobody should wait for this request any longer. */
static bool still_wanted(call *self) {
    if (self->server->stage == STAGE_ABORTING)
        return refuse(self->why, 503, "shutting_down", "the server shut down before the reply was complete");
    return !http_client_left(self->http) ||
           refuse(self->why, STATUS_CLIENT_LEFT, "client_left", "the client closed the connection");
}

static bool patience_ran_out(void *self) {
    return !still_wanted(self);
}

static bool find_model(call *self, const char *name) {
    self->model = registry_find(self->server->models, name);
    if (self->model >= 0)
        return true;
    refuse(self->why, 404, "model_not_found", "there is no model '%.100s'; GET /v1/models lists them", name);
    snprintf(self->why->param, sizeof self->why->param, "model");
    return false;
}

static void sleep_a_tick(void) {
    nanosleep(&(struct timespec){.tv_nsec = (long)(TICK_SECONDS * 1e9)}, NULL);
}

static bool read_body(call *self) {
    static const char bom[] = "\xef\xbb\xbf";
    buffer *text = &self->http->body;
    for (; !allowance_take(&self->server->bodies, text, &self->share); sleep_a_tick())
        if (!still_wanted(self))
            return false;
    if (strncmp(buffer_text(text), bom, strlen(bom)) == 0)
        buffer_consume(text, strlen(bom));
    error err;
    self->body = json_parse(text->data, text->size, "the request's body", &err);
    buffer_free(text);
    if (!self->body)
        return refuse_error(self->why, &err);
    return json_is_object(self->body) ||
           refuse(self->why, 400, "invalid_request", "the request's body must be a JSON object");
}

/* Reads the body, if the route takes one, and acquires the model that it names. */
static bool prepare(call *self) {
    const char *name = NULL;
    if ((strcmp(self->route->method, "POST") == 0 && !read_body(self)) ||
        !field_string(self->body, "model", &name, self->why) || !find_model(self, name))
        return false;
    error err;
    self->run = registry_acquire(self->server->models, self->model, (patience){patience_ran_out, self}, &err);
    if (self->run || self->why->status)
        return self->run;
    log_line(LOG_WARN, "%s", err.message); /* it names files, which are no business of the client's */
    return refuse(self->why, 503, "model_not_loaded",
                  "the model could not be loaded; the server's log says why");
}

static bool advance(call *self) {
    return still_wanted(self) && reply_advance(self->reply, TICK_SECONDS, &self->http->reply, self->why);
}

static bool prepare_to_generate(call *self) {
    error err;
    return prepare(self) &&
           (model_check_generates(self->run->model, &err) || refuse_model(self->why, err.message));
}

static bool answer_generation(call *self) {
    if (!prepare_to_generate(self))
        return false;
    const char *name = registry_name(self->server->models, self->model);
    self->reply = reply_start(self->route->api, self->body, self->run, name, self->why);
    allowance_return(&self->server->bodies, &self->share, self->share.lasting);
    if (!self->reply)
        return false;
    if (reply_is_streamed(self->reply)) {
        self->http->streamed = true;
        self->http->content_type = "text/event-stream; charset=utf-8";
        http_add_header(self->http, "Cache-Control", "no-cache");
        http_add_header(self->http, "X-Accel-Buffering", "no"); /* or nginx holds the stream back */
        return true;
    }
    while (!reply_is_complete(self->reply))
        if (!advance(self))
            return false;
    return true;
}

static bool on_more(http_exchange *http) {
    call *self = http->state;
    double since = system_seconds();
    while (http->reply.size == 0 && !http->reply.failed) {
        if (!advance(self)) {
            reply_break_off(self->reply, self->why, &http->reply);
            return false;
        }
        if (http->reply.size == 0 && system_seconds() - since > KEEP_ALIVE_SECONDS)
            buffer_puts(&http->reply, ": waiting\n\n");
    }
    return !reply_is_complete(self->reply);
}

static bool answer_count(call *self) {
    size_t count;
    return prepare_to_generate(self) &&
           reply_count_prompt(self->route->api, self->body, self->run, &count, self->why) &&
           send_json(self, json_pack("{s:I}", "input_tokens", (json_int_t)count));
}

static bool answer_tokens(call *self) {
    return prepare(self) && send_json(self, self->route->convert(self->run, self->body, self->why));
}

static bool answer_pooled(call *self, bool (*answer)(const pooled_call *call)) {
    return prepare(self) && answer(&(pooled_call){self->run,
                                                  registry_name(self->server->models, self->model),
                                                  self->body,
                                                  {patience_ran_out, self},
                                                  &self->http->reply,
                                                  self->why});
}

static bool answer_embeddings(call *self) {
    return answer_pooled(self, embeddings_answer);
}

static bool answer_rerank(call *self) {
    return answer_pooled(self, rerank_answer);
}

static json_t *model_object(const server *self, int index) {
    const char *name = registry_name(self->models, index);
    model_status status = registry_status(self->models, index);
    return json_pack("{s:o, s:s, s:I, s:s, s:i, s:b}", "id", json_text(name, strlen(name)), "object", "model",
                     "created", (json_int_t)self->started, "owned_by", "ingot", "max_model_len",
                     status.context, "loaded", status.loaded);
}

static bool answer_models(call *self) {
    json_t *list = json_array();
    for (int i = 0; i < registry_count(self->server->models); i++)
        list = json_appended(list, model_object(self->server, i));
    return send_json(self, json_pack("{s:s, s:o}", "object", "list", "data", list));
}

static bool answer_model(call *self) {
    return find_model(self, self->http->path + strlen(self->route->path)) &&
           send_json(self, model_object(self->server, self->model));
}

static bool answer_metrics(call *self) {
    server *owner = self->server;
    self->http->content_type = "text/plain; version=0.0.4; charset=utf-8";
    metrics_write(owner->counters, owner->models, http_connection_count(owner->http), &self->http->reply);
    return true;
}

/* Refuses unless the server has its models and has not gone past `latest`. */
static bool check_stage(call *self, stage latest) {
    stage now = self->server->stage;
    if (now == STAGE_LOADING)
        return refuse(self->why, 503, "loading", "the model is still loading");
    return now <= latest || refuse(self->why, 503, "shutting_down", "the server is shutting down");
}

static bool has_failed_backend(const server *self) {
    for (int i = 0; i < registry_count(self->models); i++) {
        model_status status = registry_status(self->models, i);
        if (status.loaded && !status.engine.healthy)
            return true;
    }
    return false;
}

static bool answer_health(call *self) {
    if (!check_stage(self, STAGE_DRAINING))
        return false;
    if (has_failed_backend(self->server))
        return refuse(self->why, 503, "backend_failed", "a model's backend has failed; restart the server");
    return send_json(self, json_pack("{s:s}", "status", "ok"));
}

static bool answer_ready(call *self) {
    return check_stage(self, STAGE_SERVING) && answer_health(self);
}

static bool answer_page(call *self) {
    return page_answer(self->http);
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", answer_generation, .api = &openai_chat},
    {"POST", "/v1/completions", answer_generation, .api = &openai_completions},
    {"POST", "/v1/responses", answer_generation, .api = &openai_responses},
    {"POST", "/v1/messages", answer_generation, .api = &anthropic_messages},
    {"POST", "/v1/messages/count_tokens", answer_count, .api = &anthropic_messages},
    {"POST", "/v1/embeddings", .answer = answer_embeddings},
    {"POST", "/v1/rerank", .answer = answer_rerank},
    {"GET", "/v1/models", .answer = answer_models},
    {"GET", "/v1/models/", .answer = answer_model},
    {"POST", "/tokenize", answer_tokens, .convert = tokens_encode},
    {"POST", "/detokenize", answer_tokens, .convert = tokens_decode},
    {"GET", "/tokenizer_info", answer_tokens, .convert = tokens_describe},
    {"GET", "/metrics", .answer = answer_metrics},
    {"GET", "/health", answer_health, .is_open = true},
    {"GET", "/readyz", answer_ready, .is_open = true},
    {"GET", "/", answer_page, .is_open = true},
    {"GET", "/page/", answer_page, .is_open = true},
};

static const route *find_route(const char *path) {
    for (const route *row = routes; row < routes + COUNT_OF(routes); row++) {
        size_t length = strlen(row->path);
        bool takes_name = length > 1 && row->path[length - 1] == '/';
        if (strncmp(path, row->path, length) == 0 && (takes_name || !path[length]))
            return row;
    }
    return NULL;
}

/* Everything that the headers alone decide. */
static bool admit(call *self) {
    http_exchange *http = self->http;
    const route *row = self->route;
    if (!origin_admit(&self->server->options.access, self->server->socket.loopback, http))
        return false;
    if (strcmp(http->method, "OPTIONS") == 0) {
        origin_answer_preflight(http);
        return true;
    }
    bool is_open = row && row->is_open;
    if (!is_open && !guard_check_key(&self->server->options.access, http_header(http, "Authorization"),
                                     http_header(http, "x-api-key"), self->why)) {
        http_add_header(http, "WWW-Authenticate", "Bearer");
        return false;
    }
    if (!row)
        return refuse(self->why, 404, "unknown_url", "there is no %s; the API's base URL ends in /v1",
                      self->label);
    if (strcmp(row->method, strcmp(http->method, "HEAD") == 0 ? "GET" : http->method) != 0) {
        http_add_header(http, "Allow", row->method);
        return refuse(self->why, 405, "method_not_allowed", "%s takes only %s", row->path, row->method);
    }
    return is_open || check_stage(self, STAGE_SERVING);
}

static void on_begin(void *context, http_exchange *http) {
    call *self = http->state = malloc(sizeof *self);
    if (self) {
        *self = (call){.server = context, .http = http, .why = &http->why, .route = find_route(http->path)};
        snprintf(self->label, sizeof self->label, "%s %s", http->method, http->path);
        if (self->route && self->route->api)
            http->write_problem = self->route->api->write_problem;
        self->server->in_flight++; /* before admit() reads the stage, so that a drain can't miss it */
    }
    if (self ? !admit(self) : !refuse_memory(&http->why))
        http_refuse(http);
}

static void on_answer(http_exchange *http) {
    call *self = http->state;
    http->status = 200;
    http->content_type = "application/json";
    if (!self->route->answer(self))
        http_refuse(http);
}

/* A refusal's message can quote the request, so only its code and field are logged. */
static void log_call(const call *self, int status, double seconds) {
    buffer line = {0};
    buffer_printf(&line, "%s %d %.3fs", self->label, status, seconds);
    if (self->run)
        buffer_printf(&line, " model=%s", registry_name(self->server->models, self->model));
    if (self->reply) {
        token_counts counts = reply_counts(self->reply);
        buffer_printf(&line, " prompt=%d cached=%d generated=%d", counts.prompt, counts.cached,
                      counts.generated);
        if (reply_first_token_time(self->reply) > 0)
            buffer_printf(&line, " first_token=%.3fs",
                          reply_first_token_time(self->reply) - self->http->started);
    }
    if (self->why->code)
        buffer_printf(&line, " error=%s", self->why->code);
    if (self->why->param[0])
        buffer_printf(&line, " param=%s", self->why->param);
    bool routine = self->route && (self->route->is_open || self->route->answer == answer_metrics);
    log_line(routine ? LOG_DETAIL : LOG_NOTE, "%s", buffer_text(&line));
    buffer_free(&line);
}

static void on_end(http_exchange *http, bool delivered) {
    call *self = http->state;
    if (!self)
        return;
    server *owner = self->server;
    /* Clients hang up as soon as they have read a stream's last event. */
    bool complete = self->reply && reply_is_complete(self->reply);
    int status = delivered || complete ? http->status : STATUS_CLIENT_LEFT;
    if (self->why->status)
        status = self->why->status;
    double seconds = system_seconds() - http->started;
    metrics_count_request(owner->counters, self->route ? self->route->path : "other", status);
    if (complete)
        metrics_time_reply(owner->counters, reply_first_token_time(self->reply) - http->started, seconds);
    log_call(self, status, seconds);
    reply_free(self->reply);
    if (self->run)
        registry_release(owner->models, self->model);
    json_decref(self->body);
    allowance_return(&owner->bodies, &self->share, 0);
    free(self);
    owner->in_flight--;
}

server *server_start(const server_options *options, error *err) {
    server *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->options = *options;
    self->bodies.limit = 2 * MIN(options->limits.body_size, UINT64_MAX / 2);
    self->started = time(NULL);
    self->counters = metrics_create(err);
    http_handler handler = {self, on_begin, on_answer, on_more, on_end};
    if (self->counters && listener_open(&self->socket, options->host, options->port, err))
        self->http = http_start(self->socket.fd, &options->limits, &handler, err);
    if (!self->http) {
        server_stop(self);
        return NULL;
    }
    if (!self->socket.loopback && options->access.keys.count == 0)
        log_line(LOG_WARN, "anyone who can reach %s can use it; set --api-key", self->socket.url);
    return self;
}

static void tick(server *self) {
    sleep_a_tick();
    http_expire(self->http);
}

static void wait_for_requests(server *self, double seconds) {
    double deadline = system_seconds() + seconds;
    while (self->in_flight > 0 && system_seconds() < deadline)
        tick(self);
}

bool server_run(server *self, registry *models, error *err) {
    self->models = models;
    self->stage = STAGE_SERVING;
    log_line(LOG_NOTE, "listening on %s", self->socket.url);
    while (!report_cancelled() && !has_failed_backend(self))
        tick(self);
    self->stage = STAGE_DRAINING;
    log_line(LOG_NOTE, "shutting down; requests in flight: %d", self->in_flight);
    wait_for_requests(self, self->options.drain_seconds);
    self->stage = STAGE_ABORTING;
    wait_for_requests(self, 1); /* for those that remain to tell their clients */
    return !has_failed_backend(self) || fail(err, "a model's backend has failed; start the server again");
}

void server_stop(server *self) {
    if (self->http)
        http_stop(self->http);
    metrics_destroy(self->counters);
    free(self);
}
