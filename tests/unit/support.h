/* What every unit test includes: cmocka and a scratch folder. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* the name is base/error.h's */

#include "base/error.h"

#undef fail_msg
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__))

/* Declared again so that the analyzer knows that a failed test does not go on. */
void _fail(const char *file, int line) __attribute__((noreturn)); // NOLINT(readability-redundant-declaration)

/* Stops the test with the error's message unless the call succeeds. */
#define assert_ok(call, err) ((call) ? (void)0 : fail_msg("%s: %s", #call, (err)->message))
/* Stops the test unless the call fails with a message that contains `words`. */
#define assert_fails(call, err, words) assert_message(!(call), err, words, __FILE__, __LINE__)
/* assert_true() that the analyzer understands. */
#define require(condition) ((condition) ? (void)0 : fail_msg("%s", #condition))

/* A unit test may be skipped only for hardware that the machine lacks, and must name it. */
#undef skip
#define skip_without_hardware(what) (print_message("skipped without %s\n", what), _skip(__FILE__, __LINE__))

void assert_message(bool failed, const error *err, const char *words, const char *file, int line);

/* A path in a folder that is removed, with the string, when the program ends. */
const char *scratch_path(const char *name);
/* Writes a file there and returns its path. */
const char *scratch_file(const char *name, const void *data, size_t size);
