/* The OpenAI-compatible server. The process must ignore SIGPIPE. */
#pragma once

#include "server/guard.h"
#include "server/http.h"
#include "server/registry.h"

typedef struct server server;

/* The strings must outlive the server. */
typedef struct server_options {
    const char *host;
    int port;                                /* 0: any free one */
    const char *certificate_path, *key_path; /* both, for TLS, or neither */
    guard access;
    http_limits limits;      /* the server works out `body_memory` and `wait_seconds` */
    uint64_t request_memory; /* for all requests together; 0: the default, which depends on the body size */
    double drain_seconds;
} server_options;

/* Starts listening, and answers 503 until server_run(): a port that is taken shows before any model loads. */
server *server_start(const server_options *options, error *err);
/* Serves these models until report_cancel(), then lets the requests in flight finish. It does the same, and
 * fails, once a backend has failed: a GPU works again only in a new process. */
bool server_run(server *self, registry *models, error *err);
/* Closes every connection. After it the registry may be destroyed. */
void server_stop(server *self);
