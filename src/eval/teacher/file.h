/* The teacher file, whose layout docs/internals/measuring.md gives: a header, the plan, a row for each point,
 * a continuation for each prompt, and the SHA-256 of all that, which is the teacher's identity. */
#pragma once

#include "base/atomic_file.h"
#include "eval/teacher/plan.h"

enum {
    TEACHER_VERSION = 1,
};

typedef struct teacher_limits {
    uint64_t vocabulary, rows, bytes;
} teacher_limits;

#define TEACHER_DEFAULT_LIMITS                                                                               \
    { .vocabulary = 1 << 20, .rows = 1 << 20, .bytes = 32000000000 }

/* All that follows from a plan and its limits. Its hash is the binding. */
typedef struct teacher_terms {
    char magic[8];
    uint32_t version, continuation_tokens;
    digest plan;
    teacher_limits limits;
    uint64_t vocabulary, width, passages, tokens, rows, size;
} teacher_terms;

/* What made the targets. */
typedef struct teacher_origin {
    digest source;   /* reference_identify() */
    digest spelling; /* teacher_plan_spelling() */
    char name[128], profile[128];
} teacher_origin;

typedef struct teacher_header {
    teacher_terms terms;
    digest binding;
    teacher_origin origin;
} teacher_header;

/* Calls go in the order below. Discard a writer whatever they return; a zeroed one is closed. */
typedef struct teacher_writer {
    atomic_file file;
    teacher_header header;
    sha256 hash;
    uint64_t rows; /* so far */
} teacher_writer;

/* Checks the plan against the limits, and reserves an empty private file that is bound to both. */
bool teacher_reserve(teacher_writer *w, const char *path, const teacher_plan *plan, teacher_limits limits,
                     error *err);
/* Fails unless the file was reserved for this very plan. */
bool teacher_begin(teacher_writer *w, const teacher_plan *plan, const teacher_origin *origin, error *err);
bool teacher_put_row(teacher_writer *w, const float *logits, const float *hidden, error *err);
/* Adds the continuations, reads the file back to verify it, and only then gives it its name. */
bool teacher_publish(teacher_writer *w, const int32_t *continuations, bool replace, digest *identity,
                     error *err);
void teacher_discard(teacher_writer *w);

/* A zeroed one is closed. */
typedef struct teacher {
    mapped_file file;
    teacher_header header;
    teacher_plan plan;
    const int32_t *continuations;
    digest identity;
} teacher;

/* Verifies every byte. Close it whether this succeeds or not. */
bool teacher_open(teacher *t, const char *path, error *err);
void teacher_close(teacher *t);
/* Reads a point's logits, and after them its hidden state. Safe from any thread. */
bool teacher_read_row(const teacher *t, uint64_t row, float *out, error *err);
