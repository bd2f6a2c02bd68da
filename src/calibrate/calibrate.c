#include "calibrate/calibrate.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/util.h"
#include "calibrate/allocate.h"
#include "calibrate/baseline.h"
#include "calibrate/divergence.h"
#include "calibrate/gptq.h"
#include "calibrate/refine.h"
#include "convert/reference.h"
#include "corpus/overlap.h"

/* For matrices that have no effect on the KL, such as those that only draft tokens. */
#define UNMEASURED_TYPE TYPE_Q4_K
/* In standard errors. Neighbouring tokens are alike and there are seven kinds, so two would be met by chance.
 */
#define CLEARLY_WORSE 3

/* llama.cpp narrows the input of f16 weights to f16, and for q4_1 and q5_1 the sum of each 32 of its values.
 * Up to this length of an input, neither can overflow. */
#define LONGEST_F16_INPUT 8192

struct calibration {
    cut_model model;
    calibration_text text;
    metadata notes;     /* what a file says about that text */
    window_list fitted; /* the windows of the sequences that are not held out */
    bool *counts;       /* for each held-out token: whether its prediction is measured */
    compute on;
    resume_store *store;
    digest text_key;      /* for the store */
    sensitivity measured; /* empty until it is needed */
    arena mem;
};

static bool note_text_size(calibration *cal, error *err) {
    meta_set_u32(&cal->notes, "ingot.calibration.tokens", (uint32_t)calibration_tokens(cal->text));
    return !cal->notes.failed || fail_memory(err);
}

/* A GPU's kernels are not in the program's own file. */
static bool add_module_to_key(calibration *cal, error *err) {
    Dl_info module;
    digest hash;
    if (!dladdr(cal->on.device->calls, &module))
        return fail(err, "cannot find the file of the GPU's module");
    return sha256_file(module.dli_fname, &hash, err) &&
           resume_extend_key(&cal->text_key, &hash, sizeof hash, err);
}

static bool make_text_key(calibration *cal, error *err) {
    calibration_text text = cal->text;
    int shape[] = {text.length, text.fitted};
    cal->text_key = cal->store->identity;
    return (cal->on.device->is_host || add_module_to_key(cal, err)) &&
           resume_extend_key(&cal->text_key, shape, sizeof shape, err) &&
           resume_extend_key(&cal->text_key, text.held_out, sizeof text.held_out, err) &&
           resume_extend_key(&cal->text_key, text.tokens, (size_t)text.count * text.length * sizeof(int32_t),
                             err);
}

/* A row counts if the token that it predicts does. A sequence's last row goes with the one before it. */
static bool choose_measured_rows(calibration *cal, error *err) {
    size_t length = (size_t)cal->text.length, first = (size_t)cal->text.fitted;
    size_t count = (size_t)cal->text.count - first;
    passage *held_out = ARENA_NEW(&cal->mem, passage, count);
    cal->counts = ARENA_NEW(&cal->mem, bool, (count * length));
    if (!held_out || !cal->counts)
        return fail_memory(err);
    passage *next = held_out;
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
        int32_t *tokens = (int32_t *)cal->text.tokens + held_out_start(cal->text, kind);
        for (int at = 0; at < cal->text.held_out[kind]; at += cal->text.length)
            *next++ = (passage){tokens + at, MIN(cal->text.length, cal->text.held_out[kind] - at), 1};
    }
    overlap points;
    if (!overlap_find(&points, held_out, count, &cal->fitted, &cal->mem, err))
        return false;
    const bool *counts = points.counts;
    for (size_t i = 0; i < count; counts += held_out[i++].length - 1)
        for (int row = 0; row < held_out[i].length; row++)
            cal->counts[i * length + row] = counts[MIN(row, held_out[i].length - 2)];
    return true;
}

calibration *calibration_open(const source *src, calibration_text text, resume_store *store,
                              const backend_options *where, error *err) {
    if (text.count < CALIBRATION_LEAST_SEQUENCES || text.length < 2 || text.count > INT32_MAX / text.length) {
        fail(err, "calibration needs at least %d sequences, and fewer than 2^31 tokens",
             CALIBRATION_LEAST_SEQUENCES);
        return NULL;
    }
    calibration *cal = calloc(1, sizeof *cal);
    if (!cal) {
        fail_memory(err);
        return NULL;
    }
    cal->text = text;
    cal->store = store;
    bool ok = compute_open(&cal->on, where, err);
    cal->on.spill_folder = store->cache;
    if (ok && cut_model_open(&cal->model, src, text.length, &cal->on, err) && note_text_size(cal, err) &&
        calibration_windows(&cal->fitted, text, err) && make_text_key(cal, err) &&
        choose_measured_rows(cal, err))
        return cal;
    calibration_close(cal);
    return NULL;
}

calibration *calibration_open_for_checks(const source *src, error *err) {
    model_shape shape = {0};
    if (!shape_from_metadata(&shape, &src->meta, "the model", err) || !reference_check_predicts(&shape, err))
        return NULL;
    calibration *cal = calloc(1, sizeof *cal);
    if ((cal || fail_memory(err)) && cut_model_open(&cal->model, src, 2, &cal->on, err) &&
        note_text_size(cal, err))
        return cal;
    calibration_close(cal);
    return NULL;
}

void calibration_close(calibration *cal) {
    if (!cal)
        return;
    sensitivity_free(&cal->measured);
    cut_model_close(&cal->model);
    meta_free(&cal->notes);
    free(cal->fitted.items);
    arena_free(&cal->mem);
    if (cal->on.device && !cal->on.device->is_host) {
        char size[16];
        log_line(LOG_NOTE, "calibration held at most %s of matrices on the GPU",
                 format_size(cal->on.peak, size));
    }
    compute_close(&cal->on);
    free(cal);
}

static bool measure(calibration *cal, bool wants_costs, error *err) {
    if (cal->measured.tensors && (cal->measured.has_costs || !wants_costs))
        return true;
    sensitivity_free(&cal->measured);
    sensitivity_job job = {&cal->model, cal->text, cal->counts, wants_costs, cal->store, &cal->text_key};
    bool ok = sensitivity_run(&cal->measured, &job, err);
    if (!ok)
        sensitivity_free(&cal->measured);
    compute_trim(&cal->on);
    return ok;
}

/* Planning one file to a budget. */
typedef struct budgeted {
    calibration *cal;
    conversion *c;
    recipe recipe;
    const char *path;
    gguf_split split;
    tensor_type *named, *types; /* one for each tensor, like the menus */
    menu *menus;
    size_t count;
    arena mem;
} budgeted;

static void add_offer(budgeted *b, size_t index, tensor_type type) {
    const tensor *t = &b->c->src->tensors.items[index].info;
    const sensitivity *measured = &b->cal->measured;
    menu *m = &b->menus[index];
    m->offers[m->count++] = (offer){type, type_row_bytes(type, t->dims[0]) * tensor_rows(t),
                                    measured->has_costs ? measured->tensors[index].costs[type] : 0};
}

static void fill_menus(budgeted *b) {
    for (size_t i = 0; i < b->count; i++) {
        const tensor *t = &b->c->src->tensors.items[i].info;
        b->menus[i].count = 0;
        if (!plan_is_quantizable(t)) {
            add_offer(b, i, t->type);
        } else if (b->named[i] != TYPE_LIMIT) {
            add_offer(b, i, mix_fit_rows(b->named[i], t->dims[0]));
        } else if (!cut_model_uses(&b->cal->model, i)) {
            add_offer(b, i, mix_fit_rows(UNMEASURED_TYPE, t->dims[0]));
        } else {
            const sensitivity *measured = &b->cal->measured;
            bool overflows = measured->has_costs && measured->tensors[i].longest_input > LONGEST_F16_INPUT;
            add_offer(b, i, t->type == TYPE_BF16 || overflows ? TYPE_BF16 : TYPE_F16);
            for (tensor_type type = 0; type < TYPE_LIMIT; type++)
                if (gptq_fits(type, t->dims[0]) && !(overflows && (type == TYPE_Q4_1 || type == TYPE_Q5_1)))
                    add_offer(b, i, type);
        }
    }
}

/* A file names one quant, so it names the type that most weights have. */
static const mix *commonest_mix(const budgeted *b) {
    uint64_t weights[TYPE_LIMIT] = {0};
    tensor_type commonest = TYPE_F16;
    for (size_t i = 0; i < b->count; i++) {
        const tensor *t = &b->c->src->tensors.items[i].info;
        weights[b->types[i]] += plan_is_quantizable(t) ? t->dims[0] * tensor_rows(t) : 0;
        if (weights[b->types[i]] > weights[commonest])
            commonest = b->types[i];
    }
    return mix_find(type_name(commonest), NULL);
}

/* Adds the best output whose tensors take at most `bytes`, and sets the file's size. */
static bool plan_within(budgeted *b, uint64_t bytes, uint64_t *size, error *err) {
    fill_menus(b);
    if (!allocate_types(b->menus, b->count, bytes, err))
        return false;
    for (size_t i = 0; i < b->count; i++)
        b->types[i] = b->menus[i].offers[b->menus[i].chosen].type;
    b->recipe.mix = commonest_mix(b);
    if (!conversion_add(b->c, &b->recipe, b->path, b->split, err))
        return false;
    *size = conversion_output_size(&b->c->outputs.items[b->c->outputs.count - 1]);
    return true;
}

/* The smallest file is planned first: it shows mistakes before the long work, and what the headers take. */
static bool plan_to_budget(budgeted *b, uint64_t most_size, uint64_t most_bytes, error *err) {
    uint64_t size;
    b->recipe.tentative = true;
    if (!plan_within(b, 0, &size, err))
        return false;
    conversion_drop_last(b->c);
    uint64_t least = allocated_bytes(b->menus, b->count);
    if (size > most_size || least > most_bytes) {
        char words[16];
        return fail_as(err, ERROR_USAGE,
                       "the smallest file of this model is %" PRIu64 " bytes (%s), at %.2f bits a weight; "
                       "ask for at least that",
                       size, format_size(size, words),
                       ceil(800.0 * (double)least / (double)source_parameter_count(b->c->src)) / 100);
    }
    if (!b->cal->text.count)
        return true;
    if (!measure(b->cal, true, err))
        return false;
    b->recipe.tentative = false;
    uint64_t bytes = MIN(most_bytes, most_size - (size - least));
    while (plan_within(b, bytes, &size, err)) {
        if (size <= most_size)
            return true;
        conversion_drop_last(b->c); /* padding, or the header of another part, did not fit */
        bytes = allocated_bytes(b->menus, b->count);
        bytes -= MIN(bytes, size - most_size);
    }
    return false;
}

static bool add_budgeted(budgeted *b, const char *option, uint64_t most_size, uint64_t most_bytes,
                         error *err) {
    b->count = b->c->src->tensors.count;
    b->named = ARENA_NEW(&b->mem, tensor_type, b->count);
    b->recipe.measured = b->types = ARENA_NEW(&b->mem, tensor_type, b->count);
    b->menus = ARENA_NEW(&b->mem, menu, b->count);
    b->recipe.calibration = option;
    b->recipe.notes = &b->cal->notes;
    bool ok = ((b->named && b->types && b->menus && b->recipe.calibration) || fail_memory(err)) &&
              plan_named_types(b->c->src, &b->recipe, b->named, err) &&
              plan_to_budget(b, most_size, most_bytes, err);
    arena_free(&b->mem);
    return ok;
}

bool calibration_add(calibration *cal, conversion *c, const recipe *r, uint64_t size, const char *path,
                     gguf_split split, error *err) {
    budgeted b = {cal, c, *r, path, .split = split};
    if (size)
        return add_budgeted(&b, arena_printf(&b.mem, "--size %" PRIu64, size), size, UINT64_MAX, err);
    b.recipe.calibration = "--calibrate";
    b.recipe.notes = &cal->notes;
    return conversion_add(c, &b.recipe, path, split, err);
}

bool calibration_add_bits(calibration *cal, conversion *c, const recipe *r, double bits, const char *path,
                          gguf_split split, error *err) {
    budgeted b = {cal, c, *r, path, .split = split};
    uint64_t bytes = (uint64_t)(bits * (double)source_parameter_count(c->src) / 8);
    return add_budgeted(&b, arena_printf(&b.mem, "--bpw %g", bits), UINT64_MAX, bytes, err);
}

static double sum_costs(const calibration *cal, const conversion_output *out, bool held_out) {
    double kl = 0;
    for (size_t i = 0; i < cal->model.src->tensors.count; i++) {
        const tensor_sensitivity *t = &cal->measured.tensors[i];
        kl += t->costs[out->tensors[i].type] * (!held_out ? 1 : t->fitted > 0 ? t->held_out / t->fitted : 0);
    }
    return kl;
}

double calibration_cost(const calibration *cal, const conversion_output *out) {
    return cal->measured.has_costs ? sum_costs(cal, out, false) : NAN;
}

double calibration_predict(const calibration *cal, const conversion_output *out) {
    for (size_t i = 0; i < cal->model.src->tensors.count; i++)
        if (type_is_quantized(out->tensors[i].type) && !quant_grid(out->tensors[i].type) &&
            cut_model_uses(&cal->model, i))
            return NAN;
    return cal->measured.has_costs && cal->measured.has_held_out ? sum_costs(cal, out, true) : NAN;
}

json_t *calibration_describe_experts(const calibration_result *result) {
    if (!result->experts)
        return NULL;
    json_t *layers = json_array();
    json_int_t count = 0, unreached = 0;
    for (int layer = 0; layer < result->layers; layer++) {
        json_t *list = json_array();
        for (int expert = 0; expert < result->experts; expert++)
            if (!result->expert_tokens[layer * result->experts + expert])
                json_array_append_new(list, json_integer(expert));
        size_t missed = json_array_size(list);
        bool is_dense = missed == (size_t)result->experts;
        count += is_dense ? 0 : result->experts;
        unreached += is_dense ? 0 : (json_int_t)missed;
        if (missed && !is_dense)
            json_array_append_new(layers, json_pack("{si sO}", "layer", layer, "experts", list));
        json_decref(list);
    }
    return json_pack("{sI sI so}", "count", count, "unreached", unreached, "unreached_by_layer", layers);
}

static void warn_of_unreached(const calibration_result *result) {
    json_t *experts = calibration_describe_experts(result);
    double unreached = json_member_number(experts, "unreached");
    if (unreached > 0)
        log_line(LOG_WARN,
                 "the text never reached %.0f of %.0f experts, so they were rounded on tokens that go to "
                 "others; give more, or more varied, text",
                 unreached, json_member_number(experts, "count"));
    json_decref(experts);
}

static kl_estimate estimate(const calibration *cal, const float *divergences, const float *base,
                            text_kind kind) {
    return divergence_of_kind(divergences, base, cal->counts, cal->text, kind);
}

/* The corpus stands for the model's use, so any loss there counts. On the other kinds it must be clear. */
static bool loses_on(const calibration *cal, const rounded_model *r, text_kind kind) {
    kl_estimate excess = estimate(cal, r->divergences, r->plain, kind);
    return excess.mean > (kind == KIND_CORPUS ? 0 : CLEARLY_WORSE * excess.error);
}

static void judge(const calibration *cal, const rounded_model *r, const float *unrefined,
                  calibration_result *result) {
    warn_of_unreached(result);
    if (!estimate(cal, r->divergences, NULL, KIND_CORPUS).count)
        log_line(LOG_WARN,
                 "all of the corpus's held-out text was calibrated on too, so no KL was measured on "
                 "it; give more varied text");
    text_kind lost = 0;
    while (lost < TEXT_KINDS && !loses_on(cal, r, lost))
        lost++;
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
        kl_estimate calibrated = estimate(cal, r->divergences, NULL, kind),
                    plain = estimate(cal, r->plain, NULL, kind);
        kl_estimate kept = lost < TEXT_KINDS ? plain : calibrated;
        result->kinds[kind] =
            (kind_result){kept.count, kept.mean,       kept.error,
                          plain.mean, calibrated.mean, estimate(cal, unrefined, NULL, kind).mean};
    }
    if (lost < TEXT_KINDS) {
        result->rejected_on = varied_kinds[lost].name;
        result->is_refined = false;
        log_line(
            LOG_WARN,
            "calibration raised the KL on %s text from %.4g to %.4g, so the file is rounded plainly with "
            "an importance matrix instead; give more, and more varied, text",
            result->rejected_on, result->kinds[lost].plain_kl, result->kinds[lost].calibrated_kl);
    }
}

/* The tensor_source of one calibration_run(). */
typedef struct supplier {
    calibration *cal;
    const conversion_output *outputs;
    calibration_result *results;
    size_t begun; /* outputs */
    rounded_model rounded;
    size_t next_tensor, next_norm;
} supplier;

static bool begin_output(supplier *s, size_t output, error *err) {
    calibration *cal = s->cal;
    const model_shape *shape = &cal->model.model->shape;
    const conversion_output *out = &s->outputs[output];
    rounded_model_close(&s->rounded);
    *s = (supplier){cal, s->outputs, s->results, .begun = output + 1};
    uint32_t *expert_tokens =
        ARENA_NEW(&cal->mem, uint32_t, (size_t)shape->layers * (size_t)shape->experts + 1);
    sequential_job job = {&cal->model,   cal->text,  &cal->measured, out->tensors,
                          expert_tokens, cal->store, cal->text_key};
    bool ok = (expert_tokens || fail_memory(err)) && measure(cal, false, err);
    for (size_t i = 0; ok && i < cal->model.src->tensors.count; i++)
        ok = resume_extend_key(&job.key, &job.planned[i].type, sizeof(tensor_type), err);
    if (!ok || !sequential_round(&s->rounded, &job, err))
        return false;
    const float *unrefined = s->rounded.divergences;
    calibration_result *result = &s->results[output];
    *result = (calibration_result){.predicted_kl = calibration_predict(cal, out),
                                   .expert_tokens = expert_tokens,
                                   .layers = shape->layers,
                                   .experts = shape->experts};
    if (!refine(&s->rounded, &(refine_job){&cal->model, cal->text, cal->counts}, &result->is_refined, err))
        return false;
    judge(cal, &s->rounded, unrefined, result);
    return true;
}

static bool next_tensor(void *context, size_t output, encoded_tensor *out, error *err) {
    supplier *s = context;
    const source *src = s->cal->model.src;
    const weight_set *weights = &s->rounded.weights;
    *out = (encoded_tensor){0};
    if (output == s->begun && !begin_output(s, output, err))
        return false;
    while (s->next_tensor < src->tensors.count && !s->rounded.is_fitted[s->next_tensor])
        s->next_tensor++;
    if (s->next_tensor < src->tensors.count) {
        size_t index = s->next_tensor++;
        *out = (encoded_tensor){index, weights->blocks[index]};
        return !s->results[output].rejected_on ||
               baseline_encode(&src->tensors.items[index], &s->rounded.importance,
                               weights->planned[index].type, weights->blocks[index], s->cal->on.workers, err);
    }
    if (s->results[output].is_refined && s->next_norm < weights->norms.count) {
        const tuned_norm *tuned = &weights->norms.items[s->next_norm++];
        *out = (encoded_tensor){refine_norm_tensor(&s->cal->model, tuned), tuned->values};
    }
    return true;
}

bool calibration_run(calibration *cal, conversion *c, calibration_result *results, error *err) {
    supplier s = {.cal = cal, .outputs = c->outputs.items, .results = results};
    tensor_source rounded = {.next = next_tensor, .context = &s, .text = &cal->fitted};
    bool ok = conversion_run_from(c, &rounded, pool_size(cal->on.workers), err);
    rounded_model_close(&s.rounded);
    compute_trim(&cal->on);
    return ok;
}
