/* The half of source.c that reads a Hugging Face folder. */
#pragma once

#include "convert/source.h"

/* Fails unless the folder's config.json describes a model that can be converted. */
bool source_check_folder(const char *folder, error *err);
/* Fills in the metadata, tensors and files of a source from the folder at src->origin.path. */
bool source_load_folder(source *src, error *err);
