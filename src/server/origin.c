#include "server/origin.h"

#include <string.h>
#include <strings.h>

#include "base/util.h"

static bool is_same_origin(const char *origin, const char *host) {
    static const char *const schemes[] = {"http://", "https://"}; /* a proxy may add TLS */
    for (size_t i = 0; origin && host && i < COUNT_OF(schemes); i++)
        if (strncmp(origin, schemes[i], strlen(schemes[i])) == 0)
            return strcasecmp(origin + strlen(schemes[i]), host) == 0;
    return false;
}

bool origin_admit(const guard *access, bool on_loopback, http_exchange *http) {
    const char *origin = http_header(http, "Origin"), *host = http_header(http, "Host");
    bool is_ours = is_same_origin(origin, host);
    /* Beyond loopback the server can't know its own host names, so only Origin keeps web pages out. */
    bool checks_host = on_loopback || access->hosts.count > 0;
    /* After DNS rebinding a hostile page looks like our own, so that needs a known host name or a key. */
    checks_host |= is_ours && access->keys.count == 0 && !guard_check_origin(access, origin, &(problem){0});
    if ((checks_host && !guard_check_host(access, host, &http->why)) ||
        (!is_ours && !guard_check_origin(access, origin, &http->why)))
        return false;
    if (origin) {
        http_add_header(http, "Access-Control-Allow-Origin", origin);
        http_add_header(http, "Vary", "Origin");
    }
    return true;
}

void origin_answer_preflight(http_exchange *http) {
    const char *headers = http_header(http, "Access-Control-Request-Headers");
    http->status = 204;
    http_add_header(http, "Access-Control-Allow-Methods", "GET, POST");
    http_add_header(http, "Access-Control-Max-Age", "600");
    if (headers)
        http_add_header(http, "Access-Control-Allow-Headers", headers);
}
