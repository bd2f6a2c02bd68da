#include "server/page.h"

#include <string.h>

#include "base/file.h"
#include "base/util.h"

static const struct {
    const char *name, *text;
} files[] = {
#include "page_files.inc"
};

/* Only our own scripts run, no string can become markup, and nothing is fetched from anywhere else. */
static const char policy[] = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
                             "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
                             "require-trusted-types-for 'script'; trusted-types 'none'";

bool page_answer(http_exchange *http) {
    bool is_index = strcmp(http->path, "/") == 0;
    const char *name = is_index ? "index.html" : http->path + strlen("/page/"), *text = NULL;
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (strcmp(files[i].name, name) == 0)
            text = files[i].text;
    if (!text || (!is_index && file_has_ending(name, ".html")))
        return refuse(&http->why, 404, "unknown_url", "the chat page has no such file; it is at /");
    http->content_type = is_index                        ? "text/html; charset=utf-8"
                         : file_has_ending(name, ".css") ? "text/css; charset=utf-8"
                                                         : "text/javascript; charset=utf-8";
    http_add_header(http, "Content-Security-Policy", policy);
    http_add_header(http, "X-Content-Type-Options", "nosniff");
    http_add_header(http, "Cache-Control", "no-cache");
    buffer_puts(&http->reply, text);
    return !http->reply.failed || refuse_memory(&http->why);
}
