/* The rows of an n-gram table that a token picks. See ngram_hash. */
#pragma once

#include "backend/program.h"

/* `earlier` is the state: the tokens before this one, the latest first, each plus 1 so that 0 means none. */
void ngram_hash_token(const ngram_hash *hash, int32_t token, int32_t *earlier, int32_t *rows);
