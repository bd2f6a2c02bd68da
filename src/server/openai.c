#include "server/openai.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/utf8.h"
#include "base/util.h"
#include "engine/dry.h"
#include "server/conversation.h"
#include "server/events.h"
#include "server/fields.h"
#include "session/request_defaults.h"

enum {
    MAX_N = 128,
    BIAS_LIMIT = 100,
    LEAST_LOGPROB = -9999, /* JSON has no infinity */
};

/* OpenAI's own, then those of vLLM and llama.cpp, whose clients would otherwise be answered wrongly. */
static const unsupported_field unsupported[] = {
    {"functions", {"[]"}},
    {"function_call", {"\"none\"", "\"auto\""}},
    {"modalities", {"[\"text\"]"}},
    {"audio", {NULL}},
    {"web_search_options", {NULL}},
    {"moderation", {NULL}},
    {"chat_template", {NULL}},
    {"use_beam_search", {"false"}},
    {"include_stop_str_in_output", {"false"}},
    {"allowed_token_ids", {NULL}},
    {"bad_words", {"[]"}},
    {"truncate_prompt_tokens", {NULL}},
    {"prompt_logprobs", {NULL}},
    {"typical_p", {"1"}},
    {"mirostat", {"0"}},
    {"dynatemp_range", {"0"}},
    {"lora", {"[]"}},
    {0},
};

static bool read_stops(const json_t *body, const char *field, api_request *out, problem *why) {
    const json_t *stop = json_member(body, field);
    size_t count = json_is_array(stop) ? json_array_size(stop) : stop != NULL;
    if (count > REQUEST_MAX_STOPS)
        return refuse_field(why, field, "may hold at most %d strings", REQUEST_MAX_STOPS);
    meta_string *stops = ARENA_NEW(&out->mem, meta_string, count + 1);
    if (!stops)
        return refuse_memory(why);
    out->settings.stops = stops;
    for (size_t i = 0; i < count; i++) {
        const json_t *text = json_is_array(stop) ? json_array_get(stop, i) : stop;
        if (!json_is_string(text) || json_string_length(text) > REQUEST_MAX_STOP_SIZE)
            return refuse_field(why, field, "must be a string or an array of strings, each up to %d bytes",
                                REQUEST_MAX_STOP_SIZE);
        if (json_string_length(text) > 0)
            stops[out->settings.stop_count++] =
                (meta_string){json_string_value(text), json_string_length(text)};
    }
    return true;
}

static bool read_biases(const json_t *body, api_request *out, problem *why) {
    const json_t *object = json_member(body, "logit_bias");
    if (json_is_array(object) && json_array_size(object) == 0)
        return true; /* how PHP and Lua write an empty map */
    if (!field_object(body, "logit_bias", &object, why))
        return false;
    if (json_object_size(object) > out->vocabulary) /* as "1", "01"...; every choice gets a copy */
        return refuse_field(why, "logit_bias", "has more entries than the model has tokens");
    token_bias *biases = ARENA_NEW(&out->mem, token_bias, json_object_size(object) + 1);
    if (!biases)
        return refuse_memory(why);
    sampling *how = &out->settings.sampling;
    how->biases = biases;
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)object, key, value) {
        char *end;
        unsigned long long token = strtoull(key, &end, 10);
        double bias = json_number_value(value);
        if (end == key || *end || token >= out->vocabulary || !json_is_number(value) ||
            fabs(bias) > BIAS_LIMIT)
            return refuse_field(why, "logit_bias",
                                "must map token ids from 0 to %zu to numbers from -%d to %d",
                                out->vocabulary - 1, BIAS_LIMIT, BIAS_LIMIT);
        biases[how->bias_count++] = (token_bias){(int32_t)token, (float)bias};
    }
    return true;
}

static bool read_sampling(const json_t *body, sampling *how, problem *why) {
    bool ok = field_real(body, "temperature", 0, 2, &how->temperature, why) &&
              field_real(body, "top_p", 0, 1, &how->top_p, why) &&
              field_int(body, "top_k", -1, INT_MAX, &how->top_k, why) &&
              field_real(body, "min_p", 0, 1, &how->min_p, why) &&
              field_real(body, "presence_penalty", -2, 2, &how->presence_penalty, why) &&
              field_real(body, "frequency_penalty", -2, 2, &how->frequency_penalty, why) &&
              field_real(body, "repeat_penalty", 0.01, 100, &how->repetition_penalty, why) &&
              field_real(body, "repetition_penalty", 0.01, 100, &how->repetition_penalty, why) &&
              field_seed(body, "seed", &how->seed, why);
    how->top_k = MAX(how->top_k, 0); /* vLLM's clients say -1 for no limit */
    if (how->top_p == 0) {           /* keeps only the most likely token */
        how->top_p = 1;
        how->temperature = 0;
    }
    return ok;
}

static bool read_breakers(const json_t *body, api_request *out, problem *why) {
    const json_t *list = json_member(body, "dry_sequence_breakers");
    size_t count = json_array_size(list);
    if (!list)
        return true;
    meta_string *breakers = ARENA_NEW(&out->mem, meta_string, DRY_MAX_BREAKERS);
    if (!breakers)
        return refuse_memory(why);
    bool ok = json_is_array(list) && count <= DRY_MAX_BREAKERS;
    for (size_t i = 0; ok && i < count; i++) {
        const json_t *text = json_array_get(list, i);
        breakers[i] = (meta_string){json_string_value(text), json_string_length(text)};
        ok = breakers[i].data && breakers[i].size <= DRY_MAX_BREAKER_SIZE;
    }
    out->breakers = breakers;
    out->breaker_count = count;
    return ok || refuse_field(why, "dry_sequence_breakers",
                              "must be an array of at most %d strings, each up to %d bytes", DRY_MAX_BREAKERS,
                              DRY_MAX_BREAKER_SIZE);
}

/* Clients send a sampler's further fields while it is off too, with whatever their settings hold. */
static bool read_repetition(const json_t *body, api_request *out, problem *why) {
    sampling *how = &out->settings.sampling;
    int window = INT_MIN, dry_window = INT_MIN;
    bool ok =
        field_int(body, "repeat_last_n", -1, INT_MAX, &window, why) &&
        field_real(body, "dry_multiplier", 0, 100, &how->dry_multiplier, why) &&
        (how->dry_multiplier == 0 ||
         (field_real(body, "dry_base", 1, 100, &how->dry_base, why) &&
          field_int(body, "dry_allowed_length", 1, DRY_LONGEST_REPEAT, &how->dry_allowed_length, why) &&
          field_int(body, "dry_penalty_last_n", -1, INT_MAX, &dry_window, why) &&
          read_breakers(body, out, why))) &&
        field_real(body, "xtc_probability", 0, 1, &how->xtc_probability, why) &&
        (how->xtc_probability == 0 || field_real(body, "xtc_threshold", 0, 1, &how->xtc_threshold, why));
    sampling_set_windows(how, window, dry_window);
    return ok;
}

static bool read_stop_tokens(const json_t *body, api_request *out, problem *why) {
    const json_t *ids = json_member(body, "stop_token_ids");
    sampling *how = &out->settings.sampling;
    bool ok = !ids || (json_is_array(ids) && json_array_size(ids) <= REQUEST_MAX_STOP_TOKENS);
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        json_int_t id = json_integer_value(json_array_get(ids, i));
        ok = json_is_integer(json_array_get(ids, i)) && id >= 0 && (size_t)id < out->vocabulary;
        how->stop_tokens[how->stop_token_count++] = (int32_t)id;
    }
    return ok ||
           refuse_field(why, "stop_token_ids", "must be an array of at most %d token ids, from 0 to %zu",
                        REQUEST_MAX_STOP_TOKENS, out->vocabulary - 1);
}

bool openai_read_sampling(const json_t *body, const char *stop_field, api_request *out, problem *why) {
    return read_sampling(body, &out->settings.sampling, why) && read_biases(body, out, why) &&
           read_repetition(body, out, why) && read_stop_tokens(body, out, why) &&
           field_int(body, "min_tokens", 0, INT_MAX, &out->settings.sampling.min_tokens, why) &&
           read_stops(body, stop_field, out, why) &&
           field_bool(body, "ignore_eos", &out->settings.ignore_eos, why) &&
           field_string(body, "cache_salt", &out->settings.salt, why) &&
           field_bool(body, "stream", &out->stream, why);
}

bool openai_read_common(const json_t *body, api_request *out, problem *why) {
    const json_t *stream_options = NULL;
    return fields_check_unsupported(body, unsupported, why) && openai_read_sampling(body, "stop", out, why) &&
           field_int(body, "n", 1, MAX_N, &out->choices, why) &&
           conversation_read_constraint(body, out, why) &&
           field_object(body, "stream_options", &stream_options, why) &&
           field_bool(stream_options, "include_usage", &out->stream_usage, why);
}

bool openai_read_logprobs(const json_t *body, api_request *out, problem *why) {
    engine_request *settings = &out->settings;
    return field_bool(body, "logprobs", &settings->logprobs, why) &&
           field_int(body, "top_logprobs", 0, REQUEST_MAX_TOP_LOGPROBS, &settings->top_logprobs, why) &&
           (settings->logprobs || settings->top_logprobs == 0 ||
            refuse_field(why, "top_logprobs", "needs 'logprobs' to be true"));
}

bool openai_fill_middle(meta_string suffix, const char *field, api_request *out, problem *why) {
    if (!infill_find_tokens(&out->infill.tokens, out->run->tok, &out->run->model->file->meta))
        return refuse_field(why, field,
                            "needs a model with fill-in-the-middle tokens, and this one has none");
    out->infill.suffix = suffix;
    infill_add_stop_tokens(&out->infill.tokens, &out->settings.sampling);
    return true;
}

static json_t *usage_object(const reply_header *header) {
    token_counts usage = header->usage;
    return json_pack("{s:i, s:i, s:i, s:{s:i}, s:{s:i}}", "prompt_tokens", usage.prompt, "completion_tokens",
                     usage.generated, "total_tokens", usage.prompt + usage.generated, "prompt_tokens_details",
                     "cached_tokens", usage.cached, "completion_tokens_details", "reasoning_tokens",
                     header->reasoning_tokens);
}

static void begin_choices(buffer *out, const char *id_prefix, const char *kind, const reply_header *header) {
    events_write_unclosed(out, json_pack("{s:s+, s:s, s:I, s:o}", "id", id_prefix, header->id, "object", kind,
                                         "created", (json_int_t)header->created, "model",
                                         json_text_of(header->model)));
    buffer_puts(out, ",\"choices\":[");
}

static void write_choice(buffer *out, const openai_names *names, const reply_header *header, json_t *choice,
                         const reply_piece *scored) {
    events_write_unclosed(out, choice);
    buffer_puts(out, ",\"logprobs\":");
    if (scored && header->request->settings.logprobs)
        names->write_logprobs(out, header->tok, scored);
    else
        buffer_puts(out, "null");
    buffer_putc(out, '}');
}

static void end_with_usage(buffer *out, const reply_header *header) {
    buffer_puts(out, "],\"usage\":");
    events_write_json(out, usage_object(header));
    buffer_putc(out, '}');
}

void openai_write_whole(buffer *out, const openai_names *names, const reply_header *header,
                        const reply_piece *choices, int count, openai_choice_maker *make) {
    begin_choices(out, names->id_prefix, names->whole, header);
    for (int i = 0; i < count && !out->failed; i++) {
        buffer_puts(out, i ? "," : "");
        write_choice(out, names, header, make(header, &choices[i]), &choices[i]);
        out->failed |= !account_continue(NULL);
    }
    end_with_usage(out, header);
}

void openai_write_chunk(buffer *out, const openai_names *names, const reply_header *header, json_t *choice,
                        const reply_piece *scored) {
    buffer_puts(out, "data: ");
    begin_choices(out, names->id_prefix, names->chunk, header);
    write_choice(out, names, header, choice, scored);
    buffer_puts(out, "]}\n\n");
}

void openai_write_end(buffer *out, const openai_names *names, const reply_header *header,
                      const problem *why) {
    if (why) {
        buffer_puts(out, "data: ");
        problem_write(out, why);
        buffer_puts(out, "\n\n");
    } else if (header->request->stream_usage) {
        buffer_puts(out, "data: ");
        begin_choices(out, names->id_prefix, names->chunk, header);
        end_with_usage(out, header);
        buffer_puts(out, "\n\n");
    }
    buffer_puts(out, "data: [DONE]\n\n");
}

const char *openai_finish_reason(const reply_piece *piece) {
    if (!piece->last)
        return NULL;
    if (events_awaits_results(piece))
        return "tool_calls";
    return piece->finish == FINISH_LENGTH ? "length" : "stop";
}

void openai_write_logprob(buffer *out, float logprob) {
    json_write_real(out, logprob > LEAST_LOGPROB ? logprob : LEAST_LOGPROB);
}

void openai_write_token(buffer *out, const tokenizer *tok, int32_t token) {
    meta_string bytes = tokenizer_bytes(tok, token);
    if (utf8_valid_prefix(bytes.data, bytes.size) == bytes.size) {
        json_write_string(out, bytes.data, bytes.size, false);
        return;
    }
    buffer_puts(out, "\"bytes:");
    for (size_t i = 0; i < bytes.size; i++)
        buffer_printf(out, "\\\\x%02x", (uint8_t)bytes.data[i]);
    buffer_putc(out, '"');
}

/* Leaves the object open. */
static void begin_token(buffer *out, const tokenizer *tok, token_logprob scored, bool is_first) {
    buffer_puts(out, is_first ? "{\"token\":" : ",{\"token\":");
    openai_write_token(out, tok, scored.token);
    buffer_puts(out, ",\"logprob\":");
    openai_write_logprob(out, scored.logprob);
    buffer_puts(out, ",\"bytes\":[");
    meta_string text = tokenizer_bytes(tok, scored.token);
    for (size_t i = 0; i < text.size; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (uint8_t)text.data[i]);
    buffer_putc(out, ']');
}

void openai_write_scored_tokens(buffer *out, const tokenizer *tok, const reply_piece *piece) {
    buffer_putc(out, '[');
    for (size_t i = 0; i < piece->tokens.count; i++) {
        const scored_token *scored = &piece->tokens.items[i];
        begin_token(out, tok, (token_logprob){scored->token, scored->logprob}, i == 0);
        buffer_puts(out, ",\"top_logprobs\":[");
        for (size_t k = 0; k < scored->top_count; k++) {
            begin_token(out, tok, piece->alternatives.items[scored->first_top + k], k == 0);
            buffer_putc(out, '}');
        }
        buffer_puts(out, "]}");
    }
    buffer_putc(out, ']');
}
