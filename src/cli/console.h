/* The terminal: logs and progress on stderr, results on stdout, and Ctrl-C. */
#pragma once

#include "base/json.h"

/* Installs the reporter. */
void console_start(void);
void console_show_details(void);
/* From here on SIGINT and SIGTERM call report_cancel(), and one that finds it already set ends the process.
 */
void console_catch_interrupts(void);

/* Prints a command's --json result and releases it. NULL means that memory ran out. */
bool console_print_json(json_t *value, error *err);
/* Prints text from an untrusted file to stdout, with control characters escaped. */
void console_print_untrusted(const char *text, size_t size);
