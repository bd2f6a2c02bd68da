/* A backend reads some weights from the mapped file at every step, and has its own copy of the others. If the
 * file is overwritten, it would compute with a mixture of two models. */
#pragma once

#include "backend/backend.h"
#include "format/gguf.h"

/* Makes every run fail, before its result can be used or cached, once the file has changed. Returns `compute`
 * itself, which may be NULL. On failure it is destroyed. */
backend *backend_watch_file(backend *compute, const gguf *file, error *err);
