/* POST /infill, as llama.cpp's server has it for editors. */
#include <limits.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "server/events.h"
#include "server/fields.h"
#include "server/openai.h"
#include "server/repeat_window.h"

enum {
    MAX_RESPONSE_FIELDS = 64,
};

static const unsupported_field unsupported[] = {{"n_probs", {"0"}}, {"n", {"1"}}, {"n_cmpl", {"1"}}, {0}};

static bool read_files(const json_t *body, api_request *out, problem *why) {
    const json_t *list = json_member(body, "input_extra");
    size_t count = json_array_size(list);
    if (!charge_or_refuse(count * sizeof(infill_file), why))
        return false;
    infill_file *files = ARENA_NEW(&out->mem, infill_file, count + 1);
    if (!files)
        return refuse_memory(why);
    bool ok = !list || json_is_array(list);
    for (size_t i = 0; ok && i < count; i++)
        ok = field_text(json_array_get(list, i), "filename", &files[i].name, why) &&
             field_text(json_array_get(list, i), "text", &files[i].text, why) && files[i].text.data;
    out->infill.files = files;
    out->infill.file_count = count;
    return ok ||
           refuse_field(why, "input_extra", "must be an array of {\"filename\": STRING, \"text\": STRING}");
}

/* "prompt" is the start of the line that is being typed, which follows the prefix. */
static bool read_texts(const json_t *body, api_request *out, problem *why) {
    meta_string prefix = {0}, line = {"", 0}, suffix = {0};
    if (!field_text(body, "input_prefix", &prefix, why) || !field_text(body, "prompt", &line, why) ||
        !field_text(body, "input_suffix", &suffix, why) ||
        !charge_or_refuse(2 * (prefix.size + line.size), why))
        return false;
    if (!prefix.data || !suffix.data)
        return refuse_field(why, prefix.data ? "input_suffix" : "input_prefix",
                            "is missing; it may be empty");
    out->prompts = json_pack("[s%+%]", prefix.data, prefix.size, line.data, line.size);
    return (out->prompts || refuse_memory(why)) && openai_fill_middle(suffix, "input_suffix", out, why);
}

static bool check_response_fields(const json_t *body, problem *why) {
    const json_t *list = json_member(body, "response_fields");
    bool ok = !list || (json_is_array(list) && json_array_size(list) <= MAX_RESPONSE_FIELDS);
    for (size_t i = 0; ok && i < json_array_size(list); i++)
        ok = json_is_string(json_array_get(list, i));
    return ok ||
           refuse_field(why, "response_fields", "must be an array of at most %d names", MAX_RESPONSE_FIELDS);
}

static bool read_request(const json_t *body, api_request *out, problem *why) {
    float milliseconds = 0;
    assume_repeat_window(body, out);
    bool ok = fields_check_unsupported(body, unsupported, why) && openai_read_common(body, out, why) &&
              read_texts(body, out, why) && read_files(body, out, why) && check_response_fields(body, why) &&
              field_limit(body, "max_tokens", 0, &out->settings.max_tokens, why) &&
              field_limit(body, "n_predict", 0, &out->settings.max_tokens, why) &&
              field_int(body, "n_indent", 0, INT_MAX, &out->lines.least_indent, why) &&
              field_real(body, "t_max_predict_ms", -1, INT_MAX, &milliseconds, why);
    out->lines.most_seconds = milliseconds / 1000;
    return ok;
}

static json_t *timings_object(const reply_header *header) {
    token_counts usage = header->usage;
    int computed = usage.prompt - usage.cached;
    double reading = MAX(header->first_token - header->started, 1e-9),
           writing = MAX(system_seconds() - header->first_token, 1e-9);
    return json_pack("{s:i, s:i, s:f, s:f, s:i, s:f, s:f}", "cache_n", usage.cached, "prompt_n", computed,
                     "prompt_ms", reading * 1000, "prompt_per_second", computed / reading, "predicted_n",
                     usage.generated, "predicted_ms", writing * 1000, "predicted_per_second",
                     MAX(usage.generated - 1, 0) / writing);
}

/* Takes over `all`. A name such as "timings/prompt_n" is a path, and stays one key. */
static json_t *select_fields(json_t *all, const json_t *names) {
    if (!json_array_size(names))
        return all;
    json_t *some = all ? json_object() : NULL;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        bool is_timing = strncmp(name, "timings/", strlen("timings/")) == 0;
        json_t *value = is_timing ? json_member(json_member(all, "timings"), strchr(name, '/') + 1)
                                  : json_member(all, name);
        if (value)
            json_put(&some, name, json_incref(value));
    }
    json_decref(all);
    return some;
}

static void write_last(buffer *out, const reply_header *header, const reply_piece *ended, int count) {
    (void)count;
    bool at_word = ended->finish == FINISH_STOP_STRING;
    meta_string word = at_word ? header->request->settings.stops[ended->stop_index] : (meta_string){"", 0};
    token_counts usage = header->usage;
    json_t *all = json_pack("{s:i, s:o, s:b, s:o, s:s, s:o, s:b, s:i, s:i, s:i, s:o}", "index", 0, "content",
                            json_text(ended->text.data, ended->text.size), "stop", true, "model",
                            json_text_of(header->model), "stop_type",
                            at_word                          ? "word"
                            : ended->finish == FINISH_LENGTH ? "limit"
                                                             : "eos",
                            "stopping_word", json_text(word.data, word.size), "truncated", false,
                            "tokens_predicted", usage.generated, "tokens_evaluated", usage.prompt,
                            "tokens_cached", usage.cached, "timings", timings_object(header));
    events_write_json(out, select_fields(all, json_member(header->request->body, "response_fields")));
}

static void write_piece(buffer *out, reply_header *header, const reply_piece *piece) {
    (void)header;
    if (!piece->text.size)
        return;
    buffer_puts(out, "data: ");
    events_write_json(out, json_pack("{s:i, s:o, s:b}", "index", 0, "content",
                                     json_text(piece->text.data, piece->text.size), "stop", false));
    buffer_puts(out, "\n\n");
}

static void write_end(buffer *out, reply_header *header, const problem *why) {
    buffer_puts(out, "data: ");
    if (why)
        problem_write(out, why);
    else
        write_last(out, header, header->choices, 1);
    buffer_puts(out, "\n\n");
}

const dialect editor_infill = {
    .read = read_request,
    .write_whole = write_last,
    .write_piece = write_piece,
    .write_end = write_end,
    .write_problem = problem_write,
};
