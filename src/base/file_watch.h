/* Noticing that a mapped file was written to or truncated in place, as `cp` does. Replacing it by a rename,
 * or removing it, leaves the mapping as it was and does not count. */
#pragma once

#include "base/file.h"

/* From now until file_unmap(), file_read_at() fails once the file has changed, and reading the mapping past a
 * truncation gives zeros rather than SIGBUS. So call file_check_unchanged() before trusting what was read. */
bool file_watch_start(mapped_file *file, error *err);
/* For file_unmap(). */
void file_watch_stop(mapped_file *file);

/* Remembers a few bytes at this offset. They reveal a writer that restores the size and the modification
 * time, as `cp -p` can. Not safe while another thread checks the file. */
bool file_watch_add_probe(const mapped_file *file, uint64_t offset, error *err);
bool file_watch_has_probes(const mapped_file *file);

/* Costs one fstat(). Once it has failed, it always does. A file that is not watched passes. */
bool file_check_unchanged(const mapped_file *file, error *err);
