/* What the library's files share, and do not export. */
#pragma once

#include <locale.h>

#include "ingot.h"
#include "server/problem.h"
#include "session/session.h"

#pragma GCC visibility push(hidden)

struct ingot_model {
    session *run;
    json_t *options; /* NULL, or what the session's options point into */
    char *draft_path;
    char name[];
};

/* Each fills *err, which may be NULL. Those that take `ok` do so only if it is false, and return it. */
void export_failure(ingot_error_kind kind, const char *message, ingot_error *err);
bool export_error(bool ok, const error *cause, ingot_error *err);
bool export_problem(bool ok, const problem *why, ingot_error *err);

/* Parses a text that must hold a JSON object. `name` says in messages what it is. */
json_t *import_object(const char *text, const char *name, ingot_error *err);

/* Routes log lines and progress to ingot_set_log()'s callback. Call it before any thread is started. */
void log_hook_install(void);

/* An application's locale may write 0.5 as 0,5, which is not JSON. These switch the calling thread to the C
 * locale and back. */
static inline locale_t c_locale_enter(void) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return plain ? uselocale(plain) : (locale_t)0;
}

static inline void c_locale_leave(locale_t before) {
    if (before)
        freelocale(uselocale(before));
}

#pragma GCC visibility pop
