/* What grammars accept, and what is refused. Masks are in test_grammar_masks.c. */
#include "support.h"

#include <string.h>

#include "base/util.h"
#include "grammar/matcher.h"

static error err;

/* Schemas and texts here are written with ' for ". */
static const char *quoted(const char *text) {
    static char copy[1024];
    require(strlen(text) < sizeof copy);
    for (size_t i = 0; i <= strlen(text); i++)
        copy[i] = text[i] == '\'' ? '"' : text[i];
    return copy;
}

static json_t *parse(const char *text) {
    json_t *value = json_parse(quoted(text), strlen(text), "the schema", &err);
    assert_ok(value, &err);
    return value;
}

static grammar *schema_with(const char *text, schema_options options) {
    json_t *value = parse(text);
    grammar *rules = grammar_from_schema(value, options, &err);
    json_decref(value);
    return rules;
}

static grammar *schema(const char *text) {
    return schema_with(text, (schema_options){0});
}

static grammar *gbnf(const char *text) {
    return grammar_from_gbnf(quoted(text), strlen(text), NULL, &err);
}

static grammar *regex(const char *text) {
    return grammar_from_regex(text, strlen(text), &err);
}

/* Each text begins with + if it is to be accepted, or - if not. Frees the grammar. */
static void expect_all(grammar *rules, const char *const *texts) {
    assert_ok(rules, &err);
    for (; *texts; texts++) {
        matcher *m = matcher_create(rules, NULL, &err);
        assert_ok(m, &err);
        bool accepted =
            matcher_accept_bytes(m, quoted(*texts + 1), strlen(*texts + 1), NULL, &err) && matcher_may_end(m);
        if (accepted != (**texts == '+'))
            fail_msg("wrong verdict on %s", *texts);
        matcher_free(m);
    }
    grammar_free(rules);
}

#define expect(rules, ...) expect_all(rules, (const char *const[]){__VA_ARGS__, NULL})

static void strings_count_characters_not_bytes(void **state) {
    (void)state;
    expect(schema("{'type': 'string', 'minLength': 2, 'maxLength': 2}"), "+'ab'", "+'é😀'", "+'\\n\\u0041'",
           "+'\\ud83d\\uDE00\\/'", "-'\\ud83d\\ude00'", "-'abc'", "-'a\\ud83d'", "-'a\\ude00'", "-'a\n'",
           "-'a\\x'", "-'a\xc0\x80'", "-'a\xed\xa0\x80'", "-'a\xf4\x90\x80\x80'", "-'a\xc3'");
    expect(schema("{'pattern': '^(ab)*$', 'minLength': 3, 'maxLength': 5}"), "+'abab'", "-'ab'", "-'ababab'",
           "+1");
    expect(schema("{'enum': ['é', 'a/b', 1, 2.5, null, [1, {}]]}"), "+'\\u00e9'", "+'a\\/b'", "+2.50",
           "+[1, {}]", "-'e'", "-[1]", "-true", "-2");
}

static void keys_come_in_any_order_but_once(void **state) {
    (void)state;
    const char *text = "{'properties': {'a': {'type': 'integer'}, 'b': {}, 'c': {}}, 'required': ['b']}";
    expect(schema(text), "+{'b': 1, 'x': 2, 'a': 3}", "+{ 'b' : 1 , 'ab': 'x' }", "-{'a': 1}",
           "-{'b': 1, 'b': 1}", "-{'b': 1, 'a': 1, 'a': 'x'}", "-{'b': 1, '\\u0061': 'x'}", "-{'b': 1,}",
           "-{'b':\n\n\n1}", "-{'b':     1}");
    expect(schema_with(text, (schema_options){.in_order = true}), "+{'a': 1, 'b': 2, 'x': 3}",
           "+{'b': 1, 'c': 2}", "-{'b': 1, 'a': 2}", "-{'x': 1, 'b': 2}", "-{'c': 1}");
}

static void applicators_are_exact(void **state) {
    (void)state;
    expect(schema("{'oneOf': [{'type': 'integer'}, {'minimum': 2}]}"), "+1", "+2.5", "+'x'", "-3", "-3.0",
           "-1.5");
    expect(schema("{'type': 'object', 'oneOf': [{'required': ['a']}, {'required': ['b']}]}"), "+{'a': 1}",
           "-{}", "-{'a': 1, 'b': 2}");
    expect(schema("{'not': {'oneOf': [{'minimum': 5}, {'maximum': 7}]}}"), "+6", "-4", "-8");
    expect(schema("{'items': {'enum': ['a', 'b', 'a']}, 'uniqueItems': true}"), "+['b', 'a']", "+[]",
           "-['a', 'a']");
    expect(schema("{'multipleOf': 0.25, 'allOf': [{'multipleOf': 0.1}]}"), "+1.5", "+-2", "-0.25", "-0.1");
    expect(
        schema("{'$defs': {'a b/': {'$anchor': 'x', 'type': 'null'}}, 'items': {'$ref': '#/$defs/a%20b~1'},"
               "'prefixItems': [{'$ref': '#x'}, {'$ref': '#'}]}"),
        "+[null, [null], null]", "-[1]", "-[null, [1]]", "-[null, 1, 1]");
}

static void bad_schemas_are_refused_by_place(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'items': {'contains': {}}}", "contains at #/items can't be enforced"},
        {"{'anyOf': [{}, {'pattern': '(a)\\\\1'}]}",
         "pattern at #/anyOf/1 can't be enforced: a backreference"},
        {"{'pattern': '^[ab]*a[ab]{30}$'}", "the regex is too complex"},
        {"{'properties': {'a/b': {'type': 'text'}}}", "type at #/properties/a~1b"},
        {"{'$ref': 'other.json'}", "nothing is fetched"},
        {"{'minProperties': 2}", "minProperties at #"},
        {"{'anyOf': [{'$ref': '#'}, {'$ref': '#'}]}", "leads back to itself"},
        {"{'type': 'object', 'required': ['a'], 'properties': {'a': {'$ref': '#'}}}",
         "at # is endlessly recursive"},
        {"{'type': 'array', 'minItems': 1, 'items': {'type': 'integer', 'minimum': 1.2, 'maximum': 1.8}}",
         "at #/items is unsatisfiable"},
        {"{'type': 'string', 'pattern': '^(ab)*$', 'minLength': 3, 'maxLength': 3}", "unsatisfiable"},
        {"{'type': 'string', 'pattern': 'a', 'minLength': 4000000000}", "too large"},
        {"false", "unsatisfiable"},
        {"[]", "must be an object"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_fails(schema(cases[i][0]), &err, cases[i][1]);
        assert_int_equal(err.kind, ERROR_USAGE);
    }
}

static void lenient_schemas_enforce_the_rest(void **state) {
    (void)state;
    buffer dropped = {0}, text = {0};
    schema_options lenient = {.dropped = &dropped};
    expect(schema_with("{'items': {'pattern': '\\\\bx', 'maxLength': 1}, 'uniqueItems': true}", lenient),
           "+['a', 'a']", "-['ab']");
    assert_string_equal(dropped.data, "uniqueItems at #\npattern at #/items\n");

    buffer_puts(&text, "{'type': 'object', 'dependencies': {'z': []");
    for (int i = 0; i < 20; i++)
        buffer_printf(&text, ", 'k%d': ['v%d']", i, i);
    buffer_puts(&text, "}}");
    assert_fails(schema(text.data), &err, "dependencies at # makes too many cases");
    buffer_truncate(&dropped, 0);
    expect(schema_with(text.data, lenient), "+{'k1': 1}", "-1");
    assert_string_equal(dropped.data, "dependencies at #\n");
    buffer_free(&dropped);
    buffer_free(&text);
}

static void gbnf_is_read_as_llama_cpp_reads_it(void **state) {
    (void)state;
    expect(gbnf("# sums\nroot ::= sum\nsum ::= part (ws [-+] ws part)*\n"
                "part ::= [0-9]{1, 3} |\n '(' sum ')' | '\\x41\\u00e9' [^\\]a-z]? .\nws ::= | ' '"),
           "+1+(22 - 333)", "+Aé😀", "+AéBc", "-Aébc", "-1234", "-(1", "-");
    expect(gbnf("root ::= 'a' root 'b' | 'a' root 'c' | gap\ngap ::= other*\nother ::= '-'?"), "+", "+aa--cb",
           "-aab");
    static const char *const cases[][2] = {
        {"root ::= a\na ::= a 'x' | 'y'", "line 2, column 1 of the grammar: rule 'a' is left-recursive"},
        {"root ::= 'x'? root 'y' | 'z'", "left-recursive"},
        {"root ::= 'x' a\na ::= 'y' a", "rule 'a' can never end"},
        {"root ::= 'x' b", "column 14 of the grammar: rule 'b' is not defined"},
        {"start ::= 'x'", "rule 'root' is not defined"},
        {"root ::= ('x'", "expected )"},
        {"root ::= 'x", "not closed"},
        {"root ::= 'x'{3,2}", "expected counts"},
        {"root ::= <think>", "needs a model"},
        {"root = 'x'", "expected a rule"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(gbnf(cases[i][0]), &err, cases[i][1]);
    assert_fails(regex("a(b"), &err, "a missing )");
    assert_fails(regex("a^b"), &err, "unsatisfiable");
    assert_fails(regex("a(?=b)"), &err, "lookahead");
    assert_fails(regex("((a{999}){999}){999}"), &err, "too complex");
}

static piece text_without(grammar_builder *b, const char *part, bool at_start) {
    return piece_text_without(b, (meta_string[]){{part, strlen(part)}, {"zz", 2}}, 2, at_start);
}

static grammar *in_notation(const char *text, bool tagged) {
    grammar_builder *b = grammar_begin();
    piece nothing = piece_literal(b, ""), quote = piece_literal(b, "|"), as_json;
    notation tags = {{piece_literal(b, "<"), piece_literal(b, ">"), text_without(b, ">", false)},
                     {nothing, nothing, text_without(b, "</p>", false)},
                     '>',
                     piece_literal(b, "</p>")};
    notation bare = {{nothing, piece_literal(b, ":"), text_without(b, ":", false)},
                     {quote, quote, text_without(b, "|", false)},
                     .key_end = ':'};
    json_t *value = parse(text);
    schema_options options = {.only_objects = true, .notation = tagged ? &tags : &bare, .as_json = &as_json};
    grammar *rules = grammar_finish(b, piece_schema(b, value, options), &err);
    json_decref(value);
    return rules;
}

static void a_notation_changes_only_the_spelling(void **state) {
    (void)state;
    const char *text = "{'properties': {'a': {'type': 'string'}, 'b': {'enum': ['x', 1, null, ['y']]}},"
                       "'required': ['a'], 'additionalProperties': {'type': 'boolean'}, 'maxProperties': 2}";
    expect(in_notation(text, true), "+<b>x</p><a>say '<</p</p>", "+<a></p><b>1</p>", "+<a></p><b>None</p>",
           "+<a></p><b>[ 'y' ]</p>", "+<c>True</p><a></p>", "-", "-<b>1</p>", "-<a></p></p>",
           "-<a></p><b>'x'</p>", "-<a></p><c>1</p>", "-<a></p><b>1</p><c>true</p>", "-<a></p>< c>true</p>");
    expect(in_notation(text, false), "+{b:[|y|],a:|'|}", "+{a:||,|c:|:false}", "+{|a|:||,b:None}", "-{a:'x'}",
           "-{b:1}", "-{a:||,b:['y']}", "-{a:||, c:true}", "-{a:||,b:1,c:true}", "-1");
    assert_fails(in_notation("{'properties': {'a': {'const': '</p>'}}, 'required': ['a']}", true), &err,
                 "#/properties/a needs a key or a string");
    assert_fails(in_notation("{'type': 'array'}", false), &err, "allows no object");
}

static void pieces_compose(void **state) {
    (void)state;
    grammar_builder *b = grammar_begin();
    piece all =
        PIECE_SEQUENCE(b, text_without(b, "aab", false), piece_repeat(b, piece_literal(b, "aab!"), 0, 2));
    expect(grammar_finish(b, all, &err), "+just aa text", "+aaab!aab!", "-aaab", "-aab!aab!aab!", "-a zz");

    b = grammar_begin();
    all = text_without(b, "aab", true);
    assert_false(piece_skip_text(b, &all, (meta_string){"zz", 2}));
    assert_true(piece_skip_text(b, &all, (meta_string){"a", 1}));
    expect(grammar_finish(b, all, &err), "+", "+aab", "+zz", "-ab", "-abc");

    b = grammar_begin();
    piece unused;
    assert_fails(piece_try_schema(b, json_false(), (schema_options){0}, &unused, &err), &err,
                 "unsatisfiable");
    expect(grammar_finish(b, PIECE_SEQUENCE(b, piece_literal(b, "\n"), piece_any_object(b)), &err),
           "+\n{'a': []}", "-1");

    b = grammar_begin();
    piece bad = piece_regex(b, "(", 1);
    assert_fails(grammar_finish(b, PIECE_CHOICE(b, bad, piece_literal(b, "x")), &err), &err, "a missing )");
    assert_fails(grammar_finish(NULL, piece_literal(NULL, "x"), &err), &err, "out of memory");
}

/* Every character of a string with a limit is a new state, so this passes through several collections. */
static void long_texts_keep_their_place(void **state) {
    (void)state;
    grammar *rules = schema("{'properties': {'a': {}, 'b': {'items': {'maxLength': 300000}}}}");
    assert_ok(rules, &err);
    matcher *m = matcher_create(rules, NULL, &err);
    grammar_free(rules);
    buffer text = {0};
    buffer_printf(&text, "{\"a\": 1, \"b\": [\"%300000s", "");
    assert_ok(m && matcher_accept_bytes(m, text.data, text.size, NULL, &err), &err);
    size_t fitting;
    assert_false(matcher_accept_bytes(m, "x", 1, NULL, &err));
    assert_false(matcher_accept_bytes(m, "\"], \"a\"", 7, &fitting, &err));
    assert_int_equal(fitting, 6);
    assert_true(matcher_accept_bytes(m, "\"]}", 3, NULL, &err) && matcher_must_end(m));
    buffer_free(&text);
    matcher_free(m);
}

static void a_wildly_ambiguous_grammar_fails_its_own_matcher(void **state) {
    (void)state;
    grammar *rules = gbnf("root ::= 'a' root root root 'b'? | 'a' root 'c'? root |");
    assert_ok(rules, &err);
    matcher *m = matcher_create(rules, NULL, &err);
    require(m);
    int steps = 0;
    while (steps < 5000 && matcher_accept_bytes(m, "a", 1, NULL, &err))
        steps++;
    assert_fails(steps == 5000, &err, "too ambiguous");
    assert_int_equal(err.kind, ERROR_USAGE);
    matcher_free(m);
    expect(rules, "+aab", "-b");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strings_count_characters_not_bytes),
        cmocka_unit_test(keys_come_in_any_order_but_once),
        cmocka_unit_test(applicators_are_exact),
        cmocka_unit_test(bad_schemas_are_refused_by_place),
        cmocka_unit_test(lenient_schemas_enforce_the_rest),
        cmocka_unit_test(gbnf_is_read_as_llama_cpp_reads_it),
        cmocka_unit_test(a_notation_changes_only_the_spelling),
        cmocka_unit_test(pieces_compose),
        cmocka_unit_test(long_texts_keep_their_place),
        cmocka_unit_test(a_wildly_ambiguous_grammar_fails_its_own_matcher),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
