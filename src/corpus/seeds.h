/* The built-in prompts from which a model writes its own corpus. */
#pragma once

#include <stdbool.h>

typedef enum corpus_part {
    PART_CALIBRATION,
    PART_EVALUATION,
    PART_COUNT,
} corpus_part;

typedef struct seed_prompt {
    bool is_chat; /* a user's message, rather than the start of a document */
    const char *text;
} seed_prompt;

enum {
    SEED_COUNT = 24,
    HELD_OUT_SEED_COUNT = 8,
};

/* The parts share no prompt. Any four in a row are prose, a chat, code and a language other than English. */
extern const seed_prompt seed_prompts[PART_COUNT][SEED_COUNT];
/* For the sequences that calibration holds out; the same holds of them. */
extern const seed_prompt held_out_prompts[HELD_OUT_SEED_COUNT];
