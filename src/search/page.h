/* The report of `ingot auto`: one HTML file that needs nothing else, and runs no script. */
#pragma once

#include "eval/contract/contract.h"

/* `verdict` is selection_decide()'s, and `notes` an array of sentences. Reads the verdict's receipts. */
bool page_write(const char *path, const contract *terms, const json_t *verdict, const json_t *notes,
                error *err);
