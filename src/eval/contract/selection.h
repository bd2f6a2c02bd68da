/* Picking the fastest file that is shown to meet a contract. */
#pragma once

#include "eval/contract/contract.h"

/* The verdict that `ingot select --json` prints: the candidates that pass, by rank, and then the others, the
 * nearest miss first. That none passes is no failure here. Receipts that differ in an identity which the
 * contract leaves open cannot be compared, and that is one. */
json_t *selection_decide(const contract *c, const char *const *receipt_paths, size_t count, error *err);

/* Fails, naming the nearest miss, unless the verdict has a winner. */
bool selection_check_winner(const json_t *verdict, error *err);
