/* Text that the source model writes itself, for when the user gives none. With one model and numerical
 * profile it is always the same. The two parts start from different prompts. */
#pragma once

#include "convert/reference.h"
#include "engine/passes.h"

/* Appends `count` sequences of exactly `length` tokens. Those that calibration will hold out have prompts of
 * their own. A new prompt follows wherever the model ends a text. */
bool self_corpus_for_calibration(const reference *ref, int length, int count, token_list *out, error *err);

/* `count` passages in `mem`, each a prompt and the model's text up to its end token or `length` tokens. */
passage *self_corpus_for_evaluation(const reference *ref, int length, int count, arena *mem, error *err);
