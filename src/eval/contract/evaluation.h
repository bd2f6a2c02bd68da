/* Measuring one file against a teacher and, with a contract, writing its receipt. */
#pragma once

#include "eval/contract/receipt.h"
#include "eval/teacher/leakage.h"

typedef struct evaluation {
    const char *gguf_path;
    const teacher *teacher;
    known_text calibration;
    const char *mmproj_path; /* for a regime with an image; NULL to look beside the file */
    backend_options backend;
    /* With a contract the result is a receipt, and is saved. Without, it has only quality and leakage. */
    const contract *contract;
    const char *receipt_path;
    uint64_t held_memory; /* that the process holds for other work, and so is not the model's */
} evaluation;

json_t *evaluate(const evaluation *given, error *err);
