/* Log lines, progress and cancellation. The library never prints: it calls what the program installed. */
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef enum log_level {
    LOG_DETAIL,
    LOG_NOTE,
    LOG_WARN,
} log_level;

/* One long job. Fill in the first three fields, then call progress_set() from one thread at a time. */
typedef struct progress {
    const char *label;
    const char *unit; /* NULL for bytes */
    uint64_t total;   /* 0 if unknown */
    uint64_t done;
    uint64_t first;        /* `done` at the first call, which a resumed job's rate excludes */
    double started, shown; /* system_seconds() */
    bool finished;
} progress;

typedef struct reporter {
    void (*log)(log_level level, const char *line); /* called from any thread */
    void (*progress)(progress *job);                /* owns job->shown */
} reporter;

/* Call before any other thread exists. */
void report_install(reporter sink);

/* Control characters become '?', so text from a file or a request can't forge a line or drive a terminal. */
void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

/* False, with ERROR_CANCELLED, once report_cancel() was called: the job should clean up and return. */
bool progress_set(progress *job, uint64_t done, error *err);
void progress_end(progress *job);

/* Safe in a signal handler. */
void report_cancel(bool cancelled);
bool report_cancelled(void);
/* The check that progress_set() makes, for work that shows no progress of its own. Safe from any thread. */
bool report_continue(error *err);
