#include "jinja/parser.h"

#include "jinja/str.h"

enum {
    NESTING_LIMIT = 100,
};

void parser_reject(parser *p, const char *wanted) {
    value found = p->current.content;
    if (p->current.kind == LEXEME_END)
        interpreter_fail(&p->lex.interp, "expected %s, not the end of the template", wanted);
    if (p->current.kind == LEXEME_LITERAL)
        interpreter_fail(&p->lex.interp, "expected %s, not a %s", wanted,
                         found.kind == VALUE_STRING ? "string" : "number");
    interpreter_fail(&p->lex.interp, "expected %s, not '%.*s'", wanted, str_shown(found), found.text);
}

void parser_descend(parser *p) {
    if (++p->depth > NESTING_LIMIT)
        interpreter_fail(&p->lex.interp, "blocks or expressions nest more than %d deep", NESTING_LIMIT);
}

node *parser_node(parser *p, node_kind kind, node *subject) {
    node *n = ARENA_NEW(p->lex.mem, node, 1);
    if (!n)
        interpreter_fail_memory(&p->lex.interp);
    *n = (node){.kind = kind, .line = p->current.line, .subject = subject};
    return n;
}

lexeme parser_advance(parser *p) {
    lexeme passed = p->current;
    p->current = p->ahead;
    p->ahead = lexer_next(&p->lex);
    p->lex.interp.line = p->current.line;
    return passed;
}

bool parser_sees(const parser *p, const char *word) {
    return (p->current.kind == LEXEME_NAME || p->current.kind == LEXEME_SYMBOL) &&
           value_is_word(p->current.content, word);
}

bool parser_accept(parser *p, const char *word) {
    bool seen = parser_sees(p, word);
    if (seen)
        parser_advance(p);
    return seen;
}

void parser_expect(parser *p, const char *word) {
    if (!parser_accept(p, word))
        parser_reject(p, word);
}

value parser_expect_name(parser *p) {
    if (p->current.kind != LEXEME_NAME)
        parser_reject(p, "a name");
    return parser_advance(p).content;
}
