/* HTTP over libmicrohttpd, with limits on size, time and connections. Each connection has a thread, on which
 * the handler runs and may block. Nothing here knows the routes. */
#pragma once

#include <stdint.h>

#include "server/problem.h"
#include "server/tls.h"

typedef struct http_server http_server;

/* One request and its reply. The request counts as answered once `status` is set. */
typedef struct http_exchange {
    const char *method, *path;
    buffer body;
    double started; /* system_seconds() */
    bool is_probe;  /* set by `begin` for a request that is answered even past the limit on connections */

    int status;
    const char *content_type;
    buffer reply;
    bool streamed;                 /* the handler's `more` gives the reply, piece by piece */
    problem why;                   /* of a refusal, or of a stream that broke off */
    problem_writer *write_problem; /* NULL for problem_write() */

    void *state; /* the handler's */
} http_exchange;

typedef struct http_handler {
    void *context;
    /* The headers have come. If this answers, the body is never stored. */
    void (*begin)(void *context, http_exchange *exchange);
    /* The body has come too. */
    void (*answer)(http_exchange *exchange);
    /* Appends the next part of a streamed reply; false if that was the last. */
    bool (*more)(http_exchange *exchange);
    /* Follows every begin(), whatever happened. */
    void (*end)(http_exchange *exchange, bool delivered);
} http_handler;

typedef struct http_limits {
    uint64_t body_size;
    uint64_t body_memory; /* for the bodies of all requests, from their first byte until they are parsed */
    int connections;
    double idle_seconds; /* how long a client may take to send a request or to accept a part of the reply */
    double wait_seconds; /* how long a body may wait for memory */
} http_limits;

/* Takes over a listening socket, even on failure. `tls` is NULL for plain HTTP, or outlives the server. */
http_server *http_start(int listening_fd, const http_limits *limits, const tls_identity *tls,
                        const http_handler *handler, error *err);
/* Closes the connections that are past their time. Call it several times a second. */
void http_expire(http_server *self);
int http_connection_count(http_server *self);
uint64_t http_body_memory(http_server *self);
/* Closes every connection and waits for its thread. */
void http_stop(http_server *self);

/* A request header, or NULL. */
const char *http_header(const http_exchange *exchange, const char *name);
/* Frees the body, and makes room for others. */
void http_drop_body(http_exchange *exchange);
/* Adds a reply header. Both strings must last until the reply starts. */
void http_add_header(http_exchange *exchange, const char *name, const char *value);
/* Answers with exchange->why, in place of any other reply. */
void http_refuse(http_exchange *exchange);
/* Whether the client has closed its end. libmicrohttpd can't notice that while the handler blocks. */
bool http_client_left(const http_exchange *exchange);
