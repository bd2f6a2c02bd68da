#include "base/report.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "base/utf8.h"

static reporter installed;
static atomic_bool cancel_requested;

void report_install(reporter sink) {
    installed = sink;
}

void log_line(log_level level, const char *format, ...) {
    if (!installed.log)
        return;
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    size_t size = strlen(line);
    for (size_t at = 0; at < size; at++)
        memset(line + at, '?', utf8_control_size(line + at, size - at));
    installed.log(level, line);
}

bool progress_set(progress *job, uint64_t done, error *err) {
    if (job->started == 0) {
        job->started = system_seconds();
        job->first = done;
    }
    job->done = done;
    if (installed.progress)
        installed.progress(job);
    return report_continue(err);
}

void progress_end(progress *job) {
    job->finished = true;
    if (installed.progress && job->started != 0)
        installed.progress(job);
}

void report_cancel(bool cancelled) {
    cancel_requested = cancelled;
}

bool report_cancelled(void) {
    return cancel_requested;
}

bool report_continue(error *err) {
    return !cancel_requested || fail_as(err, ERROR_CANCELLED, "interrupted");
}
