/* The tokens that calibration reads. */
#pragma once

#include "base/arena.h"
#include "convert/text_record.h"
#include "corpus/corpus.h"

enum {
    CALIBRATION_LENGTH = 512,     /* tokens in a sequence, unless the context or the corpus is short */
    CALIBRATION_TOKENS = 1 << 15, /* by default */
    CALIBRATION_LEAST_SEQUENCES = 2,
    CALIBRATION_LEAST_TOKENS = 256,
};

/* `count` sequences of `length` tokens, end to end. The last eighth are held out, to measure with. */
typedef struct calibration_text {
    const int32_t *tokens;
    int length, count;
} calibration_text;

/* Every eighth sequence of a corpus is held out, so that both sets see each part of a mixed corpus. */
static inline bool is_held_out(size_t index, size_t count) {
    return (count - 1 - index) % 8 == 0;
}

/* The sequences before those that are held out. */
static inline int fitted_count(calibration_text text) {
    return text.count - (text.count + 7) / 8;
}

/* Sets the length and count for at most this many tokens. Fails if they are too few, or if the model that
 * `meta` describes cannot be calibrated. */
bool calibration_shape(calibration_text *out, const metadata *meta, size_t tokens, error *err);
/* calibration_shape(), and then takes the tokens from all over the corpus. */
bool calibration_cut(calibration_text *out, const corpus *text, const tokenizer *tok, const metadata *meta,
                     size_t most_tokens, arena *mem, error *err);
/* Fills an empty list with the sorted windows of the sequences that are not held out. */
bool calibration_windows(window_list *out, calibration_text text, error *err);
