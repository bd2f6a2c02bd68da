#include "eval/teacher/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "corpus/overlap.h"
#include "corpus/self_corpus.h"
#include "eval/teacher/sampling.h"

bool teacher_plan_make(teacher_plan *plan, const reference *ref, const corpus *text, int tokens, int length,
                       error *err) {
    const model_shape *shape = &ref->model->shape;
    *plan = (teacher_plan){.vocabulary = shape->vocabulary, .width = shape->width};
    if (shape->context < 2 * CONTINUATION_TOKENS)
        return fail(err, "the model's context of %d tokens is too short to measure it", shape->context);
    length = MIN(MIN(length, tokens), shape->context);
    if (text)
        return sample_passages(plan, text, ref->tok, tokens, length, shape->context - CONTINUATION_TOKENS,
                               err);
    plan->passages = self_corpus_for_evaluation(ref, length, tokens / length, &plan->mem, err);
    plan->count = plan->passages ? (size_t)(tokens / length) : 0;
    return plan->passages != NULL;
}

void teacher_plan_free(teacher_plan *plan) {
    free(plan->unused.items);
    arena_free(&plan->mem);
    *plan = (teacher_plan){0};
}

bool teacher_plan_exclude(teacher_plan *plan, const window_list *calibration, size_t *dropped, error *err) {
    size_t all = plan->count;
    bool ok = true;
    /* With fewer passages, text that repeated may now count as leaked. */
    for (size_t before = 0; ok && before != plan->count;) {
        overlap points;
        before = plan->count;
        ok = overlap_find(&points, plan->passages, before, calibration, &plan->mem, err);
        plan->count = 0;
        for (size_t i = 0; ok && i < before; i++)
            if (!points.leaked[i])
                plan->passages[plan->count++] = plan->passages[i];
    }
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
