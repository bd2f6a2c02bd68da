#include "corpus/sequences.h"

#include <string.h>

#include "base/util.h"
#include "convert/reference.h"
#include "corpus/overlap.h"

size_t held_out_start(calibration_text text, text_kind kind) {
    int sequences = text.fitted;
    for (text_kind earlier = 0; earlier < kind; earlier++)
        sequences += CEIL_DIV(text.held_out[earlier], text.length);
    return (size_t)sequences * (size_t)text.length;
}

bool calibration_shape(calibration_text *out, const metadata *meta, size_t corpus_tokens, size_t most_tokens,
                       const varied_corpus *varied, error *err) {
    model_shape shape = {0};
    if (!shape_from_metadata(&shape, meta, "the model", err) || !reference_check_predicts(&shape, err))
        return false;
    size_t own = MIN(MIN(corpus_tokens, most_tokens), INT32_MAX / 4);
    if (own < CALIBRATION_LEAST_TOKENS)
        return fail(
            err,
            "calibration needs at least %d tokens and by default uses %d, but there are %zu; give more text",
            CALIBRATION_LEAST_TOKENS, CALIBRATION_TOKENS, own);
    int offered = (int)MIN(varied_fitted_tokens(varied), own), total = (int)MIN(own + offered, most_tokens);
    int length = MIN(MIN(CALIBRATION_LENGTH, shape.context), total / 8);
    /* In such a sequence an indexer leaves nothing out. */
    length = shape.latent.top_k ? MIN(length, MAX(shape.latent.top_k, 2)) : length;
    int mixed_in = MIN(total / 2, offered) / length;
    int from_corpus = MIN(total / length - mixed_in, (int)own / length);
    *out = (calibration_text){
        .length = length, .fitted = fitted_count(from_corpus) + mixed_in, .from_corpus = from_corpus};
    out->held_out[KIND_CORPUS] = (from_corpus - fitted_count(from_corpus)) * length;
    for (text_kind kind = KIND_CORPUS + 1; kind < TEXT_KINDS; kind++)
        out->held_out[kind] = (int)MIN(varied->held_out[kind].tokens.count, (size_t)length);
    out->count = (int)(held_out_start(*out, TEXT_KINDS) / (size_t)length);
    return true;
}

bool calibration_cut(calibration_text *shape, const token_list *corpus_tokens, const varied_corpus *varied,
                     const tokenizer *tok, arena *mem, error *err) {
    size_t length = (size_t)shape->length, count = (size_t)shape->from_corpus;
    int32_t *tokens = ARENA_NEW(mem, int32_t, ((size_t)shape->count * length));
    if (!tokens)
        return fail_memory(err);
    shape->tokens = tokens;
    size_t fitted = 0, held = (size_t)shape->fitted;
    for (size_t i = 0; i < count; i++)
        memcpy(tokens + length * (is_held_out(i, count) ? held++ : fitted++),
               corpus_tokens->items + corpus_tokens->count / count * i, length * sizeof *tokens);
    varied_take_fitted(varied, tokens + fitted * length, ((size_t)shape->fitted - fitted) * length);
    for (text_kind kind = KIND_CORPUS + 1; kind < TEXT_KINDS; kind++)
        varied_take_held_out(varied, kind, tokens + held_out_start(*shape, kind),
                             (size_t)shape->held_out[kind]);
    for (size_t i = 0; tokenizer_adds_bos(tok) && i < (size_t)shape->count; i++)
        tokens[i * length] = tokenizer_bos(tok);
    return true;
}

bool calibration_windows(window_list *out, calibration_text text, error *err) {
    size_t length = (size_t)text.length;
    for (size_t i = 0; i < (size_t)text.fitted; i++)
        if (!windows_add(out, text.tokens + i * length, length, err))
            return false;
    windows_sort(out);
    return true;
}
