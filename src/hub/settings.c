#include "hub/settings.h"

#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/util.h"
#include "hub/hub.h"

enum {
    DEFAULT_TIMEOUT = 10,
    LONGEST_TIMEOUT = 3600,
    LONGEST_TOKEN = 1 << 14,
};

/* An empty variable counts as unset. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* The name to read, where a variable has an older one too. */
static const char *preferred(const char *name, const char *older) {
    return variable(name) ? name : older;
}

static bool flag(const char *name) {
    const char *value = variable(name);
    return value && (!strcmp(value, "1") || !strcasecmp(value, "on") || !strcasecmp(value, "yes") ||
                     !strcasecmp(value, "true"));
}

static long timeout(const char *name) {
    const char *value = variable(name);
    long seconds = value ? strtol(value, NULL, 10) : 0;
    return seconds > 0 ? MIN(seconds, LONGEST_TIMEOUT) : DEFAULT_TIMEOUT;
}

static const char *home_folder(void) {
    if (variable("HOME"))
        return variable("HOME");
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : NULL;
}

/* The variable `name`, or else `parent`/`child`, with a leading ~ expanded. */
static const char *path_setting(const char *name, const char *parent, const char *child, arena *mem,
                                error *err) {
    const char *path = variable(name) ? variable(name) : arena_printf(mem, "%s/%s", parent, child);
    if (path && path[0] == '~' && (!path[1] || path[1] == '/')) {
        const char *home = home_folder();
        if (!home) {
            fail(err, "this user has no home folder; set HOME or %s", name);
            return NULL;
        }
        path = arena_printf(mem, "%s%s", home, path + 1);
    }
    if (!path)
        fail_memory(err);
    return path;
}

static const char *user_cache(void) {
    return variable("XDG_CACHE_HOME") ? variable("XDG_CACHE_HOME") : "~/.cache";
}

const char *hub_ingot_cache(arena *mem, error *err) {
    return path_setting("INGOT_CACHE", user_cache(), "ingot", mem, err);
}

static const char *in_hf_home(const char *name, const char *child, arena *mem, error *err) {
    const char *hf_home = path_setting("HF_HOME", user_cache(), "huggingface", mem, err);
    return hf_home ? path_setting(name, hf_home, child, mem, err) : NULL;
}

const char *hub_download_cache(arena *mem, error *err) {
    const char *path = in_hf_home(preferred("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", mem, err);
    if (!path || strlen(path) <= LONGEST_CACHE_PATH)
        return path;
    fail(err, "the path of the hub cache is too long; set HF_HUB_CACHE to a shorter one");
    return NULL;
}

static bool keep_token(hub_settings *out, const char *text, const char *origin, arena *mem, error *err) {
    static const char blank[] = " \t\r\n";
    text += strspn(text, blank);
    size_t size = 0;
    while (isgraph((unsigned char)text[size]))
        size++;
    if (text[size + strspn(text + size, blank)])
        return fail(err, "%s: holds more than a token; put the token there alone", origin);
    out->token = size ? arena_copy(mem, text, size) : NULL;
    return !size || out->token || fail_memory(err);
}

static bool read_token(hub_settings *out, arena *mem, error *err) {
    const char *name = preferred("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (variable(name))
        return keep_token(out, variable(name), name, mem, err);
    const char *path = in_hf_home("HF_TOKEN_PATH", "token", mem, err);
    if (!path || !file_exists(path))
        return path != NULL;
    buffer text = {0};
    bool ok = file_read_text(&text, path, LONGEST_TOKEN, err) &&
              keep_token(out, buffer_text(&text), path, mem, err);
    buffer_free(&text);
    return ok;
}

/* The address may hold a password, so no message quotes it. */
static bool read_endpoint(hub_settings *out, arena *mem, error *err) {
    const char *url = variable("HF_ENDPOINT") ? variable("HF_ENDPOINT") : "https://huggingface.co";
    if (strncasecmp(url, "https://", 8) != 0 && strncasecmp(url, "http://", 7) != 0)
        return fail(err, "HF_ENDPOINT is not a URL; it must start with https:// or http://");
    size_t size = strlen(url);
    while (url[size - 1] == '/')
        size--;
    out->endpoint = arena_copy(mem, url, size);
    return out->endpoint || fail_memory(err);
}

bool hub_settings_read(hub_settings *out, arena *mem, error *err) {
    *out = (hub_settings){
        .ca_file = variable(preferred(
            "SSL_CERT_FILE", preferred("REQUESTS_CA_BUNDLE", preferred("CURL_CA_BUNDLE", "INGOT_CA_FILE")))),
        .ca_folder = variable("SSL_CERT_DIR"),
        /* Under CGI a client can set HTTP_PROXY with a header. */
        .http_proxy = variable("http_proxy") || variable("REQUEST_METHOD") ? NULL : variable("HTTP_PROXY"),
        .query_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
        .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        .offline = flag(preferred("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
    };
    out->cache = hub_download_cache(mem, err);
    return out->cache && read_endpoint(out, mem, err) &&
           (out->offline || flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") || read_token(out, mem, err));
}
