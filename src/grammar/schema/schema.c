#include <string.h>

#include "base/util.h"
#include "grammar/schema/compiler.h"

enum {
    REGEX_WORK = 2 << 20,
    DROPPED_REPORT_LIMIT = 1 << 12, /* bytes; finding a path takes a pass over the document */
};

void compiler_refuse(compiler *c, const json_t *schema, const char *keyword, const char *problem) {
    if (c->refused || c->cost->out_of_memory)
        return;
    buffer path = {0};
    document_path(&c->doc, schema, &path);
    fail_as(c->err, ERROR_USAGE, "%s at %.400s %s", keyword ? keyword : "the schema", buffer_text(&path),
            problem);
    buffer_free(&path);
    c->refused = c->cost->spent = true;
}

bool compiler_check(compiler *c, const json_t *schema, const char *keyword) {
    if (c->cost->spent && !c->refused) {
        c->too_complex = true;
        compiler_refuse(c, schema, keyword,
                        "makes too many cases or too large a grammar; simplify the schema");
    }
    return !c->cost->spent;
}

void compiler_leave_out(compiler *c) {
    if (c->options.dropped && !c->cost->spent) {
        c->cost->spent = true;
        compiler_check(c, c->doc.root, NULL);
    }
}

static void report_dropped(compiler *c, const json_t *schema, const char *keyword) {
    const void *key[] = {schema, keyword};
    bool *reported = compiler_memo(c, MEMO_DROPPED, key, sizeof key, sizeof *reported);
    size_t *written = compiler_memo(c, MEMO_DROPPED, "", 0, sizeof *written);
    if (!reported || !written || *reported || *written > DROPPED_REPORT_LIMIT)
        return;
    *reported = true;
    buffer *out = c->options.dropped;
    size_t start = out->size;
    buffer_printf(out, "%s at ", keyword);
    document_path(&c->doc, schema, out);
    *written += out->size - start;
    buffer_puts(out, *written > DROPPED_REPORT_LIMIT ? "\nand perhaps more\n" : "\n");
}

void compiler_give_up(compiler *c, const json_t *schema, const char *keyword, const char *reason) {
    if (!compiler_check(c, schema, keyword))
        return;
    if (c->options.dropped) {
        report_dropped(c, schema, keyword);
        return;
    }
    error problem;
    fail(&problem, "can't be enforced: %.400s", reason);
    compiler_refuse(c, schema, keyword, problem.message);
}

void *compiler_memo(compiler *c, memo_kind kind, const void *key, size_t size, size_t value_size) {
    uint32_t id;
    interner *table = &c->memos[kind];
    if (!intern(table, key, size, &id))
        return NULL;
    if (!table->entries.items[id].value)
        table->entries.items[id].value = budget_alloc(c->cost, &c->mem, 1, value_size);
    return table->entries.items[id].value;
}

typedef struct known_regex {
    const dfa *set;
    const char *problem;
} known_regex;

const dfa *compiler_regex(compiler *c, meta_string pattern, regex_scope scope, error *err) {
    memo_kind kind = scope == REGEX_WHOLE ? MEMO_WHOLE_REGEX : MEMO_PATTERN;
    known_regex *known = compiler_memo(c, kind, pattern.data, pattern.size, sizeof *known);
    if (known && !known->set && !known->problem) {
        budget own = *c->cost;
        int64_t allowed = own.work = MIN(own.work, (int64_t)REGEX_WORK);
        error problem;
        known->set =
            regex_compile((dfa_allocator){c->alloc.mem, &own}, pattern.data, pattern.size, scope, &problem);
        known->problem = known->set ? NULL : arena_printf(&c->mem, "%s", problem.message);
        budget_got(c->cost, !own.out_of_memory && (known->set || known->problem));
        budget_spend(c->cost, (size_t)(allowed - MAX(own.work, -1)));
    }
    if (known && known->set)
        return known->set;
    fail(err, "%s", known && known->problem ? known->problem : "the schema is too large");
    return NULL;
}

term json_whitespace(term_store *store) {
    term blank = term_or(store, term_byte(store, ' '), term_byte(store, '\t'));
    term line_end = term_or(store, term_byte(store, '\n'), term_literal(store, "\r\n", 2));
    term new_line = term_then(store, term_repeat(store, line_end, 1, 2), term_repeat(store, blank, 0, 64));
    return term_then(store, term_repeat(store, blank, 0, 4), term_repeat(store, new_line, 0, 1));
}

term schema_compile(term_store *store, const json_t *schema, schema_options options, bool relaxed,
                    bool *too_complex, error *err) {
    budget *cost = &store->cost;
    compiler c = {
        .store = store,
        .cost = cost,
        .alloc = term_allocator(store),
        .options = options,
        .relaxed = relaxed,
        .doc = {schema, .ids.cost = cost, .bases.cost = cost},
        .claims.cost = cost,
        .names.cost = cost,
        .nodes.cost = cost,
        .err = err,
    };
    for (size_t i = 0; i < COUNT_OF(c.memos); i++)
        c.memos[i].cost = cost;
    c.old_draft = document_is_old_draft(&c.doc);
    term value = TERM_DEAD;
    if (!is_schema(schema))
        compiler_refuse(&c, schema, NULL, "must be an object, true or false");
    else if (nodes_begin(&c))
        value = emit_value(&c, node_from_schema(&c, schema));
    compiler_check(&c, schema, NULL);
    *too_complex = c.too_complex;
    for (size_t i = 0; i < COUNT_OF(c.memos); i++)
        interner_free(&c.memos[i]);
    interner_free(&c.claims);
    interner_free(&c.names);
    interner_free(&c.nodes);
    document_free(&c.doc);
    arena_free(&c.mem);
    return cost->spent ? TERM_DEAD : value;
}
