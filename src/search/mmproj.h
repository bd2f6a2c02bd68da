/* The vision tower that all the candidates of a model that takes images share. */
#pragma once

#include "convert/source.h"
#include "search/workspace.h"

/* A folder's is converted into the workspace, once; a GGUF's is found beside it. Sets *path to NULL if there
 * is none. */
bool mmproj_provide(workspace *w, const source *src, const char **path, error *err);
