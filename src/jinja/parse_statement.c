/* Text, {{ outputs }} and {% tags %}. A tag's function starts after its name and stops before its last %}. */
#include "base/util.h"
#include "jinja/parser.h"

static node *parse_statements(parser *p);

/* Reads from the end of a tag into the tag that ends or divides its block. */
static node *parse_block(parser *p) {
    parser_accept(p, ":");
    parser_expect(p, "%}");
    parser_descend(p);
    node *body = parse_statements(p);
    p->depth--;
    return body;
}

/* A block that break and continue can't leave. */
static node *parse_block_outside_loop(parser *p, node *owner, const char *end) {
    bool in_loop = p->in_loop;
    p->in_loop = false;
    owner->body = parse_block(p);
    p->in_loop = in_loop;
    parser_expect(p, end);
    return owner;
}

static node *parse_target(parser *p);

static node *parse_single_target(parser *p) {
    if (parser_accept(p, "(")) {
        parser_descend(p);
        node *inner = parse_target(p);
        p->depth--;
        parser_expect(p, ")");
        return inner;
    }
    node *n = parser_node(p, NODE_NAME, NULL);
    n->constant = parser_expect_name(p);
    if (parser_accept(p, ".")) {
        n = parser_node(p, NODE_ATTRIBUTE, n);
        n->constant = parser_expect_name(p);
    }
    return n;
}

static node *parse_target(parser *p) {
    node *last = parse_single_target(p);
    if (!parser_sees(p, ","))
        return last;
    node *tuple = parser_node(p, NODE_TUPLE, NULL);
    tuple->arguments = last;
    while (parser_accept(p, ",") && !parser_sees(p, ")"))
        last = last->next = parse_single_target(p);
    return tuple;
}

static node *parse_if(parser *p) {
    node *first = NULL, **branch = &first;
    do {
        *branch = parser_node(p, NODE_IF, NULL);
        (*branch)->condition = parser_tuple(p, false);
        (*branch)->body = parse_block(p);
        branch = &(*branch)->otherwise;
    } while (parser_accept(p, "elif"));
    if (parser_accept(p, "else"))
        *branch = parse_block(p);
    parser_expect(p, "endif");
    return first;
}

static node *parse_for(parser *p) {
    node *n = parser_node(p, NODE_FOR, NULL);
    n->target = parse_target(p);
    parser_expect(p, "in");
    n->subject = parser_tuple(p, false);
    if (parser_accept(p, "if"))
        n->condition = parser_expression(p);
    if (parser_accept(p, "recursive"))
        n->flags = NODE_IS_RECURSIVE;
    bool in_loop = p->in_loop;
    p->in_loop = true;
    n->body = parse_block(p);
    p->in_loop = in_loop;
    if (parser_accept(p, "else"))
        n->otherwise = parse_block(p);
    parser_expect(p, "endfor");
    return n;
}

static node *parse_set(parser *p) {
    node *n = parser_node(p, NODE_SET, NULL);
    n->target = parse_target(p);
    if (parser_accept(p, "=")) {
        n->subject = parser_tuple(p, true);
        return n;
    }
    node *capture = parser_node(p, NODE_CAPTURE, NULL);
    n->subject = parser_accept(p, "|") ? parser_filters(p, capture) : capture;
    parse_block_outside_loop(p, capture, "endset");
    return n;
}

static node *parse_with(parser *p) {
    node *n = parser_node(p, NODE_WITH, NULL);
    for (node **tail = &n->arguments; !parser_sees(p, "%}"); tail = &(*tail)->next) {
        if (n->arguments)
            parser_expect(p, ",");
        *tail = parser_node(p, NODE_SET, NULL);
        (*tail)->target = parse_target(p);
        parser_expect(p, "=");
        (*tail)->subject = parser_expression(p);
    }
    n->body = parse_block(p);
    parser_expect(p, "endwith");
    return n;
}

static node *parse_filter(parser *p) {
    node *capture = parser_node(p, NODE_CAPTURE, NULL);
    node *n = parser_node(p, NODE_OUTPUT, parser_filters(p, capture));
    parse_block_outside_loop(p, capture, "endfilter");
    return n;
}

/* transformers' mark around the assistant's text, which matters only in training. */
static node *parse_generation(parser *p) {
    return parser_node(p, NODE_OUTPUT,
                       parse_block_outside_loop(p, parser_node(p, NODE_CAPTURE, NULL), "endgeneration"));
}

static void parse_parameters(parser *p, node *macro) {
    parser_expect(p, "(");
    for (node **tail = &macro->arguments; !parser_accept(p, ")"); tail = &(*tail)->next) {
        if (macro->arguments)
            parser_expect(p, ",");
        *tail = parser_node(p, NODE_KEYWORD, NULL);
        (*tail)->constant = parser_expect_name(p);
        if (parser_accept(p, "="))
            (*tail)->subject = parser_expression(p);
    }
}

static void parse_macro_body(parser *p, node *macro, const char *end) {
    unsigned outer = p->uses;
    p->uses = 0;
    parse_block_outside_loop(p, macro, end);
    macro->flags = p->uses;
    p->uses |= outer;
}

static node *parse_macro(parser *p) {
    node *macro = parser_node(p, NODE_MACRO, NULL), *n = parser_node(p, NODE_SET, macro);
    n->target = parser_node(p, NODE_NAME, NULL);
    n->target->constant = macro->constant = parser_expect_name(p);
    parse_parameters(p, macro);
    parse_macro_body(p, macro, "endmacro");
    return n;
}

static node *parse_call(parser *p) {
    node *macro = parser_node(p, NODE_MACRO, NULL), *caller = parser_node(p, NODE_KEYWORD, macro);
    caller->constant = macro->constant = value_literal("caller");
    if (parser_sees(p, "("))
        parse_parameters(p, macro);
    node *call = parser_expression(p), *n = parser_node(p, NODE_OUTPUT, call);
    if (call->kind != NODE_CALL)
        parser_reject(p, "a macro's arguments");
    caller->next = call->arguments;
    call->arguments = caller;
    parse_macro_body(p, macro, "endcall");
    return n;
}

static node *parse_jump(parser *p, node_kind kind) {
    if (!p->in_loop)
        interpreter_fail(&p->lex.interp, "break and continue must be directly inside a loop");
    return parser_node(p, kind, NULL);
}

/* NULL for a tag that starts no statement, such as endif; the enclosing block handles it. */
static node *parse_tag(parser *p) {
    static const struct {
        const char *name;
        node *(*parse)(parser *p);
    } tags[] = {
        {"if", parse_if},     {"for", parse_for},
        {"set", parse_set},   {"macro", parse_macro},
        {"call", parse_call}, {"filter", parse_filter},
        {"with", parse_with}, {"generation", parse_generation},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (parser_accept(p, tags[i].name))
            return tags[i].parse(p);
    if (parser_accept(p, "break"))
        return parse_jump(p, NODE_BREAK);
    return parser_accept(p, "continue") ? parse_jump(p, NODE_CONTINUE) : NULL;
}

/* Stops at the end of the template, or at the name of a tag that starts no statement. */
static node *parse_statements(parser *p) {
    node *first = NULL;
    for (node **tail = &first; p->current.kind != LEXEME_END; tail = &(*tail)->next) {
        if (p->current.kind == LEXEME_TEXT) {
            *tail = parser_node(p, NODE_OUTPUT, parser_node(p, NODE_LITERAL, NULL));
            (*tail)->subject->constant = parser_advance(p).content;
        } else if (parser_accept(p, "{{")) {
            *tail = parser_node(p, NODE_OUTPUT, parser_tuple(p, true));
            parser_expect(p, "}}");
        } else {
            parser_expect(p, "{%");
            if (p->current.kind != LEXEME_NAME)
                parser_reject(p, "the name of a tag");
            *tail = parse_tag(p);
            if (!*tail)
                break;
            parser_expect(p, "%}");
        }
    }
    return first;
}

static bool parse_template(parser *p, const char *source, size_t size, const node **out) {
    if (setjmp(p->lex.interp.escape))
        return false;
    lexer_start(&p->lex, source, size);
    parser_advance(p); /* the first call only fills the lookahead */
    parser_advance(p);
    *out = parse_statements(p);
    if (p->current.kind != LEXEME_END)
        parser_reject(p, "a supported tag that starts a statement");
    return true;
}

bool jinja_parse(const node **out, const char *source, size_t size, arena *mem, error *err) {
    parser p = {.lex = {.interp = {.err = err}, .mem = mem}};
    bool ok = parse_template(&p, source, size, out);
    interpreter_free(&p.lex.interp);
    return ok;
}
