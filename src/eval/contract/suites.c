#include "eval/contract/suites.h"

#include <ctype.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/pattern.h"
#include "session/submission.h"

enum {
    SHOWN_ANSWER = 500, /* bytes of a wrong answer that the receipt keeps */
};

static bool collect_text(void *context, const session_event *event, error *err) {
    buffer *answer = context;
    for (size_t i = 0; i < event->growth.count; i++) {
        const part_growth *grown = &event->growth.items[i];
        if (grown->part->kind == PART_TEXT)
            buffer_append(answer, grown->text.data, grown->text.size);
    }
    return buffer_ok(answer, err);
}

/* Appends what a server would answer at temperature 0, without its reasoning or the white space around it. */
static bool get_answer(const session *run, const suite_case *c, buffer *out, error *err) {
    session_request request = session_request_greedy(run, c->max_tokens);
    request.chat.messages = c->messages;
    if (c->prompt)
        request.text = (meta_string){c->prompt, strlen(c->prompt)};
    submission work = {0};
    bool ok = session_submit(run, &request, &work, err) && session_read_all(&work, collect_text, out, err) &&
              report_continue(err);
    submission_free(&work);
    buffer_consume(out, strspn(buffer_text(out), " \t\r\n"));
    while (out->size && isspace((unsigned char)out->data[out->size - 1]))
        buffer_truncate(out, out->size - 1);
    return ok;
}

static bool is_expected(const suite_case *c, const char *answer) {
    pattern *wanted = c->matches ? pattern_compile(c->matches, NULL) : NULL;
    bool matches = !c->matches || (wanted && pattern_finds(wanted, answer));
    pattern_free(wanted);
    return matches && (!c->equals || strcmp(answer, c->equals) == 0) &&
           (!c->contains || strstr(answer, c->contains));
}

static json_t *run_suite(const session *run, const suite *s, error *err) {
    progress job = {.label = s->name, .unit = "cases", .total = s->count};
    json_t *failures = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < s->count; i++) {
        buffer answer = {0};
        ok = (get_answer(run, &s->cases[i], &answer, err) ||
              fail_in(err, "suite %s: case %zu", s->name, i + 1)) &&
             progress_set(&job, i + 1, err);
        if (ok && !is_expected(&s->cases[i], buffer_text(&answer)))
            failures = json_appended(
                failures, json_pack("{sI so}", "case", (json_int_t)i + 1, "answer",
                                    json_text(buffer_text(&answer), MIN(answer.size, SHOWN_ANSWER))));
        buffer_free(&answer);
    }
    progress_end(&job);
    json_t *result =
        ok ? json_made(json_pack("{ss ss sI sI sO}", "name", s->name, "sha256", s->sha256, "cases",
                                 (json_int_t)s->count, "passed",
                                 (json_int_t)(s->count - json_array_size(failures)), "failures", failures),
                       err)
           : NULL;
    json_decref(failures);
    return result;
}

json_t *suites_run(const char *gguf_path, const contract *c, backend_options options, error *err) {
    json_t *results = json_made(json_array(), err);
    if (!results || !c->suite_count)
        return results;
    session *run = session_open(gguf_path, &(session_options){.backend = options, .vision.off = true}, err);
    bool ok = run != NULL;
    for (size_t i = 0; ok && i < c->suite_count; i++) {
        json_t *result = run_suite(run, &c->suites[i], err);
        ok = result && (json_array_append_new(results, result) == 0 || fail_memory(err));
    }
    session_close(run);
    if (!ok)
        json_decref(results);
    return ok ? results : NULL;
}
