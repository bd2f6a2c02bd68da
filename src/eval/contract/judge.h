/* Every reason why a receipt does not meet a contract. */
#pragma once

#include "eval/contract/receipt.h"

/* Their names are stable, and docs/measuring.md lists them. */
typedef enum rejection {
    REJECT_RECEIPT_CHANGED,
    REJECT_ARTIFACT_CHANGED,
    REJECT_WRONG_SOURCE, /* these four are in the order of `identity` */
    REJECT_WRONG_TEACHER,
    REJECT_WRONG_BUILD,
    REJECT_WRONG_HARDWARE,
    REJECT_INVALID_MEASUREMENT,
    REJECT_DUPLICATE_REGIME,
    REJECT_MISSING_REGIME,
    REJECT_WRONG_WORKLOAD,
    REJECT_TOO_FEW_WARMUPS,
    REJECT_TOO_FEW_RUNS,
    REJECT_TOO_FEW_TOKENS,
    REJECT_SUITE_MISSING,
    REJECT_QUALITY_GATE, /* from here on the fault is the file's, and measuring again would not mend it */
    REJECT_CALIBRATION_LEAK,
    REJECT_CALIBRATION_UNKNOWN,
    REJECT_SUITE_FAILED,
    REJECT_LOW_THROUGHPUT,
    REJECT_SLOW_FIRST_TOKEN,
    REJECT_TOO_MUCH_MEMORY,
    REJECT_COUNT,
} rejection;

typedef struct judgement {
    json_t *reasons; /* an array of {"code", "message"}, which the caller releases; empty if it passes */
    int unsound;     /* how many of them are about the measuring rather than the file */
    bool too_rough;  /* it misses a quality gate or fails a suite */
    double miss;     /* the others' shortfalls added up, each as the log of the factor that it misses by */
    double tokens_per_second, first_token_seconds; /* in the primary regime; 0 unless that is valid */
    json_t *spread;                                /* the receipt's range of those tokens/s, or NULL */
} judgement;

/* Reads the artifact, to check its hash. Fails only if memory runs out. */
bool judge_receipt(const contract *c, const json_t *receipt, const char *receipt_path, judgement *out,
                   error *err);
