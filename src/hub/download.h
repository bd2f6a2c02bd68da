/* Brings a repository's files into its snapshot, verified. */
#pragma once

#include "hub/repo.h"

/* Every name must be in repo->files. Checks first that the disk has room for them all. */
bool download_files(hub_repo *repo, const char *const *names, size_t count, error *err);
