#include "server/socket_reply.h"

#include <microhttpd.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "base/system.h"

static bool send_answer(int fd, int status, const char *body) {
    char head[256];
    snprintf(head, sizeof head,
             "HTTP/1.1 %d %s\r\nConnection: close\r\nContent-Type: application/json\r\n%s"
             "Content-Length: %zu\r\n\r\n",
             status, MHD_get_reason_phrase_for((unsigned)status), status == 503 ? "Retry-After: 1\r\n" : "",
             strlen(body));
    struct iovec parts[] = {{head, strlen(head)}, {(char *)body, strlen(body)}};
    return sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_DONTWAIT) > 0;
}

bool socket_reply_send_out_of_memory(int fd) {
    return send_answer(fd, 503,
                       "{\"error\":{\"message\":\"" OUT_OF_MEMORY_MESSAGE
                       "\",\"type\":\"server_error\",\"param\":null,\"code\":\"out_of_memory\"}}");
}

void socket_reply_send(int fd, const problem *why, problem_writer *write) {
    buffer body = {0};
    (write ? write : problem_write)(&body, why);
    if (body.failed)
        socket_reply_send_out_of_memory(fd);
    else
        send_answer(fd, why->status, buffer_text(&body));
    buffer_free(&body);
}

void socket_reply_linger(int fd, double silence, double seconds) {
    char dropped[16 << 10];
    shutdown(fd, SHUT_WR);
    for (double deadline = system_seconds() + seconds; system_seconds() < deadline;)
        if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)(silence * 1000)) <= 0 ||
            recv(fd, dropped, sizeof dropped, MSG_DONTWAIT) <= 0)
            return;
}
