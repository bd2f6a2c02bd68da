/* What a teacher predicts: exact tokens, fixed before anything runs. Every token past a passage's prompt is a
 * prediction point, and every prompt gets a greedy continuation. */
#pragma once

#include "convert/reference.h"
#include "convert/text_record.h"
#include "corpus/corpus.h"
#include "engine/passes.h"

enum {
    CONTINUATION_TOKENS = 32,
    PLAN_DEFAULT_TOKENS = 4096,
    PLAN_DEFAULT_LENGTH = 256,
    PLAN_LEAST_LENGTH = 8,
    PLAN_MOST_TOKENS = 1 << 24,
};

/* A zeroed one is empty. */
typedef struct teacher_plan {
    passage *passages;
    size_t count;
    int vocabulary, width;
    token_list unused; /* the rest of the corpus, if there was one */
    arena mem;
} teacher_plan;

/* About `tokens` tokens in passages of up to `length`: from all over `text`, or if that is NULL written by
 * the model. Free the plan whether this succeeds or not. */
bool teacher_plan_make(teacher_plan *plan, const reference *ref, const corpus *text, int tokens, int length,
                       error *err);
void teacher_plan_free(teacher_plan *plan);

/* Drops the passages that have leaked into the calibration text, whose windows are sorted, and counts them.
 */
bool teacher_plan_exclude(teacher_plan *plan, const window_list *calibration, size_t *dropped, error *err);

bool teacher_plan_hash(const teacher_plan *plan, digest *out, error *err);
/* A hash of what the plan's tokens mean to this tokenizer. */
bool teacher_plan_spelling(const teacher_plan *plan, const tokenizer *tok, digest *out, error *err);
/* The positions that scoring and continuing it reach. */
int teacher_plan_context(const teacher_plan *plan);

/* Each prompt's greedy continuation, CONTINUATION_TOKENS apiece, in `mem`. An end token does not stop one. */
int32_t *teacher_plan_continue(const teacher_plan *plan, backend *runner, arena *mem, error *err);
