/* How a function that can fail says why. A message names the file, the thing and the remedy. */
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_at, args_at) __attribute__((format(printf, format_at, args_at)))

typedef enum error_kind {
    ERROR_FAILED,    /* anything without a kind of its own */
    ERROR_USAGE,     /* the caller asked for something malformed: exit status 2, HTTP 400 */
    ERROR_NOT_FOUND, /* no such file, repository or model */
    ERROR_MEMORY,
    ERROR_BUSY, /* may work later: HTTP 503 */
    ERROR_CANCELLED,
} error_kind;

typedef struct error {
    error_kind kind;
    char message[1024];
} error;

void error_set(error *err, error_kind kind, const char *format, ...) PRINTF_LIKE(3, 4);
void error_set_errno(error *err, const char *format, ...) PRINTF_LIKE(2, 3);
void error_prefix(error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* A call rather than a constant, so that a fail() whose value is unused draws no warning. */
static inline bool error_false(void) {
    return false;
}

/* These fill *err (which may be NULL) and are false: `return fail(err, ...)`. They are macros so that the
 * compiler and the analyzer can see the result. */
#define fail(err, ...) fail_as(err, ERROR_FAILED, __VA_ARGS__)
#define fail_as(err, kind, ...) (error_set(err, kind, __VA_ARGS__), error_false())
#define fail_memory(err) fail_as(err, ERROR_MEMORY, "out of memory")
/* Appends the text of errno. */
#define fail_errno(err, ...) (error_set_errno(err, __VA_ARGS__), error_false())
/* Puts "CONTEXT: " before the message that a callee left. */
#define fail_in(err, ...) (error_prefix(err, __VA_ARGS__), error_false())
