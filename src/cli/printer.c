#include "cli/printer.h"

#include <unistd.h>

#include "base/report.h"
#include "base/utf8.h"

/* A model may repeat whatever it was given, so on a terminal it doesn't get to send escape sequences. */
static bool print_text(FILE *stream, const char *text, size_t size, error *err) {
    bool on_terminal = isatty(fileno(stream));
    for (size_t i = 0; i < size; i++) {
        char c = text[i];
        size_t hidden = on_terminal && c != '\n' && c != '\t' ? utf8_control_size(text + i, size - i) : 0;
        putc(hidden ? '?' : c, stream);
        i += hidden > 1;
    }
    bool written = fflush(stream) == 0;
    if (report_cancelled()) /* Ctrl-C breaks off a write that was waiting for the terminal */
        clearerr(stream);
    return written || report_cancelled() || stream != stdout ||
           fail_errno(err, "cannot write to standard output");
}

bool printer_end_line(printer *out, error *err) {
    FILE *stream = out->open_line;
    out->open_line = NULL;
    return !stream || print_text(stream, "\n", 1, err);
}

bool printer_take(void *context, const session_event *event, error *err) {
    printer *out = context;
    for (size_t i = 0; i < event->growth.count; i++) {
        const part_growth *grown = &event->growth.items[i];
        FILE *stream = grown->part->kind == PART_REASONING ? stderr : stdout;
        if (grown->text.size)
            out->open_line = grown->text.data[grown->text.size - 1] == '\n' ? NULL : stream;
        if (!print_text(stream, grown->text.data, grown->text.size, err) ||
            (grown->ends && !printer_end_line(out, err)))
            return false;
    }
    bool is_empty = event->raw.kind == EVENT_END && !event->reply->parser.parts.count;
    return !is_empty || print_text(stdout, "\n", 1, err);
}

void printer_log_speed(const session_reply *reply) {
    token_counts counts = reply->counts;
    double first_seconds = reply->first_seconds;
    buffer line = {0};
    buffer_printf(&line, "prompt: %d tokens", counts.prompt);
    if (counts.cached)
        buffer_printf(&line, " (%d cached)", counts.cached);
    buffer_printf(&line, ", %.1f tokens/s; reply: %d tokens", (counts.prompt - counts.cached) / first_seconds,
                  counts.generated);
    if (counts.generated > 1)
        buffer_printf(&line, ", %.1f tokens/s",
                      (counts.generated - 1) / (reply->last_seconds - first_seconds));
    if (counts.drafted)
        buffer_printf(&line, ", %d of %d drafted tokens accepted", counts.accepted, counts.drafted);
    log_line(LOG_NOTE, "%s", buffer_text(&line));
    buffer_free(&line);
}
