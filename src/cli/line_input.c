#include "cli/line_input.h"

#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/report.h"

enum {
    HISTORY_LINES = 1000,
    TURN_LIMIT = 64 << 20,
};

struct line_input {
    EditLine *editor; /* NULL without a terminal */
    History *history;
    bool continuing, begun;
};

static const char *prompt_of(EditLine *editor) {
    void *input;
    el_get(editor, EL_CLIENTDATA, &input);
    return ((const line_input *)input)->continuing ? ". " : "> ";
}

static bool start_editor(line_input *input) {
    /* In the C locale, libedit drops every byte past ASCII. */
    if (!setlocale(LC_CTYPE, "") || MB_CUR_MAX == 1)
        setlocale(LC_CTYPE, "C.UTF-8");
    input->editor = el_init("ingot", stdin, stderr, stderr);
    input->history = history_init();
    if (!input->editor || !input->history)
        return false;
    HistEvent event;
    history(input->history, &event, H_SETSIZE, HISTORY_LINES);
    el_set(input->editor, EL_CLIENTDATA, input);
    el_set(input->editor, EL_PROMPT, prompt_of);
    el_set(input->editor, EL_EDITOR, "emacs");
    el_set(input->editor, EL_HIST, history, input->history);
    return true;
}

line_input *line_input_open(error *err) {
    line_input *input = calloc(1, sizeof *input);
    if (input && (!isatty(STDIN_FILENO) || start_editor(input)))
        return input;
    line_input_close(input);
    fail_memory(err);
    return NULL;
}

void line_input_close(line_input *input) {
    if (input && input->editor)
        el_end(input->editor);
    if (input && input->history)
        history_end(input->history);
    free(input);
}

bool line_input_is_terminal(const line_input *input) {
    return input->editor != NULL;
}

static void append_edited_line(line_input *input, buffer *turn) {
    /* In place of EL_SIGNAL, whose handler passes each signal on to the whole process group. */
    el_resize(input->editor);
    /* Make the terminal raw before the prompt shows, or a Ctrl-D typed just then is lost. */
    el_set(input->editor, EL_PREP_TERM, 1);
    int count;
    const char *line = el_gets(input->editor, &count);
    if (!line || count <= 0) {
        fputc('\n', stderr);
        return;
    }
    HistEvent event;
    if (line[0] != '\n')
        history(input->history, &event, H_ENTER, line);
    buffer_puts(turn, line);
}

static void append_plain_line(buffer *turn) {
    for (int c = 0; c != '\n' && turn->size <= TURN_LIMIT && !turn->failed && (c = getchar()) != EOF;)
        buffer_putc(turn, (char)c);
}

/* A file of turns may come from any editor. */
static bool check_first_line(line_input *input, buffer *turn, error *err) {
    const char *text = buffer_text(turn);
    input->begun = true;
    if (strncmp(text, "\xff\xfe", 2) == 0 || strncmp(text, "\xfe\xff", 2) == 0)
        return fail(err, "standard input is UTF-16; save it as UTF-8");
    buffer_consume(turn, strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0);
    return true;
}

static bool strip_last(buffer *turn, size_t line_start, char c) {
    bool found = turn->size > line_start && turn->data[turn->size - 1] == c;
    buffer_truncate(turn, turn->size - found);
    return found;
}

line_result line_input_read(line_input *input, buffer *turn, error *err) {
    buffer_truncate(turn, 0);
    for (input->continuing = false;; input->continuing = true) {
        size_t start = turn->size;
        if (input->editor)
            append_edited_line(input, turn);
        else
            append_plain_line(turn);
        if (report_cancelled())
            return LINE_INTERRUPTED;
        bool ok =
            buffer_ok(turn, err) && (input->begun || check_first_line(input, turn, err)) &&
            (!ferror(stdin) || fail_errno(err, "cannot read standard input")) &&
            (turn->size <= TURN_LIMIT || fail(err, "standard input has a line of over %d bytes", TURN_LIMIT));
        if (!ok)
            return LINE_FAILED;
        if (turn->size == 0)
            return LINE_END;
        strip_last(turn, start, '\n');
        strip_last(turn, start, '\r');
        if (!strip_last(turn, start, '\\'))
            return LINE_READ;
        buffer_putc(turn, '\n');
    }
}
