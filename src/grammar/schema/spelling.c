/* How constants, strings and keys are written: as JSON, or in a notation. */
#include <string.h>

#include "base/util.h"
#include "grammar/chars.h"
#include "grammar/lexeme.h"
#include "grammar/schema/compiler.h"

static term word(compiler *c, const char *text) {
    return term_literal(c->store, text, strlen(text));
}

term spell_constants(compiler *c, unsigned types, const notation *how) {
    static const char *const json[] = {"null", "true", "false"}, *const python[] = {"None", "True", "False"};
    size_t begun = choice_begin(c->store);
    for (size_t i = 0; i < COUNT_OF(json); i++) {
        if (!(types & TYPE_NULL << i))
            continue;
        choice_add(c->store, word(c, json[i]));
        choice_add(c->store, how ? word(c, python[i]) : TERM_DEAD);
    }
    return choice_end(c->store, begun);
}

static term raw_set(compiler *c, const raw_text *form, const dfa *set, count_range length) {
    const dfa *key[] = {set, text_set(c->store, form->allowed)};
    const dfa **known = compiler_memo(c, MEMO_RAW_STRINGS, key, sizeof key, sizeof *known);
    if (known && !*known)
        *known = dfa_intersect(c->alloc, key[0], key[1]);
    term inside = term_text(c->store, known ? *known : NULL, false, length.min, length.max);
    return TERM_SEQUENCE(c->store, form->open, inside, form->close);
}

static term raw_literal(compiler *c, const raw_text *form, meta_string text) {
    if (!dfa_accepts(text_set(c->store, form->allowed), text.data, text.size))
        return TERM_DEAD;
    return TERM_SEQUENCE(c->store, form->open, term_literal(c->store, text.data, text.size), form->close);
}

term spell_strings(compiler *c, const dfa *set, count_range length, const notation *how) {
    if (how)
        return raw_set(c, &how->string, set, length);
    term quote = term_byte(c->store, '"');
    return TERM_SEQUENCE(c->store, quote, term_text(c->store, set, true, length.min, length.max), quote);
}

term spell_string(compiler *c, meta_string text, const notation *how) {
    return how ? raw_literal(c, &how->string, text) : term_json_string(c->store, text);
}

static term string_as_key(compiler *c, term string, const notation *how) {
    term space = how ? TERM_EMPTY : c->space;
    return TERM_SEQUENCE(c->store, string, space, term_byte(c->store, ':'), space);
}

/* Where a key may be a string, a raw key can't contain what ends a string either. */
term spell_key(compiler *c, meta_string name, const notation *how) {
    if (how && how->member_end)
        return raw_literal(c, &how->key, name);
    term quoted = string_as_key(c, spell_string(c, name, how), how);
    return how && quoted ? term_or(c->store, quoted, raw_literal(c, &how->key, name)) : quoted;
}

/* Nothing delimits a raw key but its end, so a slip after a property's name, or a space or a quote before it,
 * would pass for the start of some other key. Those keys are left out, which makes the model correct itself.
 */
static const dfa *without_slips(compiler *c, const shape *s, const dfa *keys, char key_end) {
    static const meta_string leads[] = {{" ", 1}, {"\n", 1}, {"\"", 1}};
    size_t count = key_end ? s->property_count : 0;
    meta_string *slips = COMPILER_NEW(c, meta_string, count + COUNT_OF(leads));
    if (!slips)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        meta_string name = name_text(c, s->properties[i].name);
        char *text = COMPILER_NEW(c, char, name.size + 1);
        if (!text)
            return NULL;
        memcpy(text, name.data, name.size);
        text[name.size] = key_end;
        slips[i] = (meta_string){text, name.size + 1};
    }
    memcpy(slips + count, leads, sizeof leads);
    return dfa_intersect(c->alloc, keys, dfa_without(c->alloc, slips, count + COUNT_OF(leads), true));
}

static term other_raw_keys(compiler *c, const shape *s, const dfa *keys, const notation *how) {
    count_range length = shape_any.length;
    const dfa *raw = without_slips(c, s, keys, how->key_end);
    if (how->member_end)
        return raw_set(c, &how->key, raw, length);
    raw = dfa_intersect(c->alloc, raw, text_set(c->store, how->string.allowed));
    return term_or(c->store, raw_set(c, &how->key, raw, length),
                   string_as_key(c, spell_strings(c, keys, length, how), how));
}

/* Shapes that have one set of other keys have the same properties, so the set is enough to find the term. */
term spell_other_keys(compiler *c, const shape *s, const dfa *keys, const notation *how) {
    if (!how)
        return string_as_key(c, spell_strings(c, keys, shape_any.length, NULL), NULL);
    term *known = compiler_memo(c, MEMO_RAW_KEYS, &keys, sizeof keys, sizeof *known);
    if (known && !*known)
        *known = other_raw_keys(c, s, keys, how);
    return known ? *known : TERM_DEAD;
}
