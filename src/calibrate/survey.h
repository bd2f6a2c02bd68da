/* What the backward pass of sensitivity.h learns of one sublayer's weights. */
#pragma once

#include "calibrate/backward.h"
#include "calibrate/sensitivity.h"

/* Takes the pass back through a sublayer, and fills in its tensors. Failures go to the compute. */
void survey_sublayer(sensitivity *out, const sensitivity_job *job, backward_pass *pass, size_t index);
