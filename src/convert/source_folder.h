/* The part of source.c that reads a Hugging Face folder's config and weights. */
#pragma once

#include "convert/source.h"

/* Fills in the family and the model's metadata from the folder at src->origin.path. Needs no weights. */
bool source_describe_folder(source *src, error *err);
/* The same, and the tensors too. */
bool source_load_folder(source *src, error *err);
