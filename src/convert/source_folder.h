/* The half of source.c that reads a Hugging Face folder. */
#pragma once

#include "convert/source.h"

/* Fills in the metadata, tensors and files of a source from the folder at src->origin.path. */
bool source_load_folder(source *src, error *err);
