/* The model card of `convert --ladder`: a README.md with each file's KL by kind of text, and a plot of that.
 */
#pragma once

#include "calibrate/calibrate.h"

/* Fails if the card could not be written, or would replace one that ingot did not write. */
bool ladder_card_check(const char *folder, arena *mem, error *err);

/* `labels` and `results` have an item for each output, and those are in `folder`. */
bool ladder_card_write(const char *folder, const conversion *c, const char *const *labels,
                       const calibration_result *results, calibration_text text, error *err);
