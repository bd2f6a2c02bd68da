/* ingot info: what a model is, what it needs and where it came from. */
#include <inttypes.h>
#include <string.h>

#include "base/spelling.h"
#include "base/system.h"
#include "chat/chat_template.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/listing.h"
#include "convert/provenance.h"
#include "convert/summary.h"
#include "model/placement.h"
#include "session/draft_setup.h"

typedef struct arguments {
    int64_t context;
    int cache;
    uint64_t gpu_memory;
    bool metadata, tensors, json;
} arguments;

#define AT(field) .offset = offsetof(arguments, field)

static const option options[] = {
    {"-c --context --ctx-size", "N", "the tokens to give the memory for (default: the model's own)",
     OPTION_LONG, AT(context), .max = MODEL_MAX_CONTEXT},
    {"--kv-type -ctk -ctv --cache-type-k --cache-type-v", CACHE_TYPE_NAMES,
     "how keys and values would be stored (default: f16)", OPTION_CHOICE, AT(cache)},
    {"--gpu-memory", "SIZE", "the most GPU memory to plan with (default: what is free)", OPTION_SIZE,
     AT(gpu_memory)},
    {"--metadata", NULL, "also list every key", OPTION_FLAG, AT(metadata)},
    {"--tensors", NULL, "also list every tensor", OPTION_FLAG, AT(tensors)},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, AT(json)},
    {0},
};

/* Where `run` and `serve` would put the model on this machine. */
typedef struct fit {
    placement plan; /* without a model unless the file can run */
    uint64_t host_bytes, host_free;
} fit;

/* A model that cannot be planned for still has a summary, which says why it cannot run. */
static void find_fit(const summary *s, const arguments *args, fit *out) {
    backend_options wanted = {
        .context = (int)args->context, .cache = args->cache, .gpu_memory = args->gpu_memory};
    model *m = s->file && s->supported ? model_open(s->file->path, NULL) : NULL;
    placement *p = &out->plan;
    wanted.gpu_reserve = m ? draft_gpu_bytes(m, &(session_options){.backend = wanted}) : 0;
    if (!m || !placement_plan(p, m, &wanted, (program_options){.headless = m->shape.pooling}, NULL)) {
        model_close(m);
        *out = (fit){0};
        return;
    }
    uint64_t whole = s->weights.bytes + summary_cache_bytes(s, p->options.context, args->cache);
    out->host_bytes = p->host.bytes + whole * placement_cpu_layers(p) / m->shape.layers;
    out->host_free = system_available_memory();
}

static json_t *fit_json(const fit *f) {
    const placement *p = &f->plan;
    if (!p->model)
        return json_null();
    return json_pack("{so si si sI sI si sb}", "gpu", json_text_of(p->gpu_layers ? p->gpu.card.name : NULL),
                     "context", p->options.context, "gpu_layers", p->gpu_layers, "gpu_bytes",
                     (json_int_t)placement_gpu_bytes(p), "host_bytes", (json_int_t)f->host_bytes,
                     "cached_experts", p->plan.expert_slots, "fits", f->host_bytes <= f->host_free);
}

static void print_fit(const fit *f) {
    const placement *p = &f->plan;
    char text[PLACEMENT_TEXT_SIZE], sizes[2][16];
    if (p->gpu_layers)
        printf("%-14s%s\n", "on the GPU", placement_describe(p, text));
    else if (p->model && p->no_gpu.kind != ERROR_NOT_FOUND)
        printf("%-14snothing: %s\n", "on the GPU", p->no_gpu.message);
    if (f->host_bytes)
        printf("%-14s%s of the %s that is free%s\n", "on the host", format_size(f->host_bytes, sizes[0]),
               format_size(f->host_free, sizes[1]),
               f->host_bytes <= f->host_free ? ""
                                             : ", so the context shrinks or weights are read from the file");
}

static double bits_per_weight(const weight_count *count) {
    return count->values ? 8.0 * (double)count->bytes / (double)count->values : 0;
}

static json_t *known_size(uint64_t size) {
    return size ? json_integer((json_int_t)size) : json_null();
}

static json_t *types_json(const summary *s) {
    json_t *types = json_object();
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        const weight_count *count = &s->by_type[type];
        if (count->tensors)
            json_put(&types, type_name(type),
                     json_pack("{sI sI sI sf}", "tensors", (json_int_t)count->tensors, "parameters",
                               (json_int_t)count->values, "bytes", (json_int_t)count->bytes,
                               "bits_per_weight", bits_per_weight(count)));
    }
    return types;
}

static json_t *memory_json(const summary *s, const arguments *args) {
    uint64_t cache = summary_cache_bytes(s, args->context, args->cache);
    return json_pack("{so so so so}", "context", known_size(args->context), "weight_bytes",
                     known_size(s->weights.bytes), "cache_bytes", known_size(cache), "total_bytes",
                     known_size(cache && s->file ? s->weights.bytes + cache : 0));
}

static void add_file_json(json_t **out, const summary *s, const arguments *args) {
    json_t *files = json_array(), *tensors = args->tensors ? json_array() : NULL;
    for (size_t i = 0; i < s->file->part_count; i++)
        files = json_appended(files, json_text_of(s->file->parts[i].path));
    for (size_t i = 0; args->tensors && i < s->file->tensor_count; i++)
        tensors = json_appended(tensors, tensor_json(&s->file->tensors[i]));
    json_put(out, "files", files);
    json_put(out, "has_chat_template", json_boolean(meta_find(s->meta, CHAT_TEMPLATE_KEY)));
    json_put(out, "bits_per_weight", json_real(bits_per_weight(&s->weights)));
    json_put(out, "types", types_json(s));
    json_put(out, "provenance", meta_select_json(s->meta, provenance_is_key));
    if (args->tensors)
        json_put(out, "tensors", tensors);
}

static json_t *metadata_json(const metadata *meta) {
    json_t *keys = json_object();
    for (size_t i = 0; i < meta->entries.count; i++)
        json_put(&keys, meta->entries.items[i].key, entry_json(&meta->entries.items[i]));
    return keys;
}

static json_t *summary_json(const summary *s, const fit *f, const arguments *args) {
    json_t *out = json_object();
    json_put(&out, "name", json_text_of(meta_get_string(s->meta, "general.name")));
    json_put(&out, "family", json_text_of(s->architecture));
    json_put(&out, "supported", json_boolean(s->supported));
    json_put(&out, "why_unsupported", json_text_of(s->supported ? NULL : s->why_not.message));
    json_put(&out, "parameters", json_integer((json_int_t)s->weights.values));
    json_put(&out, "layers", known_size(s->layers));
    json_put(&out, "width", known_size(s->width));
    json_put(&out, "vocabulary", known_size(s->vocabulary));
    json_put(&out, "context", known_size(s->context));
    json_put(&out, "memory", memory_json(s, args));
    json_put(&out, "placement", fit_json(f));
    if (s->file)
        add_file_json(&out, s, args);
    if (args->metadata)
        json_put(&out, "metadata", metadata_json(s->meta));
    return out;
}

static void print_text(const char *label, const char *text) {
    if (!text)
        return;
    printf("%-14s", label);
    print_name(text);
    putchar('\n');
}

static void print_size(const char *label, uint64_t size) {
    if (size)
        printf("%-14s%" PRIu64 "\n", label, size);
}

static void print_memory(const summary *s, const arguments *args) {
    uint64_t cache = summary_cache_bytes(s, args->context, args->cache);
    char total[16], weights[16], cached[16];
    if (cache && s->file)
        printf("%-14s%s%s for %" PRId64 " tokens: %s of weights and %s of cache\n", "memory",
               s->supported ? "" : "roughly ", format_size(s->weights.bytes + cache, total), args->context,
               format_size(s->weights.bytes, weights), format_size(cache, cached));
    else if (cache)
        printf("%-14s%s of cache for %" PRId64 " tokens; `ingot convert --dry-run` gives the weights' size\n",
               "memory", format_size(cache, cached), args->context);
}

static void print_count(const char *label, const weight_count *count) {
    char size[16];
    if (count->tensors)
        printf("%-8s %7" PRIu64 " %14" PRIu64 " %10s %14.2f\n", label, count->tensors, count->values,
               format_size(count->bytes, size), bits_per_weight(count));
}

/* In full, so that a hash can be checked. */
static void print_provenance(const meta_entry *entry) {
    const meta_string *strings = entry->values;
    print_name(entry->key);
    fputs(entry->type == META_STRING && entry->is_array ? ":" : ": ", stdout);
    for (size_t i = 0; entry->type == META_STRING && i < entry->count; i++) {
        fputs(entry->is_array ? "\n    " : "", stdout);
        console_print_untrusted(strings[i].data, strings[i].size);
    }
    if (entry->type != META_STRING)
        print_entry(entry);
    putchar('\n');
}

static void print_keys(const metadata *meta, bool all) {
    for (size_t i = 0, shown = 0; i < meta->entries.count; i++) {
        const meta_entry *entry = &meta->entries.items[i];
        if (!provenance_is_key(entry->key))
            continue;
        fputs(shown++ ? "  " : "\nprovenance:\n  ", stdout);
        print_provenance(entry);
    }
    for (size_t i = 0; all && i < meta->entries.count; i++) {
        fputs(i ? "  " : "\nmetadata:\n  ", stdout);
        print_name(meta->entries.items[i].key);
        fputs(": ", stdout);
        print_entry(&meta->entries.items[i]);
        putchar('\n');
    }
}

static void print_summary(const summary *s, const fit *f, const arguments *args) {
    print_text("name", meta_get_string(s->meta, "general.name"));
    print_text("family", s->architecture);
    print_text("cannot run", s->supported ? NULL : s->why_not.message);
    print_size("parameters", s->weights.values);
    print_size("layers", s->layers);
    print_size("width", s->width);
    print_size("vocabulary", s->vocabulary);
    print_size("context", s->context);
    if (s->file) {
        print_size("parts", s->file->part_count > 1 ? s->file->part_count : 0);
        print_text("chat template", meta_find(s->meta, CHAT_TEMPLATE_KEY) ? "yes" : "no");
    }
    print_memory(s, args);
    print_fit(f);
    if (s->weights.tensors)
        printf("\n%-8s %7s %14s %10s %14s\n", "type", "tensors", "parameters", "size", "bits a weight");
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (s->by_type[type].tensors)
            print_count(type_name(type), &s->by_type[type]);
    print_count("overall", &s->weights);
    print_keys(s->meta, args->metadata);
    for (size_t i = 0; args->tensors && s->file && i < s->file->tensor_count; i++) {
        fputs(i ? "" : "\n", stdout);
        print_tensor(&s->file->tensors[i]);
    }
}

static int run(void *given, word_list operands, error *err) {
    arguments *args = given;
    arena mem = {0};
    model_source origin;
    summary s = {0};
    bool ok =
        hub_resolve(&origin, operands.items[0], HUB_NO_WEIGHTS, &mem, err) && summary_open(&s, &origin, err);
    fit f = {0};
    if (ok)
        find_fit(&s, args, &f);
    if (!args->context)
        args->context = s.context;
    if (ok && args->json)
        ok = console_print_json(summary_json(&s, &f, args), err);
    else if (ok)
        print_summary(&s, &f, args);
    model_close(f.plan.model);
    summary_close(&s);
    arena_free(&mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command info_command = {
    .name = "info",
    .operands = "MODEL",
    .summary = "Show a model's family, size, types, memory needs and provenance",
    .example = "ingot info model.gguf -c 8192",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const arguments){0},
    .size = sizeof(arguments),
    .run = run,
};
