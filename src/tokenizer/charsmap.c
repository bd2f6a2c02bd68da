/* The stored form is the trie's size in bytes as a u32, the trie in darts-clone's layout, and the
 * replacements. */
#include "tokenizer/charsmap.h"

#include <string.h>
#include <utf8proc.h>

#include "base/utf8.h"

enum {
    REPLACEMENT_LIMIT = 64, /* bounds how much a text can grow; NFKC's longest has 33 bytes */
    /* `tokenizers` looks a grapheme of up to this many bytes up whole, and a longer one by its characters. */
    LONGEST_WHOLE_GRAPHEME = 5,
};

/* A unit is either a node or, with this bit, the offset of a replacement. */
#define UNIT_IS_VALUE 0x80000000u
#define UNIT_HAS_VALUE 0x100u
#define UNIT_IS_FAR 0x200u

/* A node's child for a byte lies at its own index ^ this ^ the byte, and its value where byte 0 would. */
static size_t children_of(uint32_t unit) {
    return (size_t)(unit >> 10) << (unit & UNIT_IS_FAR ? 8 : 0);
}

static bool damaged(const char *how, error *err) {
    return fail(err, "the tokenizer's precompiled_charsmap is damaged: %s; download the model again", how);
}

static bool check_replacements(meta_string all, error *err) {
    if (all.data[all.size - 1] || utf8_valid_prefix(all.data, all.size) != all.size)
        return damaged("its replacements are not UTF-8 strings", err);
    for (size_t at = 0, size; at < all.size; at += size + 1) {
        size = strlen(all.data + at);
        if (size > REPLACEMENT_LIMIT)
            return damaged("a replacement is too long", err);
    }
    return true;
}

static bool check_values(const charsmap *map, size_t replacements_size, error *err) {
    for (size_t node = 0; node < map->unit_count; node++) {
        uint32_t unit = map->units[node];
        if (unit & UNIT_IS_VALUE || !(unit & UNIT_HAS_VALUE))
            continue;
        size_t leaf = node ^ children_of(unit);
        size_t offset = leaf < map->unit_count ? map->units[leaf] & ~UNIT_IS_VALUE : SIZE_MAX;
        if (offset >= replacements_size || (map->replacements[offset] & 0xc0) == 0x80)
            return damaged("a rule has no replacement", err);
    }
    return true;
}

bool charsmap_load(charsmap *map, meta_string stored, arena *mem, error *err) {
    uint32_t trie_size = 0;
    if (stored.size > sizeof trie_size)
        memcpy(&trie_size, stored.data, sizeof trie_size);
    if (!trie_size || trie_size % sizeof *map->units || trie_size >= stored.size - sizeof trie_size)
        return damaged("its trie does not fit it", err);
    size_t size = stored.size - sizeof trie_size;
    const char *copy = arena_copy(mem, stored.data + sizeof trie_size, size);
    if (!copy)
        return fail_memory(err);
    *map = (charsmap){(const uint32_t *)copy, trie_size / sizeof *map->units, copy + trie_size};
    meta_string replacements = {map->replacements, size - trie_size};
    return check_replacements(replacements, err) && check_values(map, replacements.size, err);
}

/* The replacement for the shortest prefix that has one, or NULL. */
static const char *look_up(const charsmap *map, const char *text, size_t size) {
    size_t node = map->unit_count ? children_of(map->units[0]) : 0;
    for (size_t at = 0; at < size && text[at]; at++) {
        node ^= (uint8_t)text[at];
        if (node >= map->unit_count || (map->units[node] & (UNIT_IS_VALUE | 0xff)) != (uint8_t)text[at])
            return NULL;
        uint32_t unit = map->units[node];
        node ^= children_of(unit);
        if (unit & UNIT_HAS_VALUE)
            return map->replacements + (map->units[node] & ~UNIT_IS_VALUE);
    }
    return NULL;
}

/* As in `tokenizers`, a rule for the first character of a short grapheme replaces all of it. */
static void apply_to_grapheme(const charsmap *map, const char *text, size_t size, buffer *out) {
    const char *whole = size <= LONGEST_WHOLE_GRAPHEME ? look_up(map, text, size) : NULL;
    if (whole) {
        buffer_puts(out, whole);
        return;
    }
    for (size_t at = 0, length; at < size; at += length) {
        int32_t code;
        length = utf8_decode(text + at, size - at, &code);
        const char *replacement = length < size ? look_up(map, text + at, length) : NULL;
        buffer_append(out, replacement ? replacement : text + at, replacement ? strlen(replacement) : length);
    }
}

void charsmap_apply(const charsmap *map, meta_string text, buffer *out) {
    buffer valid = {0};
    utf8_append_repaired(&valid, text.data, text.size, true);
    int32_t previous = 0, state = 0;
    size_t start = 0;
    for (size_t at = 0, length; at < valid.size; at += length) {
        int32_t code;
        length = utf8_decode(valid.data + at, valid.size - at, &code);
        if (at && utf8proc_grapheme_break_stateful(previous, code, &state)) {
            apply_to_grapheme(map, valid.data + start, at - start, out);
            start = at;
            state = 0;
        }
        previous = code;
    }
    apply_to_grapheme(map, buffer_text(&valid) + start, valid.size - start, out);
    out->failed = out->failed || valid.failed;
    buffer_free(&valid);
}
