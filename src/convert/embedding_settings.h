/* The settings of sentence-transformers that change a vector or a score, beyond the pooling and the
 * tokenizer. */
#pragma once

#include "convert/source.h"

/* For a folder whose tokenizer and templates are imported. Sets the ingot.embedding.* keys, gives a decoder
 * that reranks its prompt and classifier, and fails on a setting that is not implemented. */
bool embedding_settings_import(source *src, error *err);
