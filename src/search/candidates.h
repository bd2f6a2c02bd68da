/* Making and measuring the files that `ingot auto` chooses from. */
#pragma once

#include "convert/source.h"
#include "eval/contract/contract.h"
#include "search/workspace.h"

typedef struct candidate_search {
    workspace *space;
    const source *src;
    const char *lossless_type; /* the quant that keeps the source's weights */
    const char *mmproj_path;   /* or NULL */
    const contract *terms;
    backend_options backend;
    int most_calibrated;
    /* The results: the paths of the receipts, and a JSON array of sentences on what had to be left out. */
    path_list receipts;
    json_t *notes;
} candidate_search;

/* The usual quants first, and then calibrated files that aim just inside the contract. Files and sound
 * receipts that the folder has already are used as they are. */
bool candidates_search(candidate_search *s, error *err);
