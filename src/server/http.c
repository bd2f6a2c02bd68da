#include "server/http.h"

#include <microhttpd.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"

enum {
    HEADER_MEMORY = 64 << 10,
    STREAM_BLOCK = 16 << 10,
    THREAD_STACK = 8 << 20,
    SURPLUS_CONNECTIONS = 64, /* past the limit, accepted only to be told 503 */
    SURPLUS_SECONDS = 2,
    SLOWEST_RATE = 16 << 10, /* bytes a second: what a long body or reply adds to the time allowed */
    SPARE_FILES = 128,
    MAX_REPLY_HEADERS = 8,
};

/* libmicrohttpd's own timeout starts anew at every byte and also counts the time that we spend computing, so
 * each connection has a deadline instead, which is lifted while the handler runs. */
typedef enum phase {
    PHASE_IDLE,
    PHASE_RECEIVING,
    PHASE_WORKING,
    PHASE_SENDING,
    PHASE_CUT, /* the socket is shut down */
} phase;

typedef struct connection {
    http_exchange exchange; /* first, so that an exchange converts to its connection */
    http_server *server;
    struct MHD_Connection *peer;
    int fd;
    bool surplus;

    size_t received, sent;
    bool last_part;
    const char *headers[MAX_REPLY_HEADERS][2];
    int header_count;

    /* Under the server's lock. */
    phase phase;
    double deadline;
    bool timed_out;
    struct connection *next, **link;
} connection;

struct http_server {
    struct MHD_Daemon *daemon;
    http_limits limits;
    http_handler handler;
    pthread_mutex_t lock;
    connection *connections;
    int admitted; /* connections that are not surplus */
};

/* Gives the client its time to move `bytes`, counted from `since`. False if the connection was cut. */
static bool enter(connection *conn, phase next, double since, size_t bytes) {
    http_server *server = conn->server;
    double allowed = conn->surplus ? SURPLUS_SECONDS : server->limits.idle_seconds;
    pthread_mutex_lock(&server->lock);
    bool open = conn->phase != PHASE_CUT;
    if (open) {
        conn->phase = next;
        conn->deadline = since + allowed + (double)bytes / SLOWEST_RATE;
    }
    pthread_mutex_unlock(&server->lock);
    return open;
}

static bool start_working(connection *conn) {
    return enter(conn, PHASE_WORKING, 0, 0);
}

/* libmicrohttpd can't answer in the middle of a request, so this error is written straight to the socket. */
static void send_farewell(int fd, const problem *why, problem_writer *write) {
    buffer body = {0}, message = {0};
    (write ? write : problem_write)(&body, why);
    buffer_printf(&message,
                  "HTTP/1.1 %d %s\r\nConnection: close\r\nContent-Type: application/json\r\n"
                  "Content-Length: %zu\r\n\r\n%s",
                  why->status, MHD_get_reason_phrase_for((unsigned)why->status), body.size,
                  buffer_text(&body));
    if (!body.failed && !message.failed)
        send(fd, message.data, message.size, MSG_DONTWAIT);
    buffer_free(&body);
    buffer_free(&message);
}

static void describe_timeout(const http_server *self, problem *why) {
    refuse(why, 408, "request_timeout", "the request did not arrive within %g seconds (--idle-timeout)",
           self->limits.idle_seconds);
}

void http_expire(http_server *self) {
    double now = system_seconds();
    pthread_mutex_lock(&self->lock);
    for (connection *conn = self->connections; conn; conn = conn->next) {
        if (conn->phase == PHASE_WORKING || conn->phase == PHASE_CUT || now < conn->deadline)
            continue;
        if (conn->phase == PHASE_RECEIVING) {
            problem why;
            describe_timeout(self, &why);
            send_farewell(conn->fd, &why, NULL);
            conn->timed_out = true;
        }
        conn->phase = PHASE_CUT;
        shutdown(conn->fd, SHUT_RDWR);
    }
    pthread_mutex_unlock(&self->lock);
}

static connection *add_connection(http_server *self, struct MHD_Connection *peer) {
    connection *conn = calloc(1, sizeof *conn);
    if (!conn)
        return NULL;
    conn->server = self;
    conn->peer = peer;
    conn->fd = MHD_get_connection_info(peer, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    conn->phase = PHASE_WORKING;
    pthread_mutex_lock(&self->lock);
    conn->surplus = self->admitted == self->limits.connections;
    self->admitted += !conn->surplus;
    conn->next = self->connections;
    if (conn->next)
        conn->next->link = &conn->next;
    conn->link = &self->connections;
    self->connections = conn;
    pthread_mutex_unlock(&self->lock);
    enter(conn, PHASE_IDLE, system_seconds(), 0);
    return conn;
}

static void remove_connection(http_server *self, connection *conn) {
    pthread_mutex_lock(&self->lock);
    self->admitted -= !conn->surplus;
    *conn->link = conn->next;
    if (conn->next)
        conn->next->link = conn->link;
    pthread_mutex_unlock(&self->lock);
    free(conn);
}

static void on_connection(void *server, struct MHD_Connection *peer, void **conn,
                          enum MHD_ConnectionNotificationCode code) {
    if (code == MHD_CONNECTION_NOTIFY_STARTED)
        *conn = add_connection(server, peer);
    else if (*conn)
        remove_connection(server, *conn);
}

static void *on_request_line(void *server, const char *uri, struct MHD_Connection *peer) {
    (void)server, (void)uri;
    connection *conn = MHD_get_connection_info(peer, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (conn) {
        conn->exchange.started = system_seconds();
        enter(conn, PHASE_RECEIVING, conn->exchange.started, 0);
    }
    return conn;
}

static ssize_t on_stream(void *context, uint64_t position, char *out, size_t room) {
    (void)position;
    connection *conn = context;
    buffer *reply = &conn->exchange.reply;
    while (conn->sent == reply->size) {
        if (conn->last_part)
            return MHD_CONTENT_READER_END_OF_STREAM;
        conn->sent = 0;
        buffer_truncate(reply, 0);
        if (!start_working(conn))
            return MHD_CONTENT_READER_END_WITH_ERROR;
        conn->last_part = !conn->server->handler.more(&conn->exchange);
        if (reply->failed || !enter(conn, PHASE_SENDING, system_seconds(), reply->size))
            return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    size_t size = MIN(room, reply->size - conn->sent);
    memcpy(out, reply->data + conn->sent, size);
    conn->sent += size;
    return (ssize_t)size;
}

static enum MHD_Result send_reply(connection *conn) {
    http_exchange *exchange = &conn->exchange;
    if (exchange->reply.failed || !enter(conn, PHASE_SENDING, system_seconds(), exchange->reply.size))
        return MHD_NO;
    struct MHD_Response *response =
        exchange->streamed
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, on_stream, conn, NULL)
            : MHD_create_response_from_buffer(exchange->reply.size, exchange->reply.data,
                                              MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    if (exchange->content_type)
        http_add_header(exchange, "Content-Type", exchange->content_type);
    if (exchange->status == 503)
        http_add_header(exchange, "Retry-After", "1");
    if (conn->surplus)
        http_add_header(exchange, "Connection", "close");
    for (int i = 0; i < conn->header_count; i++)
        MHD_add_response_header(response, conn->headers[i][0], conn->headers[i][1]);
    enum MHD_Result result = MHD_queue_response(conn->peer, (unsigned)exchange->status, response);
    MHD_destroy_response(response);
    return result;
}

static bool check_size(const http_server *self, uint64_t size, problem *why) {
    char limit[16];
    return size <= self->limits.body_size ||
           refuse(why, 413, "request_too_large", "the request's body is larger than %s (--max-body)",
                  format_size(self->limits.body_size, limit));
}

static bool admit(connection *conn, uint64_t size, problem *why) {
    const char *encoding = http_header(&conn->exchange, "Content-Encoding");
    if (conn->surplus)
        return refuse(why, 503, "too_many_connections",
                      "the server has %d connections already (--max-connections); try again later",
                      conn->server->limits.connections);
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return refuse(why, 415, "unsupported_encoding", "send the request's body without compression");
    return check_size(conn->server, size, why);
}

static enum MHD_Result take_headers(connection *conn) {
    http_exchange *exchange = &conn->exchange;
    const http_server *server = conn->server;
    const char *length = http_header(exchange, "Content-Length");
    uint64_t size = length ? strtoull(length, NULL, 10) : 0;
    server->handler.begin(server->handler.context, exchange);
    if (!exchange->status && !admit(conn, size, &exchange->why))
        http_refuse(exchange);
    /* Most clients read nothing until they have sent the body, so even a refusal waits for it if it can. */
    if (exchange->status && (size > server->limits.body_size || http_header(exchange, "Expect")))
        return send_reply(conn);
    return MHD_YES;
}

static enum MHD_Result take_body(connection *conn, const char *data, size_t size) {
    http_exchange *exchange = &conn->exchange;
    conn->received += size;
    if (!check_size(conn->server, conn->received, &exchange->why)) {
        if (start_working(conn))
            send_farewell(conn->fd, &exchange->why, exchange->write_problem);
        return MHD_NO;
    }
    if (!exchange->status)
        buffer_append(&exchange->body, data, size);
    bool open = enter(conn, PHASE_RECEIVING, exchange->started, conn->received);
    return open && !exchange->body.failed ? MHD_YES : MHD_NO;
}

/* Called for the headers, for each part of the body, and once more at its end. */
static enum MHD_Result on_request(void *server, struct MHD_Connection *peer, const char *path,
                                  const char *method, const char *version, const char *data, size_t *size,
                                  void **context) {
    (void)server, (void)peer, (void)version;
    connection *conn = *context;
    if (!conn)
        return MHD_NO;
    if (!conn->exchange.method) {
        conn->exchange.method = method;
        conn->exchange.path = path;
        return take_headers(conn);
    }
    if (*size) {
        size_t taken = *size;
        *size = 0;
        return take_body(conn, data, taken);
    }
    if (!start_working(conn))
        return MHD_NO;
    if (!conn->exchange.status)
        conn->server->handler.answer(&conn->exchange);
    return send_reply(conn);
}

static void on_request_end(void *context, struct MHD_Connection *peer, void **request,
                           enum MHD_RequestTerminationCode code) {
    (void)peer;
    http_server *server = context;
    connection *conn = *request;
    if (!conn)
        return;
    http_exchange *exchange = &conn->exchange;
    /* Once the connection is cut, no other thread writes timed_out. */
    if (!enter(conn, PHASE_IDLE, system_seconds(), 0) && conn->timed_out)
        describe_timeout(server, &exchange->why);
    if (exchange->method)
        server->handler.end(exchange, code == MHD_REQUEST_TERMINATED_COMPLETED_OK);
    buffer_free(&exchange->body);
    buffer_free(&exchange->reply);
    *exchange = (http_exchange){0};
    conn->received = conn->sent = 0;
    conn->header_count = 0;
    conn->last_part = false;
}

static bool allow_open_files(int connections, error *err) {
    struct rlimit files;
    rlim_t needed = (rlim_t)connections + SURPLUS_CONNECTIONS + SPARE_FILES;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= needed)
        return true;
    files.rlim_cur = needed;
    return setrlimit(RLIMIT_NOFILE, &files) == 0 ||
           fail(err, "%d connections need %zu open files; raise `ulimit -n` or lower --max-connections",
                connections, (size_t)needed);
}

static bool start_daemon(http_server *self, int listening_fd, error *err) {
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, listening_fd, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, self->limits.connections + SURPLUS_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, HEADER_MEMORY, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, THREAD_STACK, NULL},
        {MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)on_connection, self},
        {MHD_OPTION_URI_LOG_CALLBACK, (intptr_t)on_request_line, self},
        {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_request_end, self},
        {MHD_OPTION_END, 0, NULL},
    };
    unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC;
    self->daemon =
        MHD_start_daemon(flags, 0, NULL, NULL, on_request, self, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
    return self->daemon || fail_errno(err, "cannot start the HTTP server");
}

http_server *http_start(int listening_fd, const http_limits *limits, const http_handler *handler,
                        error *err) {
    http_server *self = calloc(1, sizeof *self);
    if (!(self || fail_memory(err)) || !allow_open_files(limits->connections, err)) {
        close(listening_fd);
        free(self);
        return NULL;
    }
    self->limits = *limits;
    self->handler = *handler;
    pthread_mutex_init(&self->lock, NULL);
    if (start_daemon(self, listening_fd, err))
        return self;
    http_stop(self);
    return NULL;
}

int http_connection_count(http_server *self) {
    pthread_mutex_lock(&self->lock);
    int count = self->admitted;
    pthread_mutex_unlock(&self->lock);
    return count;
}

void http_stop(http_server *self) {
    if (self->daemon)
        MHD_stop_daemon(self->daemon);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

const char *http_header(const http_exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(((const connection *)exchange)->peer, MHD_HEADER_KIND, name);
}

void http_add_header(http_exchange *exchange, const char *name, const char *value) {
    connection *conn = (connection *)exchange;
    if (conn->header_count == MAX_REPLY_HEADERS)
        return;
    conn->headers[conn->header_count][0] = name;
    conn->headers[conn->header_count++][1] = value;
}

void http_refuse(http_exchange *exchange) {
    exchange->status = exchange->why.status;
    exchange->content_type = "application/json";
    exchange->streamed = false;
    buffer_free(&exchange->reply);
    (exchange->write_problem ? exchange->write_problem : problem_write)(&exchange->reply, &exchange->why);
}

bool http_client_left(const http_exchange *exchange) {
    struct pollfd watched = {.fd = ((const connection *)exchange)->fd, .events = POLLIN};
#ifdef POLLRDHUP
    watched.events |= POLLRDHUP; /* shows a close even behind bytes that are not read yet */
#endif
    if (poll(&watched, 1, 0) <= 0)
        return false;
    char byte;
    return watched.revents != POLLIN || recv(watched.fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 0;
}
