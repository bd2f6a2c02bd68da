#include "corpus/sequences.h"

#include <string.h>

#include "base/util.h"
#include "convert/reference.h"
#include "corpus/overlap.h"

bool calibration_shape(calibration_text *out, const metadata *meta, size_t tokens, error *err) {
    model_shape shape = {0};
    if (!shape_from_metadata(&shape, meta, "the model", err) || !reference_check_predicts(&shape, err))
        return false;
    if (tokens < CALIBRATION_LEAST_TOKENS)
        return fail(
            err,
            "calibration needs at least %d tokens and by default uses %d, but there are %zu; give more text",
            CALIBRATION_LEAST_TOKENS, CALIBRATION_TOKENS, tokens);
    int total = (int)MIN(tokens, INT32_MAX), length = MIN(MIN(CALIBRATION_LENGTH, shape.context), total / 8);
    *out = (calibration_text){.length = length, .count = total / length};
    return true;
}

bool calibration_cut(calibration_text *out, const corpus *text, const tokenizer *tok, const metadata *meta,
                     size_t most_tokens, arena *mem, error *err) {
    if (!calibration_shape(out, meta, MIN(text->tokens.count, most_tokens), err))
        return false;
    size_t length = (size_t)out->length, count = (size_t)out->count;
    int32_t *tokens = ARENA_NEW(mem, int32_t, count * length);
    if (!tokens)
        return fail_memory(err);
    out->tokens = tokens;
    size_t fitted = 0, held = (size_t)fitted_count(*out);
    for (size_t i = 0; i < count; i++) {
        int32_t *sequence = tokens + length * (is_held_out(i, count) ? held++ : fitted++);
        memcpy(sequence, text->tokens.items + text->tokens.count / count * i, length * sizeof *sequence);
        if (tokenizer_adds_bos(tok))
            sequence[0] = tokenizer_bos(tok);
    }
    return true;
}

bool calibration_windows(window_list *out, calibration_text text, error *err) {
    size_t length = (size_t)text.length;
    for (size_t i = 0; i < (size_t)fitted_count(text); i++)
        if (!windows_add(out, text.tokens + i * length, length, err))
            return false;
    windows_sort(out);
    return true;
}
