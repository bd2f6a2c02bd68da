#include <inttypes.h>
#include <string.h>

#include "base/spelling.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/listing.h"
#include "convert/convert.h"
#include "convert/mlx.h"

enum {
    FORMAT_GGUF,
    FORMAT_MLX,
};

typedef struct arguments {
    word_list quants, tensor_types;
    const char *output, *imatrix, *lora;
    int format;
    recipe recipe;
    mlx_options mlx;
    uint64_t split_bytes;
    int split_tensors, threads;
    bool dry_run, json;
} arguments;

#define AT(field) offsetof(arguments, field)

static const option options[] = {
    {"-q --quant --outtype", "QUANT",
     "such as q4_k_m, or several with commas; by default q8_0 under 1B weights, else q4_k_m", OPTION_LIST,
     .offset = AT(quants)},
    {"-o --output --outfile", "OUT", "a file or a folder; {quant} stands for the quant's name", OPTION_TEXT,
     .offset = AT(output)},
    {"--imatrix", "FILE", "an importance matrix, ours or llama.cpp's", OPTION_TEXT, .offset = AT(imatrix)},
    {"--lora", "FOLDER", "merge a PEFT LoRA adapter", OPTION_TEXT, .offset = AT(lora)},
    {"--tensor-type", "REGEX=TYPE", "the type of the tensors that match; may be repeated", OPTION_LIST,
     .offset = AT(tensor_types)},
    {"--output-tensor-type", "TYPE", "the type of the output matrix", OPTION_TEXT,
     .offset = AT(recipe.output_type)},
    {"--token-embedding-type", "TYPE", "the type of the embedding", OPTION_TEXT,
     .offset = AT(recipe.embedding_type)},
    {"--pure", NULL, "one type for all matrices, not the quant's mix", OPTION_FLAG,
     .offset = AT(recipe.pure)},
    {"--allow-requantize", NULL, "accept a source that is quantized already", OPTION_FLAG,
     .offset = AT(recipe.allow_requantize)},
    {"--split-max-size", "SIZE", "write parts with at most this much tensor data, such as 48G", OPTION_SIZE,
     .offset = AT(split_bytes)},
    {"--split-max-tensors", "N", "write parts of at most N tensors", OPTION_INT, AT(split_tensors), .min = 1,
     .max = INT32_MAX},
    {"--format", "gguf|mlx", "mlx writes a folder for mlx-lm (default: gguf)", OPTION_CHOICE,
     .offset = AT(format)},
    {"--bits --q-bits", "N", "for mlx: 2, 3, 4, 5, 6 or 8 bits a code (default: 4)", OPTION_INT,
     AT(mlx.layout.bits), .min = 1, .max = 32},
    {"--group-size --q-group-size", "N", "for mlx: 32, 64 or 128 weights share a scale (default: 64)",
     OPTION_INT, AT(mlx.layout.group_size), .min = 1, .max = 1024},
    {"--dry-run", NULL, "print each tensor's type and the exact size; write nothing", OPTION_FLAG,
     .offset = AT(dry_run)},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, .offset = AT(json)},
    {"-t --threads", "N", "threads to use; by default one a core", OPTION_INT, AT(threads), .min = 1,
     .max = 1024},
    {0},
};

enum {
    MOST_QUANTS = 32, /* more than there are */
};

typedef struct mix_list {
    const mix *items[MOST_QUANTS];
    size_t count;
} mix_list;

static bool add_mix(mix_list *list, const char *name, error *err) {
    const mix *found = mix_find(name, err);
    for (size_t i = 0; found && i < list->count; i++)
        if (list->items[i] == found)
            return fail_as(err, ERROR_USAGE, "-q names %s twice", found->name);
    if (found)
        list->items[list->count++] = found;
    return found != NULL;
}

static bool parse_quants(mix_list *list, word_list words, arena *mem, error *err) {
    for (size_t i = 0; i < words.count; i++) {
        char *names = arena_copy(mem, words.items[i], strlen(words.items[i]));
        if (!names)
            return fail_memory(err);
        for (const char *name; (name = strsep(&names, ","));)
            if (!add_mix(list, name + strspn(name, " "), err))
                return false;
    }
    return true;
}

/* NULL when memory runs out. */
static const char *output_path(const char *given, const source *src, const mix *m, bool several, arena *mem) {
    static const char placeholder[] = "{quant}";
    const char *hole = given ? strstr(given, placeholder) : NULL;
    if (hole)
        return arena_printf(mem, "%.*s%s%s", (int)(hole - given), given, m->name, hole + strlen(placeholder));
    if (!given || file_is_folder(given) || file_has_ending(given, "/")) {
        const char *name = source_name(&src->origin, mem),
                   *slash = !given || file_has_ending(given, "/") ? "" : "/";
        return name ? arena_printf(mem, "%s%s%s-%s.gguf", given ? given : "", slash, name, m->name) : NULL;
    }
    size_t stem = strlen(given) - (file_has_ending(given, ".gguf") ? strlen(".gguf") : 0);
    return several ? arena_printf(mem, "%.*s-%s.gguf", (int)stem, given, m->name) : given;
}

static double bits_per_weight(const conversion *c, const conversion_output *out) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < c->src->tensors.count; i++)
        bytes += out->tensors[i].size;
    return 8.0 * (double)bytes / (double)source_parameter_count(c->src);
}

static json_t *output_json(const conversion *c, const conversion_output *out) {
    json_t *files = json_array(), *tensors = json_array();
    for (size_t i = 0; i < gguf_writer_part_count(out->writer); i++) {
        const char *path = gguf_writer_part_path(out->writer, i);
        json_array_append_new(files, json_text(path, strlen(path)));
    }
    for (size_t i = 0; i < c->src->tensors.count; i++)
        json_array_append_new(tensors, tensor_json(&out->tensors[i]));
    return json_pack("{ss so sI sf so}", "quant", out->mix->name, "files", files, "bytes",
                     (json_int_t)gguf_writer_size(out->writer), "bits_per_weight", bits_per_weight(c, out),
                     "tensors", tensors);
}

static bool print_json(const conversion *c, bool dry_run, error *err) {
    json_t *outputs = json_array();
    for (size_t i = 0; i < c->outputs.count; i++)
        json_array_append_new(outputs, output_json(c, &c->outputs.items[i]));
    json_t *result = json_pack("{sb sI so}", "dry_run", dry_run, "parameters",
                               (json_int_t)source_parameter_count(c->src), "outputs", outputs);
    return result ? console_print_json(result, err) : fail_memory(err);
}

static void print_output(const conversion *c, const conversion_output *out, bool with_tensors) {
    for (size_t i = 0; with_tensors && i < c->src->tensors.count; i++)
        print_tensor(&out->tensors[i]);
    char size[16];
    uint64_t bytes = gguf_writer_size(out->writer);
    printf("%s: %s, %" PRIu64 " bytes (%s)", gguf_writer_part_path(out->writer, 0), out->mix->name, bytes,
           format_size(bytes, size));
    if (gguf_writer_part_count(out->writer) > 1)
        printf(" in %zu parts", gguf_writer_part_count(out->writer));
    printf(", %.2f bits a weight\n", bits_per_weight(c, out));
}

static bool report(const conversion *c, const arguments *args, error *err) {
    if (args->json)
        return print_json(c, args->dry_run, err);
    for (size_t i = 0; i < c->outputs.count; i++)
        print_output(c, &c->outputs.items[i], args->dry_run);
    return true;
}

static bool convert_to_gguf(const source *src, arguments *args, const mix_list *mixes, arena *mem,
                            error *err) {
    conversion c;
    gguf_split split = {args->split_bytes, (size_t)args->split_tensors};
    bool ok = conversion_open(&c, src, args->imatrix, err);
    for (size_t i = 0; ok && i < mixes->count; i++) {
        args->recipe.mix = mixes->items[i];
        const char *path = output_path(args->output, src, mixes->items[i], mixes->count > 1, mem);
        ok = path ? conversion_add(&c, &args->recipe, path, split, err) : fail_memory(err);
    }
    ok = ok && (args->dry_run || conversion_run(&c, args->threads, err)) && report(&c, args, err);
    conversion_close(&c);
    return ok;
}

static bool convert_to_mlx(const source *src, const arguments *args, arena *mem, error *err) {
    affine_layout layout = args->mlx.layout;
    const char *folder = args->output, *name = source_name(&src->origin, mem);
    if (!folder && name)
        folder = arena_printf(mem, "%s-mlx-%dbit", name, layout.bits);
    mlx_result made;
    if (!(folder || fail_memory(err)) || !mlx_convert(src, &args->mlx, folder, &made, err))
        return false;
    uint64_t parameters = source_parameter_count(src);
    double bits = 8.0 * (double)made.bytes / (double)parameters;
    if (args->json)
        return console_print_json(
            json_pack("{sb sI so si si sI sI sf}", "dry_run", args->dry_run, "parameters",
                      (json_int_t)parameters, "folder", json_text(folder, strlen(folder)), "bits",
                      layout.bits, "group_size", layout.group_size, "shards", (json_int_t)made.shards,
                      "bytes", (json_int_t)made.bytes, "bits_per_weight", bits),
            err);
    char size[16];
    printf("%s: MLX, %d bits in groups of %d, %" PRIu64 " bytes (%s), %.2f bits a weight\n", folder,
           layout.bits, layout.group_size, made.bytes, format_size(made.bytes, size), bits);
    return true;
}

/* An option of the other format is refused, not ignored. */
static bool settle_format(arguments *args, error *err) {
    const recipe *r = &args->recipe;
    if (args->format == FORMAT_GGUF)
        return (!args->mlx.layout.bits && !args->mlx.layout.group_size) ||
               fail_as(err, ERROR_USAGE, "--bits and --group-size need --format mlx; for a GGUF, use -q");
    if (args->quants.count || args->imatrix || r->tensor_type_count || r->output_type || r->embedding_type ||
        r->pure || r->allow_requantize || args->split_tensors)
        return fail_as(err, ERROR_USAGE,
                       "-q, --imatrix and the options for tensors are GGUF's; with --format mlx, use --bits "
                       "and --group-size");
    args->mlx.shard_bytes = args->split_bytes;
    args->mlx.threads = args->threads;
    args->mlx.dry_run = args->dry_run;
    return mlx_settle_options(&args->mlx, err);
}

static bool convert(arguments *args, const char *model, arena *mem, error *err) {
    mix_list mixes = {0};
    model_source origin;
    args->recipe.tensor_types = args->tensor_types.items;
    args->recipe.tensor_type_count = args->tensor_types.count;
    if (args->output && !args->output[0])
        return fail_as(err, ERROR_USAGE, "-o needs a name");
    if (!settle_format(args, err) || !parse_quants(&mixes, args->quants, mem, err) ||
        !recipe_check(&args->recipe, err) || !source_locate(&origin, model, NULL, mem, err))
        return false;
    if (args->format == FORMAT_MLX && origin.quant)
        return fail_as(err, ERROR_USAGE, "%s names a GGUF quant; with --format mlx, use --bits", model);
    if (!mixes.count && origin.quant && !add_mix(&mixes, origin.quant, err))
        return false;
    source *src = source_open(&origin, args->lora, err);
    if (!src)
        return false;
    if (!mixes.count)
        mixes.items[mixes.count++] = mix_default(source_parameter_count(src));
    bool ok = args->format == FORMAT_MLX ? convert_to_mlx(src, args, mem, err)
                                         : convert_to_gguf(src, args, &mixes, mem, err);
    source_close(src);
    return ok;
}

static int run(void *given, word_list operands, error *err) {
    console_catch_interrupts();
    arena mem = {0};
    bool ok = convert(given, operands.items[0], &mem, err);
    arena_free(&mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command convert_command = {
    .name = "convert",
    .operands = "MODEL",
    .summary = "Write a model as GGUF, in one or more quants",
    .example = "ingot convert HuggingFaceTB/SmolLM2-135M-Instruct -q q4_k_m -o smol.gguf",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(arguments){.threads = 0},
    .size = sizeof(arguments),
    .run = run,
};
