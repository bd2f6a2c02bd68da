#include "server/guard.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <string.h>
#include <strings.h>

#include "base/sha256.h"

static bool is_listed(name_list list, const char *name) {
    for (size_t i = 0; i < list.count; i++) {
        const char *item = list.items[i];
        size_t length = strlen(item);
        length -= length > 0 && item[length - 1] == '/'; /* as a browser's address bar shows an origin */
        if (strcmp(item, "*") == 0 || (strlen(name) == length && strncasecmp(item, name, length) == 0))
            return true;
    }
    return false;
}

/* Copies the name out of "name", "name:port" or "[address]:port". */
static bool strip_port(const char *host, char *name, size_t room) {
    bool bracketed = host[0] == '[';
    host += bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ":");
    if (length >= room || (bracketed && !host[length]))
        return false;
    memcpy(name, host, length);
    name[length] = 0;
    const char *port = host + length + bracketed;
    return !*port || (*port == ':' && strspn(port + 1, "0123456789") == strlen(port + 1));
}

/* localhost and IP addresses are safe from DNS rebinding. */
static bool is_fixed_name(const char *name) {
    struct in6_addr address;
    const char *dot = strrchr(name, '.');
    return strcasecmp(dot ? dot + 1 : name, "localhost") == 0 || inet_pton(AF_INET, name, &address) == 1 ||
           inet_pton(AF_INET6, name, &address) == 1;
}

bool guard_check_host(const guard *self, const char *host, problem *why) {
    char name[256];
    if (!host ||
        (strip_port(host, name, sizeof name) && (is_fixed_name(name) || is_listed(self->hosts, name))))
        return true;
    return refuse(why, 403, "host_not_allowed",
                  "the Host '%.100s' is not allowed; start the server with --allow-host NAME", host);
}

bool guard_check_origin(const guard *self, const char *origin, problem *why) {
    return !origin || is_listed(self->origins, origin) ||
           refuse(why, 403, "origin_not_allowed",
                  "the Origin '%.100s' is not allowed; start the server with --cors-origin ORIGIN", origin);
}

/* Compares with the digest of every key, so that timing reveals neither a key's bytes nor its length. */
static bool is_known_key(name_list keys, const char *offered) {
    digest offer, key;
    if (!sha256_bytes(offered, strlen(offered), &offer, NULL))
        return false;
    bool known = false;
    for (size_t i = 0; i < keys.count; i++)
        known |= sha256_bytes(keys.items[i], strlen(keys.items[i]), &key, NULL) &&
                 CRYPTO_memcmp(&offer, &key, sizeof key) == 0;
    return known;
}

bool guard_check_key(const guard *self, const char *authorization, const char *api_key, problem *why) {
    static const char scheme[] = "Bearer ";
    if (self->keys.count == 0)
        return true;
    bool has_bearer = authorization && strncasecmp(authorization, scheme, strlen(scheme)) == 0;
    if (!has_bearer && !api_key)
        return refuse(why, 401, "invalid_api_key",
                      "send the API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
    const char *bearer = has_bearer ? authorization + strlen(scheme) : NULL;
    return (bearer && is_known_key(self->keys, bearer + strspn(bearer, " "))) ||
           (api_key && is_known_key(self->keys, api_key)) ||
           refuse(why, 401, "invalid_api_key", "the API key is wrong");
}
