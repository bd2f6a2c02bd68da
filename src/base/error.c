#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void append(error *err, const char *text) {
    size_t used = strlen(err->message);
    size_t length = strnlen(text, sizeof err->message - 1 - used);
    memcpy(err->message + used, text, length);
    err->message[used + length] = 0;
}

void error_set(error *err, error_kind kind, const char *format, ...) {
    if (!err)
        return;
    error fresh = {.kind = kind}; /* an argument may point into err->message */
    va_list args;
    va_start(args, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, args);
    va_end(args);
    *err = fresh;
}

void error_set_errno(error *err, const char *format, ...) {
    int code = errno;
    if (!err)
        return;
    err->kind = code == ENOENT ? ERROR_NOT_FOUND : code == ENOMEM ? ERROR_MEMORY : ERROR_FAILED;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    append(err, ": ");
    append(err, strerror(code));
    if (code == ENOSPC || code == EDQUOT || code == EFBIG)
        append(err, "; free some space or choose another disk");
}

void error_prefix(error *err, const char *format, ...) {
    if (!err)
        return;
    error outer = {.kind = err->kind};
    va_list args;
    va_start(args, format);
    vsnprintf(outer.message, sizeof outer.message, format, args);
    va_end(args);
    append(&outer, ": ");
    append(&outer, err->message);
    *err = outer;
}
