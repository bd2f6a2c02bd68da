/* Letter case as Python has it, including the mappings that change a text's length. */
#include <utf8proc.h>

#include "base/utf8.h"
#include "base/util.h"
#include "jinja/str.h"

enum {
    CAPITAL_DOTTED_I = 0x130,
    CAPITAL_SIGMA = 0x3a3,
    FINAL_SIGMA = 0x3c2,
};

static bool is_cased(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL ||
           category == UTF8PROC_CATEGORY_LT;
}

static void write_lower(buffer *out, int32_t code, bool ends_word) {
    if (code == CAPITAL_DOTTED_I)
        buffer_puts(out, "i\u0307");
    else
        utf8_append(out, code == CAPITAL_SIGMA && ends_word ? FINAL_SIGMA : utf8proc_tolower(code));
}

/* utf8proc maps one character to one. Those that become several (ß, ligatures) fold to the same letters. */
static void write_upper(buffer *out, int32_t code, bool title) {
    int32_t folded[4];
    utf8proc_ssize_t count = utf8proc_decompose_char(code, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > (utf8proc_ssize_t)COUNT_OF(folded) ||
        utf8proc_category(code) == UTF8PROC_CATEGORY_LU) {
        folded[0] = code;
        count = 1;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++)
        utf8_append(out, !title ? utf8proc_toupper(folded[i]) : i ? folded[i] : utf8proc_totitle(folded[i]));
}

/* `before` is the character before this one, or -1. */
static bool goes_up(str_casing casing, int32_t before) {
    switch (casing) {
    case CASE_CAPITALIZE:
        return before < 0;
    case CASE_TITLE:
        return before < 0 || !is_cased(before);
    case CASE_WORDS:
        return before < 0 || str_is_space(before) || (before > 0 && before < 0x80 && strchr("-({[<", before));
    default:
        return casing == CASE_UPPER;
    }
}

value str_change_case(interpreter *interp, value s, str_casing casing) {
    value out = value_literal("");
    int32_t before = -1;
    for (size_t at = 0, next; at < s.count; at = next) {
        int32_t code = str_code(s, at);
        next = str_next(s, at);
        if (goes_up(casing, before))
            write_upper(&interp->scratch, code, casing == CASE_CAPITALIZE || casing == CASE_TITLE);
        else
            write_lower(&interp->scratch, code,
                        before >= 0 && is_cased(before) && (next == s.count || !is_cased(str_code(s, next))));
        str_take_scratch(interp, &out, str_is_masked(s, at));
        before = code;
    }
    out.markup = s.markup;
    return out;
}

bool str_has_case(interpreter *interp, value s, str_casing casing) {
    utf8proc_category_t wanted = casing == CASE_UPPER ? UTF8PROC_CATEGORY_LU : UTF8PROC_CATEGORY_LL;
    bool found = false;
    interpreter_spend(interp, s.count);
    for (size_t at = 0; at < s.count; at = str_next(s, at)) {
        int32_t code = str_code(s, at);
        if (is_cased(code) && utf8proc_category(code) != wanted)
            return false;
        found = found || is_cased(code);
    }
    return found;
}
