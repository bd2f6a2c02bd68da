#include "cli/calibration_options.h"

#include <math.h>
#include <string.h>

#include "base/spelling.h"
#include "corpus/self_corpus.h"

#define AT(field) .offset = offsetof(calibration_options, field)

const option calibration_option_group[] = {
    {"--size", "SIZE", "calibrate, and choose the best types that fit, such as 90M; may be repeated",
     OPTION_LIST, AT(sizes)},
    {"--bpw", "BITS", "likewise, for this many bits a weight", OPTION_REAL, AT(bits), .min = 1, .max = 32},
    {"--calibrate", NULL, "keep the types of -q, but round as --size does", OPTION_FLAG, AT(named)},
    {"--corpus", "FILE",
     "text or JSON Lines to calibrate on; may be repeated (default: the model writes some)", OPTION_LIST,
     AT(corpora)},
    {"--calibration-tokens", "N", "the most tokens to calibrate on (default: 32768)", OPTION_INT, AT(tokens),
     .min = CALIBRATION_LEAST_TOKENS, .max = 1 << 24},
    {0},
};

bool calibration_check_options(const calibration_options *o, error *err) {
    if (!calibration_wanted(o) && (o->corpora.count || o->tokens))
        return fail_as(err, ERROR_USAGE,
                       "--corpus and --calibration-tokens need --size, --bpw or --calibrate");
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

static bool write_own_corpus(corpus *out, const source *src, size_t tokens, int threads, error *err) {
    calibration_text shape;
    if (!calibration_shape(&shape, &src->meta, tokens, err))
        return false;
    reference *ref = reference_open(
        &src->origin, &(reference_options){.threads = threads, .adapter = src->adapter_folder}, err);
    bool ok = ref && self_corpus_for_calibration(ref, shape.length, shape.count, &out->tokens, err);
    reference_close(ref);
    return ok;
}

bool calibration_read_text(calibration_text *out, const calibration_options *o, const source *src,
                           int threads, arena *mem, error *err) {
    size_t tokens = o->tokens ? (size_t)o->tokens : CALIBRATION_TOKENS;
    tokenizer *tok = tokenizer_load(&src->meta, err);
    if (!tok)
        return fail_in(err, "%s", src->origin.path);
    corpus text = {0};
    bool ok = o->corpora.count
                  ? corpus_read(&text, o->corpora.items, o->corpora.count, tok, &src->meta, false, err)
                  : write_own_corpus(&text, src, tokens, threads, err);
    ok = ok && calibration_cut(out, &text, tok, &src->meta, tokens, mem, err);
    corpus_free(&text);
    tokenizer_free(tok);
    return ok;
}

json_t *calibration_json(const calibration_result *result) {
    json_t *out = result->held_out_tokens
                      ? json_pack("{sf sf sf si}", "kl", result->kl, "kl_error", result->kl_error, "plain_kl",
                                  result->plain_kl, "held_out_tokens", result->held_out_tokens)
                      : json_object();
    if (!isnan(result->predicted_kl))
        json_object_set_new(out, "predicted_kl", json_real(result->predicted_kl));
    if (result->rejected_kl > 0)
        json_object_set_new(out, "rejected_kl", json_real(result->rejected_kl));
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
    if (result->held_out_tokens)
        printf(
            "  KL %.4g +/- %.2g measured on %d held-out tokens; %.4g with plain rounding of the same types\n",
            result->kl, result->kl_error, result->held_out_tokens, result->plain_kl);
    if (result->rejected_kl > 0)
        printf("  rounded plainly, since calibrated rounding gave KL %.4g\n", result->rejected_kl);
    if (result->experts)
        print_unreached(result);
}
