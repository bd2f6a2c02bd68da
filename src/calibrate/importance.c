#include "calibrate/importance.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "calibrate/input_sums.h"
#include "corpus/corpus.h"
#include "corpus/overlap.h"
#include "quant/quant.h"

enum {
    DEFAULT_CHUNK_SIZE = 512,
    OUTPUT_ROWS = 128, /* in a batch that computes logits, which are large */
};

typedef struct importance_run {
    model *model;
    backend *device;
    corpus text;
    int32_t bos; /* what each chunk begins with, or TOKEN_NONE */
    int chunk_size;
    size_t first_chunk, chunk_count;
    int32_t *counting; /* 0, 1, 2...: serves as the pages and as the output rows */
    input_sums *sums;  /* for each of the file's tensors */
    bool failed;
    arena mem;
} importance_run;

static void see_row(void *context, const tensor *weight, int expert, const float *input) {
    importance_run *c = context;
    input_sums *sums = &c->sums[weight - c->model->file->tensors];
    c->failed = c->failed || (!sums->squares && !input_sums_open(sums, weight, &c->mem));
    if (!c->failed)
        input_sums_add(sums, weight, expert, input);
}

static void see_input(void *context, const tensor *weight, const float *input, int rows) {
    for (int row = 0; row < rows; row++)
        see_row(context, weight, 0, input + row * weight->dims[0]);
}

static bool read_chunks(importance_run *c, const importance_options *options, error *err) {
    const gguf *file = c->model->file;
    tokenizer *tok = tokenizer_load(&file->meta, err);
    if (!tok)
        return fail_in(err, "%s", file->path);
    c->bos = tokenizer_adds_bos(tok) ? tokenizer_bos(tok) : TOKEN_NONE;
    bool ok = corpus_read(&c->text, options->corpora, options->corpus_count, tok, &file->meta,
                          options->parse_special, err);
    tokenizer_free(tok);
    if (!ok)
        return false;
    size_t whole = c->text.tokens.count / (size_t)c->chunk_size;
    c->first_chunk = (size_t)options->first_chunk;
    if (whole <= c->first_chunk)
        return fail(
            err, "%s: has %zu tokens, but chunks of %d need at least %zu; give more text, or a smaller -c%s",
            options->corpus_count > 1 ? "the corpus" : file_label(options->corpora[0]), c->text.tokens.count,
            c->chunk_size, (c->first_chunk + 1) * (size_t)c->chunk_size,
            c->first_chunk ? " or --from-chunk" : "");
    c->chunk_count =
        MIN(whole - c->first_chunk, options->max_chunks ? (size_t)options->max_chunks : SIZE_MAX);
    return true;
}

static bool start_device(importance_run *c, const importance_options *options, error *err) {
    backend_options settings = options->backend;
    settings.context = c->chunk_size;
    settings.cache_tokens = ROUND_UP(c->chunk_size, PAGE_TOKENS);
    settings.states = 1;
    settings.exact = true;
    if (options->with_output)
        settings.max_outputs = OUTPUT_ROWS;
    c->counting = ARENA_NEW(&c->mem, int32_t, c->chunk_size);
    c->sums = ARENA_NEW(&c->mem, input_sums, c->model->file->tensor_count);
    if (!c->counting || !c->sums)
        return fail_memory(err);
    for (int i = 0; i < c->chunk_size; i++)
        c->counting[i] = i;
    c->device = (options->with_output ? model_start : model_start_headless)(c->model, &settings, err);
    return c->device;
}

static bool run_chunk(importance_run *c, size_t index, bool with_output, progress *job, error *err) {
    int32_t *tokens = c->text.tokens.items + index * (size_t)c->chunk_size;
    if (c->bos != TOKEN_NONE)
        tokens[0] = c->bos;
    int step = with_output ? c->device->max_outputs : c->device->max_rows;
    for (int at = 0; at < c->chunk_size; at += step) {
        segment part = {.rows = MIN(step, c->chunk_size - at),
                        .position = at,
                        .pages = c->counting,
                        .length = c->chunk_size};
        batch work = {
            .segments = &part,
            .segment_count = 1,
            .rows = part.rows,
            .tokens = tokens + at,
            .outputs = c->counting,
            .output_count = with_output ? part.rows : 0,
            .tap = &(tap){.see = see_input, .see_expert = see_row, .context = c},
        };
        batch_result result;
        if (!c->device->calls->run(c->device, &work, &result, err) ||
            !progress_set(job, job->done + (uint64_t)part.rows, err))
            return false;
    }
    return !c->failed || fail_memory(err);
}

static bool run_chunks(importance_run *c, bool with_output, error *err) {
    progress job = {
        .label = "calibrating", .unit = "tokens", .total = c->chunk_count * (size_t)c->chunk_size};
    bool ok = progress_set(&job, 0, err);
    for (size_t i = 0; ok && i < c->chunk_count; i++)
        ok = run_chunk(c, c->first_chunk + i, with_output, &job, err);
    progress_end(&job);
    return ok;
}

static bool store_sums(imatrix *out, const importance_run *c, error *err) {
    const gguf *file = c->model->file;
    for (size_t i = 0; i < file->tensor_count; i++) {
        const tensor *t = file->by_name[i];
        const input_sums *sums = &c->sums[t - file->tensors];
        if (!sums->squares)
            continue;
        imatrix_entry *entry = input_sums_store(sums, t, out);
        if (!entry)
            return fail_memory(err);
        size_t count = entry->columns * entry->matrices, unreached = 0;
        for (size_t expert = 0; expert < entry->matrices; expert++)
            unreached += !sums->rows[expert];
        if (unreached)
            log_line(LOG_WARN,
                     "%s: the text never reached %zu of %zu experts; give more, or more varied, text",
                     t->name, unreached, entry->matrices);
        if (!quant_all_finite(entry->sums, count))
            return fail(err,
                        "%s: the input of tensor %s is NaN or infinite; the weights are damaged, or need "
                        "--device cpu --kv-type f32",
                        file->path, t->name);
    }
    out->chunk_count = (uint32_t)c->chunk_count;
    out->chunk_size = (uint32_t)c->chunk_size;
    return true;
}

/* The record's id is a hash of the sums. */
static bool record_text(imatrix *out, const importance_run *c, error *err) {
    size_t size = (size_t)c->chunk_size;
    sha256 hash = {0};
    for (const imatrix_entry *e = out->entries.items; e < out->entries.items + out->entries.count; e++)
        sha256_add(&hash, e->sums, e->columns * e->matrices * sizeof *e->sums);
    digest id;
    window_list windows = {0};
    bool ok = sha256_finish(&hash, &id, err) &&
              windows_add(&windows, c->text.tokens.items + c->first_chunk * size, c->chunk_count * size, err);
    if (ok) {
        text_record_save(&id, &windows);
        text_record_name(&out->notes, &id);
    }
    free(windows.items);
    return ok && (!out->notes.failed || fail_memory(err));
}

bool importance_measure(imatrix *out, model *m, const importance_options *options, error *err) {
    int asked = options->backend.context;
    importance_run c = {.model = m, .chunk_size = asked ? asked : MIN(m->shape.context, DEFAULT_CHUNK_SIZE)};
    *out = (imatrix){0};
    bool ok = read_chunks(&c, options, err) && start_device(&c, options, err) &&
              run_chunks(&c, options->with_output, err) && store_sums(out, &c, err) &&
              record_text(out, &c, err);
    backend_destroy(c.device);
    corpus_free(&c.text);
    arena_free(&c.mem);
    return ok;
}
