#include "eval/teacher/file.h"

#include <inttypes.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "quant/quant.h"

#define MAGIC "INGOTTCH"
#define REMEDY "make it again with `ingot teacher --force`"

_Static_assert(sizeof(teacher_header) == 472, "the header is stored as it is, and must have no padding");

static uint64_t row_bytes(const teacher_terms *terms) {
    return (terms->vocabulary + terms->width) * sizeof(float);
}

static uint64_t rows_offset(const teacher_terms *terms) {
    return sizeof(teacher_header) + (2 * terms->passages + terms->tokens) * sizeof(int32_t);
}

static uint64_t continuation_bytes(const teacher_terms *terms) {
    return terms->passages * CONTINUATION_TOKENS * sizeof(int32_t);
}

static bool check_limit(const char *what, uint64_t value, uint64_t limit, const char *remedy, error *err) {
    return value <= limit ||
           fail(err, "the teacher would have %" PRIu64 " %s, but the limit is %" PRIu64 "; %s", value, what,
                limit, remedy);
}

static bool settle_terms(teacher_header *h, const teacher_plan *plan, teacher_limits limits, error *err) {
    teacher_terms *t = &h->terms;
    *t = (teacher_terms){.version = TEACHER_VERSION,
                         .continuation_tokens = CONTINUATION_TOKENS,
                         .limits = limits,
                         .vocabulary = (uint64_t)plan->vocabulary,
                         .width = (uint64_t)plan->width,
                         .passages = plan->count};
    memcpy(t->magic, MAGIC, sizeof t->magic);
    for (const passage *p = plan->passages; p < plan->passages + plan->count; p++) {
        t->tokens += (uint64_t)p->length;
        t->rows += (uint64_t)(p->length - p->prompt);
    }
    if (!checked_mul(t->rows, row_bytes(t), &t->size) ||
        !checked_add(t->size, rows_offset(t) + continuation_bytes(t) + sizeof(digest), &t->size))
        return fail(err, "the teacher would be larger than any file; lower --tokens");
    return check_limit("logits a row", t->vocabulary, limits.vocabulary, "raise --max-vocabulary", err) &&
           check_limit("rows", t->rows, limits.rows, "lower --tokens or raise --max-rows", err) &&
           check_limit("bytes", t->size, limits.bytes, "lower --tokens or raise --max-size", err) &&
           teacher_plan_hash(plan, &t->plan, err) && sha256_bytes(t, sizeof *t, &h->binding, err);
}

/* Whether a plan gives exactly the terms and the binding that the header has. */
static bool is_bound(const teacher_header *h, const teacher_plan *plan) {
    teacher_header again;
    return settle_terms(&again, plan, h->terms.limits, NULL) &&
           memcmp(&again, h, offsetof(teacher_header, origin)) == 0;
}

static bool verify_contents(const mapped_file *file, digest *identity, error *err) {
    uint64_t end = file->size - sizeof(digest);
    progress job = {.label = "verifying the teacher", .total = end};
    sha256 hash = {0};
    bool ok = sha256_add_file(&hash, file, end, &job, err);
    progress_end(&job);
    digest stored;
    if (!sha256_finish(&hash, identity, ok ? err : NULL) || !ok ||
        !file_read_at(file, end, &stored, sizeof stored, err))
        return false;
    return memcmp(&stored, identity, sizeof stored) == 0 ||
           fail(err, "%s: its contents do not match its checksum, so it was changed or damaged; " REMEDY,
                file->path);
}

bool teacher_reserve(teacher_writer *w, const char *path, const teacher_plan *plan, teacher_limits limits,
                     error *err) {
    *w = (teacher_writer){0};
    return settle_terms(&w->header, plan, limits, err) &&
           atomic_file_create(&w->file, path, w->header.terms.size, 0600, err);
}

static bool put(teacher_writer *w, const void *data, size_t size, error *err) {
    sha256_add(&w->hash, data, size);
    return atomic_file_write(&w->file, data, size, err);
}

bool teacher_begin(teacher_writer *w, const teacher_plan *plan, const teacher_origin *origin, error *err) {
    if (w->file.end || !is_bound(&w->header, plan))
        return fail(err, "%s: was reserved for another plan", w->file.path);
    w->header.origin = *origin;
    bool ok = put(w, &w->header, sizeof w->header, err);
    for (const passage *p = plan->passages; ok && p < plan->passages + plan->count; p++)
        ok = put(w, (int32_t[]){p->length, p->prompt}, 2 * sizeof(int32_t), err) &&
             put(w, p->tokens, (size_t)p->length * sizeof *p->tokens, err);
    return ok;
}

bool teacher_put_row(teacher_writer *w, const float *logits, const float *hidden, error *err) {
    const teacher_terms *terms = &w->header.terms;
    if (!w->file.end || w->rows == terms->rows)
        return fail(err, "%s: this row is not in its plan", w->file.path);
    if (!quant_all_finite(logits, terms->vocabulary) || !quant_all_finite(hidden, terms->width))
        return fail(err, "the source gives NaN or infinity, so it is damaged; download it again");
    w->rows++;
    return put(w, logits, terms->vocabulary * sizeof *logits, err) &&
           put(w, hidden, terms->width * sizeof *hidden, err);
}

bool teacher_publish(teacher_writer *w, const int32_t *continuations, bool replace, digest *identity,
                     error *err) {
    const teacher_terms *terms = &w->header.terms;
    if (w->rows != terms->rows)
        return fail(err, "%s: has %" PRIu64 " of its %" PRIu64 " rows", w->file.path, w->rows, terms->rows);
    const mapped_file written = {.path = w->file.path, .size = terms->size, .fd = w->file.fd};
    return put(w, continuations, continuation_bytes(terms), err) && sha256_finish(&w->hash, identity, err) &&
           atomic_file_write(&w->file, identity, sizeof *identity, err) &&
           verify_contents(&written, identity, err) && atomic_file_commit(&w->file, replace, err);
}

void teacher_discard(teacher_writer *w) {
    digest unused;
    if (w->hash.state)
        sha256_finish(&w->hash, &unused, NULL);
    atomic_file_discard(&w->file);
}

static bool read_header(teacher *t, error *err) {
    const mapped_file *file = &t->file;
    const teacher_terms *terms = &t->header.terms;
    if (!file_reject_lfs_pointer(file->path, file->data, file->size, err))
        return false;
    if (file->size < sizeof t->header + sizeof(digest) || memcmp(file->data, MAGIC, sizeof terms->magic) != 0)
        return fail(err, "%s: is not a teacher file; make one with `ingot teacher`", file->path);
    memcpy(&t->header, file->data, sizeof t->header);
    t->header.origin.name[sizeof t->header.origin.name - 1] = 0;
    t->header.origin.profile[sizeof t->header.origin.profile - 1] = 0;
    if (terms->version != TEACHER_VERSION)
        return fail(err, "%s: has format version %" PRIu32 ", but this ingot reads version %d; " REMEDY,
                    file->path, terms->version, TEACHER_VERSION);
    return terms->size == file->size || fail(err, "%s: has %zu bytes but should have %" PRIu64 "; " REMEDY,
                                             file->path, file->size, terms->size);
}

/* False if the words are not a plan. The passages point into them. */
static bool parse_plan(teacher_plan *plan, int32_t *words, size_t count) {
    const int32_t *end = words + count;
    for (passage *p = plan->passages; p < plan->passages + plan->count; p++) {
        if (end - words < 2)
            return false;
        *p = (passage){words + 2, words[0], words[1]};
        if (p->prompt < 1 || p->prompt >= p->length || p->length > MIN(end - p->tokens, MODEL_MAX_CONTEXT))
            return false;
        for (words += 2; words < p->tokens + p->length; words++)
            if (*words < 0 || *words >= plan->vocabulary)
                return false;
    }
    return true;
}

/* A checksum shows no damage, but anyone can compute one, so the contents are still not trusted. */
static bool read_plan(teacher *t, error *err) {
    const teacher_terms *terms = &t->header.terms;
    teacher_plan *plan = &t->plan;
    uint64_t size = terms->size;
    bool sane = terms->passages > 0 && terms->passages < size / CONTINUATION_TOKENS / sizeof(int32_t) &&
                terms->tokens < size && rows_offset(terms) < size && terms->vocabulary <= INT32_MAX &&
                terms->width <= INT32_MAX;
    if (sane) {
        size_t count = 2 * terms->passages + terms->tokens;
        *plan = (teacher_plan){
            .count = terms->passages, .vocabulary = (int)terms->vocabulary, .width = (int)terms->width};
        plan->passages = ARENA_NEW(&plan->mem, passage, plan->count);
        int32_t *words = ARENA_NEW(&plan->mem, int32_t, count);
        if (!plan->passages || !words)
            return fail_memory(err);
        if (!file_read_at(&t->file, sizeof t->header, words, count * sizeof *words, err))
            return false;
        sane = parse_plan(plan, words, count) && is_bound(&t->header, plan);
    }
    if (!sane)
        return fail(err, "%s: its plan does not match its header; " REMEDY, t->file.path);
    t->continuations = (const int32_t *)(t->file.data + size - sizeof(digest) - continuation_bytes(terms));
    return true;
}

bool teacher_open(teacher *t, const char *path, error *err) {
    *t = (teacher){0};
    return file_map(&t->file, path, err) && read_header(t, err) &&
           verify_contents(&t->file, &t->identity, err) && read_plan(t, err);
}

void teacher_close(teacher *t) {
    teacher_plan_free(&t->plan);
    file_unmap(&t->file);
}

bool teacher_read_row(const teacher *t, uint64_t row, float *out, error *err) {
    const teacher_terms *terms = &t->header.terms;
    return file_read_at(&t->file, rows_offset(terms) + row * row_bytes(terms), out, row_bytes(terms), err);
}
