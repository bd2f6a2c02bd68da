/* Printing what a contract makes of receipts. */
#pragma once

#include "base/json.h"

/* One indented line for each reason of a judgement. */
void verdict_print_reasons(const json_t *reasons);
/* The result of selection_decide(), as a table or as JSON. Fails if it has no winner. */
bool verdict_report(json_t *verdict, bool as_json, error *err);
