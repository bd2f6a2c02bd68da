/* Why a request is refused, as a client is told it. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

typedef struct problem {
    int status;       /* HTTP's; 0 while nothing is wrong */
    const char *code; /* a constant for programs to match, or NULL */
    char param[64];   /* the request's field that is at fault, or empty */
    char message[1200];
} problem;

void problem_set(problem *why, int status, const char *code, const char *format, ...) PRINTF_LIKE(4, 5);
void problem_set_field(problem *why, const char *field, const char *format, ...) PRINTF_LIKE(3, 4);
/* An ERROR_USAGE is about the request and is told as it is, so it must name no path. From any other kind the
 * paths are removed, and the whole message goes to the log. */
void problem_set_error(problem *why, const error *err);

/* Like fail(), these fill *why and are false. */
#define refuse(why, status, code, ...) (problem_set(why, status, code, __VA_ARGS__), error_false())
/* A 400 whose message starts with the field's name. */
#define refuse_field(why, field, ...) (problem_set_field(why, field, __VA_ARGS__), error_false())
/* The status follows from the error's kind. */
#define refuse_error(why, err) (problem_set_error(why, err), error_false())
#define refuse_model(why, reason) refuse(why, 400, "model_not_supported", "%s", reason)
#define OUT_OF_MEMORY_MESSAGE "the server is out of memory; try again later"
#define refuse_memory(why) refuse(why, 503, "out_of_memory", OUT_OF_MEMORY_MESSAGE)

/* account_charge(), for code that answers with a problem. */
bool charge_or_refuse(uint64_t bytes, problem *why);

typedef void problem_writer(buffer *out, const problem *why);
/* Appends OpenAI's error object. */
void problem_write(buffer *out, const problem *why);
