/* Choosing the passages of a corpus that a teacher scores. */
#pragma once

#include "eval/teacher/plan.h"

/* Fills the plan's passages and `unused`: about `tokens` tokens, in passages of up to `length`, from all over
 * the text. What repeats anywhere in the corpus becomes prompt or is cut off. No prompt is longer than
 * `longest_prompt`. */
bool sample_passages(teacher_plan *plan, const corpus *text, const tokenizer *tok, int tokens, int length,
                     int longest_prompt, error *err);
