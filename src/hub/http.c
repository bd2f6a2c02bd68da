#include "hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"

enum {
    MOST_REDIRECTS = 10,
    MOST_RETRIES = 4,        /* in a row, without a new byte */
    LONGEST_PAUSE = 600,     /* seconds; the hub counts requests in windows of 300 */
    LARGEST_RANGE = 1 << 30, /* the hub does not send a very large file in one response */
    LARGEST_ANSWER = 64 << 20,
    LARGEST_IGNORED_BODY = 1 << 20,
    ORIGIN_SIZE = 320,
};

static const double first_pause = 0.25;

typedef struct response {
    long status, retry_after, limit_reset; /* the last two in seconds */
    uint64_t range_start, range_total;     /* of Content-Range; the total is 0 if unknown */
    bool has_range, is_html;
    char origin[ORIGIN_SIZE];
    bool from_hub, sink_failed;
    char error_code[64], error_message[256];
    uint64_t seen; /* bytes of the body so far */
} response;

typedef struct request {
    http_client *client;
    long timeout;
    buffer *answer, *next_page; /* a query's */
    http_sink *sink;            /* a download's, like the rest */
    void *context;
    uint64_t first, delivered, size; /* `first` is where the current range starts */
    response last;
    error *err;
} request;

void http_escape(buffer *url, const char *text, const char *keep) {
    for (; *text; text++) {
        unsigned char c = (unsigned char)*text;
        if ((c < 0x80 && isalnum(c)) || strchr("-._~", c) || strchr(keep, c))
            buffer_putc(url, *text);
        else
            buffer_printf(url, "%%%02X", c);
    }
}

/* "scheme://host:port". Messages show only this, since the rest of a URL can hold a signature. */
static bool origin_of(const char *url, char out[ORIGIN_SIZE]) {
    CURLU *parts = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool ok = parts && !curl_url_set(parts, CURLUPART_URL, url, 0) &&
              !curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) &&
              (!strcmp(scheme, "http") || !strcmp(scheme, "https")) &&
              !curl_url_get(parts, CURLUPART_HOST, &host, 0);
    if (ok) {
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT);
        ok = snprintf(out, ORIGIN_SIZE, "%s://%s%s%s", scheme, host, port ? ":" : "", port ? port : "") <
             ORIGIN_SIZE;
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return ok;
}

static const char *header_value(const char *line, const char *name) {
    size_t size = strlen(name);
    if (strncasecmp(line, name, size) != 0 || line[size] != ':')
        return NULL;
    return line + size + 1 + strspn(line + size + 1, " \t");
}

/* Reads `<URL>; rel="prev", <URL>; rel="next"`. */
static void find_next_page(buffer *out, const char *links) {
    for (const char *start = strchr(links, '<'); start; start = strchr(start + 1, '<')) {
        size_t size = strcspn(start + 1, ">");
        const char *relation = strstr(start + 1 + size, "rel=\"next\"");
        if (relation && relation < start + 1 + strcspn(start + 1, "<")) {
            buffer_truncate(out, 0);
            buffer_append(out, start + 1, size);
        }
    }
}

/* Reads `"api";r=0;t=55`, or a list of such: r requests are left until the quota is reset in t seconds. */
static void read_rate_limit(response *last, char *quotas) {
    char *rest;
    for (char *quota = strtok_r(quotas, ",", &rest); quota; quota = strtok_r(NULL, ",", &rest)) {
        long left = 0, reset = -1;
        for (const char *at = strchr(quota, ';'); at; at = strchr(at + 1, ';')) {
            const char *name = at + 1 + strspn(at + 1, " "), *equals = strchr(name, '=');
            if (equals && strcspn(name, " =") == 1 && (*name == 'r' || *name == 't'))
                *(*name == 'r' ? &left : &reset) = strtol(equals + 1, NULL, 10);
        }
        /* One second more, because t is rounded. */
        if (left == 0 && reset >= 0)
            last->limit_reset = MAX(last->limit_reset, MIN(reset, LONGEST_PAUSE) + 1);
    }
}

/* Reads `bytes 100-199/200`. */
static void read_content_range(response *last, const char *range) {
    const char *slash = strchr(range, '/');
    last->has_range = true;
    last->range_start = strtoull(range + strcspn(range, "0123456789"), NULL, 10);
    last->range_total = slash ? strtoull(slash + 1, NULL, 10) : 0;
}

static size_t on_header(char *data, size_t unit, size_t size, void *context) {
    request *req = context;
    char line[8192];
    snprintf(line, sizeof line, "%.*s", (int)MIN(size, sizeof line - 1), data);
    line[strcspn(line, "\r\n")] = 0;
    const char *code = header_value(line, "X-Error-Code"), *message = header_value(line, "X-Error-Message");
    const char *pause = header_value(line, "Retry-After"), *links = header_value(line, "Link");
    const char *type = header_value(line, "Content-Type"), *range = header_value(line, "Content-Range");
    const char *quotas = header_value(line, "RateLimit");
    if (type)
        req->last.is_html = strncasecmp(type, "text/html", strlen("text/html")) == 0;
    if (range)
        read_content_range(&req->last, range);
    if (quotas)
        read_rate_limit(&req->last, line + (quotas - line));
    if (code)
        snprintf(req->last.error_code, sizeof req->last.error_code, "%.60s", code);
    if (message)
        snprintf(req->last.error_message, sizeof req->last.error_message, " (%.250s)", message);
    if (pause)
        req->last.retry_after = strtol(pause, NULL, 10);
    if (links && req->next_page)
        find_next_page(req->next_page, links);
    return unit * size;
}

static bool succeeded(long status) {
    return status == 200 || status == 206;
}

static bool fail_other_answer(const request *req) {
    return fail_as(req->err, ERROR_BUSY,
                   "%s sent something other than the file of %" PRIu64
                   " bytes; check whether the network or a proxy needs a login, and run this again to resume",
                   req->last.origin, req->size);
}

/* Judged by the headers, so that no byte of another answer reaches the file. */
static bool may_be_the_file(const request *req) {
    const response *last = &req->last;
    curl_off_t length = -1;
    curl_easy_getinfo(req->client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    if (last->status == 206)
        return last->has_range && last->range_start == req->first &&
               (!last->range_total || last->range_total == req->size);
    return length < 0 ? !last->is_html : (uint64_t)length == req->size;
}

static bool deliver(request *req, const char *data, size_t size) {
    if (req->sink && !may_be_the_file(req))
        return fail_other_answer(req);
    /* A server that ignores the range starts again from the first byte. */
    uint64_t end = (req->last.status == 206 ? req->first : 0) + req->last.seen;
    if (end > req->size)
        return fail(req->err, "%s sent more than the expected %" PRIu64 " bytes; try again later",
                    req->last.origin, req->size);
    if (!req->sink) {
        buffer_append(req->answer, data, size);
        return buffer_ok(req->answer, req->err);
    }
    size_t fresh = end > req->delivered ? (size_t)(end - req->delivered) : 0;
    req->delivered += fresh;
    return req->sink(req->context, req->delivered - fresh, data + size - fresh, fresh, req->err);
}

static size_t on_body(char *data, size_t unit, size_t size, void *context) {
    request *req = context;
    req->last.seen += size;
    curl_easy_getinfo(req->client->curl, CURLINFO_RESPONSE_CODE, &req->last.status);
    if (!succeeded(req->last.status))
        return req->last.seen <= LARGEST_IGNORED_BODY ? unit * size : 0;
    req->last.sink_failed = !deliver(req, data, size);
    return req->last.sink_failed ? 0 : unit * size;
}

static int on_tick(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send, curl_off_t sent) {
    (void)context, (void)to_get, (void)got, (void)to_send, (void)sent;
    return report_cancelled();
}

static void configure(request *req, const char *url) {
    CURL *curl = req->client->curl;
    const hub_settings *settings = req->client->settings;
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "ingot/" INGOT_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, req->timeout);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, req->timeout);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, req);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, req);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (settings->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file);
    if (settings->ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_folder);
    if (settings->http_proxy && strncmp(req->last.origin, "http:", 5) == 0)
        curl_easy_setopt(curl, CURLOPT_PROXY, settings->http_proxy);
    if (settings->token && req->last.from_hub) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings->token);
    }
    if (req->first || req->size > LARGEST_RANGE) {
        char range[48];
        int used = snprintf(range, sizeof range, "%" PRIu64 "-", req->first);
        if (req->size > LARGEST_RANGE)
            snprintf(range + used, sizeof range - (size_t)used, "%" PRIu64,
                     MIN(req->first + LARGEST_RANGE, req->size) - 1);
        curl_easy_setopt(curl, CURLOPT_RANGE, range);
    }
}

static bool transport_failure(const request *req, CURLcode code) {
    if (!report_continue(req->err))
        return false;
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return fail(req->err,
                    "cannot verify the certificate of %s: %s; set SSL_CERT_FILE to your network's CA bundle",
                    req->last.origin, curl_easy_strerror(code));
    return fail_as(req->err, ERROR_BUSY,
                   "cannot reach %s: %s; check the network, the proxy variables and HF_ENDPOINT",
                   req->last.origin, curl_easy_strerror(code));
}

/* One request and its response, of any status. */
static bool exchange(request *req, const char *url) {
    char hub[ORIGIN_SIZE];
    req->last = (response){0};
    if (!origin_of(req->client->settings->endpoint, hub))
        return fail(req->err, "HF_ENDPOINT is not a valid URL; correct or unset it");
    if (!origin_of(url, req->last.origin) ||
        (strncmp(hub, "https:", 6) == 0 && strncmp(req->last.origin, "https:", 6) != 0))
        return fail(req->err, "%s pointed to an address that is not HTTPS; check HF_ENDPOINT", hub);
    req->last.from_hub = strcasecmp(hub, req->last.origin) == 0;
    req->first = req->delivered;
    if (req->answer)
        buffer_truncate(req->answer, 0);
    if (req->next_page)
        buffer_truncate(req->next_page, 0);
    configure(req, url);
    CURLcode code = curl_easy_perform(req->client->curl);
    curl_easy_getinfo(req->client->curl, CURLINFO_RESPONSE_CODE, &req->last.status);
    req->client->rate_limited = req->last.status == 429;
    if (req->last.sink_failed)
        return false;
    return code == CURLE_OK || code == CURLE_WRITE_ERROR || transport_failure(req, code);
}

bool http_fail_gated(const hub_settings *settings, error *err) {
    return fail(err, "the repository is gated; accept its terms on its page on the hub, %s",
                settings->token ? "with the account that your token belongs to" : "then set HF_TOKEN");
}

/* A response ended without a network error. A range may stop anywhere; a whole file must be whole. */
static bool judge_download(request *req) {
    if (req->delivered == req->size || (req->last.status == 206 && req->delivered > req->first))
        return true;
    /* A short body without a length is a page in the file's place; a long one is the file, cut off. */
    if (req->delivered > req->first && req->last.seen <= LARGEST_IGNORED_BODY) {
        req->delivered = req->first;
        if (!req->sink(req->context, req->first, "", 0, req->err))
            return false;
    }
    return fail_other_answer(req);
}

static bool judge_status(request *req) {
    const response *last = &req->last;
    const hub_settings *settings = req->client->settings;
    long status = last->status;
    if (req->sink && (succeeded(status) || status == 416))
        return judge_download(req);
    if (succeeded(status))
        return true;
    if (status == 408 || status == 429 || status >= 500)
        return fail_as(req->err, ERROR_BUSY, "%s answered HTTP %ld%s; try again later", last->origin, status,
                       last->error_message);
    if (!strcmp(last->error_code, "GatedRepo"))
        return http_fail_gated(settings, req->err);
    if (!strcmp(last->error_code, "RevisionNotFound"))
        return fail_as(req->err, ERROR_NOT_FOUND, "no such revision; name a branch, a tag or a commit");
    if (status == 401 && strstr(last->error_message, "Invalid credentials"))
        return fail(req->err, "%s rejected the token; correct HF_TOKEN or log in again", last->origin);
    if (!strcmp(last->error_code, "RepoNotFound") ||
        (last->from_hub && req->answer && (status == 401 || status == 404)))
        return fail_as(req->err, ERROR_NOT_FOUND,
                       "no such repository on %s; check the name, or if it is private %s", last->origin,
                       settings->token ? "that your token may read it" : "set HF_TOKEN");
    return fail(req->err, "%s answered HTTP %ld%s; check the name, HF_TOKEN and HF_ENDPOINT", last->origin,
                status, last->error_message);
}

/* Redirects are followed here because older versions of libcurl pass credentials on to another port. */
static bool follow(request *req, const char *url, int redirects) {
    if (!exchange(req, url))
        return false;
    char *location = NULL;
    curl_easy_getinfo(req->client->curl, CURLINFO_REDIRECT_URL, &location);
    if (!location || req->last.status / 100 != 3)
        return judge_status(req);
    if (redirects == MOST_REDIRECTS)
        return fail(req->err, "%s redirects without end; check HF_ENDPOINT and the proxy", req->last.origin);
    char *copy = strdup(location);
    bool ok = copy ? follow(req, copy, redirects + 1) : fail_memory(req->err);
    free(copy);
    return ok;
}

static bool pause_for(double seconds, error *err) {
    for (double end = system_seconds() + seconds; system_seconds() < end && !report_cancelled();)
        usleep(20000);
    return report_continue(err);
}

static void start_libcurl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

static bool perform(request *req, const char *url, int most_retries) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_libcurl);
    if (!req->client->curl)
        req->client->curl = curl_easy_init();
    if (!req->client->curl)
        return fail_memory(req->err);
    for (int retries = 0;; retries++) {
        uint64_t before = req->delivered;
        if (follow(req, url, 0))
            return true;
        retries = req->delivered > before ? 0 : retries;
        if (req->err->kind != ERROR_BUSY || retries == most_retries)
            return false;
        long asked = MAX(req->last.retry_after, req->last.status == 429 ? req->last.limit_reset : 0);
        double seconds = MAX(first_pause * (1 << retries), MIN(asked, LONGEST_PAUSE));
        log_line(seconds > 2 ? LOG_NOTE : LOG_DETAIL, "retrying in %g s: %s", seconds, req->err->message);
        if (!pause_for(seconds, req->err))
            return false;
    }
}

/* Sets *err only if the last attempt fails, so that a retry that succeeds leaves no message behind. */
static bool get(request *req, const char *url, int most_retries, error *err) {
    error failure = {0};
    req->err = &failure;
    bool ok = perform(req, url, most_retries);
    req->err = NULL;
    return ok || fail_as(err, failure.kind, "%s", failure.message);
}

bool http_download(http_client *client, const char *url, uint64_t offset, uint64_t size, http_sink *sink,
                   void *context, error *err) {
    request req = {.client = client,
                   .timeout = client->settings->download_timeout,
                   .sink = sink,
                   .context = context,
                   .delivered = offset,
                   .size = size};
    while (req.delivered < size)
        if (!get(&req, url, MOST_RETRIES, err))
            return false;
    return true;
}

json_t *http_query(http_client *client, const char *url, bool retry, buffer *next, error *err) {
    buffer answer = {0}, next_page = {0};
    request req = {.client = client,
                   .timeout = client->settings->query_timeout,
                   .answer = &answer,
                   .next_page = &next_page,
                   .size = LARGEST_ANSWER};
    json_t *value = NULL;
    if (get(&req, url, retry ? MOST_RETRIES : 0, err) && buffer_ok(&next_page, err)) {
        value = json_parse(buffer_text(&answer), answer.size, "the answer", NULL);
        if (!value)
            fail(err,
                 "the hub's answer is not JSON; check HF_ENDPOINT, and whether the network needs a login");
    }
    if (next) {
        buffer_free(next);
        *next = next_page;
    } else {
        buffer_free(&next_page);
    }
    buffer_free(&answer);
    return value;
}

void http_close(http_client *client) {
    curl_easy_cleanup(client->curl);
    client->curl = NULL;
}
