#include "eval/contract/contract.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/file.h"
#include "base/spelling.h"
#include "base/util.h"
#include "convert/pattern.h"
#include "hub/names.h"
#include "model/family.h"

#define refuse(err, ...) fail_as(err, ERROR_USAGE, __VA_ARGS__)

enum {
    DEFAULT_CASE_TOKENS = 64,
};

const char *const regime_names[REGIME_COUNT] = {"prefill", "decode", "many_users", "long_context",
                                                "multimodal_prefill"};
const char *const identity_names[IDENTITY_COUNT] = {"source", "teacher", "build", "hardware"};

regime regime_find(const char *name) {
    regime found = 0;
    while (found < REGIME_COUNT && (!name || strcmp(name, regime_names[found]) != 0))
        found++;
    return found;
}

/* A key that an object may have, and where its value goes. A table of them ends with a zeroed row. */
typedef struct field {
    const char *key;
    enum {
        FIELD_INT,
        FIELD_REAL,
        FIELD_SIZE,
        FIELD_FLAG,
        FIELD_TEXT,
        FIELD_DIGEST,
        FIELD_OBJECT,
        FIELD_ARRAY,
    } kind;
    void *out;
    double min, max;
} field;

static bool read_number(const field *f, const json_t *value, error *err) {
    double number = json_number_value(value);
    bool whole = f->kind == FIELD_INT;
    if (!json_is_number(value) || number < f->min || number > f->max || (whole && number != floor(number)))
        return refuse(err, "must be a %snumber from %.10g to %.10g", whole ? "whole " : "", f->min, f->max);
    if (whole)
        *(int *)f->out = (int)number;
    else
        *(double *)f->out = number;
    return true;
}

static bool read_size(const json_t *value, uint64_t *out, error *err) {
    double number = json_number_value(value);
    *out = number >= 1 && number < 0x1p63 ? (uint64_t)number : 0;
    if (json_is_string(value) && !parse_size(json_string_value(value), out, err))
        return false;
    return *out > 0 || refuse(err, "must be a number of bytes, or a size such as \"8G\"");
}

static bool read_value(const field *f, json_t *value, error *err) {
    switch (f->kind) {
    case FIELD_INT:
    case FIELD_REAL:
        return read_number(f, value, err);
    case FIELD_SIZE:
        return read_size(value, f->out, err);
    case FIELD_FLAG:
        *(bool *)f->out = json_is_true(value);
        return json_is_boolean(value) || refuse(err, "must be true or false");
    case FIELD_TEXT:
        *(const char **)f->out = json_string_value(value);
        return json_is_string(value) || refuse(err, "must be a string");
    case FIELD_DIGEST:
        *(const char **)f->out = json_string_value(value);
        return name_is_hex(json_string_value(value), SHA256_DIGITS) ||
               refuse(err, "must be a SHA-256 in 64 lower-case hex digits; copy it from a receipt");
    case FIELD_OBJECT:
        *(json_t **)f->out = value;
        return json_is_object(value) || refuse(err, "must be an object");
    case FIELD_ARRAY:
        *(json_t **)f->out = value;
        return json_array_size(value) > 0 || refuse(err, "must be an array that is not empty");
    }
    return false;
}

/* A misspelt key would be a gate that is silently open, so every key has to be known. */
static bool read_fields(json_t *object, const field *fields, error *err) {
    if (object && !json_is_object(object))
        return refuse(err, "must be an object");
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        suggestion near = {.typed = key};
        const field *f = fields;
        for (; f->key && strcmp(f->key, key) != 0; f++)
            suggestion_offer(&near, f->key);
        if (!f->key && near.best)
            return refuse(err, "unknown key \"%.100s\"; did you mean \"%s\"?", key, near.best);
        if (!f->key)
            return refuse(err, "unknown key \"%.100s\"; docs/measuring.md lists the keys", key);
        if (!read_value(f, value, err))
            return fail_in(err, "%s", key);
    }
    return true;
}

static bool read_gates(contract *c, json_t *object, error *err) {
    static const field known[GATE_COUNT] = {
        {"max_kl_mean", .max = 1000},         {"max_kl_p95", .max = 1000},
        {"max_kl_max", .max = 1000},          {"min_top1_agreement", .max = 1},
        {"max_perplexity_ratio", .max = 1e9}, {"min_hidden_cosine", .min = -1, .max = 1},
        {"min_greedy_exact_match", .max = 1}, {"min_greedy_prefix_ratio", .max = 1},
    };
    field fields[GATE_COUNT + 1] = {{0}};
    for (int i = 0; i < GATE_COUNT; i++) {
        c->gates[i] = (gate){known[i].key, NAN};
        fields[i] = (field){known[i].key, FIELD_REAL, &c->gates[i].limit, known[i].min, known[i].max};
    }
    return read_fields(object, fields, err) || fail_in(err, "quality");
}

static bool read_regime(regime_terms *t, regime kind, json_t *object, uint64_t max_memory, error *err) {
    static const regime_terms usual[REGIME_COUNT] = {
        [REGIME_PREFILL] = {.prompt_tokens = 512, .output_tokens = 8, .users = 1},
        [REGIME_DECODE] = {.prompt_tokens = 32, .output_tokens = 64, .users = 1},
        [REGIME_MANY_USERS] = {.prompt_tokens = 32, .output_tokens = 64, .users = 8},
        [REGIME_LONG_CONTEXT] = {.prompt_tokens = 4096, .output_tokens = 64, .users = 1},
        [REGIME_MULTIMODAL_PREFILL] =
            {.prompt_tokens = 32, .output_tokens = 8, .users = 1, .image_width = 512, .image_height = 512},
    };
    *t = usual[kind];
    t->required = object != NULL;
    t->warmups = 1;
    t->runs = 3;
    t->max_memory = max_memory;
    const field fields[] = {
        {"prompt_tokens", FIELD_INT, &t->prompt_tokens, 1, MODEL_MAX_CONTEXT},
        {"output_tokens", FIELD_INT, &t->output_tokens, 2, MODEL_MAX_CONTEXT},
        {"users", FIELD_INT, &t->users, 1, kind == REGIME_DECODE ? 1 : REGIME_MOST_USERS},
        {"warmups", FIELD_INT, &t->warmups, 0, REGIME_MOST_RUNS},
        {"runs", FIELD_INT, &t->runs, 1, REGIME_MOST_RUNS},
        {"min_tokens", FIELD_INT, &t->min_tokens, 0, INT_MAX},
        {"min_tokens_per_second", FIELD_REAL, &t->min_tokens_per_second, 0, 1e12},
        {"max_first_token_seconds", FIELD_REAL, &t->max_first_token_seconds, 1e-9, 1e9},
        {"max_memory", FIELD_SIZE, .out = &t->max_memory},
        /* Without an image the table ends here. */
        {t->image_width ? "image_width" : NULL, FIELD_INT, &t->image_width, 1, REGIME_MOST_IMAGE_SIDE},
        {"image_height", FIELD_INT, &t->image_height, 1, REGIME_MOST_IMAGE_SIDE},
        {0},
    };
    return read_fields(object, fields, err) || fail_in(err, "%s", regime_names[kind]);
}

static bool read_regimes(contract *c, json_t *object, const char *primary, uint64_t max_memory, error *err) {
    json_t *given[REGIME_COUNT] = {0};
    field fields[REGIME_COUNT + 1] = {{0}};
    for (regime r = 0; r < REGIME_COUNT; r++)
        fields[r] = (field){regime_names[r], FIELD_OBJECT, .out = (void *)&given[r]};
    bool ok = read_fields(object, fields, err);
    for (regime r = 0; ok && r < REGIME_COUNT; r++)
        ok = read_regime(&c->regimes[r], r, given[r], max_memory, err);
    if (!ok)
        return fail_in(err, "regimes");
    c->primary = regime_find(primary);
    if (c->primary == REGIME_COUNT)
        return refuse(err, "\"primary\" must name the regime to rank by: prefill, decode, many_users, "
                           "long_context or multimodal_prefill");
    return c->regimes[c->primary].required ||
           refuse(err, "the primary regime is not a required one; add \"%s\": {} to \"regimes\"", primary);
}

static bool read_case(suite_case *out, json_t *object, error *err) {
    *out = (suite_case){.max_tokens = DEFAULT_CASE_TOKENS};
    const field fields[] = {
        {"prompt", FIELD_TEXT, .out = (void *)&out->prompt},
        {"messages", FIELD_ARRAY, .out = (void *)&out->messages},
        {"equals", FIELD_TEXT, .out = (void *)&out->equals},
        {"contains", FIELD_TEXT, .out = (void *)&out->contains},
        {"matches", FIELD_TEXT, .out = (void *)&out->matches},
        {"max_tokens", FIELD_INT, &out->max_tokens, 1, MODEL_MAX_CONTEXT},
        {0},
    };
    if (!read_fields(object, fields, err))
        return false;
    if (!out->prompt == !out->messages)
        return refuse(err, "needs either \"prompt\" or \"messages\"");
    if (!out->equals && !out->contains && !out->matches)
        return refuse(err, "expects nothing; give it \"equals\", \"contains\" or \"matches\"");
    pattern *compiled = out->matches ? pattern_compile(out->matches, err) : NULL;
    bool ok = compiled || !out->matches;
    pattern_free(compiled);
    return ok;
}

/* An array of cases, or one case a line. */
static json_t *read_case_file(const char *path, error *err) {
    buffer text = {0};
    if (!file_read_text(&text, path, JSON_FILE_LIMIT, err)) {
        buffer_free(&text);
        return NULL;
    }
    const char *at = buffer_text(&text), *end = at + text.size;
    bool is_array = at[strspn(at, " \t\n")] == '[';
    json_t *cases = is_array ? json_parse(at, text.size, path, err) : json_made(json_array(), err);
    for (size_t line = 1, size; !is_array && cases && at < end; line++, at += size + 1) {
        size = strcspn(at, "\n");
        if (strspn(at, " \t") < size &&
            !(cases = json_appended(cases, json_parse(at, size, "the case", err))))
            fail_in(err, "%s: line %zu", path, line);
    }
    buffer_free(&text);
    return cases;
}

/* Replaces the suite's "file" by the cases that it holds. */
static json_t *include_cases(json_t *object, const char *file, const char *beside, arena *mem, error *err) {
    int folder = file[0] == '/' ? 0 : (int)(file_base_name(beside) - beside);
    const char *path = arena_printf(mem, "%.*s%s", folder, beside, file);
    json_t *cases = path ? read_case_file(path, err) : json_made(NULL, err);
    json_object_del(object, "file");
    return cases && json_object_set_new(object, "cases", cases) ? json_made(NULL, err) : cases;
}

/* Equal cases have equal hashes, whether max_tokens is written 2 or 2.0. */
static bool hash_cases(suite *s, const json_t *cases, error *err) {
    json_t *canonical = json_made(json_deep_copy(cases), err);
    bool ok = canonical != NULL;
    for (size_t i = 0; ok && i < s->count; i++) {
        json_t *each = json_array_get(canonical, i);
        if (json_member(each, "max_tokens"))
            ok = json_object_set_new(each, "max_tokens", json_integer(s->cases[i].max_tokens)) == 0 ||
                 fail_memory(err);
    }
    ok = ok && json_hash(canonical, s->sha256, err) && json_hash(cases, s->sha256_as_written, err);
    json_decref(canonical);
    return ok;
}

static bool read_suite(suite *s, json_t *object, const char *beside, arena *mem, error *err) {
    const char *file = NULL;
    json_t *cases = NULL;
    const field fields[] = {{"name", FIELD_TEXT, .out = (void *)&s->name},
                            {"file", FIELD_TEXT, .out = (void *)&file},
                            {"cases", FIELD_ARRAY, .out = (void *)&cases},
                            {0}};
    if (!read_fields(object, fields, err))
        return false;
    if (!s->name || !file == !cases)
        return refuse(err, "needs a \"name\", and either \"cases\" or a \"file\" of them");
    if (file && !(cases = include_cases(object, file, beside, mem, err)))
        return false;
    s->count = json_array_size(cases);
    if (!s->count)
        return refuse(err, "its file holds no case");
    s->cases = ARENA_NEW(mem, suite_case, s->count);
    if (!s->cases)
        return fail_memory(err);
    for (size_t i = 0; i < s->count; i++)
        if (!read_case(&s->cases[i], json_array_get(cases, i), err))
            return fail_in(err, "case %zu", i + 1);
    return hash_cases(s, cases, err);
}

static bool read_suites(contract *c, json_t *list, const char *beside, error *err) {
    c->suite_count = json_array_size(list);
    c->suites = ARENA_NEW(&c->mem, suite, c->suite_count + 1);
    if (!c->suites)
        return fail_memory(err);
    for (size_t i = 0; i < c->suite_count; i++)
        if (!read_suite(&c->suites[i], json_array_get(list, i), beside, &c->mem, err))
            return fail_in(err, "suite %zu", i + 1);
    return true;
}

bool contract_parse(contract *c, json_t *document, const char *path, error *err) {
    *c = (contract){.document = document};
    if (!document)
        return fail_memory(err);
    int version = CONTRACT_VERSION;
    const char *primary = NULL;
    uint64_t max_memory = 0;
    json_t *quality = NULL, *regimes = NULL, *suites = NULL;
    const field fields[] = {
        {"version", FIELD_INT, &version, CONTRACT_VERSION, CONTRACT_VERSION},
        {"source", FIELD_DIGEST, .out = (void *)&c->pins[IDENTITY_SOURCE]},
        {"teacher", FIELD_DIGEST, .out = (void *)&c->pins[IDENTITY_TEACHER]},
        {"build", FIELD_DIGEST, .out = (void *)&c->pins[IDENTITY_BUILD]},
        {"hardware", FIELD_DIGEST, .out = (void *)&c->pins[IDENTITY_HARDWARE]},
        {"quality", FIELD_OBJECT, .out = (void *)&quality},
        {"max_leaked_tokens", FIELD_INT, &c->max_leaked_tokens, 0, INT_MAX},
        {"require_known_calibration", FIELD_FLAG, .out = &c->require_known_calibration},
        {"max_memory", FIELD_SIZE, .out = &max_memory},
        {"primary", FIELD_TEXT, .out = (void *)&primary},
        {"regimes", FIELD_OBJECT, .out = (void *)&regimes},
        {"suites", FIELD_ARRAY, .out = (void *)&suites},
        {0},
    };
    if (json_is_array(json_object_get(document, "suites")) &&
        json_array_size(json_object_get(document, "suites")) == 0)
        json_object_del(document, "suites");
    return (read_fields(document, fields, err) && read_gates(c, quality, err) &&
            read_regimes(c, regimes, primary, max_memory, err) && read_suites(c, suites, path, err)) ||
           fail_in(err, "%s", file_label(path));
}

bool contract_read(contract *c, const char *path, error *err) {
    *c = (contract){0};
    json_t *document = json_read_object(path, err);
    return document && contract_parse(c, document, path, err);
}

void contract_free(contract *c) {
    json_decref(c->document);
    arena_free(&c->mem);
    *c = (contract){0};
}
