/* The socket that the server listens on. */
#pragma once

#include "base/error.h"

typedef struct listener {
    int fd;
    bool loopback; /* only this machine can connect */
    char url[96];  /* with the port that was bound */
} listener;

/* `host` is a name or an address. Port 0 takes any free one. `secure` only makes the URL https. */
bool listener_open(listener *out, const char *host, int port, bool secure, error *err);
