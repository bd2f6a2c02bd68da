/* GET requests to the hub, with redirects, retries and resumption. The token goes only to the endpoint's own
 * scheme, host and port. A failure that may pass is ERROR_BUSY. */
#pragma once

#include <stdint.h>

#include "base/json.h"
#include "hub/settings.h"

typedef struct http_client {
    const hub_settings *settings;
    void *curl;        /* made by the first request, and kept for its connections */
    bool rate_limited; /* the last answer was HTTP 429 */
} http_client;

/* `at` is where the bytes belong. It follows on from the last call, unless bytes that came before are to be
 * dropped because they were not the file's. */
typedef bool http_sink(void *context, uint64_t at, const void *data, size_t size, error *err);

/* Gives `sink` the bytes from `offset` to `size`. An answer that cannot be the file, such as a proxy's login
 * page, counts as a network error. */
bool http_download(http_client *client, const char *url, uint64_t offset, uint64_t size, http_sink *sink,
                   void *context, error *err);
/* `next`, unless NULL, gets the URL of the next page, or is emptied; it may hold `url`. */
json_t *http_query(http_client *client, const char *url, bool retry, buffer *next, error *err);
void http_close(http_client *client);

/* Appends `text` with %XX for all but unreserved characters and those in `keep`. */
void http_escape(buffer *url, const char *text, const char *keep);
/* The failure for a repository that needs its terms accepted. */
bool http_fail_gated(const hub_settings *settings, error *err);
