#include "cli/console.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/utf8.h"
#include "base/util.h"

static log_level least_level = LOG_NOTE;
static bool on_terminal;

static void print_log(log_level level, const char *line) {
    if (level >= least_level)
        fprintf(stderr, "%s%s%s\n", on_terminal ? "\r\033[K" : "", level == LOG_WARN ? "warning: " : "",
                line);
}

static void append_amount(buffer *line, const progress *job, uint64_t amount) {
    char size[16];
    if (job->unit)
        buffer_printf(line, "%" PRIu64 " %s", amount, job->unit);
    else
        buffer_puts(line, format_size(amount, size));
}

/* " 40% of 270.0 MB, 31.2 MB/s, 0:05 left" */
static void append_figures(buffer *line, const progress *job, double share, double elapsed) {
    buffer_putc(line, ' ');
    if (job->total)
        buffer_printf(line, "%d%% of ", (int)(100 * share));
    append_amount(line, job, job->total ? job->total : job->done);
    double rate = job->done > job->first ? (double)(job->done - job->first) / elapsed : 0;
    buffer_puts(line, ", ");
    if (job->unit && rate < 10)
        buffer_printf(line, "%.2g %s", rate, job->unit);
    else
        append_amount(line, job, (uint64_t)(rate + 0.5));
    buffer_puts(line, "/s");
    if (job->finished || rate == 0 || job->total <= job->done)
        return;
    long left = (long)MIN((double)(job->total - job->done) / rate + 0.5, 1e9);
    if (left >= 3600)
        buffer_printf(line, ", %ld:%02ld:%02ld left", left / 3600, left / 60 % 60, left % 60);
    else
        buffer_printf(line, ", %ld:%02ld left", left / 60, left % 60);
}

/* The last column stays free, because a line that wraps can't be drawn over. */
static size_t line_room(void) {
    struct winsize window;
    if (!on_terminal)
        return SIZE_MAX;
    return (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80) - 1;
}

static void describe(buffer *line, const progress *job, double elapsed) {
    enum {
        FIGURES_WIDTH = 44,
        SHORTEST_LABEL = 10,
        WIDEST_BAR = 24, /* with its brackets */
        NARROWEST_BAR = 8,
    };
    size_t room = line_room(), spare = MAX(room, FIGURES_WIDTH + SHORTEST_LABEL) - FIGURES_WIDTH;
    size_t size = utf8_valid_prefix(job->label, MIN(strlen(job->label), spare));
    int bar = job->total && on_terminal ? (int)MIN(spare - size, WIDEST_BAR) : 0;
    for (size_t at = 0; at < size; at++) {
        size_t hidden = utf8_control_size(job->label + at, size - at);
        buffer_putc(line, hidden ? '?' : job->label[at]);
        at += hidden > 1;
    }
    double share = job->total ? MIN((double)job->done / (double)job->total, 1) : 0;
    if (bar >= NARROWEST_BAR) {
        buffer_puts(line, " [");
        for (int i = 0; i < bar - 3; i++)
            buffer_putc(line, i < share * (bar - 3) ? '#' : ' ');
        buffer_putc(line, ']');
    }
    append_figures(line, job, share, elapsed);
    buffer_truncate(line, utf8_valid_prefix(buffer_text(line), MIN(line->size, room)));
}

/* A bar on a terminal, elsewhere a plain line now and then. A job that ends at once shows nothing. */
static void print_progress(progress *job) {
    double now = system_seconds(), elapsed = now - job->started;
    bool due = job->shown == 0 ? elapsed > 0.5 : job->finished || now - job->shown > (on_terminal ? 0.1 : 5);
    bool about_to_end = !job->finished && job->total && job->done == job->total;
    if (!due || (about_to_end && !on_terminal))
        return;
    job->shown = now;
    buffer line = {0};
    describe(&line, job, elapsed);
    fprintf(stderr, "%s%s%s", on_terminal ? "\r\033[K" : "", buffer_text(&line),
            on_terminal && !job->finished ? "" : "\n");
    buffer_free(&line);
}

void console_start(void) {
    const char *terminal = getenv("TERM");
    on_terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
    report_install((reporter){.log = print_log, .progress = print_progress});
}

void console_show_details(void) {
    least_level = LOG_DETAIL;
}

static void on_interrupt(int number) {
    if (report_cancelled())
        _exit(128 + number);
    report_cancel(true);
}

void console_catch_interrupts(void) {
    struct sigaction action = {.sa_handler = on_interrupt};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

bool console_print_json(json_t *value, error *err) {
    buffer text = {0};
    json_write(&text, value, 2);
    json_decref(value);
    bool ok = buffer_ok(&text, err);
    if (ok)
        puts(text.data);
    buffer_free(&text);
    return ok;
}

void console_print_untrusted(const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        unsigned char c = (unsigned char)text[i];
        if (c == '\n')
            fputs("\\n", stdout);
        else if (utf8_control_size(text + i, size - i) == 1)
            printf("\\x%02x", c);
        else if (utf8_control_size(text + i, size - i) == 2)
            printf("\\u%04x", (unsigned char)text[++i]);
        else
            putchar(c);
    }
}
