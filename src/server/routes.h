/* What each path answers, and the state that this shares with server.c, which lets requests in and ends them.
 */
#pragma once

#include <stdatomic.h>
#include <time.h>

#include "base/account.h"
#include "server/embeddings.h"
#include "server/listener.h"
#include "server/metrics.h"
#include "server/reply.h"
#include "server/server.h"

#define TICK_SECONDS 0.1 /* how soon a deadline, a signal or a client that left is noticed */

enum {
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
    tls_identity tls;
    http_server *http;
    metrics *counters;
    memory_budget memory; /* for all that requests use but their unparsed bodies */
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
    json_t *(*convert)(const session *run, const json_t *body, problem *why); /* for answer_tokens() */
    model_job job;
    bool is_open;    /* needs no key, and is answered at every stage */
    bool is_routine; /* logged only as a detail, as open ones are */
} route;

/* One request, from its headers to its log line. */
struct call {
    server *server;
    http_exchange *http;
    problem *why;
    const route *route; /* NULL if there is none for the path */
    char label[96];     /* the method and path */
    json_t *body;
    account memory;
    int model;
    const char *model_name; /* that of the model, or of the adapter that was asked for */
    session *run;           /* acquired, or NULL */
    double idle_seconds;    /* for registry_release() */
    reply *reply;

    /* For the log, since the model and the reply are given up before the answer is sent. */
    bool had_model, had_reply, is_complete;
    token_counts counts;
    double first_token_time;
};

/* NULL if the path has none. */
const route *route_find(const char *path);
/* An http_handler's `answer` and `more`. */
void route_answer(http_exchange *http);
bool route_continue_stream(http_exchange *http);

/* The steps of an answer. Each fills self->why if it fails. */
bool call_read_body(call *self);
bool call_find_model(call *self, const char *name);
/* Both of those: the body, if the route takes one, and the model that it names. */
bool call_choose_model(call *self);
bool call_acquire_model(call *self);
/* These two need the model to be acquired. */
bool call_generate(call *self);
bool call_pool(call *self, bool (*answer)(const pooled_call *call));
/* Takes over the value. */
bool call_send_json(call *self, json_t *value);

/* Gives up all that the call holds but the bytes that are still to be sent. */
void call_release(call *self);
/* Refuses unless the server has its models and has not gone past `latest`. */
bool call_check_stage(call *self, stage latest);
bool server_has_failed_backend(const server *self);

static inline void sleep_a_tick(void) {
    nanosleep(&(struct timespec){.tv_nsec = (long)(TICK_SECONDS * 1e9)}, NULL);
}
