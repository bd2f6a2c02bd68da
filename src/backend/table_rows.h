/* Reads rows of embedding tables on the host, among them those that n-grams pick. */
#pragma once

#include "backend/program.h"
#include "base/pool.h"

/* `stored` is scratch space for the row as its file has it. */
bool read_table_row(const tensor *table, size_t row, uint8_t *stored, float *out, error *err);

/* Gives each head's row, and moves the token into `earlier`. That is the sequence's state: the tokens before
 * this one, the latest first, each plus 1 so that 0 means none. */
void ngram_hash_token(const ngram_hash *hash, int32_t token, int32_t *earlier, int32_t *rows);
/* Reads so many rows of the op's table, times its scale. `scratch` is as large as `out`. */
bool read_ngram_rows(pool *workers, const embed_op *spec, const int32_t *rows, size_t count, float *scratch,
                     float *out, error *err);
