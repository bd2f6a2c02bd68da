#include "server/problem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/account.h"
#include "base/json.h"
#include "base/report.h"

void problem_set(problem *why, int status, const char *code, const char *format, ...) {
    *why = (problem){.status = status, .code = code};
    va_list args;
    va_start(args, format);
    vsnprintf(why->message, sizeof why->message, format, args);
    va_end(args);
}

void problem_set_field(problem *why, const char *field, const char *format, ...) {
    *why = (problem){.status = 400, .code = "invalid_value"};
    snprintf(why->param, sizeof why->param, "%s", field);
    int used = snprintf(why->message, sizeof why->message, "'%s' ", why->param);
    va_list args;
    va_start(args, format);
    vsnprintf(why->message + used, sizeof why->message - (size_t)used, format, args);
    va_end(args);
}

/* A message is a chain of clauses, as in "PATH: what failed: why". Any clause that may hold a path goes. */
static void drop_paths(char *out, size_t size, const char *message) {
    *out = 0;
    for (const char *clause = message; *clause;) {
        const char *colon = strstr(clause, ": ");
        size_t length = colon ? (size_t)(colon - clause) : strlen(clause), used = strlen(out);
        if (!memchr(clause, '/', length) && !memmem(clause, length, ".gguf", strlen(".gguf")))
            snprintf(out + used, size - used, "%s%.*s", used ? ": " : "", (int)length, clause);
        clause += colon ? length + 2 : length;
    }
}

void problem_set_error(problem *why, const error *err) {
    if (err->kind == ERROR_USAGE) {
        problem_set(why, 400, "invalid_request", "%s", err->message);
        return;
    }
    char told[sizeof err->message];
    drop_paths(told, sizeof told, err->message);
    if (strcmp(told, err->message) != 0)
        log_line(LOG_WARN, "%s", err->message);
    const char *message = *told ? told : "the request failed; the server's log says why";
    if (err->kind == ERROR_BUSY)
        problem_set(why, 503, "server_busy", "%s", message);
    else if (err->kind == ERROR_MEMORY)
        problem_set(why, 503, "out_of_memory", "%s; try again later", message);
    else
        problem_set(why, 500, "internal_error", "%s", message);
}

bool charge_or_refuse(uint64_t bytes, problem *why) {
    error err;
    return account_charge(bytes, &err) || refuse_error(why, &err);
}

void problem_write(buffer *out, const problem *why) {
    json_t *object = json_pack("{s:{s:o, s:s, s:s?, s:s?}}", "error", "message", json_text_of(why->message),
                               "type", why->status >= 500 ? "server_error" : "invalid_request_error", "param",
                               why->param[0] ? why->param : NULL, "code", why->code);
    json_write(out, object, 0);
    json_decref(object);
}
