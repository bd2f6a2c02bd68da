#include "convert/mlx.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/mlx_settings.h"
#include "convert/unquantized.h"
#include "convert/walk.h"
#include "format/safetensors_writer.h"
#include "quant/quant.h"

#define DEFAULT_SHARD_BYTES ((uint64_t)5 << 30)

/* A quantized matrix is stored as these three tensors, one after another. */
enum {
    CODES,
    SCALES,
    BIASES,
};

typedef struct worker_space {
    buffer values, narrowed, codes, grids;
} worker_space;

typedef struct mlx_job {
    const source *src;
    affine_layout layout;
    tensor_type float_type; /* of scales, biases and whatever is not quantized */
    char dtype[8];          /* the same, as safetensors spells it */
    ARRAY(safe_tensor) stored;
    size_t *first_stored; /* for each of the source's tensors */
    safe_writer *writer;
    worker_space *spaces;
    arena mem;
} mlx_job;

bool mlx_settle_options(mlx_options *options, error *err) {
    int bits = options->layout.bits ? options->layout.bits : 4;
    int group_size = options->layout.group_size ? options->layout.group_size : 64;
    if (bits < 2 || bits > 8 || bits == 7)
        return fail_as(err, ERROR_USAGE, "MLX has no %d-bit codes; choose 2, 3, 4, 5, 6 or 8", bits);
    if (group_size != 32 && group_size != 64 && group_size != 128)
        return fail_as(err, ERROR_USAGE, "MLX has no groups of %d; choose 32, 64 or 128", group_size);
    options->layout = (affine_layout){bits, group_size};
    options->shard_bytes = options->shard_bytes ? options->shard_bytes : DEFAULT_SHARD_BYTES;
    return true;
}

static bool is_quantized(const mlx_job *job, const source_tensor *t) {
    return t->info.dim_count == 2 && t->info.dims[0] % (uint64_t)job->layout.group_size == 0;
}

/* mlx-lm keeps Hugging Face's names, but the root of every base model is "model". */
static const char *stored_name(mlx_job *job, const source_tensor *t, const char *ending) {
    bool is_head = strcmp(t->info.name, "output.weight") == 0;
    const char *name = t->spec->sources[!is_head], *last = strrchr(name, '.');
    return arena_printf(&job->mem, "%s%.*s%s", is_head ? "" : "model.", (int)(last - name), name,
                        ending ? ending : last);
}

static bool add_stored(mlx_job *job, const source_tensor *t, const char *ending, bool is_codes,
                       size_t columns) {
    safe_tensor stored = {
        .name = stored_name(job, t, ending),
        .dtype = is_codes ? "U32" : job->dtype,
        .value_size = is_codes ? sizeof(uint32_t) : type_row_bytes(job->float_type, 1),
        .dim_count = t->info.dim_count,
        .shape = {t->info.dims[1]},
    };
    stored.shape[stored.dim_count - 1] = columns;
    return stored.name && array_push(&job->stored, stored);
}

static bool add_tensor(mlx_job *job, const source_tensor *t) {
    size_t columns = t->info.dims[0], groups = columns / (size_t)job->layout.group_size;
    if (!is_quantized(job, t))
        return add_stored(job, t, NULL, false, columns);
    return add_stored(job, t, NULL, true, columns * (size_t)job->layout.bits / 32) &&
           add_stored(job, t, ".scales", false, groups) && add_stored(job, t, ".biases", false, groups);
}

static bool plan_shards(mlx_job *job, uint64_t shard_bytes, error *err) {
    const source *src = job->src;
    if (src->pooled)
        return fail(err, "%s: models for embeddings or ranking cannot be written as MLX; convert to GGUF",
                    src->origin.path);
    if (src->gguf_only)
        return fail(err, "%s: this family cannot be written as MLX; convert to GGUF", src->origin.path);
    for (size_t i = 0; type_name(job->float_type)[i]; i++)
        job->dtype[i] = (char)toupper(type_name(job->float_type)[i]);
    job->first_stored = ARENA_NEW(&job->mem, size_t, src->tensors.count);
    if (!job->first_stored)
        return fail_memory(err);
    size_t unquantized = 0;
    for (size_t i = 0; i < src->tensors.count; i++) {
        const source_tensor *t = &src->tensors.items[i];
        if (t->experts)
            return fail(err, "%s: mixtures of experts cannot be written as MLX; convert to GGUF",
                        src->origin.path);
        job->first_stored[i] = job->stored.count;
        unquantized += t->info.dim_count == 2 && !is_quantized(job, t);
        if (!t->spec->generated && !add_tensor(job, t))
            return fail_memory(err);
    }
    if (unquantized)
        log_line(LOG_WARN, "%zu matrices stay %s, because their rows are not whole groups of %d", unquantized,
                 type_name(job->float_type), job->layout.group_size);
    job->writer = safe_writer_plan(job->stored.items, job->stored.count, "mlx", shard_bytes, err);
    return job->writer;
}

/* A chunk's rows are in GGUF's order, and MLX keeps the source's. */
static bool put_rows(const mlx_job *job, const row_chunk *chunk, int part, const void *rows, size_t size,
                     error *err) {
    const tensor_spec *spec = job->src->tensors.items[chunk->tensor].spec;
    size_t row_bytes = size / chunk->count, step = spec->row_order.span ? 1 : chunk->count;
    for (size_t row = 0; row < chunk->count; row += step)
        if (!safe_writer_put(job->writer, job->first_stored[chunk->tensor] + (size_t)part,
                             reordered(&spec->row_order, chunk->first + row) * row_bytes,
                             (const char *)rows + row * row_bytes, step * row_bytes, err))
            return false;
    return true;
}

/* Rounds values, in place, to the model's float type, and leaves that form of them in space->narrowed. */
static bool narrow(const mlx_job *job, const row_chunk *chunk, float *values, size_t count,
                   worker_space *space, error *err) {
    void *bytes = scratch_take(&space->narrowed, count, type_row_bytes(job->float_type, 1), err);
    if (!bytes)
        return false;
    quant_encode(job->float_type, values, bytes, 1, count, NULL);
    quant_decode(job->float_type, bytes, values, count);
    if (quant_all_finite(values, count))
        return true;
    fail(err, "holds values too large for %s; check the weights", type_name(job->float_type));
    return source_blame(&job->src->tensors.items[chunk->tensor], err);
}

static bool put_quantized(const mlx_job *job, const row_chunk *chunk, const float *values, size_t count,
                          worker_space *space, error *err) {
    size_t groups = count / (size_t)job->layout.group_size;
    uint8_t *codes = scratch_take(&space->codes, count / 8, (size_t)job->layout.bits, err);
    float *grids = scratch_take(&space->grids, 2 * groups, sizeof *grids, err);
    if (!codes || !grids)
        return false;
    affine_encode(job->layout, values, groups, codes, grids, grids + groups);
    if (!narrow(job, chunk, grids, 2 * groups, space, err))
        return false;
    size_t size = space->narrowed.size / 2;
    return put_rows(job, chunk, CODES, codes, space->codes.size, err) &&
           put_rows(job, chunk, SCALES, space->narrowed.data, size, err) &&
           put_rows(job, chunk, BIASES, space->narrowed.data + size, size, err);
}

static bool write_chunk(void *context, const row_chunk *chunk, int worker, error *err) {
    const mlx_job *job = context;
    const source_tensor *t = &job->src->tensors.items[chunk->tensor];
    if (t->spec->generated)
        return true;
    worker_space *space = &job->spaces[worker];
    size_t count = chunk->count * t->info.dims[0];
    float *values = scratch_take(&space->values, count, sizeof *values, err);
    if (!values)
        return false;
    if (t->info.dim_count == 1) {
        for (size_t i = 0; i < count; i++)
            values[reordered(&t->spec->column_order, i)] = chunk->values[i];
    } else {
        memcpy(values, chunk->values, count * sizeof *values);
    }
    if (!narrow(job, chunk, values, count, space, err))
        return false;
    return is_quantized(job, t) ? put_quantized(job, chunk, values, count, space, err)
                                : put_rows(job, chunk, 0, space->narrowed.data, space->narrowed.size, err);
}

static bool write_weights(mlx_job *job, provenance *inputs, int threads, error *err) {
    pool *workers = pool_create(threads, err);
    if (!workers)
        return false;
    job->spaces = ARENA_NEW(&job->mem, worker_space, pool_size(workers));
    bool ok =
        (job->spaces || fail_memory(err)) && walk_source(job->src, inputs, workers, write_chunk, job, err);
    for (int i = 0; job->spaces && i < pool_size(workers); i++) {
        buffer_free(&job->spaces[i].values);
        buffer_free(&job->spaces[i].narrowed);
        buffer_free(&job->spaces[i].codes);
        buffer_free(&job->spaces[i].grids);
    }
    pool_destroy(workers);
    return ok;
}

static bool fill_folder(mlx_job *job, atomic_folder *folder, int threads, error *err) {
    provenance inputs;
    bool ok = provenance_open(&inputs, job->src, NULL, err) && safe_writer_start(job->writer, folder, err) &&
              write_weights(job, &inputs, threads, err) &&
              safe_writer_commit(job->writer, folder, source_parameter_count(job->src), err) &&
              mlx_write_settings(folder, &inputs, job->layout, err);
    provenance_close(&inputs);
    return ok;
}

bool mlx_convert(const source *src, const mlx_options *options, const char *folder, mlx_result *result,
                 error *err) {
    if (src->file)
        return fail(
            err, "%s: is a GGUF, and MLX needs the model's own configuration; give its Hugging Face folder",
            src->origin.path);
    mlx_job job = {.src = src, .layout = options->layout, .float_type = source_float_type(src)};
    atomic_folder out = {0};
    bool ok = plan_shards(&job, options->shard_bytes, err);
    if (ok)
        *result = (mlx_result){safe_writer_size(job.writer), safe_writer_shard_count(job.writer)};
    if (ok && !options->dry_run)
        ok = atomic_folder_create(&out, folder, err) && fill_folder(&job, &out, options->threads, err) &&
             atomic_folder_commit(&out, err);
    safe_writer_free(job.writer);
    atomic_folder_discard(&out);
    free(job.stored.items);
    arena_free(&job.mem);
    return ok;
}
