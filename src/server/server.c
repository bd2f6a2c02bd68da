#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "server/ollama.h"
#include "server/origin.h"
#include "server/routes.h"

#define LONGEST_WAIT_SECONDS 30.0 /* for memory */

enum {
    USUAL_REQUEST_MEMORY =
        1200000000, /* enough for the densest body, the largest image or the longest reply */
    REQUEST_MEMORY_IN_BODIES = 150,
    BODY_SHARE = 8, /* unparsed bodies get this part of it */
};

static bool is_ollama_path(const http_exchange *http) {
    return strncmp(http->path, "/api/", strlen("/api/")) == 0;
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
    if (!row && is_ollama_path(http))
        return refuse(self->why, 404, "unknown_url",
                      "there is no %s; the server's models are fixed when it starts", self->label);
    if (!row)
        return refuse(self->why, 404, "unknown_url", "there is no %s; the API's base URL ends in /v1",
                      self->label);
    if (strcmp(row->method, strcmp(http->method, "HEAD") == 0 ? "GET" : http->method) != 0) {
        http_add_header(http, "Allow", row->method);
        return refuse(self->why, 405, "method_not_allowed", "%s takes only %s", row->path, row->method);
    }
    return is_open || call_check_stage(self, STAGE_SERVING);
}

static void on_begin(void *context, http_exchange *http) {
    call *self = http->state = malloc(sizeof *self);
    if (self) {
        *self = (call){.server = context, .http = http, .why = &http->why, .route = route_find(http->path)};
        snprintf(self->label, sizeof self->label, "%s %s", http->method, http->path);
        if (self->route && self->route->api)
            http->write_problem = self->route->api->write_problem;
        else if (is_ollama_path(http))
            http->write_problem = ollama_errors.write_problem;
        http->is_probe = self->route && (self->route->is_open || self->route->is_routine);
        self->server->in_flight++; /* before admit() reads the stage, so that a drain can't miss it */
    }
    if (self ? !admit(self) : !refuse_memory(&http->why))
        http_refuse(http);
}

/* A refusal's message can quote the request, so only its code and field are logged. */
static void log_call(const call *self, int status, double seconds) {
    buffer line = {0};
    buffer_printf(&line, "%s %d %.3fs", self->label, status, seconds);
    if (self->had_model)
        buffer_printf(&line, " model=%s", self->model_name);
    if (self->had_reply)
        buffer_printf(&line, " prompt=%d cached=%d generated=%d", self->counts.prompt, self->counts.cached,
                      self->counts.generated);
    if (self->first_token_time > 0)
        buffer_printf(&line, " first_token=%.3fs", self->first_token_time - self->http->started);
    if (self->why->code)
        buffer_printf(&line, " error=%s", self->why->code);
    if (self->why->param[0])
        buffer_printf(&line, " param=%s", self->why->param);
    log_line(self->http->is_probe ? LOG_DETAIL : LOG_NOTE, "%s", buffer_text(&line));
    buffer_free(&line);
}

static void on_end(http_exchange *http, bool delivered) {
    call *self = http->state;
    if (http->why.code && strcmp(http->why.code, "out_of_memory") == 0)
        log_line(LOG_WARN, "a request failed for want of memory; lower --request-memory or --pool-tokens");
    if (!self)
        return;
    server *owner = self->server;
    call_release(self);
    /* Clients hang up as soon as they have read a stream's last event. */
    int status = delivered || (self->is_complete && http->streamed) ? http->status : STATUS_CLIENT_LEFT;
    if (self->why->status)
        status = self->why->status;
    double seconds = system_seconds() - http->started;
    metrics_count_request(owner->counters, self->route ? self->route->path : "other", status);
    if (self->is_complete)
        metrics_time_reply(owner->counters, self->first_token_time - http->started, seconds);
    log_call(self, status, seconds);
    free(self);
    owner->in_flight--;
}

static bool divide_memory(server *self, error *err) {
    http_limits *limits = &self->options.limits;
    uint64_t total = self->options.request_memory, body = MIN(limits->body_size, UINT64_C(1) << 48);
    if (!total)
        total = MAX(body * REQUEST_MEMORY_IN_BODIES, USUAL_REQUEST_MEMORY);
    limits->body_memory = total / BODY_SHARE;
    limits->wait_seconds = MIN(limits->idle_seconds, LONGEST_WAIT_SECONDS);
    memory_budget_init(&self->memory, total - limits->body_memory, limits->wait_seconds);
    char least[16];
    return limits->body_memory >= 2 * body ||
           fail_as(err, ERROR_USAGE, "--request-memory must be at least %s; raise it, or lower --max-body",
                   format_size(2 * body * BODY_SHARE, least));
}

server *server_start(const server_options *options, error *err) {
    server *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->options = *options;
    self->started = time(NULL);
    self->counters = divide_memory(self, err) ? metrics_create(err) : NULL;
    http_handler handler = {self, on_begin, route_answer, route_continue_stream, on_end};
    bool secure = options->certificate_path || options->key_path;
    if (self->counters &&
        (!secure || tls_identity_read(&self->tls, options->certificate_path, options->key_path, err)) &&
        listener_open(&self->socket, options->host, options->port, secure, err))
        self->http =
            http_start(self->socket.fd, &self->options.limits, secure ? &self->tls : NULL, &handler, err);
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
    while (!report_cancelled() && !server_has_failed_backend(self)) {
        tick(self);
        registry_unload_idle(models);
    }
    self->stage = STAGE_DRAINING;
    log_line(LOG_NOTE, "shutting down; requests in flight: %d", self->in_flight);
    wait_for_requests(self, self->options.drain_seconds);
    self->stage = STAGE_ABORTING;
    wait_for_requests(self, 1); /* for those that remain to tell their clients */
    return !server_has_failed_backend(self) ||
           fail(err, "a model's backend has failed; start the server again");
}

void server_stop(server *self) {
    if (self->http)
        http_stop(self->http);
    tls_identity_free(&self->tls);
    metrics_destroy(self->counters);
    memory_budget_destroy(&self->memory);
    free(self);
}
