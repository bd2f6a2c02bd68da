/* Expressions, with Jinja's precedence. From loosest to tightest: if, or, and, not, comparisons, + and -, ~,
 * multiplication, **, filters and tests, signs, and then calls, attributes and subscripts. */
#include "base/util.h"
#include "jinja/parser.h"

enum {
    LEVEL_COMPARE,
    LEVEL_SUM,
    LEVEL_CONCATENATE,
    LEVEL_PRODUCT,
    LEVEL_POWER,
};

static const struct {
    const char *word;
    int level;
} operators[] = {
    [OPERATOR_ADD] = {"+", LEVEL_SUM},
    [OPERATOR_SUBTRACT] = {"-", LEVEL_SUM},
    [OPERATOR_CONCATENATE] = {"~", LEVEL_CONCATENATE},
    [OPERATOR_MULTIPLY] = {"*", LEVEL_PRODUCT},
    [OPERATOR_DIVIDE] = {"/", LEVEL_PRODUCT},
    [OPERATOR_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
    [OPERATOR_MODULO] = {"%", LEVEL_PRODUCT},
    [OPERATOR_POWER] = {"**", LEVEL_POWER},
    [OPERATOR_EQUAL] = {"==", LEVEL_COMPARE},
    [OPERATOR_NOT_EQUAL] = {"!=", LEVEL_COMPARE},
    [OPERATOR_LESS] = {"<", LEVEL_COMPARE},
    [OPERATOR_LESS_EQUAL] = {"<=", LEVEL_COMPARE},
    [OPERATOR_GREATER] = {">", LEVEL_COMPARE},
    [OPERATOR_GREATER_EQUAL] = {">=", LEVEL_COMPARE},
    [OPERATOR_IN] = {"in", LEVEL_COMPARE},
    [OPERATOR_NOT_IN] = {"not", LEVEL_COMPARE},
};

static node *constant(parser *p, node_kind kind, value content) {
    node *n = parser_node(p, kind, NULL);
    n->constant = content;
    return n;
}

static bool is_string(lexeme token) {
    return token.kind == LEXEME_LITERAL && token.content.kind == VALUE_STRING;
}

/* Adjacent string literals are concatenated. */
static node *parse_literal(parser *p) {
    node *n = constant(p, NODE_LITERAL, p->current.content);
    if (!is_string(parser_advance(p)) || !is_string(p->current))
        return n;
    n = parser_node(p, NODE_BINARY, n);
    n->op = OPERATOR_CONCATENATE;
    parser_descend(p);
    n->arguments = parse_literal(p);
    p->depth--;
    return n;
}

static node *parse_name(parser *p) {
    if (parser_accept(p, "true") || parser_accept(p, "True"))
        return constant(p, NODE_LITERAL, value_bool(true));
    if (parser_accept(p, "false") || parser_accept(p, "False"))
        return constant(p, NODE_LITERAL, value_bool(false));
    if (parser_accept(p, "none") || parser_accept(p, "None"))
        return constant(p, NODE_LITERAL, value_empty(VALUE_NONE));
    p->uses |= parser_sees(p, "varargs")  ? NODE_USES_VARARGS
               : parser_sees(p, "kwargs") ? NODE_USES_KWARGS
               : parser_sees(p, "caller") ? NODE_USES_CALLER
                                          : 0;
    return constant(p, NODE_NAME, parser_advance(p).content);
}

/* Whether another item comes before `closer`. Takes the comma before it, or the closer. */
static bool has_item(parser *p, bool is_first, const char *closer) {
    if (!is_first && !parser_accept(p, ",")) {
        parser_expect(p, closer);
        return false;
    }
    return !parser_accept(p, closer);
}

static node *parse_collection(parser *p, node_kind kind, const char *closer) {
    node *n = parser_node(p, kind, NULL);
    for (node **tail = &n->arguments; has_item(p, tail == &n->arguments, closer); tail = &(*tail)->next) {
        *tail = parser_expression(p);
        if (kind == NODE_DICT) {
            parser_expect(p, ":");
            tail = &(*tail)->next;
            *tail = parser_expression(p);
        }
    }
    return n;
}

static node *parse_primary(parser *p) {
    if (p->current.kind == LEXEME_LITERAL)
        return parse_literal(p);
    if (p->current.kind == LEXEME_NAME)
        return parse_name(p);
    if (parser_accept(p, "["))
        return parse_collection(p, NODE_LIST, "]");
    if (parser_accept(p, "{"))
        return parse_collection(p, NODE_DICT, "}");
    if (!parser_accept(p, "("))
        parser_reject(p, "an expression");
    node *inner = parser_sees(p, ")") ? parser_node(p, NODE_TUPLE, NULL) : parser_tuple(p, true);
    parser_expect(p, ")");
    return inner;
}

static node *parse_argument(parser *p) {
    node *n;
    if (parser_accept(p, "*")) {
        n = parser_node(p, NODE_SPREAD, NULL);
    } else if (parser_accept(p, "**")) {
        n = parser_node(p, NODE_SPREAD_DICT, NULL);
    } else if (p->ahead.kind == LEXEME_SYMBOL && value_is_word(p->ahead.content, "=")) {
        n = constant(p, NODE_KEYWORD, parser_expect_name(p));
        parser_advance(p);
    } else {
        return parser_expression(p);
    }
    n->subject = parser_expression(p);
    return n;
}

/* The opening parenthesis has been read. */
static node *parse_arguments(parser *p, node *call) {
    for (node **tail = &call->arguments; has_item(p, tail == &call->arguments, ")"); tail = &(*tail)->next)
        *tail = parse_argument(p);
    return call;
}

static node *parse_bound(parser *p) {
    if (parser_sees(p, ":") || parser_sees(p, "]"))
        return constant(p, NODE_LITERAL, value_empty(VALUE_NONE));
    return parser_expression(p);
}

/* The opening bracket has been read. */
static node *parse_subscript(parser *p, node *subject) {
    node *n = parser_node(p, NODE_SUBSCRIPT, subject);
    n->arguments = parse_bound(p);
    if (parser_accept(p, ":")) {
        n->kind = NODE_SLICE;
        n->arguments->next = parse_bound(p);
        parser_accept(p, ":");
        n->arguments->next->next = parse_bound(p);
    }
    parser_expect(p, "]");
    return n;
}

/* The dot has been read. */
static node *parse_attribute(parser *p, node *subject) {
    node *n = parser_node(p, NODE_ATTRIBUTE, subject);
    n->constant = p->current.content.kind == VALUE_INT ? parser_advance(p).content : parser_expect_name(p);
    return n;
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (parser_accept(p, "."))
            n = parse_attribute(p, n);
        else if (parser_accept(p, "["))
            n = parse_subscript(p, n);
        else if (parser_accept(p, "("))
            n = parse_arguments(p, parser_node(p, NODE_CALL, n));
        else
            return n;
    }
}

node *parser_filters(parser *p, node *subject) {
    do {
        subject = parser_node(p, NODE_FILTER, subject);
        subject->constant = parser_expect_name(p);
        subject->builtin = builtin_filter(subject->constant);
        if (parser_accept(p, "("))
            parse_arguments(p, subject);
    } while (parser_accept(p, "|"));
    return subject;
}

/* A test's one argument needs no parentheses: x is divisibleby 3. */
static bool sees_bare_argument(const parser *p) {
    if (p->current.kind == LEXEME_NAME)
        return !parser_sees(p, "else") && !parser_sees(p, "or") && !parser_sees(p, "and");
    return p->current.kind == LEXEME_LITERAL || parser_sees(p, "[") || parser_sees(p, "{");
}

/* The `is` has been read. */
static node *parse_test(parser *p, node *subject) {
    bool negated = parser_accept(p, "not");
    node *n = parser_node(p, NODE_TEST, subject);
    n->constant = parser_expect_name(p);
    n->builtin = builtin_test(n->constant);
    if (parser_accept(p, "("))
        parse_arguments(p, n);
    else if (sees_bare_argument(p))
        n->arguments = parse_postfix(p, parse_primary(p));
    return negated ? parser_node(p, NODE_NOT, n) : n;
}

static node *parse_signed(parser *p) {
    bool minus = parser_accept(p, "-");
    if (!minus && !parser_accept(p, "+"))
        return parse_postfix(p, parse_primary(p));
    parser_descend(p);
    node *n = parse_signed(p);
    p->depth--;
    return minus ? parser_node(p, NODE_NEGATE, n) : n;
}

static node *parse_filtered(parser *p) {
    node *n = parse_signed(p);
    for (;;) {
        if (parser_accept(p, "|"))
            n = parser_filters(p, n);
        else if (parser_accept(p, "is"))
            n = parse_test(p, n);
        else if (parser_accept(p, "("))
            n = parse_arguments(p, parser_node(p, NODE_CALL, n));
        else
            return n;
    }
}

/* Takes an operator of this level and gives its node, still without operands; or NULL. */
static node *accept_operator(parser *p, int level) {
    for (size_t op = 0; op < COUNT_OF(operators); op++) {
        if (operators[op].level != level || !parser_sees(p, operators[op].word))
            continue;
        node *n = parser_node(p, NODE_BINARY, NULL);
        n->op = (operator_kind)op;
        parser_advance(p);
        if (op == OPERATOR_NOT_IN)
            parser_expect(p, "in");
        return n;
    }
    return NULL;
}

static node *parse_binary(parser *p, int level) {
    if (level > LEVEL_POWER)
        return parse_filtered(p);
    node *left = parse_binary(p, level + 1);
    for (node *n; (n = accept_operator(p, level)); left = n) {
        n->subject = left;
        n->arguments = parse_binary(p, level + 1);
    }
    return left;
}

static node *parse_comparison(parser *p) {
    node *first = parse_binary(p, LEVEL_SUM), *links = NULL;
    for (node **tail = &links; (*tail = accept_operator(p, LEVEL_COMPARE)); tail = &(*tail)->next)
        (*tail)->arguments = parse_binary(p, LEVEL_SUM);
    if (!links)
        return first;
    node *n = parser_node(p, NODE_COMPARE, first);
    n->arguments = links;
    return n;
}

static node *parse_not(parser *p) {
    parser_descend(p);
    node *n = parser_accept(p, "not") ? parser_node(p, NODE_NOT, parse_not(p)) : parse_comparison(p);
    p->depth--;
    return n;
}

/* `kind` is NODE_OR or NODE_AND. */
static node *parse_logic(parser *p, node_kind kind) {
    node *n = kind == NODE_OR ? parse_logic(p, NODE_AND) : parse_not(p);
    while (parser_accept(p, kind == NODE_OR ? "or" : "and")) {
        n = parser_node(p, kind, n);
        n->arguments = kind == NODE_OR ? parse_logic(p, NODE_AND) : parse_not(p);
    }
    return n;
}

node *parser_expression(parser *p) {
    node *n = parse_logic(p, NODE_OR);
    while (parser_accept(p, "if")) {
        n = parser_node(p, NODE_CHOICE, n);
        n->condition = parse_logic(p, NODE_OR);
        parser_descend(p);
        n->otherwise = parser_accept(p, "else") ? parser_expression(p) : NULL;
        p->depth--;
    }
    return n;
}

node *parser_tuple(parser *p, bool choices) {
    node *last = choices ? parser_expression(p) : parse_logic(p, NODE_OR);
    if (!parser_sees(p, ","))
        return last;
    node *tuple = parser_node(p, NODE_TUPLE, NULL);
    tuple->arguments = last;
    while (parser_accept(p, ",") && !parser_sees(p, ")") && !parser_sees(p, "}}") && !parser_sees(p, "%}"))
        last = last->next = choices ? parser_expression(p) : parse_logic(p, NODE_OR);
    return tuple;
}
