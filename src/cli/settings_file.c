#include "cli/settings_file.h"

#include <ini.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/util.h"

#define BLANKS " \t"

enum {
    FILE_LIMIT = 1 << 20,
    MAX_SECTIONS = 1024,
    MAX_SETTINGS = 256, /* in a section */
};

typedef struct reader {
    arena *mem;
    error *err;
    char *unread;
    char *text;  /* the line that inih is reading, until it has found a setting there */
    size_t size; /* how much of it inih was given */
    int line;
    bool failed;
    settings_section *first, *current;
} reader;

/* A comment starts with ; or #, at the start of a line or after a blank, and outside double quotes. */
static char *strip(char *line) {
    line += strspn(line, BLANKS);
    char *end = line;
    for (bool quoted = false; *end; end++) {
        if (!quoted && strchr(";#", *end) && (end == line || strchr(BLANKS, end[-1])))
            break;
        quoted ^= *end == '"';
        end += quoted && *end == '\\' && end[1];
    }
    while (end > line && strchr(BLANKS, end[-1]))
        end--;
    *end = 0;
    return line;
}

static bool open_section(reader *self, char *heading) {
    if (!file_has_ending(heading, "]"))
        return fail(self->err, "a heading must be like [NAME]");
    heading[strlen(heading) - 1] = 0;
    const char *name = strip(heading + 1);
    if (!*name)
        return fail(self->err, "the section has no name");
    settings_section **link = &self->first;
    int count = 0;
    for (; *link && strcmp((*link)->name, name) != 0; link = &(*link)->next)
        count++;
    if (*link && *link != self->first)
        return fail(self->err, "[%s] is on line %d already", name, (*link)->line);
    if (count > MAX_SECTIONS)
        return fail(self->err, "there may be at most %d sections", MAX_SECTIONS);
    if (!*link && (*link = ARENA_NEW(self->mem, settings_section, 1)))
        **link = (settings_section){.name = name, .line = self->line};
    self->current = *link;
    return *link || fail_memory(self->err);
}

/* As it is usually built, inih cuts a line at 200 bytes and a section's name at 50, reports no section that
 * is empty, and takes an indented line for more of the last value. So headings and indentation are taken off
 * here, and the end of a long line is held back. */
static char *next_line(char *out, int room, void *context) {
    reader *self = context;
    if (self->text && !self->failed)
        self->failed = !fail(self->err, "expected KEY = VALUE, a [NAME] or a comment");
    while (self->unread && !self->failed) {
        char *line = strip(strsep(&self->unread, "\r\n"));
        self->line++;
        if (*line == '[') {
            self->failed = !open_section(self, line);
        } else if (*line) {
            self->text = line;
            self->size = MIN(strlen(line), (size_t)room - 2);
            while (strchr(BLANKS, line[self->size - 1]))
                self->size--;
            snprintf(out, (size_t)room, "%.*s\n", (int)self->size, line);
            return out;
        }
    }
    return NULL;
}

/* A comment can cut a value in single quotes short, and what is left must not pass for a key or a name. */
static char *unquote(char *value, error *err) {
    size_t size = strlen(value);
    if (!size || !strchr("\"'", *value))
        return value;
    if (size < 2 || value[size - 1] != *value) {
        fail(err,
             "the value starts with a quote but does not end with it; a # after a blank starts a comment, "
             "unless it is in double quotes");
        return NULL;
    }
    value[size - 1] = 0;
    return value + 1;
}

static bool add_setting(reader *self, const char *key, const char *value) {
    size_t size = strlen(value);
    char *start = self->text + self->size - size;
    if (memcmp(start, value, size) != 0)
        return fail(self->err, "a ; after a blank starts a comment, even between quotes");
    const char *whole = unquote(start + strspn(start, BLANKS), self->err);
    if (!whole)
        return false;
    setting **link = &self->current->settings;
    for (int count = 1; *link; link = &(*link)->next)
        if (++count > MAX_SETTINGS)
            return fail(self->err, "a section may have at most %d settings", MAX_SETTINGS);
    *link = ARENA_NEW(self->mem, setting, 1);
    if (*link)
        **link = (setting){arena_printf(self->mem, "%s", key), whole, self->line, NULL};
    return (*link && (*link)->key) || fail_memory(self->err);
}

static int take_setting(void *context, const char *section, const char *key, const char *value) {
    (void)section;
    reader *self = context;
    if (*key && value) {
        self->failed = !add_setting(self, key, value);
        self->text = NULL;
    }
    return true;
}

/* Text that was copied from a web page has no-break spaces, which look like any other. */
static void plain_spaces(char *text) {
    char *out = text;
    for (; *text; text++) {
        bool is_space = strncmp(text, "\xc2\xa0", 2) == 0;
        text += is_space;
        *out++ = is_space ? ' ' : *text;
    }
    *out = 0;
}

settings_section *settings_file_read(const char *path, arena *mem, error *err) {
    buffer text = {0};
    reader self = {.mem = mem, .err = err, .first = ARENA_NEW(mem, settings_section, 1)};
    bool ok = file_read_text(&text, path, FILE_LIMIT, err) &&
              (strlen(buffer_text(&text)) == text.size ||
               fail_as(err, ERROR_USAGE, "%s: is not a text file", path));
    self.unread = ok ? arena_copy(mem, buffer_text(&text), text.size) : NULL;
    buffer_free(&text);
    if (!ok || !((self.unread && self.first) || fail_memory(err)))
        return NULL;
    plain_spaces(self.unread);
    self.first->name = "*";
    self.current = self.first;
    if (ini_parse_stream(next_line, &self, take_setting, &self) == 0 && !self.failed)
        return self.first;
    if (!self.failed)
        fail(err, "the line can't be read");
    fail_in(err, "%s:%d", file_label(path), self.line);
    err->kind = ERROR_USAGE;
    return NULL;
}
