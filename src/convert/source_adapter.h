/* The part of source.c that merges an adapter's tensors into a model's. */
#pragma once

#include "convert/source.h"

/* Opens src->adapter_folder and sets each tensor's `change`. The vocabulary may get another size. */
bool source_merge_adapter(source *src, error *err);
