#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "base/util.h"
#include "grammar/digits.h"
#include "grammar/regex.h"

enum {
    GROUP_DEPTH_LIMIT = 100,
    /* What reading an item of a set gives instead of a code point. */
    ITEM_FAILED = -1,
    ITEM_CLASS = -2,
};

typedef struct parser {
    dfa_allocator alloc;
    const char *start, *at, *end;
    int depth;
    code_set set; /* the one being read */
    error *err;
} parser;

static void *refuse(const parser *p, const char *problem) {
    fail_as(p->err, ERROR_USAGE, "%s at byte %td of the regex", problem, p->at - p->start);
    return NULL;
}

static int32_t refuse_item(const parser *p, const char *problem) {
    refuse(p, problem);
    return ITEM_FAILED;
}

static bool take(parser *p, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(p->end - p->at) < size || memcmp(p->at, text, size) != 0)
        return false;
    p->at += size;
    return true;
}

static int32_t take_code(parser *p) {
    int32_t code;
    if (p->at == p->end)
        return refuse_item(p, "an unfinished set or escape");
    p->at += utf8_decode(p->at, (size_t)(p->end - p->at), &code);
    return code < 0 ? refuse_item(p, "invalid UTF-8") : code;
}

static regex_node *new_node(parser *p, regex_kind kind, regex_node *child) {
    regex_node *node = BUDGET_NEW(p->alloc.cost, p->alloc.mem, regex_node, 1);
    if (node)
        *node = (regex_node){.kind = kind, .child = child};
    return node;
}

/* Adds the general categories whose names begin with `name`, such as "L" or "Lu". */
static void add_categories(code_set *set, const char *name, size_t size, budget *cost) {
    if (!budget_spend(cost, CODE_LAST / 2))
        return;
    int32_t first = 0;
    for (int32_t code = 0; code <= CODE_LAST; code++) {
        if (code < CODE_LAST && utf8proc_category(code + 1) == utf8proc_category(code))
            continue;
        if (!strncmp(utf8proc_category_string(code), name, size))
            code_set_add(set, first, code, cost);
        first = code + 1;
    }
}

static bool read_property(parser *p, code_set *set) {
    const char *close = take(p, "{") ? memchr(p->at, '}', (size_t)(p->end - p->at)) : NULL;
    if (!close)
        return false;
    bool letter = take(p, "Letter}");
    if (letter || close - p->at == 1 || close - p->at == 2)
        add_categories(set, letter ? "L" : p->at, letter ? 1 : (size_t)(close - p->at), p->alloc.cost);
    p->at = close + 1;
    return set->count > 0;
}

static int32_t read_class(parser *p, int letter) {
    static const code_range digits[] = {{'0', '9'}, {0}};
    static const code_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0}};
    static const code_range spaces[] = {
        {'\t', '\r'},
        {' ', ' '},
        {0xa0, 0xa0},
        {0x1680, 0x1680},
        {0x2000, 0x200a},
        {0x2028, 0x2029},
        {0x202f, 0x202f},
        {0x205f, 0x205f},
        {0x3000, 0x3000},
        {0xfeff, 0xfeff},
        {0},
    };
    code_set class = {0};
    int kind = tolower(letter);
    if (kind == 'p' && !read_property(p, &class))
        return refuse_item(p, "a Unicode property that is no general category, such as \\p{Lu},");
    for (const code_range *r = kind == 'd'   ? digits
                               : kind == 'w' ? word
                                             : spaces;
         kind != 'p' && r->last; r++)
        code_set_add(&class, r->first, r->last, p->alloc.cost);
    if (kind != letter)
        code_set_invert(&class, CODE_LAST, p->alloc.cost);
    for (size_t i = 0; i < class.count; i++)
        code_set_add(&p->set, class.items[i].first, class.items[i].last, p->alloc.cost);
    free(class.items);
    return ITEM_CLASS;
}

static int32_t read_unicode_escape(parser *p) {
    if (take(p, "{")) {
        const char *close = memchr(p->at, '}', (size_t)MIN(p->end - p->at, 9));
        int32_t code = close && close > p->at ? read_hex(&p->at, p->end, (int)(close - p->at)) : -1;
        return code <= CODE_LAST && take(p, "}") ? code : -1;
    }
    int32_t code = read_hex(&p->at, p->end, 4);
    const char *after = p->at;
    if (code >= SURROGATE_FIRST && code < SURROGATE_LOW && take(p, "\\u")) {
        int32_t low = read_hex(&p->at, p->end, 4);
        if (low >= SURROGATE_LOW && low <= SURROGATE_LAST)
            return 0x10000 + ((code - SURROGATE_FIRST) << 10) + low - SURROGATE_LOW;
    }
    p->at = after;
    return code;
}

/* Reads a character, or adds a class such as \d to the set. */
static int32_t read_item(parser *p, bool in_brackets) {
    static const char letters[] = "0tnvfr", codes[] = "\0\t\n\v\f\r";
    bool escaped = take(p, "\\");
    int32_t code = take_code(p);
    if (!escaped || code < 0 || code > 'z' || !isalnum(code))
        return code;
    if (strchr(letters, code))
        return codes[strchr(letters, code) - letters];
    if (strchr("dDwWsSpP", code))
        return read_class(p, code);
    if (code == 'b' || code == 'B')
        return in_brackets && code == 'b' ? '\b' : refuse_item(p, "a word boundary, which is not supported,");
    if (code == 'c' && p->at < p->end && isalpha((uint8_t)*p->at))
        return *p->at++ & 31;
    if (isdigit(code) || code == 'k')
        return refuse_item(p, "a backreference, which is not supported,");
    code = code == 'x' ? read_hex(&p->at, p->end, 2) : code == 'u' ? read_unicode_escape(p) : -1;
    return code < 0 ? refuse_item(p, "a bad escape") : code;
}

static bool read_brackets(parser *p) {
    bool inverted = take(p, "^");
    while (!take(p, "]")) {
        int32_t first = read_item(p, true), last = first;
        if (first >= 0 && p->end - p->at > 1 && p->at[1] != ']' && take(p, "-"))
            last = read_item(p, true);
        if (last == ITEM_FAILED || p->alloc.cost->spent)
            return false;
        if (first == ITEM_CLASS)
            continue;
        if (last == ITEM_CLASS) { /* [a-\d] holds a hyphen */
            code_set_add(&p->set, '-', '-', p->alloc.cost);
            last = first;
        }
        if (last < first)
            return refuse(p, "a range out of order");
        code_set_add(&p->set, first, last, p->alloc.cost);
    }
    if (inverted)
        code_set_invert(&p->set, CODE_LAST, p->alloc.cost);
    return true;
}

static bool read_set(parser *p) {
    if (take(p, "["))
        return read_brackets(p);
    if (take(p, ".")) {
        code_set_add(&p->set, '\n', '\n', p->alloc.cost);
        code_set_add(&p->set, '\r', '\r', p->alloc.cost);
        code_set_add(&p->set, 0x2028, 0x2029, p->alloc.cost);
        code_set_invert(&p->set, CODE_LAST, p->alloc.cost);
        return true;
    }
    int32_t code = read_item(p, false);
    if (code >= 0)
        code_set_add(&p->set, code, code, p->alloc.cost);
    return code != ITEM_FAILED;
}

static regex_node *parse_set(parser *p) {
    p->set.count = 0;
    if (!read_set(p))
        return NULL;
    code_set_tidy(&p->set);
    regex_node *node = new_node(p, REGEX_SET, NULL);
    code_range *ranges = BUDGET_NEW(p->alloc.cost, p->alloc.mem, code_range, p->set.count);
    if (!node || !ranges)
        return NULL;
    for (size_t i = 0; i < p->set.count; i++)
        ranges[i] = p->set.items[i];
    node->ranges = ranges;
    node->range_count = p->set.count;
    return node;
}

static regex_node *parse_choice(parser *p);

static regex_node *parse_group(parser *p) {
    regex_kind kind = take(p, "?=") ? REGEX_AHEAD : take(p, "?!") ? REGEX_NOT_AHEAD : REGEX_SEQUENCE;
    if (take(p, "?<=") || take(p, "?<!"))
        return refuse(p, "a lookbehind, which is not supported,");
    if (take(p, "?<") || take(p, "?P<")) {
        while (p->at < p->end && !take(p, ">"))
            p->at++;
    } else if (!take(p, "?:") && take(p, "?")) {
        return refuse(p, "a group with flags, which is not supported,");
    }
    if (++p->depth > GROUP_DEPTH_LIMIT)
        return refuse(p, "groups nested too deeply");
    regex_node *inside = parse_choice(p);
    p->depth--;
    if (inside && !take(p, ")"))
        return refuse(p, "a missing )");
    return inside ? new_node(p, kind, inside) : NULL;
}

static bool read_counts(const char **at, const char *end, uint32_t *min, uint32_t *max) {
    const char *next = *at;
    if (next == end || *next++ != '{' || !read_count(&next, end, min))
        return false;
    *max = *min;
    if (next < end && *next == ',') {
        next++;
        *max = UNBOUNDED;
        read_count(&next, end, max);
    }
    if (next == end || *next != '}')
        return false;
    *at = next + 1;
    return true;
}

static bool read_quantifier(parser *p, uint32_t *min, uint32_t *max) {
    if (read_counts(&p->at, p->end, min, max))
        return true;
    if (p->at == p->end || !*p->at || !strchr("*+?", *p->at))
        return false;
    *min = *p->at == '+';
    *max = *p->at++ == '?' ? 1 : UNBOUNDED;
    return true;
}

static regex_node *parse_repeat(parser *p) {
    uint32_t min, max;
    if (read_quantifier(p, &min, &max))
        return refuse(p, "nothing to repeat");
    if (take(p, "{,"))
        return refuse(p, "{,n}, which dialects read differently (write {0,n}),");
    regex_node *atom = take(p, "(")   ? parse_group(p)
                       : take(p, "^") ? new_node(p, REGEX_BEGIN, NULL)
                       : take(p, "$") ? new_node(p, REGEX_END, NULL)
                                      : parse_set(p);
    if (!atom || !read_quantifier(p, &min, &max))
        return atom;
    if (min > max)
        return refuse(p, "counts out of order");
    take(p, "?"); /* laziness does not change what can match */
    regex_node *repeat = new_node(p, REGEX_REPEAT, atom);
    if (repeat) {
        repeat->min = min;
        repeat->max = max;
    }
    return repeat;
}

static bool adopt(regex_node *parent, regex_node *child) {
    if (!parent || !child)
        return false;
    child->previous = parent->child;
    parent->child = child;
    return true;
}

static regex_node *parse_choice(parser *p) {
    regex_node *choice = new_node(p, REGEX_CHOICE, NULL);
    do {
        if (!adopt(choice, new_node(p, REGEX_SEQUENCE, NULL)))
            return NULL;
        while (p->at < p->end && *p->at != '|' && *p->at != ')')
            if (!adopt(choice->child, parse_repeat(p)))
                return NULL;
    } while (take(p, "|"));
    return choice;
}

regex_node *regex_parse(dfa_allocator alloc, const char *pattern, size_t size, error *err) {
    parser p = {.alloc = alloc, .start = pattern, .at = pattern, .end = pattern + size, .err = err};
    regex_node *root = parse_choice(&p);
    free(p.set.items);
    return root && p.at < p.end ? refuse(&p, "an unmatched )") : root;
}
