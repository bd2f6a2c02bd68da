/* The tokens that calibration reads. */
#pragma once

#include "base/arena.h"
#include "convert/text_record.h"
#include "corpus/varied.h"

enum {
    CALIBRATION_LENGTH = 512,     /* tokens in a sequence, unless the context or the corpus is short */
    CALIBRATION_TOKENS = 1 << 15, /* by default */
    CALIBRATION_LEAST_SEQUENCES = 2,
    CALIBRATION_LEAST_TOKENS = 256,
};

/* `count` sequences of `length` tokens, end to end. The first `fitted` are the corpus's and then the varied
 * text's. The others are held out, to measure with: each kind in turn, starting a new sequence. */
typedef struct calibration_text {
    const int32_t *tokens;
    int length, count, fitted;
    int from_corpus;          /* sequences, fitted or not */
    int held_out[TEXT_KINDS]; /* tokens; zeros fill up a kind's last sequence */
} calibration_text;

/* Every eighth sequence of a corpus is held out, so that both sets see each part of a mixed corpus. */
static inline bool is_held_out(size_t index, size_t count) {
    return (count - 1 - index) % 8 == 0;
}

/* How many of a corpus's sequences are not. */
static inline int fitted_count(int count) {
    return count - (count + 7) / 8;
}

/* What --calibration-tokens limits: all but the held-out varied text. */
static inline int calibration_tokens(calibration_text text) {
    return text.fitted * text.length + text.held_out[KIND_CORPUS];
}

/* The index of a kind's first held-out token. */
size_t held_out_start(calibration_text text, text_kind kind);

/* Sets all but the tokens, for a corpus of this size. The varied text gets up to half of them. Fails if they
 * are too few, or if the model that `meta` describes cannot be calibrated. */
bool calibration_shape(calibration_text *out, const metadata *meta, size_t corpus_tokens, size_t most_tokens,
                       const varied_corpus *varied, error *err);
/* Gives a shape its tokens, taken from all over the corpus. */
bool calibration_cut(calibration_text *shape, const token_list *corpus_tokens, const varied_corpus *varied,
                     const tokenizer *tok, arena *mem, error *err);
/* Fills an empty list with the sorted windows of the sequences that are not held out. */
bool calibration_windows(window_list *out, calibration_text text, error *err);
