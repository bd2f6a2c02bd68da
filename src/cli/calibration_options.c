#include "cli/calibration_options.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/spelling.h"
#include "corpus/self_corpus.h"

#define AT(field) .offset = offsetof(calibration_options, field)

const option calibration_option_group[] = {
    {"--size", "SIZE", "calibrate, and choose the best types that fit, such as 90M; may be repeated",
     OPTION_LIST, AT(sizes)},
    {"--bpw", "BITS", "likewise, for this many bits a weight", OPTION_REAL, AT(bits), .min = 1, .max = 32},
    {"--calibrate", NULL, "keep the types of -q, but round as --size does", OPTION_FLAG, AT(named)},
    {"--ladder", NULL, "fill a folder with calibrated files of the usual quants' sizes, and a model card",
     OPTION_FLAG, AT(ladder)},
    {"--corpus", "FILE",
     "text or JSON Lines to calibrate on; may be repeated (default: the model writes some)", OPTION_LIST,
     AT(corpora)},
    {"--corpus-only", NULL, "mix in no built-in code, chat, tool calls, mathematics or other languages",
     OPTION_FLAG, AT(corpus_only)},
    {"--calibration-tokens", "N", "the most tokens to calibrate on (default: 32768)", OPTION_INT, AT(tokens),
     .min = CALIBRATION_LEAST_TOKENS, .max = 1 << 24},
    {"--device -dev", DEVICE_NAMES, "where calibration runs (default: auto)", OPTION_CHOICE,
     AT(where.device)},
    {"--gpu-memory", "SIZE", "the most GPU memory that it takes (default: what is free)", OPTION_SIZE,
     AT(where.gpu_memory)},
    {0},
};

bool calibration_check_options(const calibration_options *o, error *err) {
    if (!calibration_wanted(o) && (o->corpora.count || o->tokens || o->corpus_only))
        return fail_as(
            err, ERROR_USAGE,
            "--corpus, --corpus-only and --calibration-tokens need --size, --bpw, --calibrate or --ladder");
    if (o->sizes.count && o->bits > 0)
        return fail_as(err, ERROR_USAGE, "--size and --bpw both set the size; give one");
    for (size_t i = 0; i < o->sizes.count; i++) {
        uint64_t size;
        if (!parse_size(o->sizes.items[i], &size, err))
            return fail_in(err, "--size");
        if (size == 0)
            return fail_as(err, ERROR_USAGE, "--size must be more than 0, such as 90M");
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcmp(o->sizes.items[earlier], o->sizes.items[i]) == 0)
                return fail_as(err, ERROR_USAGE, "--size names %s twice", o->sizes.items[i]);
    }
    return true;
}

void calibration_fix_date(void) {
    setenv("SOURCE_DATE_EPOCH", "1750000000", false);
}

static bool write_own_corpus(token_list *out, const source *src, calibration_text shape,
                             const backend_options *where, error *err) {
    reference *ref = reference_open(&src->origin,
                                    &(reference_options){.threads = where->threads,
                                                         .adapter = src->adapter_folder,
                                                         .device = where->device,
                                                         .gpu_memory = where->gpu_memory},
                                    err);
    bool ok = ref && self_corpus_for_calibration(ref, shape.length, shape.from_corpus, out, err);
    reference_close(ref);
    return ok;
}

static bool provide_own_corpus(token_list *out, const source *src, const calibration_workload *work,
                               resume_store *store, error *err) {
    int shape[] = {work->text.length, work->text.from_corpus};
    size_t count = (size_t)shape[0] * (size_t)shape[1];
    digest key = store->identity;
    resume_entry e;
    if (!(array_reserve(out, count) || fail_memory(err)) ||
        !resume_extend_key(&key, shape, sizeof shape, err))
        return false;
    if (resume_begin_load(&e, store, &key, 0))
        out->count = count;
    else if (!write_own_corpus(out, src, work->text, &work->where, err))
        return false;
    else if (!resume_begin_save(&e, store, &key, 0))
        return true;
    resume_transfer(&e, out->items, count * sizeof *out->items);
    return resume_end(&e, err);
}

bool calibration_prepare(calibration_workload *work, resume_store *store, const calibration_options *o,
                         const source *src, arena *mem, error *err) {
    size_t tokens = o->tokens ? (size_t)o->tokens : CALIBRATION_TOKENS;
    tokenizer *tok = tokenizer_load(&src->meta, err);
    if (!tok)
        return fail_in(err, "%s", src->origin.path);
    corpus text = {0};
    varied_corpus varied = {0};
    bool writes = work->writes_text = !o->corpora.count;
    bool ok =
        (writes || corpus_read(&text, o->corpora.items, o->corpora.count, tok, &src->meta, false, err)) &&
        (o->corpus_only || varied_encode(&varied, tok, &src->meta, err)) &&
        calibration_shape(&work->text, &src->meta, writes ? tokens : text.tokens.count, tokens, &varied,
                          err) &&
        forecast_log(src, work, err) && resume_open(store, src, err) &&
        (!writes || provide_own_corpus(&text.tokens, src, work, store, err)) &&
        calibration_cut(&work->text, &text.tokens, &varied, tok, mem, err);
    varied_free(&varied);
    corpus_free(&text);
    tokenizer_free(tok);
    return ok;
}

static json_t *kind_json(const kind_result *k, const calibration_result *result) {
    return json_pack("{sf sf sf si so* so*}", "kl", k->kl, "kl_error", k->kl_error, "plain_kl", k->plain_kl,
                     "held_out_tokens", k->tokens, "rejected_kl",
                     result->rejected_on ? json_real(k->calibrated_kl) : NULL, "unrefined_kl",
                     result->is_refined ? json_real(k->unrefined_kl) : NULL);
}

json_t *calibration_json(const calibration_result *result) {
    const kind_result *kinds = result->kinds;
    json_t *out = kinds[KIND_CORPUS].tokens ? kind_json(&kinds[KIND_CORPUS], result) : json_object();
    json_t *varied = json_object();
    for (text_kind kind = KIND_CORPUS + 1; kind < TEXT_KINDS; kind++)
        if (kinds[kind].tokens)
            json_object_set_new(varied, varied_kinds[kind].name, kind_json(&kinds[kind], result));
    if (json_object_size(varied))
        json_object_set(out, "kinds", varied);
    json_decref(varied);
    if (!isnan(result->predicted_kl))
        json_object_set_new(out, "predicted_kl", json_real(result->predicted_kl));
    if (result->rejected_on)
        json_object_set_new(out, "rejected_on", json_string(result->rejected_on));
    if (result->experts)
        json_object_set_new(out, "experts", calibration_describe_experts(result));
    return out;
}

static void print_unreached(const calibration_result *result) {
    json_t *experts = calibration_describe_experts(result), *layer, *number;
    printf("  experts that the text never reached: %.0f of %.0f\n", json_member_number(experts, "unreached"),
           json_member_number(experts, "count"));
    size_t i, k;
    json_array_foreach (json_member(experts, "unreached_by_layer"), i, layer) {
        printf("    layer %.0f:", json_member_number(layer, "layer"));
        json_array_foreach (json_member(layer, "experts"), k, number)
            printf(" %.0f", json_number_value(number));
        putchar('\n');
    }
    json_decref(experts);
}

void calibration_print(const calibration_result *result) {
    if (!isnan(result->predicted_kl))
        printf("  KL %.4g predicted from each matrix alone\n", result->predicted_kl);
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
        const kind_result *k = &result->kinds[kind];
        if (k->tokens)
            printf("  %-9s  KL %.5f +/- %.5f on %4d held-out tokens; %.5f if %s\n", varied_kinds[kind].name,
                   k->kl, k->kl_error, k->tokens, result->rejected_on ? k->calibrated_kl : k->plain_kl,
                   result->rejected_on ? "calibrated" : "rounded plainly");
    }
    if (result->rejected_on)
        printf("  rounded plainly with an importance matrix, since calibration was worse on %s text\n",
               result->rejected_on);
    if (result->experts)
        print_unreached(result);
}
