#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "chat/grammar_sampler.h"
#include "chat/parser.h"
#include "fake_engine.h"
#include "grammar/matcher.h"

#define DSML_CALL                                                                                            \
    "<｜DSML｜invoke name=\"locate\">\n"                                                                   \
    "<｜DSML｜parameter name=\"city\" string=\"true\">Lima</｜DSML｜parameter>\n</｜DSML｜invoke>\n"

/* For each call syntax, in the table's order: what its template writes when it is probed, and a way to think.
 */
static const char *const models[][2] = {
    {"<tool_call>\n{\"name\": \"locate\", \"arguments\": {\"city\": \"Lima\"}}\n</tool_call>", "</think>"},
    {"<tool_call>\n<function=locate>\n<parameter=city>\nLima\n</parameter>\n</function>\n</tool_call>",
     "</think>"},
    {"<tool_call>locate\n<arg_key>city</arg_key>\n<arg_value>Lima</arg_value>\n</tool_call>", "</think>"},
    {"<tool_call>locate<arg_key>city</arg_key><arg_value>Lima</arg_value></tool_call>", "</think>"},
    {"{\"name\": \"locate\", \"parameters\": {\"city\": \"Lima\"}}", ""},
    {"[TOOL_CALLS][{\"name\": \"locate\", \"arguments\": {\"city\": \"Lima\"}}]", ""},
    {"[TOOL_CALLS]locate[ARGS]{\"city\": \"Lima\"}", "[/THINK]"},
    {"<|tool_call>call:locate{city:<|\"|>Lima<|\"|>}<tool_call|>", "<|channel>thought"},
    {" to=functions.locate<|channel|>commentary json<|message|>{\"city\": \"Lima\"}", "<|channel|>analysis"},
    {" to=locate<|message|><atem:function_calls>\n<atem:invoke name=\"locate\">\n"
     "<atem:parameter name=\"city\">Lima</atem:parameter>\n</atem:invoke>\n</atem:function_calls>",
     " to=self<|message|>"},
    {"<minimax:tool_call>\n<invoke name=\"locate\">\n<parameter name=\"city\">Lima</parameter>\n</invoke>\n"
     "</minimax:tool_call>",
     "</think>"},
    {"<｜DSML｜tool_calls>\n" DSML_CALL "</｜DSML｜tool_calls>", "</think>"},
    {"<｜DSML｜function_calls>\n" DSML_CALL "</｜DSML｜function_calls>", "</think>"},
    {"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>locate<｜tool▁sep｜>{\"city\": \"Lima\"}<｜tool▁call▁end｜>",
     "</think>"},
    {"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>locate\n```json\n{\"city\": "
     "\"Lima\"}\n```"
     "<｜tool▁call▁end｜>",
     "</think>"},
    {"<|tool_calls_section_begin|><|tool_call_begin|>functions.locate:0<|tool_call_argument_begin|>"
     "{\"city\": \"Lima\"}<|tool_call_end|>",
     "</think>"},
};

static const char *const markers[] = {
    "</s>",       "<think>",     "</think>",     "<tool_call>",    "</tool_call>", "<arg_key>",
    "</arg_key>", "<arg_value>", "</arg_value>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]",
    "[CALL_ID]",  "[THINK]",     "[/THINK]",     "<|tool_call>",   "<tool_call|>", "<|\"|>",
    "<|channel>", "<channel|>",  "<|channel|>",  "<|message|>",    "<|end|>",      "<|start|>",
    "<|return|>", "<|eom|>",     "｜DSML｜"};
/* Some straddle the edge of a marker. */
static const char *const words[] = {"\n</parameter>",
                                    "thought",
                                    "analysis",
                                    ">\n",
                                    ">x",
                                    "\"}",
                                    "}}",
                                    "null",
                                    "é",
                                    "\">",
                                    "\" string=\"true\">",
                                    "\" string=\"false\">",
                                    "</parameter>",
                                    "</atem:parameter>",
                                    "</｜DSML｜parameter>",
                                    "/",
                                    "parameter>",
                                    "><｜"};

enum {
    END = 256,
    FIRST_WORD = END + COUNT_OF(markers),
    VOCABULARY = FIRST_WORD + COUNT_OF(words),
    LONGEST = 1200,
};

static const char tools_text[] =
    "[{\"function\": {\"name\": \"f\", \"strict\": true, \"parameters\": {\"type\": \"object\", "
    "\"properties\": {"
    "\"s\": {\"type\": \"string\", \"maxLength\": 12}, \"n\": {\"type\": \"integer\", \"minimum\": 3, "
    "\"maximum\": 40},"
    "\"o\": {\"anyOf\": [{\"$ref\": \"#/$defs/word\"}, {\"type\": \"null\"}]}, \"b\": {\"type\": "
    "\"boolean\"},"
    "\"u\": {\"enum\": [\"7\", 8]}, \"a b\": {\"type\": \"array\", \"minItems\": 1, \"items\": {\"type\": "
    "\"object\","
    "\"properties\": {\"k\": {\"$ref\": \"#/$defs/word\"}}, \"additionalProperties\": false}}},"
    "\"required\": [\"s\", \"n\"], \"additionalProperties\": false, \"$defs\": {\"word\": {\"enum\": [\"1\", "
    "\"\\\"\"]}}}}},"
    "{\"function\": {\"name\": \"g\", \"parameters\": {\"propertyNames\": {\"maxLength\": 4}, \"anyOf\": ["
    "{\"properties\": {\"id\": {\"type\": \"integer\"}, \"kind\": {\"const\": 1}}, \"required\": [\"kind\"]},"
    "{\"properties\": {\"id\": {\"type\": \"string\"}, \"kind\": {\"const\": \"name\"}}}]}}},"
    "{\"function\": {\"name\": \"f2\", \"parameters\": {\"type\": \"object\", \"properties\": {},"
    "\"additionalProperties\": false}}}]";

static error err;

typedef struct fixture {
    tokenizer *tok;
    chat_format *format;
    json_t *tools;
    reply_plan *plan;
} fixture;

static tokenizer *make_tokenizer(token_kind marker_kind) {
    char names[256][8];
    meta_string tokens[VOCABULARY];
    int32_t kinds[VOCABULARY];
    float scores[VOCABULARY] = {0};
    for (int id = 0; id < VOCABULARY; id++) {
        if (id < END)
            snprintf(names[id], sizeof *names, "<0x%02X>", id);
        const char *text = id < END          ? names[id]
                           : id < FIRST_WORD ? markers[id - END]
                                             : words[id - FIRST_WORD];
        tokens[id] = (meta_string){text, strlen(text)};
        kinds[id] = id < END ? TOKEN_BYTE : id < FIRST_WORD ? (int32_t)marker_kind : TOKEN_NORMAL;
    }
    kinds[END] = TOKEN_CONTROL;
    metadata meta = {0};
    meta_set_string(&meta, "tokenizer.ggml.model", "llama");
    meta_set_array(&meta, "tokenizer.ggml.tokens", META_STRING, tokens, VOCABULARY);
    meta_set_array(&meta, "tokenizer.ggml.token_type", META_I32, kinds, VOCABULARY);
    meta_set_array(&meta, "tokenizer.ggml.scores", META_F32, scores, VOCABULARY);
    meta_set_u32(&meta, "tokenizer.ggml.eos_token_id", END);
    tokenizer *tok = tokenizer_load(&meta, &err);
    assert_ok(tok, &err);
    meta_free(&meta);
    return tok;
}

static fixture open_fixture(size_t index, token_kind marker_kind, reply_options options,
                            reply_opening opening) {
    fixture f = {.tok = make_tokenizer(marker_kind),
                 .tools = json_parse(tools_text, strlen(tools_text), "tools", &err)};
    char source[512];
    snprintf(source, sizeof source, "{{ tools | tojson }}{{ messages[0].content }}%s{# %s #}",
             models[index][0], models[index][1]);
    chat_template *chat = chat_template_compile(source, strlen(source), "test", &err);
    assert_ok(chat && f.tools && (f.format = chat_format_create(f.tok, chat, &err)), &err);
    chat_template_free(chat);
    assert_string_equal(f.format->calls.name ? f.format->calls.name : "generic", call_syntaxes[index].name);
    options.tools = f.tools;
    reply_setting setting = {.opening = f.format->spelled_thinking ? opening : OPENING_ANSWER};
    assert_ok(f.plan = reply_plan_create(f.format, &options, setting, &err), &err);
    return f;
}

static void close_fixture(fixture *f) {
    reply_plan_release(f->plan);
    chat_format_free(f->format);
    tokenizer_free(f->tok);
    json_decref(f->tools);
}

/* A reply as the parser gets it: bytes, and control tokens among them. */
typedef struct written {
    int32_t items[16 * LONGEST];
    size_t count;
    bool complete;
} written;

static void write_token(written *reply, const tokenizer *tok, int32_t id) {
    meta_string bytes = tokenizer_bytes(tok, id);
    if (tokenizer_kind(tok, id) == TOKEN_CONTROL)
        reply->items[reply->count++] = id;
    for (size_t i = 0; i < bytes.size && tokenizer_kind(tok, id) != TOKEN_CONTROL; i++)
        reply->items[reply->count++] = (uint8_t)bytes.data[i];
}

/* Takes allowed tokens at random, and favours markers so that things begin and end. */
static void write_randomly(written *reply, const fixture *f, uint64_t seed) {
    grammar_sampler *sampler = grammar_sampler_create(f->plan, &err);
    assert_ok(sampler, &err);
    reply->count = reply->complete = 0;
    for (int step = 0; step < LONGEST && !reply->complete; step++) {
        float logits[VOCABULARY];
        for (int id = 0; id < VOCABULARY; id++)
            logits[id] = (id < END ? 0 : 3) - logf(-logf(random_unit(&seed) + 1e-9f));
        const uint64_t *mask = grammar_sampler_mask(sampler, &err);
        assert_ok(mask, &err);
        for (int id = 0; id < VOCABULARY; id++)
            logits[id] = mask_allows(mask, id) ? logits[id] : -INFINITY;
        int32_t best = 0;
        for (int id = 0; id < VOCABULARY; id++)
            best = logits[id] > logits[best] ? id : best;
        assert_ok(grammar_sampler_accept(sampler, best, &err), &err);
        write_token(reply, f->tok, best);
        reply->complete = tokenizer_is_end(f->tok, best) || grammar_sampler_is_complete(sampler);
    }
    grammar_sampler_free(sampler);
}

/* Cuts the text at `cut`, and after every `stride` bytes. */
static reply_parser parse(const fixture *f, const written *reply, size_t cut, size_t stride) {
    reply_parser parser = {.plan = f->plan};
    char run[COUNT_OF(reply->items)];
    size_t size = 0;
    for (size_t i = 0; i < reply->count; i++) {
        int32_t item = reply->items[i];
        if (item < END)
            run[size++] = (char)item;
        if (item >= END || i == cut || size == stride || i + 1 == reply->count) {
            reply_parser_add_text(&parser, run, size);
            reply_parser_add_token(&parser, item);
            size = 0;
        }
    }
    reply_parser_finish(&parser);
    assert_false(parser.failed);
    return parser;
}

static void describe(reply_parser parser, buffer *out) {
    buffer_truncate(out, 0);
    for (size_t i = 0; i < parser.parts.count; i++) {
        const reply_part *part = &parser.parts.items[i];
        buffer_printf(out, "%s(",
                      part->kind == PART_CALL   ? part->name
                      : part->kind == PART_TEXT ? "text"
                                                : "thought");
        buffer_append(out, buffer_text(&part->text), part->text.size);
        buffer_putc(out, ')');
    }
    reply_parser_free(&parser);
}

static void assert_same_at_every_cut(const fixture *f, const written *reply) {
    buffer whole = {0}, pieces = {0};
    describe(parse(f, reply, SIZE_MAX, SIZE_MAX), &whole);
    for (size_t cut = 0; cut <= reply->count; cut++) {
        describe(parse(f, reply, cut, cut == reply->count ? 1 : SIZE_MAX), &pieces);
        if (whole.size != pieces.size || memcmp(buffer_text(&whole), buffer_text(&pieces), whole.size) != 0)
            fail_msg("%s, cut at %zu:\n%s\n%s", f->format->calls.name, cut, buffer_text(&whole),
                     buffer_text(&pieces));
    }
    buffer_free(&whole);
    buffer_free(&pieces);
}

static void every_parser_gives_the_same_wherever_the_text_is_cut(void **state) {
    (void)state;
    static written reply;
    assert_null(call_syntaxes[COUNT_OF(models)].name);
    for (uint64_t round = 0; round < 8 * COUNT_OF(models); round++) {
        fixture f = open_fixture(round / 8, round & 1 ? TOKEN_CONTROL : TOKEN_USER_DEFINED,
                                 (reply_options){.choice = round & 2 ? TOOLS_REQUIRED : TOOLS_AUTO},
                                 round & 4 ? OPENING_THINKING : OPENING_MAY_THINK);
        for (uint64_t seed = round * 100; seed < round * 100 + 2; seed++) {
            write_randomly(&reply, &f, seed);
            reply.count = MIN(reply.count, 300);
            assert_same_at_every_cut(&f, &reply);
            /* Damaged and cut off, as no grammar would leave it. */
            uint64_t damage = seed;
            for (int i = 0; i < 2 && reply.count; i++)
                reply.items[random_next(&damage) % reply.count] =
                    (int32_t)(random_next(&damage) % FIRST_WORD);
            reply.count -= random_next(&damage) % (reply.count / 2 + 1);
            assert_same_at_every_cut(&f, &reply);
        }
        close_fixture(&f);
    }
}

static void assert_fits_schema(const fixture *f, const reply_part *call) {
    size_t index = 0;
    while (strcmp(function_name(json_array_get(f->tools, index)), call->name) != 0)
        index++;
    grammar *rules = grammar_from_schema(function_member(json_array_get(f->tools, index), "parameters"),
                                         (schema_options){0}, &err);
    matcher *m = rules ? matcher_create(rules, NULL, &err) : NULL;
    assert_ok(m, &err);
    if (!matcher_accept_bytes(m, buffer_text(&call->text), call->text.size, NULL, &err) ||
        !matcher_may_end(m))
        fail_msg("%s: %s(%s)", f->format->calls.name, call->name, buffer_text(&call->text));
    matcher_free(m);
    grammar_free(rules);
}

static void whatever_the_grammar_allows_is_a_call_that_fits_its_schema(void **state) {
    (void)state;
    static written reply;
    for (uint64_t round = 0; round < 2 * COUNT_OF(models); round++) {
        reply_options options = {.choice = TOOLS_REQUIRED, .limits_thinking = true, .thinking_budget = 3};
        fixture f = open_fixture(round / 2, round & 1 ? TOKEN_CONTROL : TOKEN_USER_DEFINED, options,
                                 OPENING_MAY_THINK);
        int checked = 0;
        for (uint64_t seed = 0; seed < 30; seed++) {
            write_randomly(&reply, &f, seed);
            reply_parser parser = parse(&f, &reply, SIZE_MAX, SIZE_MAX);
            for (size_t i = 0; reply.complete && i < parser.parts.count; i++) {
                assert_int_not_equal(parser.parts.items[i].kind, PART_TEXT);
                if (parser.parts.items[i].kind == PART_CALL)
                    assert_fits_schema(&f, &parser.parts.items[i]);
            }
            checked += reply.complete && parser.parts.count &&
                       parser.parts.items[parser.parts.count - 1].kind == PART_CALL;
            reply_parser_free(&parser);
        }
        if (checked < 20)
            fail_msg("%s: only %d replies ended in a call", f.format->calls.name, checked);
        close_fixture(&f);
    }
}

static void replies_are_taken_apart(void **state) {
    (void)state;
    static const struct {
        size_t model;
        token_kind markers;
        reply_opening opening;
        const char *text, *parts;
    } cases[] = {
        {0, TOKEN_USER_DEFINED, OPENING_MAY_THINK, "<think>\nhm\n</think>\n\n Hi \n",
         "thought(hm)text( Hi \n)"},
        {0, TOKEN_USER_DEFINED, OPENING_MAY_THINK, "<think>\n\n</think>\n\nHi", "text(Hi)"},
        {0, TOKEN_USER_DEFINED, OPENING_MAY_THINK, "Use <think> so", "text(Use <think> so)"},
        {0, TOKEN_USER_DEFINED, OPENING_THINKING, "a <tool_call> b</thi", "thought(a <tool_call> b</thi)"},
        {0, TOKEN_USER_DEFINED, OPENING_ANSWER,
         "So.\n<tool_call>\n{\"name\": \"f2\", \"arguments\": {\"a\": \"}\\\"\"}}\n</tool_call>",
         "text(So.)f2({\"a\": \"}\\\"\"})"},
        {0, TOKEN_USER_DEFINED, OPENING_ANSWER, "<tool_call>{\"name\": \"h\"",
         "text(<tool_call>{\"name\": \"h\")"},
        {1, TOKEN_USER_DEFINED, OPENING_ANSWER,
         "<tool_call>\n<function=f>\n<parameter=s>\nnull\n</parameter>\n<parameter=o>\nnull\n</parameter>\n"
         "<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
         "f({\"s\":\"null\",\"o\":null,\"b\":true})"},
        {4, TOKEN_CONTROL, OPENING_ANSWER, "As in {\"name\": \"f2\", \"parameters\": {}}",
         "text(As in {\"name\": \"f2\", \"parameters\": {}})"},
        {6, TOKEN_USER_DEFINED, OPENING_ANSWER, "[TOOL_CALLS]f2[ARGS]{}", "f2({})"},
        {6, TOKEN_CONTROL, OPENING_ANSWER, "[TOOL_CALLS]f2[ARGS]{}", "text([TOOL_CALLS]f2[ARGS]{})"},
    };
    static written reply;
    buffer parts = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fixture f = open_fixture(cases[i].model, cases[i].markers, (reply_options){0}, cases[i].opening);
        for (reply.count = 0; cases[i].text[reply.count]; reply.count++)
            reply.items[reply.count] = (uint8_t)cases[i].text[reply.count];
        describe(parse(&f, &reply, SIZE_MAX, SIZE_MAX), &parts);
        assert_string_equal(buffer_text(&parts), cases[i].parts);
        assert_same_at_every_cut(&f, &reply);
        close_fixture(&f);
    }
    buffer_free(&parts);
}

static void tagged_values_are_passed_on_as_soon_as_the_schema_settles_them(void **state) {
    (void)state;
    static const char *const steps[][2] = {
        {"<function=g>\n<parameter=any>\n[1", "{\"any\":"},
        {"]\n</parameter>\n<parameter=id>\n", "{\"any\":[1],\"id\":"},
        {"12\n</parameter>\n<parameter=more>\nlong text", "{\"any\":[1],\"id\":"},
        {"\n</parameter>\n<parameter=kind>\nname\n</parameter>\n<parameter=last>\n[a b",
         "{\"any\":[1],\"id\":\"12\",\"more\":\"long text\",\"kind\":\"name\",\"last\":\"[a b"},
    };
    fixture f = open_fixture(1, TOKEN_USER_DEFINED, (reply_options){0}, OPENING_ANSWER);
    reply_parser parser = {.plan = f.plan};
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        reply_parser_add_text(&parser, steps[i][0], strlen(steps[i][0]));
        require(parser.parts.count == 1);
        assert_string_equal(buffer_text(&parser.parts.items[0].text), steps[i][1]);
    }
    reply_parser_free(&parser);
    close_fixture(&f);
}

static void text_and_thinking_that_alternate_can_be_joined(void **state) {
    (void)state;
    const char *text = "<|channel>thought\na<channel|>One <|channel>thought\nb<channel|>two.";
    fixture f = open_fixture(7, TOKEN_USER_DEFINED, (reply_options){0}, OPENING_MAY_THINK);
    reply_parser parser = {.plan = f.plan};
    reply_parser_add_text(&parser, text, strlen(text));
    reply_parser_finish(&parser);
    json_t *answer = reply_parser_joined(&parser, PART_TEXT),
           *thinking = reply_parser_joined(&parser, PART_REASONING);
    assert_int_equal(parser.parts.count, 4);
    assert_string_equal(json_string_value(answer), "One two.");
    assert_string_equal(json_string_value(thinking), "ab");
    json_decref(answer);
    json_decref(thinking);
    reply_parser_free(&parser);
    close_fixture(&f);
}

static reply_plan *regex_plan(chat_format *format, const char *pattern) {
    reply_options options = {.answer = {CONSTRAINT_REGEX, "regex", .source = {pattern, strlen(pattern)}}};
    reply_plan *plan = reply_plan_create(format, &options, (reply_setting){0}, &err);
    assert_ok(plan, &err);
    return plan;
}

static void constrained_output_survives_preemption_and_a_failing_neighbour(void **state) {
    (void)state;
    uint64_t hashes[12];
    for (int pages = 256; pages >= 8; pages /= 32) {
        fake_engine *fake = fake_open((fake_setup){.pages = pages});
        chat_format *format = chat_format_create(fake->tok, NULL, &err);
        assert_ok(format, &err);
        reply_plan *plan = regex_plan(format, "([a-z]{3}-){30}"), *banned = regex_plan(format, "aax");
        generation *running[COUNT_OF(hashes)];
        fake->gate = 0; /* until all are in flight */
        for (int i = 0; i < (int)COUNT_OF(hashes); i++) {
            engine_request request = fake_request(fake_prompt((uint64_t)i, 20 + 9 * i), 20 + 9 * i, 200);
            request.plan = plan;
            running[i] = fake_submit(fake, &request);
        }
        engine_request doomed = fake_request(fake_prompt(99, 5), 5, 200);
        doomed.plan = banned;
        doomed.sampling.biases = &(token_bias){'x', -INFINITY};
        doomed.sampling.bias_count = 1;
        generation *neighbour = fake_submit(fake, &doomed);
        fake_run_on(fake);
        reply_plan_release(plan);
        reply_plan_release(banned);
        engine_event event = {0};
        while (event.kind != EVENT_END)
            require(generation_read(neighbour, 60, &event));
        assert_int_equal(event.finish, FINISH_FAILED);
        generation_release(neighbour);
        for (size_t i = 0; i < COUNT_OF(hashes); i++) {
            transcript got = fake_finish(running[i]);
            assert_int_equal(got.end.finish, FINISH_END_TOKEN);
            assert_int_equal(strspn(got.text, "abcdefghijklmnopqrstuvwxyz-"), 120);
            assert_true(pages == 256 || hashes[i] == got.hash);
            hashes[i] = got.hash;
        }
        assert_int_equal(engine_get_stats(fake->engine).preemptions > 0, pages == 8);
        chat_format_free(format);
        fake_close(fake);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_parser_gives_the_same_wherever_the_text_is_cut),
        cmocka_unit_test(whatever_the_grammar_allows_is_a_call_that_fits_its_schema),
        cmocka_unit_test(replies_are_taken_apart),
        cmocka_unit_test(text_and_thinking_that_alternate_can_be_joined),
        cmocka_unit_test(tagged_values_are_passed_on_as_soon_as_the_schema_settles_them),
        cmocka_unit_test(constrained_output_survives_preemption_and_a_failing_neighbour),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
