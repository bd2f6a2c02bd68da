#include "cli/printer.h"

#include <stdio.h>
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

bool printer_flush(printer *out, bool last, error *err) {
    size_t count = out->parser.parts.count;
    for (; out->part < count; out->part++, out->offset = 0) {
        const reply_part *part = &out->parser.parts.items[out->part];
        FILE *stream = part->kind == PART_REASONING ? stderr : stdout;
        if (!print_text(stream, part->text.data + out->offset, part->text.size - out->offset, err))
            return false;
        out->offset = part->text.size;
        if (out->part + 1 == count && !last)
            return true;
        if (part->text.data[part->text.size - 1] != '\n' && !print_text(stream, "\n", 1, err))
            return false;
    }
    return count || !last || print_text(stdout, "\n", 1, err);
}

void printer_log_speed(const engine_event *last, double first_seconds) {
    token_counts counts = last->counts;
    buffer line = {0};
    buffer_printf(&line, "prompt: %d tokens", counts.prompt);
    if (counts.cached)
        buffer_printf(&line, " (%d cached)", counts.cached);
    buffer_printf(&line, ", %.1f tokens/s; reply: %d tokens", (counts.prompt - counts.cached) / first_seconds,
                  counts.generated);
    if (counts.generated > 1)
        buffer_printf(&line, ", %.1f tokens/s", (counts.generated - 1) / (last->seconds - first_seconds));
    if (counts.drafted)
        buffer_printf(&line, ", %d of %d drafted tokens accepted", counts.accepted, counts.drafted);
    log_line(LOG_NOTE, "%s", buffer_text(&line));
    buffer_free(&line);
}
