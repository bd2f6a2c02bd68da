/* The settings of sentence-transformers that change a vector, beyond the pooling and the tokenizer. */
#pragma once

#include "format/metadata.h"

/* Sets the ingot.embedding.* keys, and fails on a setting that is not implemented. */
bool embedding_settings_import(metadata *meta, const char *folder, error *err);
