#include "server/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Returns -1 with errno set on failure. */
static int listen_on(const struct addrinfo *address) {
    int fd = socket(address->ai_family, address->ai_socktype, address->ai_protocol), on = 1;
    if (fd < 0)
        return -1;
    /* Without this a restart would wait a minute for the old connections to time out. */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    if (bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static bool describe(listener *self, const char *scheme) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[64], port[8];
    if (getsockname(self->fd, (struct sockaddr *)&address, &size) != 0 ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    self->loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    snprintf(self->url, sizeof self->url, strchr(host, ':') ? "%s://[%s]:%s" : "%s://%s:%s", scheme, host,
             port);
    return true;
}

bool listener_open(listener *out, const char *host, int port, bool secure, error *err) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    int status = getaddrinfo(host, service, &wanted, &found);
    if (status != 0)
        return fail_as(err, ERROR_USAGE, "--host %s: %s; give an address of this machine", host,
                       gai_strerror(status));
    int cause = 0;
    out->fd = -1;
    /* Going on after "in use" would put two servers behind one name, one on IPv4 and one on IPv6. */
    for (const struct addrinfo *at = found; at && out->fd < 0 && cause != EADDRINUSE; at = at->ai_next) {
        out->fd = listen_on(at);
        cause = errno;
    }
    freeaddrinfo(found);
    if (out->fd < 0)
        return fail(err, "cannot listen on %s port %d: %s; choose another --%s", host, port, strerror(cause),
                    cause == EADDRINUSE || cause == EACCES ? "port" : "host");
    if (describe(out, secure ? "https" : "http"))
        return true;
    close(out->fd);
    return fail_errno(err, "cannot tell the address of %s", host);
}
