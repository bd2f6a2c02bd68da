/* The mask, the limits and the import. What templates render is checked against transformers in e2e/. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/util.h"
#include "chat/chat_template.h"
#include "support.h"

static const char request_text[] = "{\"messages\": [{\"role\": \"user\", \"content\": \" a,\\\"\u00e9 \"}, "
                                   "{\"role\": \"end\", \"content\": \"b\"}],"
                                   " \"tools\": [{\"k\": [\"v\", 1]}], \"x\": \"req\"}";

/* A variable that makes the request large enough to earn the highest step limit, or NULL. */
static json_t *ballast;

static int add_ballast(void **state) {
    (void)state;
    ballast = json_sprintf("%*s", 4 << 20, "");
    return !ballast;
}

static int drop_ballast(void **state) {
    (void)state;
    json_decref(ballast);
    ballast = NULL;
    return 0;
}

static bool render_with(const chat_template *chat, chat_prompt *prompt, error *err) {
    json_t *request = json_parse(request_text, strlen(request_text), "request", err);
    if (ballast)
        json_object_set(request, "ballast", ballast);
    chat_input input = {
        .messages = json_member(request, "messages"),
        .tools = json_member(request, "tools"),
        .variables = request,
        .bos_token = "<s>",
    };
    bool ok = request && chat_template_render(chat, &input, prompt, err);
    json_decref(request);
    return ok;
}

static bool render(const char *source, chat_prompt *prompt, error *err) {
    chat_template *chat = chat_template_compile(source, strlen(source), "t", err);
    bool ok = chat && render_with(chat, prompt, err);
    chat_template_free(chat);
    return ok;
}

/* In `expected`, each masked run is between backticks. */
static void check(const char *source, const char *expected) {
    chat_prompt prompt = {0};
    buffer shown = {0};
    error err;
    assert_ok(render(source, &prompt, &err), &err);
    assert_int_equal(prompt.mask.size, prompt.text.size);
    for (size_t i = 0; i < prompt.text.size; i++) {
        if (prompt.mask.data[i] && (!i || !prompt.mask.data[i - 1]))
            buffer_putc(&shown, '`');
        buffer_putc(&shown, prompt.text.data[i]);
        if (prompt.mask.data[i] && !prompt.mask.data[i + 1])
            buffer_putc(&shown, '`');
    }
    assert_string_equal(buffer_text(&shown), expected);
    buffer_free(&shown);
    chat_prompt_free(&prompt);
}

static void check_fails(const char *source, const char *words) {
    chat_prompt prompt = {0};
    error err;
    assert_fails(render(source, &prompt, &err), &err, words);
    chat_prompt_free(&prompt);
}

static void mask_follows_the_bytes(void **state) {
    (void)state;
    check("{{ bos_token + x ~ '!' }}", "<s>`req`!");
    check("{{ ('<' + x + '>')[2:] }} {{ (x + '>')[::-1] }} {{ (x + '.') * 2 }}", "`eq`> >`qer` `req`.`req`.");
    check("{{ (messages[0].content | trim).split(',') | join('+') }}", "`a`+`\"\u00e9`");
    check("{{ x | replace('e', '<t>') }} {{ 'a-b'.replace('-', x) }}", "`r`<t>`q` a`req`b");
    check("{{ (x + '\u00df') | upper }} {{ ('a\n' + x) | indent(1) }}", "`REQ`SS a\n `req`");
    check("{{ tools | tojson }} {{ tools }}", "[{\"`k`\": [\"`v`\", 1]}] [{'`k`': ['`v`', 1]}]");
    check("{{ ('\"' + messages[0].content) | tojson(true) }}", "\"\\\"` a,\\\"\\u00e9 `\"");
    check("{{ '<{:>4}>'.format(x) }} {{ '<%s>' % x }} {{ x.format() }} {{ x | e }}",
          "< `req`> <`req`> `req` `req`");
    check("{% macro m(v) %}[{{ v }}]{% endmacro %}{% set t %}{{ m(x) }}{% endset %}{{ t | list | join }}",
          "[`req`]");
    check("{{ strftime_now(x) }} {{ strftime_now('own') }}", "`req` own");
}

static void only_known_roles_can_build_control_tokens(void **state) {
    (void)state;
    check("{% for m in messages %}{{ '<|' + m.role + '|>' }}{% endfor %}", "<|user|><|`end`|>");
}

static void errors_name_the_line(void **state) {
    (void)state;
    check_fails("a\r\n{# b\n #}\n{{ 1 +\n nothing.x }}", "t: line 5: 'nothing' is undefined");
    check_fails("{% if 1 -%}\n\n{% endfor %}", "t: line 3: expected endif, not 'endfor'");
    check_fails("\xff", "UTF-8");
}

static void limits_stop_runaway_templates(void **state) {
    (void)state;
    check_fails("{% set t = 'x' * 100000 %}{% for i in range(100000) %}{{ 'y' in t }}{% endfor %}", "steps");
    check_fails("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deep");
    check_fails("{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "deep");
    check_fails("{% set n = namespace() %}{% set n.n = n %}{{ n }}", "deep");
    check_fails("{% set n = namespace(l=[]) %}{% for i in range(100000) %}{% set n.l = [n.l] %}{% endfor %}"
                "{{ n.l | tojson }}",
                "deep");
    check_fails("{{ 'x' * 2 ** 62 }}", "grows past");
    check_fails("{% set t = 'x' * 20000000 %}{{ ([t] * 20) | map('replace', 'y', '') | map('center', "
                "20000001) | list }}",
                "memory");
    check_fails("{{ 2 ** 64 }}", "64 bits");

    static const char *const openings[] = {"(",         "[",   "not ", "-", "x[", "f(", "1 if 1 else ",
                                           "x is eq [", "'a' "};
    for (size_t i = 0; i < COUNT_OF(openings); i++) {
        buffer source = {0};
        buffer_puts(&source, "{{ ");
        for (int depth = 0; depth < 50000; depth++)
            buffer_puts(&source, openings[i]);
        check_fails(buffer_text(&source), "deep");
        buffer_free(&source);
    }
}

/* Copying on every pass would pass the step limit, and keeping every copy the memory limit. */
static void accumulating_loops_stay_within_the_limits(void **state) {
    (void)state;
    check("{% set n = namespace(t='', l=[]) %}{% for i in range(20000) %}{% set n.t = n.t + x * 16 + '..' %}"
          "{% set n.l = n.l + [i] %}{% endfor %}{{ n.t | length }} {{ n.l | length }}",
          "1000000 20000");
    check("{% set n = namespace(t='') %}{% for i in range(2000) %}{% set n.t = x * 100 + n.t %}{% endfor %}"
          "{{ n.t | length }}",
          "600000");
}

static void append_expression(buffer *out, uint64_t *seed, int depth) {
    static const char *const leaves[] = {
        "x", "messages", "tools[0]", "nothing",       "none", "0",  "-1",
        "2", "1.5",      "''",       "'\u00e9 %s{}'", "[]",   "{}", "9223372036854775807"};
    static const char *const forms[] = {"@ + @",
                                        "@ ~ @",
                                        "@ % @",
                                        "@ // @",
                                        "@ < @",
                                        "@ in @",
                                        "[@, @]",
                                        "@, @",
                                        "@[@]",
                                        "@[@:@]",
                                        "@[::@]",
                                        "@ | tojson",
                                        "@ | sort",
                                        "@ | list",
                                        "@ | first",
                                        "@ | reverse",
                                        "@ | join(@)",
                                        "@ | int",
                                        "@ | round(@)",
                                        "@ | unique",
                                        "@ | max",
                                        "@ | map(attribute=@)",
                                        "@ | select('eq', @)",
                                        "@ | replace(@, @)",
                                        "@ | title",
                                        "@ | truncate(@)",
                                        "@ | batch(@)",
                                        "@.split(@)",
                                        "@.rsplit(@, @)",
                                        "@.find(@, @)",
                                        "@.format(@)",
                                        "@.items()",
                                        "@.strip(@)",
                                        "dict(@)",
                                        "namespace(a=@).a",
                                        "{@: @}"};
    buffer_putc(out, '(');
    const char *form =
        depth ? forms[random_next(seed) % COUNT_OF(forms)] : leaves[random_next(seed) % COUNT_OF(leaves)];
    for (; *form; form++) {
        if (*form == '@')
            append_expression(out, seed, (int)(random_next(seed) % (unsigned)depth));
        else
            buffer_putc(out, *form);
    }
    buffer_putc(out, ')');
}

/* Mostly for the sanitizers: any mix of types, and any damage to the source, gives a prompt or an error. */
static void random_templates_render_or_fail_cleanly(void **state) {
    (void)state;
    uint64_t seed = 1;
    int rendered = 0;
    for (int round = 0; round < 6000; round++) {
        buffer source = {0};
        buffer_puts(&source, "{#- c #}{% raw %}r{% endraw %}{% for v in [");
        append_expression(&source, &seed, 1 + round % 3);
        buffer_puts(&source, "] if true -%} {{ [v, '\\x41'] }}{% endfor %}");
        require(!source.failed);
        if (round % 4 == 0)
            source.data[random_next(&seed) % source.size] = "\0\\'{}%#(-"[random_next(&seed) % 9];
        chat_prompt prompt = {0};
        error err;
        if (render(source.data, &prompt, &err))
            rendered++;
        else
            assert_non_null(strstr(err.message, "t: "));
        chat_prompt_free(&prompt);
        buffer_free(&source);
    }
    assert_in_range(rendered, 1000, 5000);
}

static void *render_often(void *chat) {
    chat_prompt prompt = {0};
    bool same = true;
    for (int i = 0; i < 200 && same; i++)
        same = render_with(chat, &prompt, NULL) && strcmp(prompt.text.data, "<user<end") == 0;
    chat_prompt_free(&prompt);
    return same ? chat : NULL;
}

static void threads_share_a_template(void **state) {
    (void)state;
    static const char source[] = "{% for m in messages %}{{ '<' + m.role }}{% endfor %}";
    error err;
    chat_template *chat = chat_template_compile(source, strlen(source), "t", &err);
    assert_ok(chat, &err);
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, render_often, chat), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    chat_template_free(chat);
}

static void write_text(const char *name, const char *text) {
    scratch_file(name, text, strlen(text));
}

static void check_import(const char *plain, const char *with_tools) {
    metadata meta = {0};
    error err;
    assert_ok(chat_template_import(&meta, scratch_path("model"), &err), &err);
    chat_template *chat = chat_template_load(&meta, &err);
    if (plain) {
        assert_ok(chat, &err);
        assert_string_equal(chat_template_source(chat, false), plain);
        assert_string_equal(chat_template_source(chat, true), with_tools);
        assert_int_equal(meta_find_array(&meta, "tokenizer.chat_templates", META_STRING) != NULL,
                         strcmp(plain, with_tools) != 0);
    } else {
        assert_null(chat);
        assert_int_equal(err.kind, ERROR_NOT_FOUND);
    }
    chat_template_free(chat);
    meta_free(&meta);
}

static void import_reads_every_layout(void **state) {
    (void)state;
    error err;
    assert_ok(file_make_folders(scratch_path("model/additional_chat_templates"), 0700, &err), &err);
    check_import(NULL, NULL);
    write_text("model/tokenizer_config.json", "{\"chat_template\": null}");
    write_text("model/chat_template.json", "{\"chat_template\": \"processor\"}");
    check_import("processor", "processor");
    write_text("model/tokenizer_config.json", "{\"chat_template\": \"config\"}");
    check_import("config", "config");
    write_text("model/tokenizer_config.json",
               "{\"chat_template\": [{\"name\": \"tool_use\", \"template\": \"tools\"},"
               " {\"name\": \"default\", \"template\": \"listed\"}]}");
    check_import("listed", "tools");

    metadata meta = {0};
    write_text("model/tokenizer_config.json", "{\"chat_template\": [1]}");
    assert_fails(chat_template_import(&meta, scratch_path("model"), &err), &err,
                 "tokenizer_config.json: chat_template must");
    meta_free(&meta);

    write_text("model/chat_template.jinja", "file");
    check_import("file", "file");
    write_text("model/additional_chat_templates/tool-use.jinja", "extra");
    check_import("file", "extra");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mask_follows_the_bytes),
        cmocka_unit_test(only_known_roles_can_build_control_tokens),
        cmocka_unit_test(errors_name_the_line),
        cmocka_unit_test_setup_teardown(limits_stop_runaway_templates, add_ballast, drop_ballast),
        cmocka_unit_test_setup_teardown(accumulating_loops_stay_within_the_limits, add_ballast, drop_ballast),
        cmocka_unit_test(random_templates_render_or_fail_cleanly),
        cmocka_unit_test(threads_share_a_template),
        cmocka_unit_test(import_reads_every_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
