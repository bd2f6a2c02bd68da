/* What the parser's two halves, statements and expressions, share. */
#pragma once

#include "jinja/lexer.h"
#include "jinja/syntax.h"

typedef struct parser {
    lexer lex;
    lexeme current, ahead;
    int depth;
    bool in_loop;  /* whether break and continue have a loop to act on */
    unsigned uses; /* the NODE_USES_ flags of the macro being read */
} parser;

/* Errors name the current token's line. This one says "expected WANTED, not TOKEN". */
_Noreturn void parser_reject(parser *p, const char *wanted);
/* Bounds the nesting; undo with `p->depth--`. */
void parser_descend(parser *p);
node *parser_node(parser *p, node_kind kind, node *subject);

lexeme parser_advance(parser *p);
/* A word is a name or a symbol. */
bool parser_sees(const parser *p, const char *word);
bool parser_accept(parser *p, const char *word);
void parser_expect(parser *p, const char *word);
value parser_expect_name(parser *p);

node *parser_expression(parser *p);
/* Expressions with commas between make a tuple. Without `choices`, an `if` ends the expression. */
node *parser_tuple(parser *p, bool choices);
/* One filter, whose name comes next, and any more that follow it. */
node *parser_filters(parser *p, node *subject);
