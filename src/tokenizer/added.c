#include "tokenizer/added.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tokenizer/keys.h"
#include "tokenizer/unicode.h"

static int compare_tokens(const void *left, const void *right) {
    const added_token *a = left, *b = right;
    int order = memcmp(a->text.data, b->text.data, MIN(a->text.size, b->text.size));
    if (order)
        return order;
    return a->text.size != b->text.size ? (int)a->text.size - (int)b->text.size : a->id - b->id;
}

void added_prepare(added_set *set) {
    if (set->tokens.count)
        qsort(set->tokens.items, set->tokens.count, sizeof(added_token), compare_tokens);
    for (size_t i = 0; i < set->tokens.count; i++)
        set->begins[(uint8_t)set->tokens.items[i].text.data[0]] = true;
}

/* Among sorted tokens that share `depth` bytes, the first whose next byte is `byte` or more. */
static const added_token *first_from(const added_token *low, const added_token *high, size_t depth,
                                     int byte) {
    while (low < high) {
        const added_token *middle = low + (high - low) / 2;
        if (middle->text.size > depth && (uint8_t)middle->text.data[depth] >= byte)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool touches_word(meta_string text, size_t start, size_t end) {
    int32_t before = UTF8_INVALID, after = UTF8_INVALID;
    if (start)
        unicode_decode_last(text.data, start, &before);
    if (end < text.size)
        utf8_decode(text.data + end, text.size - end, &after);
    return unicode_is_word(before) || unicode_is_word(after);
}

static const added_token *longest_at(const added_set *set, meta_string text, size_t start,
                                     encode_options options) {
    const added_token *low = set->tokens.items, *high = low + set->tokens.count, *best = NULL;
    bool allow_control = options.parse_special;
    for (size_t at = start; at < text.size && low < high; at++) {
        int byte = (uint8_t)text.data[at];
        low = first_from(low, high, at - start, byte);
        high = first_from(low, high, at - start, byte + 1);
        if (options.literal && options.literal[at])
            allow_control = false;
        if (low == high || start + low->text.size != at + 1 || (low->is_control && !allow_control))
            continue;
        if (!(low->matching & MATCH_WHOLE_WORD) || !touches_word(text, start, at + 1))
            best = low;
    }
    return best;
}

static added_match with_swallowed_space(const added_token *token, meta_string text, size_t from,
                                        size_t start) {
    added_match match = {start, start + token->text.size, token->id};
    int32_t code;
    while (token->matching & MATCH_STRIP_LEFT && match.start > from) {
        size_t length = unicode_decode_last(text.data + from, match.start - from, &code);
        if (!unicode_is_space(code))
            break;
        match.start -= length;
    }
    while (token->matching & MATCH_STRIP_RIGHT && match.end < text.size) {
        size_t length = utf8_decode(text.data + match.end, text.size - match.end, &code);
        if (!unicode_is_space(code))
            break;
        match.end += length;
    }
    return match;
}

added_match added_find(const added_set *set, meta_string text, size_t from, encode_options options) {
    for (size_t at = from; set->tokens.count && at < text.size; at++) {
        const added_token *token =
            set->begins[(uint8_t)text.data[at]] ? longest_at(set, text, at, options) : NULL;
        if (token)
            return with_swallowed_space(token, text, from, at);
    }
    return (added_match){text.size, text.size, TOKEN_NONE};
}
