/* No output replaces an input. Files are compared by device and inode, so links and other spellings count. */
#pragma once

#include "base/error.h"

/* Fails with ERROR_USAGE if writing the file `output` would replace `input`. Either may be NULL.
 * The input "-" is whatever standard input is redirected from. An input folder stands for the files in it,
 * other than GGUFs (an earlier run's results), and for the configs, templates and weights one level down. */
bool output_check(const char *output, const char *input, error *err);

/* For a folder whose contents are replaced or removed: fails if it is `input` or holds it at any depth. */
bool output_check_folder(const char *output, const char *input, error *err);
