#include "cli/sampling_flags.h"

#include "engine/dry.h"

#define FIELD(name) .offset = offsetof(request_defaults, name)

const option sampling_flag_group[] = {
    {"-n --max-tokens --n-predict --predict", "N", "the most tokens in a reply (default: -1, no limit)",
     OPTION_INT, FIELD(max_tokens), .min = -1, .max = INT_MAX},
    {"--temp --temperature", "T", "0 takes the most likely token (default: the model's, or 1)", OPTION_REAL,
     FIELD(temperature), .max = 100},
    {"--top-k", "K", "keep the K most likely tokens (default: the model's, or 0 for all)", OPTION_INT,
     FIELD(top_k), .max = INT_MAX},
    {"--top-p", "P", "keep this share of the probability (default: the model's, or 1)", OPTION_REAL,
     FIELD(top_p), .max = 1},
    {"--min-p", "P", "keep tokens P times as likely as the best (default: the model's, or 0)", OPTION_REAL,
     FIELD(min_p), .max = 1},
    {"--repeat-penalty", "X", "divide the logits of earlier tokens (default: the model's, or 1)", OPTION_REAL,
     FIELD(repetition_penalty), .min = 0.01, .max = 100},
    {"--repeat-last-n", "N", "how far back that looks (default: the model's, or -1 for all the way)",
     OPTION_INT, FIELD(repetition_window), .min = -1, .max = INT_MAX},
    {"--presence-penalty", "X", "subtract this from tokens that the reply has", OPTION_REAL,
     FIELD(presence_penalty), .min = -100, .max = 100},
    {"--frequency-penalty", "X", "the same, once for each time that it has them", OPTION_REAL,
     FIELD(frequency_penalty), .min = -100, .max = 100},
    {"--dry-multiplier", "X", "DRY: subtract this from a token that continues a repeat (default: 0, off)",
     OPTION_REAL, FIELD(dry_multiplier), .max = 100},
    {"--dry-base", "X", "times this for each further token of the repeat (default: 1.75)", OPTION_REAL,
     FIELD(dry_base), .min = 1, .max = 100},
    {"--dry-allowed-length", "N", "the longest repeat that is free (default: 2)", OPTION_INT,
     FIELD(dry_allowed_length), .min = 1, .max = DRY_LONGEST_REPEAT},
    {"--dry-penalty-last-n", "N", "how far back DRY looks (default: -1, all the way)", OPTION_INT,
     FIELD(dry_window), .min = -1, .max = INT_MAX},
    {"--xtc-probability", "P", "XTC: how often the top choices are removed (default: 0, never)", OPTION_REAL,
     FIELD(xtc_probability), .max = 1},
    {"--xtc-threshold", "P", "the probability of a top choice (default: 0.1)", OPTION_REAL,
     FIELD(xtc_threshold), .max = 1},
    {"-s --seed", "N", "the same seed gives the same reply (default: -1, a fresh one)", OPTION_LONG,
     FIELD(seed), .min = -1, .max = (double)INT64_MAX},
    {0},
};
