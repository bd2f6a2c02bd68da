#include "backend/table_rows.h"

#include <stdatomic.h>
#include <string.h>

#include "backend/cpu/hadamard.h"
#include "quant/quant.h"

/* Reads the row from the file, not through the mapping, so that a tied embedding is not resident twice. */
bool read_table_row(const tensor *table, size_t row, uint8_t *stored, float *out, error *err) {
    size_t size = type_row_bytes(table->type, table->dims[0]), at = row * size;
    if (table->file && !file_read_at(table->file, table->offset + at, stored, size, err))
        return false;
    quant_decode(table->type, table->file ? stored : (const uint8_t *)table->data + at, out, table->dims[0]);
    if (table->hadamard)
        hadamard_restore(table->hadamard, out, (int)table->dims[0]);
    return true;
}

void ngram_hash_token(const ngram_hash *hash, int32_t token, int32_t *earlier, int32_t *rows) {
    uint64_t mixed = (uint64_t)token * hash->multipliers[0];
    bool hidden = false;
    for (int back = 1, head = 0; back < hash->size; back++) {
        int32_t before = earlier[back - 1] - 1;
        hidden = hidden || before < 0 || before == hash->boundary;
        mixed ^= (uint64_t)(hidden ? hash->boundary : before) * hash->multipliers[back];
        for (; head < back * hash->heads_each; head++)
            rows[head] = (int32_t)(hash->offsets[head] + mixed % hash->sizes[head]);
    }
    memmove(earlier + 1, earlier, (size_t)(hash->size - 2) * sizeof *earlier);
    earlier[0] = token + 1;
}

typedef struct lookup {
    const embed_op *spec;
    const int32_t *rows;
    float *scratch, *out;
    atomic_flag failed;
    error *err; /* the first task to fail fills it */
} lookup;

/* Each read may wait for the disk, so each is a task of its own. */
static void look_up(void *context, size_t index, int worker) {
    (void)worker;
    lookup *job = context;
    const embed_op *spec = job->spec;
    const size_t size = spec->tokens->dims[0], row = (size_t)job->rows[index];
    float *out = job->out + index * size;
    error why;
    bool ok = spec->reader.read
                  ? spec->reader.read(spec->reader.table, row, out, &why)
                  : read_table_row(spec->tokens, row, (uint8_t *)(job->scratch + index * size), out, &why);
    for (size_t i = 0; ok && spec->scale != 0 && i < size; i++)
        out[i] *= spec->scale;
    if (!ok && !atomic_flag_test_and_set(&job->failed) && job->err)
        *job->err = why;
}

bool read_ngram_rows(pool *workers, const embed_op *spec, const int32_t *rows, size_t count, float *scratch,
                     float *out, error *err) {
    lookup job = {spec, rows, scratch, out, ATOMIC_FLAG_INIT, err};
    pool_run(workers, count, look_up, &job);
    return !atomic_flag_test_and_set(&job.failed);
}
