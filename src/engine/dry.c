#include "engine/dry.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

#define LARGEST_PENALTY 1e6f /* finite, so that a token which a grammar forces can still be sampled */

/* `starts` has, for each byte, a bit for each of the strings that begin with it. */
static bool holds_any(meta_string text, const meta_string *strings, const uint64_t starts[256]) {
    for (size_t at = 0; at < text.size; at++) {
        for (uint64_t left = starts[(uint8_t)text.data[at]]; left; left &= left - 1) {
            meta_string wanted = strings[__builtin_ctzll(left)];
            if (wanted.size <= text.size - at && memcmp(text.data + at, wanted.data, wanted.size) == 0)
                return true;
        }
    }
    return false;
}

static void add_token(uint64_t *set, int32_t token) {
    set[token / 64] |= UINT64_C(1) << token % 64;
}

uint64_t *dry_find_breakers(const tokenizer *tok, const meta_string *strings, size_t count, error *err) {
    static const meta_string usual[] = {{"\n", 1}, {":", 1}, {"\"", 1}, {"*", 1}};
    count = strings ? MIN(count, DRY_MAX_BREAKERS) : COUNT_OF(usual);
    strings = strings ? strings : usual;
    uint64_t starts[256] = {0}, *set = calloc(1, dry_breakers_size(tok));
    token_list spelled = {0};
    bool ok = set || fail_memory(err);
    for (size_t i = 0; ok && i < count; i++) {
        if (!strings[i].size)
            continue;
        starts[(uint8_t)strings[i].data[0]] |= UINT64_C(1) << i;
        spelled.count = 0;
        ok = tokenizer_encode(tok, strings[i].data, strings[i].size, (encode_options){.parse_special = true},
                              &spelled, err);
        if (ok && spelled.count > 1)
            add_token(set, spelled.items[spelled.count - 1]);
    }
    for (int32_t token = 0; ok && (size_t)token < tokenizer_size(tok); token++)
        if (holds_any(tokenizer_bytes(tok, token), strings, starts))
            add_token(set, token);
    free(spelled.items);
    if (ok)
        return set;
    free(set);
    return NULL;
}

/* A negative token stands for a part of an image. */
static bool breaks(const sampling *how, int32_t token) {
    return token < 0 || (how->dry_breakers && how->dry_breakers[token / 64] >> token % 64 & 1);
}

/* The Z algorithm, on the text read backwards: z[k] is how many tokens agree between the text's end and the
 * place k tokens before it. So the work grows with the window alone, even if every token is the same. */
void dry_find_repeats(const sampling *how, history past, dry_visitor *found, void *context) {
    int last = past.size + past.draft_size - 1, longest = 0;
    int window = how->dry_window ? MIN(how->dry_window, last + 1) : last + 1;
    while (longest < MIN(window, DRY_LONGEST_REPEAT) && !breaks(how, history_token(past, last - longest)))
        longest++;
    if (longest < how->dry_allowed_length)
        return;
    int z[DRY_LONGEST_REPEAT] = {0};
    for (int k = 1, start = 0, end = 0; k < window; k++) {
        int length = k < end ? MIN(z[k - start], end - k) : 0;
        while (length < longest && k + length < window &&
               history_token(past, last - length) == history_token(past, last - k - length))
            length++;
        if (k + length > end) {
            start = k;
            end = k + length;
        }
        if (k < DRY_LONGEST_REPEAT)
            z[k] = length;
        int32_t next = history_token(past, last - k + 1);
        if (length >= how->dry_allowed_length && !breaks(how, next))
            found(context, next, length);
    }
}

float dry_penalty(const sampling *how, int length) {
    return fminf(how->dry_multiplier * powf(how->dry_base, (float)(length - how->dry_allowed_length)),
                 LARGEST_PENALTY);
}
