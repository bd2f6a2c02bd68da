/* Running the source over a plan, into a teacher file. */
#pragma once

#include "eval/teacher/file.h"

typedef struct teacher_request {
    const char *path;
    teacher_limits limits;
    bool replace;
} teacher_request;

/* `source` is the reference's identity. Fills in the header that was written, and the file's identity. */
bool teacher_make(const reference *ref, const digest *source, const teacher_plan *plan,
                  const teacher_request *request, teacher_header *header, digest *identity, error *err);
