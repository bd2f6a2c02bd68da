#include "api/shared.h"

#include <stdio.h>
#include <string.h>

/* The kind is in the last byte, past the message's end, so the struct stays as programs have compiled it. */
enum {
    KIND_AT = sizeof(ingot_error) - 1,
};

void export_failure(ingot_error_kind kind, const char *message, ingot_error *err) {
    if (!err)
        return;
    snprintf(err->message, KIND_AT, "%.*s", KIND_AT - 1, message);
    err->message[KIND_AT] = (char)kind;
}

ingot_error_kind ingot_error_kind_of(const ingot_error *err) {
    return (ingot_error_kind)err->message[KIND_AT];
}

bool export_error(bool ok, const error *cause, ingot_error *err) {
    static const ingot_error_kind kinds[] = {
        [ERROR_FAILED] = INGOT_ERROR_FAILED,       [ERROR_USAGE] = INGOT_ERROR_INVALID,
        [ERROR_NOT_FOUND] = INGOT_ERROR_NOT_FOUND, [ERROR_MEMORY] = INGOT_ERROR_MEMORY,
        [ERROR_BUSY] = INGOT_ERROR_BUSY,           [ERROR_CANCELLED] = INGOT_ERROR_CANCELLED,
    };
    if (!ok)
        export_failure(kinds[cause->kind], cause->message, err);
    return ok;
}

static ingot_error_kind kind_of(const problem *why) {
    const char *code = why->code ? why->code : "";
    if (strcmp(code, "context_length_exceeded") == 0)
        return INGOT_ERROR_TOO_LONG;
    if (strcmp(code, "out_of_memory") == 0)
        return INGOT_ERROR_MEMORY;
    if (strcmp(code, "cancelled") == 0)
        return INGOT_ERROR_CANCELLED;
    return why->status == 503  ? INGOT_ERROR_BUSY
           : why->status < 500 ? INGOT_ERROR_INVALID
                               : INGOT_ERROR_FAILED;
}

bool export_problem(bool ok, const problem *why, ingot_error *err) {
    if (!ok)
        export_failure(kind_of(why), why->message, err);
    return ok;
}

json_t *import_object(const char *text, const char *name, ingot_error *err) {
    error cause = {0};
    json_t *value = json_parse(text ? text : "", text ? strlen(text) : 0, name, &cause);
    bool ok =
        value && (json_is_object(value) || fail_as(&cause, ERROR_USAGE, "%s must be a JSON object", name));
    if (export_error(ok, &cause, err))
        return value;
    json_decref(value);
    return NULL;
}
