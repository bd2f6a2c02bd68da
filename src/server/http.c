#include "server/http.h"

#include <microhttpd.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/account.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/thread.h"
#include "base/util.h"
#include "server/socket_reply.h"

#define GRACE_SECONDS 0.5  /* before a new connection that is silent counts as idle */
#define STALL_SECONDS 1.0  /* without progress, after which a body gives up its memory to one that waits */
#define LINGER_SECONDS 2.0 /* of silence from a client that was refused in the middle of its body */

enum {
    HEADER_MEMORY = 64 << 10,
    STREAM_BLOCK = 16 << 10,
    UNSENT_BYTES = 128 << 10, /* in the kernel */
    SURPLUS_CONNECTIONS = 64, /* past the limit, accepted to take an idle one's place or to be told 503 */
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

    size_t received, sent;
    size_t progress;         /* the bytes received as of `progressed` */
    double waited;           /* for memory, which does not count against the client */
    double sending_deadline; /* for all of the reply or the part */
    bool last_part;
    bool body_is_unread; /* it was refused before its end */
    const char *headers[MAX_REPLY_HEADERS][2];
    int header_count;

    /* Under the server's lock. While the phase is PHASE_RECEIVING, so are the body and its account. */
    phase phase;
    double entered, deadline;
    double progressed; /* when the body last grew by a second's worth of SLOWEST_RATE */
    account body_account;
    atomic_bool surplus; /* its own thread may read it without the lock */
    bool has_asked, has_used_place, timed_out;
    struct connection *next, **link;
} connection;

struct http_server {
    struct MHD_Daemon *daemon;
    http_limits limits;
    const tls_identity *tls;
    http_handler handler;
    pthread_mutex_t lock;
    connection *connections;
    int admitted, surplus; /* connections that are not cut */
    memory_budget bodies;
};

/* Under TLS only libmicrohttpd can write to a connection, so where it can't answer, that is just closed. */
static void refuse_directly(const connection *conn, const problem *why, problem_writer *write) {
    if (!conn->server->tls)
        socket_reply_send(conn->fd, why, write);
}

/* False if the connection was cut. */
static bool enter(connection *conn, phase next, double deadline) {
    http_server *server = conn->server;
    pthread_mutex_lock(&server->lock);
    bool open = conn->phase != PHASE_CUT;
    if (open) {
        conn->phase = next;
        conn->entered = system_seconds();
        conn->deadline = conn->surplus ? MIN(deadline, conn->entered + SURPLUS_SECONDS) : deadline;
        conn->has_asked |= next != PHASE_IDLE;
    }
    pthread_mutex_unlock(&server->lock);
    return open;
}

/* When a client must have moved `bytes`, counted from `since`. */
static double deadline_for(const connection *conn, double since, size_t bytes) {
    return since + conn->server->limits.idle_seconds + (double)bytes / SLOWEST_RATE;
}

static bool start_idling(connection *conn) {
    return enter(conn, PHASE_IDLE, deadline_for(conn, system_seconds(), 0));
}

static bool start_working(connection *conn) {
    return enter(conn, PHASE_WORKING, 0);
}

/* A reader must keep up the slowest rate over the whole, and never stall for longer than an idle client. */
static bool go_on_sending(connection *conn) {
    double now = system_seconds();
    if (conn->sent == 0)
        conn->sending_deadline = deadline_for(conn, now, conn->exchange.reply.size);
    return enter(conn, PHASE_SENDING, MIN(conn->sending_deadline, deadline_for(conn, now, 0)));
}

/* This and what follows, down to free_a_place(), need the lock to be held. */
static void give_up_place(connection *conn) {
    if (conn->phase != PHASE_CUT)
        --*(conn->surplus ? &conn->server->surplus : &conn->server->admitted);
    conn->phase = PHASE_CUT;
}

static void cut(connection *conn) {
    give_up_place(conn);
    shutdown(conn->fd, SHUT_RDWR);
}

/* NULL if there is none. One whose next request has arrived is not idle. */
static connection *find_longest_idle(const http_server *self, bool surplus) {
    double now = system_seconds();
    connection *found = NULL;
    for (connection *conn = self->connections; conn; conn = conn->next)
        if (conn->phase == PHASE_IDLE && conn->surplus == surplus &&
            (surplus || conn->has_asked || now - conn->entered > GRACE_SECONDS) &&
            (!found || conn->entered <= found->entered) &&
            poll(&(struct pollfd){.fd = conn->fd, .events = POLLIN}, 1, 0) == 0)
            found = conn;
    return found;
}

static void describe_crowding(const http_server *self, problem *why) {
    refuse(why, 503, "too_many_connections",
           "the server has %d connections already (--max-connections); try again later",
           self->limits.connections);
}

/* Some surplus places are kept free, so that a health check can always connect. */
static bool has_spare_surplus(const http_server *self) {
    return self->surplus < SURPLUS_CONNECTIONS / 2;
}

static void limit_surplus(http_server *self) {
    connection *idle = has_spare_surplus(self) ? NULL : find_longest_idle(self, true);
    if (!idle)
        return;
    problem why;
    describe_crowding(self, &why);
    refuse_directly(idle, &why, NULL);
    cut(idle);
}

/* Its own thread may notice that only after the client is back. */
static bool is_closed(const connection *conn) {
    return http_client_left(&conn->exchange);
}

/* It was given a place when it connected, but has sent nothing yet, or only health checks. */
static bool needs_no_place(const connection *conn) {
    return !conn->has_used_place;
}

/* Makes one such connection a surplus one. It is not cut, since even a client that has stopped sending may
 * still read. */
static bool displace(http_server *self, bool (*may_yield)(const connection *)) {
    if (!has_spare_surplus(self))
        return false;
    for (connection *conn = self->connections; conn; conn = conn->next) {
        if (conn->surplus || conn->phase == PHASE_CUT || !may_yield(conn))
            continue;
        conn->surplus = true;
        conn->deadline = MIN(conn->deadline, system_seconds() + SURPLUS_SECONDS);
        self->surplus++;
        self->admitted--;
        return true;
    }
    return false;
}

static void free_a_place(http_server *self) {
    if (displace(self, is_closed))
        return;
    connection *idle = find_longest_idle(self, false);
    if (idle)
        cut(idle);
    else
        displace(self, needs_no_place);
}

static bool find_place(connection *conn) {
    http_server *self = conn->server;
    pthread_mutex_lock(&self->lock);
    bool wants_place = conn->surplus && conn->phase != PHASE_CUT;
    if (wants_place && self->admitted == self->limits.connections)
        free_a_place(self);
    if (wants_place && self->admitted < self->limits.connections) {
        conn->surplus = false;
        conn->deadline = deadline_for(conn, conn->exchange.started, 0);
        self->surplus--;
        self->admitted++;
    }
    bool has_place = conn->has_used_place = !conn->surplus;
    pthread_mutex_unlock(&self->lock);
    return has_place;
}

/* Asked while a body waits for memory, and never cancels it. The body that has stalled for the longest is
 * dropped, and refused if it ever goes on. */
static bool drop_stalled_bodies(void *server) {
    http_server *self = server;
    double now = system_seconds();
    pthread_mutex_lock(&self->lock);
    connection *stalled = NULL;
    for (connection *conn = self->connections; conn; conn = conn->next)
        if (conn->phase == PHASE_RECEIVING && conn->body_account.held &&
            now - conn->progressed > STALL_SECONDS && (!stalled || conn->progressed < stalled->progressed))
            stalled = conn;
    if (stalled) {
        http_drop_body(&stalled->exchange);
        stalled->body_account.status = ACCOUNT_BUSY;
    }
    pthread_mutex_unlock(&self->lock);
    return false;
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
            refuse_directly(conn, &why, NULL);
            conn->timed_out = true;
        }
        cut(conn);
    }
    pthread_mutex_unlock(&self->lock);
}

static int socket_of(struct MHD_Connection *peer) {
    return MHD_get_connection_info(peer, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

static connection *add_connection(http_server *self, struct MHD_Connection *peer) {
    connection *conn = calloc(1, sizeof *conn);
    if (!conn)
        return NULL;
    conn->server = self;
    conn->peer = peer;
    conn->fd = socket_of(peer);
    conn->phase = PHASE_WORKING;
    conn->body_account = (account){.budget = &self->bodies, .cancel = {drop_stalled_bodies, self}};
    /* With megabytes queued in the kernel, a slow reader would look like one that has stalled. */
    setsockopt(conn->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){UNSENT_BYTES}, sizeof(int));
    pthread_mutex_lock(&self->lock);
    limit_surplus(self);
    conn->surplus = self->admitted == self->limits.connections;
    ++*(conn->surplus ? &self->surplus : &self->admitted);
    conn->next = self->connections;
    if (conn->next)
        conn->next->link = &conn->next;
    conn->link = &self->connections;
    self->connections = conn;
    pthread_mutex_unlock(&self->lock);
    start_idling(conn);
    return conn;
}

/* Returns whether any request came. */
static bool remove_connection(http_server *self, connection *conn) {
    pthread_mutex_lock(&self->lock);
    bool has_asked = conn->has_asked;
    give_up_place(conn);
    *conn->link = conn->next;
    if (conn->next)
        conn->next->link = conn->link;
    pthread_mutex_unlock(&self->lock);
    free(conn);
    return has_asked;
}

static void on_connection(void *server, struct MHD_Connection *peer, void **conn,
                          enum MHD_ConnectionNotificationCode code) {
    if (code == MHD_CONNECTION_NOTIFY_STARTED) {
        *conn = add_connection(server, peer);
        return;
    }
    /* A connection's thread shuts its socket down as it ends. If the socket still takes an answer, then, the
     * thread could not be started. */
    if ((!*conn || !remove_connection(server, *conn)) && !((http_server *)server)->tls &&
        socket_reply_send_out_of_memory(socket_of(peer))) {
        log_line(LOG_WARN, "a connection was refused: there is no memory, or no thread, for it");
        socket_reply_linger(socket_of(peer), 0.05, 0.05);
    }
}

static void *on_request_line(void *server, const char *uri, struct MHD_Connection *peer) {
    (void)server, (void)uri;
    connection *conn = MHD_get_connection_info(peer, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (conn) {
        conn->exchange.started = system_seconds();
        enter(conn, PHASE_RECEIVING, deadline_for(conn, conn->exchange.started, 0));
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
        if (reply->failed)
            return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    if (!go_on_sending(conn))
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = MIN(room, reply->size - conn->sent);
    memcpy(out, reply->data + conn->sent, size);
    conn->sent += size;
    return (ssize_t)size;
}

/* A long reply goes in blocks like a stream, since only then is the reader's progress seen. */
static struct MHD_Response *create_response(connection *conn) {
    const buffer *reply = &conn->exchange.reply;
    conn->last_part = !conn->exchange.streamed;
    if (conn->last_part && reply->size <= UNSENT_BYTES)
        return MHD_create_response_from_buffer(reply->size, reply->data, MHD_RESPMEM_PERSISTENT);
    return MHD_create_response_from_callback(conn->last_part ? reply->size : MHD_SIZE_UNKNOWN, STREAM_BLOCK,
                                             on_stream, conn, NULL);
}

static enum MHD_Result send_reply(connection *conn) {
    http_exchange *exchange = &conn->exchange;
    if (!go_on_sending(conn))
        return MHD_NO;
    struct MHD_Response *response = exchange->reply.failed ? NULL : create_response(conn);
    if (!response) {
        refuse_memory(&exchange->why);
        if (!conn->server->tls)
            socket_reply_send_out_of_memory(conn->fd);
        return MHD_NO;
    }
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
    if (!(conn->exchange.is_probe && size == 0) && !find_place(conn)) {
        describe_crowding(conn->server, why);
        return false;
    }
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return refuse(why, 415, "unsupported_encoding", "send the request's body without compression");
    return check_size(conn->server, size, why);
}

/* 0 if the body comes in chunks. */
static uint64_t announced_size(const http_exchange *exchange) {
    const char *length = http_header(exchange, "Content-Length");
    return length ? strtoull(length, NULL, 10) : 0;
}

static enum MHD_Result take_headers(connection *conn) {
    http_exchange *exchange = &conn->exchange;
    const http_server *server = conn->server;
    uint64_t size = announced_size(exchange);
    server->handler.begin(server->handler.context, exchange);
    if (!exchange->status && !admit(conn, size, &exchange->why))
        http_refuse(exchange);
    /* Most clients read nothing until they have sent the body, so even a refusal waits for it if it can. */
    conn->body_is_unread =
        exchange->status && (size > server->limits.body_size || http_header(exchange, "Expect"));
    return conn->body_is_unread ? send_reply(conn) : MHD_YES;
}

/* All that a body announces is charged at its first byte, or many uploads could each get a part and none the
 * whole. While one waits, TCP holds the client back. */
static bool store_body(connection *conn, const char *data, size_t size) {
    http_exchange *exchange = &conn->exchange;
    account *room = &conn->body_account;
    uint64_t needed = room->used ? conn->received : MAX(conn->received, announced_size(exchange));
    needed = MIN(needed, conn->server->limits.body_size);
    double start = system_seconds();
    bool charged = account_charge_to(room, needed - MIN(needed, room->used), NULL);
    conn->waited += system_seconds() - start;
    if (!charged)
        return refuse(
            &exchange->why, 503, "server_busy",
            "other requests' bodies take all the memory for them (--request-memory); try again later");
    if (conn->progress == 0 || conn->received - conn->progress >= SLOWEST_RATE) {
        conn->progress = conn->received;
        conn->progressed = system_seconds();
    }
    buffer_append(&exchange->body, data, size);
    return !exchange->body.failed || refuse_memory(&exchange->why);
}

static void store_or_refuse(connection *conn, const char *data, size_t size) {
    if (conn->exchange.status || store_body(conn, data, size))
        return;
    http_drop_body(&conn->exchange);
    http_refuse(&conn->exchange);
}

static enum MHD_Result take_body(connection *conn, const char *data, size_t size) {
    http_exchange *exchange = &conn->exchange;
    if (!start_working(conn))
        return MHD_NO;
    conn->received += size;
    if (!check_size(conn->server, conn->received, &exchange->why)) {
        refuse_directly(conn, &exchange->why, exchange->write_problem);
        conn->body_is_unread = true;
        return MHD_NO;
    }
    store_or_refuse(conn, data, size);
    double deadline = deadline_for(conn, exchange->started + conn->waited, conn->received);
    return enter(conn, PHASE_RECEIVING, deadline) ? MHD_YES : MHD_NO;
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
    store_or_refuse(conn, "", 0); /* it may have been dropped since its last part */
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
    if (!start_working(conn) && conn->timed_out)
        describe_timeout(server, &exchange->why);
    http_drop_body(exchange);
    buffer_free(&exchange->reply);
    if (exchange->method)
        server->handler.end(exchange, code == MHD_REQUEST_TERMINATED_COMPLETED_OK);
    if (conn->body_is_unread)
        socket_reply_linger(conn->fd, LINGER_SECONDS,
                            conn->surplus ? SURPLUS_SECONDS : server->limits.idle_seconds);
    *exchange = (http_exchange){0};
    conn->body_account.status = ACCOUNT_OPEN;
    conn->received = conn->sent = conn->progress = 0;
    conn->waited = 0;
    conn->header_count = 0;
    conn->last_part = conn->body_is_unread = false;
    start_idling(conn);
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
    struct MHD_OptionItem secure[4] = {{MHD_OPTION_END, 0, NULL}};
    unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC;
    if (self->tls) {
        secure[0] = (struct MHD_OptionItem){MHD_OPTION_HTTPS_MEM_CERT, 0, self->tls->certificate.data};
        secure[1] = (struct MHD_OptionItem){MHD_OPTION_HTTPS_MEM_KEY, 0, self->tls->key.data};
        secure[2] =
            (struct MHD_OptionItem){MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1"};
        flags |= MHD_USE_TLS;
    }
    self->daemon = MHD_start_daemon(flags, 0, NULL, NULL, on_request, self, MHD_OPTION_ARRAY, options,
                                    MHD_OPTION_ARRAY, secure, MHD_OPTION_END);
    if (!self->daemon && self->tls)
        return fail(
            err,
            "cannot start the HTTPS server; libmicrohttpd was built without TLS, or does not take this key");
    return self->daemon || fail_errno(err, "cannot start the HTTP server");
}

http_server *http_start(int listening_fd, const http_limits *limits, const tls_identity *tls,
                        const http_handler *handler, error *err) {
    http_server *self = calloc(1, sizeof *self);
    if (!(self || fail_memory(err)) || !allow_open_files(limits->connections, err)) {
        close(listening_fd);
        free(self);
        return NULL;
    }
    self->limits = *limits;
    self->tls = tls;
    self->handler = *handler;
    pthread_mutex_init(&self->lock, NULL);
    memory_budget_init(&self->bodies, limits->body_memory, limits->wait_seconds);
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

uint64_t http_body_memory(http_server *self) {
    return memory_budget_held(&self->bodies);
}

void http_stop(http_server *self) {
    if (self->daemon)
        MHD_stop_daemon(self->daemon);
    memory_budget_destroy(&self->bodies);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

const char *http_header(const http_exchange *exchange, const char *name) {
    return MHD_lookup_connection_value(((const connection *)exchange)->peer, MHD_HEADER_KIND, name);
}

void http_drop_body(http_exchange *exchange) {
    buffer_free(&exchange->body);
    account_settle(&((connection *)exchange)->body_account, 0);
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
