/* The part of source.c that reads the tokenizer, the chat template and the sampling defaults. */
#pragma once

#include "convert/source.h"

/* Adds them to src->meta, and their files to the source's lists. An adapter's replace the model's. */
bool source_import_settings(source *src, error *err);
