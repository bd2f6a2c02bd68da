/* Terms for null, booleans, numbers and strings. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "grammar/lexeme.h"
#include "grammar/schema/compiler.h"

#define WHOLE "-?(0|[1-9]\\d*)"

/* Exponents stop short of what would overflow a double. */
static const char *number_syntax(unsigned types) {
    if (types == TYPE_INTEGER)
        return WHOLE;
    if (types == TYPE_FRACTION)
        return WHOLE "\\.\\d*[1-9]\\d*|-?[1-9](\\.\\d+)?[eE]-(0?[1-9]|[1-9]\\d)";
    return WHOLE "(\\.\\d+)?([eE][+-]?\\d\\d?)?|-?\\d(\\.\\d+)?[eE](-\\d{3}|\\+?([0-2]\\d\\d|30[0-7]))";
}

static term build_numbers(compiler *c, const shape *s, unsigned types) {
    const char *syntax = number_syntax(types);
    const dfa *set = compiler_regex(c, (meta_string){syntax, strlen(syntax)}, REGEX_WHOLE, NULL);
    set = dfa_intersect(c->alloc, set, numbers_within(c->alloc, s->min, false));
    set = dfa_intersect(c->alloc, set, numbers_within(c->alloc, s->max, true));
    set = dfa_intersect(c->alloc, set, numbers_in_step(c->alloc, s->step, types != TYPE_INTEGER));
    budget_require(c->cost, set != NULL);
    /* Rounding to a double must not turn a fraction into an integer, or move a multiple off its step. */
    bool delicate = types == TYPE_FRACTION || (types != TYPE_INTEGER && s->step.units);
    term numbers = term_text(c->store, set, false, 0, delicate ? NUMBER_EXACT_DIGITS : NUMBER_LENGTH_LIMIT);
    return delicate && types == TYPE_NUMBER ? term_or(c->store, numbers, build_numbers(c, s, TYPE_INTEGER))
                                            : numbers;
}

static term emit_numbers(compiler *c, const shape *s) {
    unsigned types = s->types & TYPE_NUMBER;
    /* Where the limits keep integers out, the syntax need not, and so allows exponents and more digits. */
    if (types == TYPE_FRACTION && ceill(s->min.value) > s->max.value)
        types = TYPE_NUMBER;
    char key[2 * NUMBER_LENGTH_LIMIT + 160];
    if (types == TYPE_INTEGER && limit_compare(s->min, s->max) == 0 && !s->step.units) {
        if (s->min.digits)
            return term_literal(c->store, s->min.digits, strlen(s->min.digits));
        if (fabsl(s->min.value) < 1e30L)
            return term_literal(c->store, key, (size_t)snprintf(key, sizeof key, "%.0Lf", s->min.value));
    }
    int size = snprintf(key, sizeof key, "%u %La %La %.*s %.*s %u %u", types, s->min.value, s->max.value,
                        NUMBER_LENGTH_LIMIT + 2, s->min.digits ? s->min.digits : "", NUMBER_LENGTH_LIMIT + 2,
                        s->max.digits ? s->max.digits : "", s->step.units, s->step.decimals);
    term *known = compiler_memo(c, MEMO_NUMBERS, key, (size_t)size, sizeof *known);
    if (known && !*known)
        *known = build_numbers(c, s, types);
    return known ? *known : TERM_DEAD;
}

term emit_scalars(compiler *c, const shape *s, const notation *how) {
    term value = spell_constants(c, s->types, how);
    if (s->types & TYPE_NUMBER)
        value = term_or(c->store, value, emit_numbers(c, s));
    if (s->types & TYPE_STRING)
        value = term_or(c->store, value, spell_strings(c, s->strings, s->length, how));
    return value;
}
