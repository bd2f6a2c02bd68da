#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "server/origin.h"
#include "server/routes.h"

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
    return is_open || call_check_stage(self, STAGE_SERVING);
}

static void on_begin(void *context, http_exchange *http) {
    call *self = http->state = malloc(sizeof *self);
    if (self) {
        *self = (call){.server = context, .http = http, .why = &http->why, .route = route_find(http->path)};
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
    bool routine = self->route && (self->route->is_open || self->route->is_routine);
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
    body_budget_return(&owner->bodies, &self->share, 0);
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
    http_handler handler = {self, on_begin, on_answer, route_continue_stream, on_end};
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
    while (!report_cancelled() && !server_has_failed_backend(self))
        tick(self);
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
    metrics_destroy(self->counters);
    free(self);
}
