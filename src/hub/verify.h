/* Checks what was downloaded earlier, without the network. */
#pragma once

#include "base/report.h"

/* Fails at the first file of a repository's folder that has lost its blob, or whose blob no longer has the
 * hash that it is named by. Marks of earlier checks are not trusted. `job` counts bytes. */
bool hub_verify(const char *folder, progress *job, error *err);
