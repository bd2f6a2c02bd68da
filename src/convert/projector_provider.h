/* Seeing to it that a model which ingot converts or downloads by itself has its mmproj file beside it. */
#pragma once

#include "convert/mix.h"
#include "hub/hub.h"

/* For a model that `origin` was converted to in ingot's cache: puts its projector beside it, unless it is
 * there. The source is opened only then. */
bool projector_provide(const model_source *origin, const char *converted, const mix *m, error *err);
/* For a GGUF from the hub that takes images: downloads its repository's mmproj file, if there is one. */
bool projector_fetch(const model_source *origin, error *err);
/* Calls file_hold() on the projector that lies beside a GGUF, if it has one. */
void projector_hold(const char *model_path);
