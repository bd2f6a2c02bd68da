#include <pthread.h>

#include "api/shared.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"

enum {
    PROGRESS_SECONDS = 5,
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ingot_log_callback *receive;
static void *receiver;

static void pass_line(log_level level, const char *line) {
    static const ingot_log_level levels[] = {
        [LOG_DETAIL] = INGOT_LOG_DETAIL, [LOG_NOTE] = INGOT_LOG_NOTE, [LOG_WARN] = INGOT_LOG_WARNING};
    pthread_mutex_lock(&lock);
    if (receive)
        receive(receiver, levels[level], line);
    pthread_mutex_unlock(&lock);
}

static void log_progress(progress *job) {
    double now = system_seconds();
    if (job->finished || !job->total || (job->shown != 0 && now - job->shown < PROGRESS_SECONDS))
        return;
    job->shown = now;
    log_line(LOG_NOTE, "%s: %.0f%%", job->label, 100 * MIN((double)job->done / (double)job->total, 1));
}

/* The thread that was logging does not exist in the child, and would keep the lock for ever. */
static void unlock_in_child(void) {
    pthread_mutex_init(&lock, NULL);
}

static void install(void) {
    pthread_atfork(NULL, NULL, unlock_in_child);
    report_install((reporter){.log = pass_line, .progress = log_progress});
}

void log_hook_install(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
}

void ingot_set_log(ingot_log_callback *callback, void *user) {
    pthread_mutex_lock(&lock);
    receive = callback;
    receiver = user;
    pthread_mutex_unlock(&lock);
}
