/* From a corpus file's bytes to its text. */
#pragma once

#include "base/buffer.h"

/* As file_read_text(), but a gzipped file is unpacked, and other binary formats are refused by name. */
bool corpus_file_read(buffer *out, const char *path, error *err);
/* Whether the name, less any .gz, ends like this. */
bool corpus_file_has_ending(const char *path, const char *ending);
