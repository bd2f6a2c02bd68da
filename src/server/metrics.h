/* What the server counts, and the Prometheus text that shows it. Safe from any thread. */
#pragma once

#include "server/registry.h"

typedef struct metrics metrics;

typedef struct server_gauges {
    int connections;
    uint64_t request_memory;
} server_gauges;

metrics *metrics_create(error *err);
void metrics_destroy(metrics *self);

/* `route` is a constant, never the client's text, so that the number of series stays bounded. */
void metrics_count_request(metrics *self, const char *route, int status);
/* For a request that ran the model to its end. */
void metrics_time_reply(metrics *self, double first_token_seconds, double seconds);

void metrics_write(metrics *self, registry *models, server_gauges now, buffer *out);
