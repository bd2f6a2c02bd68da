#include "grammar/gbnf.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "grammar/chars.h"
#include "grammar/digits.h"
#include "grammar/interner.h"

enum {
    GROUP_DEPTH_LIMIT = 100,
};

typedef struct rule {
    term self;
    const char *place; /* its definition, or else its first use */
    bool defined;
} rule;

typedef struct parser {
    term_store *store;
    const tokenizer *tok;
    const char *start, *at, *end;
    int depth;
    interner names;
    ARRAY(rule) rules; /* numbered as `names` */
    bool refused;
    error *err;
} parser;

/* Also marks the budget as spent, so that every loop of the parser ends. */
static term refuse(parser *p, const char *problem) {
    if (!p->store->cost.spent) {
        size_t line = 1, column = 1;
        for (const char *c = p->start; c < p->at; c++) {
            line += *c == '\n';
            column = *c == '\n' ? 1 : column + ((*c & 0xc0) != 0x80);
        }
        fail_as(p->err, ERROR_USAGE, "line %zu, column %zu of the grammar: %s", line, column, problem);
        p->refused = p->store->cost.spent = true;
    }
    return TERM_DEAD;
}

static void refuse_rule(parser *p, size_t id, const char *problem) {
    error message;
    fail(&message, "rule '%.100s' %s", (const char *)p->names.entries.items[id].key, problem);
    p->at = p->rules.items[id].place;
    refuse(p, message.message);
}

static bool going(const parser *p) {
    return p->at < p->end && !p->store->cost.spent;
}

static bool take(parser *p, char c) {
    bool found = going(p) && *p->at == c;
    p->at += found;
    return found;
}

static void skip_space(parser *p) {
    for (bool comment = false; p->at < p->end; p->at++) {
        comment = *p->at == '#' || (comment && *p->at != '\n' && *p->at != '\r');
        if (!comment && !isspace((uint8_t)*p->at))
            break;
    }
}

static meta_string read_name(parser *p) {
    const char *start = p->at;
    while (p->at < p->end && (isalnum((uint8_t)*p->at) || *p->at == '-' || *p->at == '_'))
        p->at++;
    return (meta_string){start, (size_t)(p->at - start)};
}

/* Reads "name ::=" if that is next; otherwise the name is empty. */
static meta_string read_heading(parser *p) {
    meta_string name = read_name(p);
    skip_space(p);
    if (name.size && take(p, ':') && take(p, ':') && take(p, '='))
        return name;
    p->at = name.data;
    return (meta_string){name.data, 0};
}

/* The pointer lasts until the next call. */
static rule *find_rule(parser *p, meta_string name) {
    uint32_t id;
    if (!intern(&p->names, name.data, name.size, &id))
        return NULL;
    if (id == p->rules.count &&
        !budget_got(&p->store->cost, array_push(&p->rules, (rule){term_rule(p->store), name.data, false})))
        return NULL;
    return &p->rules.items[id];
}

static int32_t read_code(parser *p) {
    int32_t code = -1;
    if (!take(p, '\\')) {
        if (going(p))
            p->at += utf8_decode(p->at, (size_t)(p->end - p->at), &code);
    } else if (take(p, 'x') || take(p, 'u') || take(p, 'U')) {
        code = read_hex(&p->at, p->end, p->at[-1] == 'x' ? 2 : p->at[-1] == 'u' ? 4 : 8);
    } else if (going(p) && ispunct((uint8_t)*p->at)) {
        code = (uint8_t)*p->at++;
    } else {
        code = take(p, 'n') ? '\n' : take(p, 'r') ? '\r' : take(p, 't') ? '\t' : -1;
    }
    if (code >= 0 && code <= CODE_LAST)
        return code;
    refuse(p, going(p) ? "a bad escape, or invalid UTF-8" : "a quote or bracket is not closed");
    return 0;
}

static term parse_literal(parser *p) {
    buffer text = {0};
    while (!take(p, '"') && budget_spend(&p->store->cost, 1)) {
        int32_t code = read_code(p);
        if (code >= SURROGATE_FIRST && code <= SURROGATE_LAST)
            refuse(p, "a surrogate is no character; write \\U and eight digits");
        utf8_append(&text, code);
    }
    budget_got(&p->store->cost, !text.failed);
    term literal = term_literal(p->store, text.data, text.size);
    buffer_free(&text);
    return literal;
}

/* Frees the set. */
static term choice_of_set(parser *p, code_set set, bool inverted, bool tokens) {
    code_set_tidy(&set);
    if (inverted)
        code_set_invert(&set, tokens ? TOKEN_LAST : CODE_LAST, &p->store->cost);
    size_t begun = choice_begin(p->store);
    for (size_t i = 0; i < set.count; i++) {
        code_range range = set.items[i];
        choice_add(p->store,
                   tokens ? term_symbols(p->store, SYMBOL_TOKEN + range.first, SYMBOL_TOKEN + range.last)
                          : term_char(p->store, CHAR_UTF8, range));
    }
    free(set.items);
    return choice_end(p->store, begun);
}

static term parse_class(parser *p) {
    code_set set = {0};
    bool inverted = take(p, '^');
    while (!take(p, ']') && !p->store->cost.spent) {
        int32_t first = read_code(p);
        int32_t last = p->end - p->at > 1 && p->at[1] != ']' && take(p, '-') ? read_code(p) : first;
        if (last < first)
            refuse(p, "a range is out of order");
        code_set_add(&set, first, last, &p->store->cost);
    }
    return choice_of_set(p, set, inverted, false);
}

static int32_t read_token_id(parser *p) {
    uint32_t id = UNBOUNDED;
    read_count(&p->at, p->end, &id);
    if (id < (p->tok ? tokenizer_size(p->tok) : TOKEN_LAST))
        return (int32_t)id;
    refuse(p, "expected the id of a token in the model's vocabulary");
    return 0;
}

static void read_token_ids(parser *p, code_set *ids) {
    do {
        skip_space(p);
        int32_t first = read_token_id(p);
        code_set_add(ids, first, take(p, '-') ? read_token_id(p) : first, &p->store->cost);
    } while (take(p, ','));
    if (!take(p, ']') || !take(p, '>'))
        refuse(p, "expected ]>");
}

static void read_token_name(parser *p, code_set *ids) {
    const char *name = p->at - 1, *close = memchr(name, '>', (size_t)(p->end - name));
    int32_t id = close && p->tok ? tokenizer_find(p->tok, name, (size_t)(close + 1 - name)) : TOKEN_NONE;
    if (id == TOKEN_NONE) {
        refuse(p,
               p->tok ? "the model has no such token; put text in quotes" : "a token's name needs a model");
        return;
    }
    code_set_add(ids, id, id, &p->store->cost);
    p->at = close + 1;
}

static term parse_tokens(parser *p) {
    code_set ids = {0};
    bool inverted = take(p, '!');
    if (!take(p, '<'))
        return refuse(p, "expected a rule's name, \"text\", [characters], (a group) or <a token>");
    (take(p, '[') ? read_token_ids : read_token_name)(p, &ids);
    return choice_of_set(p, ids, inverted, true);
}

static term parse_choice(parser *p);

static term parse_atom(parser *p) {
    if (take(p, '"'))
        return parse_literal(p);
    if (take(p, '['))
        return parse_class(p);
    if (take(p, '.'))
        return term_char(p->store, CHAR_UTF8, (code_range){0, CODE_LAST});
    if (take(p, '(')) {
        term inside =
            ++p->depth > GROUP_DEPTH_LIMIT ? refuse(p, "groups are nested too deeply") : parse_choice(p);
        p->depth--;
        return take(p, ')') ? inside : refuse(p, "expected )");
    }
    meta_string name = read_name(p);
    if (!name.size)
        return parse_tokens(p);
    const rule *named = find_rule(p, name);
    return named ? named->self : TERM_DEAD;
}

static bool read_spaced_count(parser *p, uint32_t *count) {
    skip_space(p);
    bool found = read_count(&p->at, p->end, count);
    skip_space(p);
    return found;
}

static term parse_counts(parser *p, term part) {
    uint32_t min = 0, max = UNBOUNDED;
    bool found = read_spaced_count(p, &min);
    if (take(p, ','))
        read_spaced_count(p, &max);
    else
        max = min;
    if (!found || min > max || !take(p, '}'))
        return refuse(p, "expected counts such as {2}, {2,} or {2,5}");
    return term_repeat(p->store, part, min, max);
}

static term parse_repeat(parser *p) {
    for (term part = parse_atom(p);;) {
        skip_space(p);
        if (take(p, '*') || take(p, '+') || take(p, '?'))
            part = term_repeat(p->store, part, p->at[-1] == '+', p->at[-1] == '?' ? 1 : UNBOUNDED);
        else if (take(p, '{'))
            part = parse_counts(p, part);
        else
            return part;
    }
}

/* A rule runs on to the next heading, so it may break its lines anywhere. */
static bool ends_sequence(parser *p) {
    skip_space(p);
    if (!going(p) || *p->at == '|' || *p->at == ')')
        return true;
    meta_string heading = read_heading(p);
    p->at = heading.data;
    return heading.size > 0;
}

static term parse_choice(parser *p) {
    ARRAY(term) parts = {0};
    size_t begun = choice_begin(p->store);
    do {
        parts.count = 0;
        while (!ends_sequence(p)) {
            term part = parse_repeat(p);
            budget_got(&p->store->cost, array_push(&parts, part));
        }
        choice_add(p->store, term_sequence(p->store, parts.items, parts.count));
    } while (take(p, '|'));
    free(parts.items);
    return choice_end(p->store, begun);
}

static void parse_rules(parser *p) {
    for (skip_space(p); going(p);) {
        meta_string name = read_heading(p);
        if (!name.size)
            refuse(p, *p->at == ')' ? "an unmatched )" : "expected a rule, as in: root ::= \"yes\" | \"no\"");
        rule *defined = find_rule(p, name);
        if (!defined)
            return;
        *defined = (rule){defined->self, name.data, true};
        term self = defined->self;
        term_set_rule(p->store, self, parse_choice(p));
    }
}

/* Whether a term matches the empty text or, with `any_text`, some text, given what is known of its parts. */
static bool has_match(term_store *store, term t, const bool *known, bool any_text) {
    term_node node = term_get(store, t);
    switch (node.kind) {
    case KIND_SEQUENCE:
        return known[node.left] && known[node.right];
    case KIND_CHOICE:
        return known[node.left] || known[node.right];
    case KIND_REPEAT:
        return !node.min || known[node.left];
    case KIND_RULE:
        return known[term_unfold(store, t)];
    default:
        return any_text;
    }
}

/* Computes has_match() as a fixed point, for the terms from `first` on. The caller frees the result. */
static bool *find_matches(term_store *store, term first, bool any_text) {
    size_t count = store->nodes.count;
    bool *known = calloc(count, sizeof *known), changed = budget_got(&store->cost, known != NULL);
    for (term t = 0; known && t < first; t++)
        known[t] = any_text ? t != TERM_DEAD : term_nullable(store, t);
    while (changed && budget_spend(&store->cost, (count - first) / 2)) {
        changed = false;
        for (term t = first; t < count; t++)
            if (!known[t] && has_match(store, t, known, any_text))
                changed = known[t] = true;
    }
    return known;
}

static void check_rules(parser *p, term first) {
    term_store *store = p->store;
    bool *ends = find_matches(store, first, true), *nullable = find_matches(store, first, false);
    for (size_t i = 0; i < p->rules.count && !store->cost.spent; i++)
        if (!p->rules.items[i].defined)
            refuse_rule(p, i, "is not defined");
    /* Blame the last rule that can never end, since earlier ones often just refer to it. */
    for (size_t i = p->rules.count; ends && i-- && !store->cost.spent;)
        if (!ends[p->rules.items[i].self])
            refuse_rule(p, i, "can never end; give it an alternative that does not recurse");
    for (term t = first; nullable && t < store->nodes.count; t++)
        store->nodes.items[t].nullable = nullable[t];
    free(ends);
    free(nullable);
    for (size_t i = p->rules.count; i-- && !store->cost.spent;)
        term_first(store, p->rules.items[i].self);
    for (size_t i = 0; store->left_recursive && i < p->rules.count; i++) {
        if (p->rules.items[i].self == store->left_recursive) {
            store->cost.spent = false;
            refuse_rule(p, i, "is left-recursive; rewrite it with * or +");
        }
    }
}

term gbnf_compile(term_store *store, const char *text, size_t size, const tokenizer *tok, error *err) {
    parser p = {store, tok, text, text, text + size, .names.cost = &store->cost, .err = err};
    term first = (term)store->nodes.count;
    rule *root = find_rule(&p, (meta_string){"root", 4});
    term start = root ? root->self : TERM_DEAD;
    if (root && budget_spend(&store->cost, size / 8)) {
        root->place = text;
        parse_rules(&p);
        check_rules(&p, first);
    }
    if (store->cost.spent && !p.refused)
        fail_as(err, ERROR_USAGE, "the grammar is too large or too deeply nested");
    interner_free(&p.names);
    free(p.rules.items);
    return store->cost.spent ? TERM_DEAD : start;
}
