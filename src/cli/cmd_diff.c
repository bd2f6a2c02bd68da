/* ingot diff: how two GGUF files differ. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/listing.h"
#include "convert/diff.h"
#include "hub/hub.h"

typedef struct arguments {
    bool values, json;
} arguments;

static const option options[] = {
    {"--values", NULL, "add each tensor's RMSE and cosine, also across types", OPTION_FLAG,
     .offset = offsetof(arguments, values)},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, .offset = offsetof(arguments, json)},
    {0},
};

static const struct {
    const char *code, *heading;
} verdicts[] = {
    [TENSORS_EQUAL] = {"equal", NULL},
    [TENSORS_DIFFER] = {"bytes_differ", "bytes differ"},
    [TENSORS_OTHER_TYPE] = {"type_differs", "types differ"},
    [TENSORS_OTHER_SHAPE] = {"shape_differs", "shapes differ"},
    [TENSOR_ONLY_IN_A] = {"only_in_a", "only in A"},
    [TENSOR_ONLY_IN_B] = {"only_in_b", "only in B"},
};

static double percent(const byte_count *count) {
    return count->total ? 100.0 * (double)count->differing / (double)count->total : 0;
}

static json_t *count_json(const byte_count *count) {
    return json_pack("{sI sI sI sI sf}", "tensors", (json_int_t)count->tensors, "differing_tensors",
                     (json_int_t)count->differing_tensors, "differing_bytes", (json_int_t)count->differing,
                     "total_bytes", (json_int_t)count->total, "percent", percent(count));
}

static json_t *pair_json(const tensor_diff *d) {
    const char *name = (d->a ? d->a : d->b)->name;
    json_t *pair = json_pack("{so ss so so}", "name", json_text_of(name), "status", verdicts[d->verdict].code,
                             "a", tensor_json(d->a), "b", tensor_json(d->b));
    if (d->verdict <= TENSORS_DIFFER)
        json_put(&pair, "differing_bytes", json_integer((json_int_t)d->differing_bytes));
    if (d->has_values) {
        json_put(&pair, "rmse", isfinite(d->rmse) ? json_real(d->rmse) : json_null());
        json_put(&pair, "cosine", isfinite(d->cosine) ? json_real(d->cosine) : json_null());
    }
    return pair;
}

static json_t *diff_json(const gguf_diff *diff) {
    json_t *types = json_object(), *tensors = json_array(), *keys = json_object();
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (diff->by_type[type].tensors)
            json_put(&types, type_name(type), count_json(&diff->by_type[type]));
    for (size_t i = 0; i < diff->tensors.count; i++)
        tensors = json_appended(tensors, pair_json(&diff->tensors.items[i]));
    for (size_t i = 0; i < diff->keys.count; i++) {
        const key_diff *d = &diff->keys.items[i];
        json_put(&keys, (d->a ? d->a : d->b)->key,
                 json_pack("{so so sI}", "a", entry_json(d->a), "b", entry_json(d->b), "first_difference",
                           (json_int_t)d->first));
    }
    return json_pack("{sb so so so so}", "equal", diff->same_tensors, "types", types, "overall",
                     count_json(&diff->overall), "tensors", tensors, "metadata", keys);
}

static void print_count(const char *label, const byte_count *count) {
    /* A difference never shows as 0. */
    printf("%-8s %7zu %16" PRIu64 " %16" PRIu64 " %9.4f%%\n", label, count->tensors, count->differing,
           count->total, count->differing ? MAX(percent(count), 1e-4) : 0);
}

static void print_pair(const tensor_diff *d) {
    const tensor *t = d->a ? d->a : d->b;
    fputs("  ", stdout);
    print_name(t->name);
    fputs(": ", stdout);
    if (d->verdict == TENSORS_DIFFER)
        printf("%" PRIu64 " of %zu bytes, ", d->differing_bytes, t->size);
    print_layout(t);
    if (d->verdict == TENSORS_OTHER_TYPE || d->verdict == TENSORS_OTHER_SHAPE) {
        fputs(" in A, ", stdout);
        print_layout(d->b);
        fputs(" in B", stdout);
    }
    putchar('\n');
}

static void print_verdict(const gguf_diff *diff, tensor_verdict verdict) {
    for (size_t i = 0, shown = 0; i < diff->tensors.count; i++) {
        if (diff->tensors.items[i].verdict != verdict)
            continue;
        if (!shown++)
            printf("\n%s:\n", verdicts[verdict].heading);
        print_pair(&diff->tensors.items[i]);
    }
}

static void print_values(const gguf_diff *diff) {
    for (size_t i = 0, shown = 0; i < diff->tensors.count; i++) {
        const tensor_diff *d = &diff->tensors.items[i];
        if (!d->has_values)
            continue;
        if (!shown++)
            printf("\n%-7s %-7s %10s %11s  tensor\n", "A", "B", "RMSE", "cosine");
        printf("%-7s %-7s %10.3e %11.8f  ", type_name(d->a->type), type_name(d->b->type), d->rmse, d->cosine);
        print_name(d->a->name);
        putchar('\n');
    }
}

static void print_side(char side, const meta_entry *entry, size_t first) {
    printf("    %c: ", side);
    if (entry)
        print_entry(entry);
    else
        fputs("absent", stdout);
    if (entry && first > 0 && first < entry->count) {
        printf("; element %zu is ", first);
        print_excerpt(meta_element_json(entry, first));
    }
    putchar('\n');
}

static void print_diff(const gguf_diff *diff) {
    printf("%-8s %7s %16s %16s %10s\n", "type", "tensors", "differing bytes", "total bytes", "percent");
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (diff->by_type[type].tensors)
            print_count(type_name(type), &diff->by_type[type]);
    print_count("overall", &diff->overall);
    for (tensor_verdict verdict = TENSORS_DIFFER; verdict < COUNT_OF(verdicts); verdict++)
        print_verdict(diff, verdict);
    for (size_t i = 0; i < diff->keys.count; i++) {
        const key_diff *d = &diff->keys.items[i];
        fputs(i ? "  " : "\nmetadata differs:\n  ", stdout);
        print_name((d->a ? d->a : d->b)->key);
        putchar('\n');
        print_side('A', d->a, d->first);
        print_side('B', d->b, d->first);
    }
    print_values(diff);
    puts(diff->same_tensors ? "\nall tensor data is equal" : "\ntensor data differs");
}

static gguf *open_operand(const char *operand, error *err) {
    arena mem = {0};
    model_source origin;
    bool ok = hub_resolve(&origin, operand, HUB_NO_WEIGHTS, &mem, err) &&
              (origin.kind == SOURCE_GGUF ||
               fail(err, "%s: is not a GGUF; make one with `ingot convert` and compare that", operand));
    gguf *file = ok ? gguf_open(origin.path, err) : NULL;
    arena_free(&mem);
    return file;
}

static int run(void *given, word_list operands, error *err) {
    const arguments *args = given;
    gguf *a = open_operand(operands.items[0], err), *b = a ? open_operand(operands.items[1], err) : NULL;
    gguf_diff diff = {0};
    bool ok = b && diff_files(&diff, a, b, args->values, err);
    if (ok && args->json)
        ok = console_print_json(diff_json(&diff), err);
    else if (ok)
        print_diff(&diff);
    ok = ok && diff.same_tensors;
    diff_free(&diff);
    gguf_close(a);
    gguf_close(b);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command diff_command = {
    .name = "diff",
    .operands = "A B",
    .summary = "Compare two GGUF files; exit 0 only if all tensor data is equal",
    .example = "ingot diff ours.gguf theirs.gguf --values",
    .min_operands = 2,
    .max_operands = 2,
    .options = options,
    .defaults = &(const arguments){0},
    .size = sizeof(arguments),
    .run = run,
};
