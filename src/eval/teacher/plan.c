#include "eval/teacher/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "corpus/leakage.h"
#include "corpus/self_corpus.h"

enum {
    PROMPT_SHARE = 8, /* the first eighth of a corpus's passage has too little context to be scored */
    LEAST_PIECE = 2,
};

/* A stretch of one document. One that starts inside it is given a BOS of its own, if the model has one. */
typedef struct piece {
    size_t start;
    int size;
    bool needs_bos;
} piece;

typedef ARRAY(piece) piece_list;

static bool cut_documents(const corpus *text, bool adds_bos, int length, piece_list *out, size_t *total) {
    for (size_t i = 0; i < text->starts.count; i++) {
        size_t start = text->starts.items[i];
        size_t end = i + 1 < text->starts.count ? text->starts.items[i + 1] : text->tokens.count;
        for (size_t at = start; end - at >= LEAST_PIECE;) {
            piece next = {.start = at, .needs_bos = adds_bos && at > start};
            next.size = (int)MIN(end - at, (size_t)length - next.needs_bos);
            if (!array_push(out, next))
                return false;
            at += (size_t)next.size;
            *total += (size_t)next.size + next.needs_bos;
        }
    }
    return true;
}

static bool copy_piece(passage *out, piece from, const corpus *text, int32_t bos, arena *mem) {
    int length = from.size + from.needs_bos;
    *out = (passage){ARENA_NEW(mem, int32_t, (size_t)length), length, MAX(length / PROMPT_SHARE, 1)};
    if (!out->tokens)
        return false;
    out->tokens[0] = bos;
    memcpy(out->tokens + from.needs_bos, text->tokens.items + from.start,
           (size_t)from.size * sizeof(int32_t));
    return true;
}

static bool keep_unused(teacher_plan *plan, piece from, const corpus *text) {
    token_list *unused = &plan->unused;
    if (!array_reserve(unused, unused->count + (size_t)from.size))
        return false;
    memcpy(unused->items + unused->count, text->tokens.items + from.start,
           (size_t)from.size * sizeof(int32_t));
    unused->count += (size_t)from.size;
    return true;
}

static bool plan_from_corpus(teacher_plan *plan, const tokenizer *tok, const corpus *text, int tokens,
                             int length, error *err) {
    piece_list pieces = {0};
    size_t total = 0;
    bool ok = cut_documents(text, tokenizer_adds_bos(tok), length, &pieces, &total);
    if (ok && total) {
        plan->count = MIN(MAX(pieces.count * (size_t)tokens / total, 1), pieces.count);
        plan->passages = ARENA_NEW(&plan->mem, passage, plan->count);
        ok = plan->passages != NULL;
    }
    for (size_t i = 0, taken = 0; ok && i < pieces.count; i++) {
        if (taken < plan->count && i == taken * pieces.count / plan->count)
            ok = copy_piece(&plan->passages[taken++], pieces.items[i], text, tokenizer_bos(tok), &plan->mem);
        else
            ok = keep_unused(plan, pieces.items[i], text);
    }
    free(pieces.items);
    if (!ok)
        return fail_memory(err);
    return total || fail(err, "the corpus has no text of two tokens or more; give a longer one");
}

bool teacher_plan_make(teacher_plan *plan, const reference *ref, const corpus *text, int tokens, int length,
                       error *err) {
    const model_shape *shape = &ref->model->shape;
    *plan = (teacher_plan){.vocabulary = shape->vocabulary, .width = shape->width};
    if (shape->context < 2 * CONTINUATION_TOKENS)
        return fail(err, "the model's context of %d tokens is too short to measure it", shape->context);
    length = MIN(MIN(length, tokens), shape->context);
    if (text)
        return plan_from_corpus(plan, ref->tok, text, tokens, length, err);
    plan->passages = self_corpus_for_evaluation(ref, length, tokens / length, &plan->mem, err);
    plan->count = plan->passages ? (size_t)(tokens / length) : 0;
    return plan->passages != NULL;
}

void teacher_plan_free(teacher_plan *plan) {
    free(plan->unused.items);
    arena_free(&plan->mem);
    *plan = (teacher_plan){0};
}

bool teacher_plan_exclude(teacher_plan *plan, const int32_t *tokens, size_t count, size_t *dropped,
                          error *err) {
    metadata record = {0};
    leakage_record(&record, tokens, count);
    int *leaked = ARENA_NEW(&plan->mem, int, plan->count);
    bool ok = (leaked && !record.failed) || fail_memory(err);
    size_t all = plan->count;
    /* With fewer passages, a span may stop counting as boilerplate. */
    for (size_t before = 0; ok && before != plan->count;) {
        before = plan->count;
        ok = leakage_count(&record, plan->passages, before, leaked, err);
        plan->count = 0;
        for (size_t i = 0; ok && i < before; i++)
            if (!leaked[i])
                plan->passages[plan->count++] = plan->passages[i];
    }
    meta_free(&record);
    *dropped = all - plan->count;
    return ok &&
           (plan->count ||
            fail(err, "all the evaluation text is in the calibration text too; give a more varied corpus"));
}

bool teacher_plan_hash(const teacher_plan *plan, digest *out, error *err) {
    sha256 hash = {0};
    for (const passage *p = plan->passages; p < plan->passages + plan->count; p++) {
        int32_t sizes[] = {p->length, p->prompt};
        sha256_add(&hash, sizes, sizeof sizes);
        sha256_add(&hash, p->tokens, (size_t)p->length * sizeof *p->tokens);
    }
    return sha256_finish(&hash, out, err);
}

bool teacher_plan_spelling(const teacher_plan *plan, const tokenizer *tok, digest *out, error *err) {
    sha256 hash = {0};
    for (const passage *p = plan->passages; p < plan->passages + plan->count; p++) {
        for (int i = 0; i < p->length; i++) {
            meta_string bytes = tokenizer_bytes(tok, p->tokens[i]);
            sha256_add(&hash, bytes.data, bytes.size);
            sha256_add(&hash, "", 1);
        }
    }
    return sha256_finish(&hash, out, err);
}

int teacher_plan_context(const teacher_plan *plan) {
    int context = 0;
    for (const passage *p = plan->passages; p < plan->passages + plan->count; p++)
        context = MAX(context, MAX(p->length, p->prompt + CONTINUATION_TOKENS));
    return context;
}

int32_t *teacher_plan_continue(const teacher_plan *plan, backend *runner, arena *mem, error *err) {
    passage *list = ARENA_NEW(mem, passage, plan->count);
    int32_t *out = ARENA_NEW(mem, int32_t, plan->count * CONTINUATION_TOKENS);
    bool ok = list && out;
    for (size_t i = 0; ok && i < plan->count; i++) {
        int prompt = plan->passages[i].prompt, length = prompt + CONTINUATION_TOKENS;
        list[i] = (passage){ARENA_NEW(mem, int32_t, (size_t)length), length, prompt};
        ok = list[i].tokens != NULL;
        if (ok)
            memcpy(list[i].tokens, plan->passages[i].tokens, (size_t)prompt * sizeof(int32_t));
    }
    const writing_rule greedy = {.label = "continuing the prompts", .how = {.top_p = 1}};
    if (!(ok || fail_memory(err)) || !passes_write(runner, list, plan->count, &greedy, err))
        return NULL;
    for (size_t i = 0; i < plan->count; i++)
        memcpy(out + i * CONTINUATION_TOKENS, list[i].tokens + plan->passages[i].prompt,
               CONTINUATION_TOKENS * sizeof *out);
    return out;
}
