#include <string.h>

#include "base/atomic_file.h"
#include "base/output_check.h"
#include "base/spelling.h"
#include "base/util.h"
#include "cli/calibration_options.h"
#include "cli/console.h"
#include "cli/convert_report.h"
#include "convert/convert.h"
#include "convert/mlx.h"
#include "convert/model_card.h"
#include "convert/projector.h"
#include "model/vision/companion.h"
#include "search/ladder_card.h"

#define USUAL_RUNGS "iq2_m,iq3_xxs,q3_k_m,q4_k_m,q5_k_m,q6_k"
#define CLOSE_RUNGS 0.97

enum {
    FORMAT_GGUF,
    FORMAT_MLX,
};

enum {
    MMPROJ_AUTO,
    MMPROJ_NONE, /* the types follow */
};

/* One model to write. */
typedef struct target {
    const char *label, *path; /* the label is the name of a quant, or a size */
    const mix *mix;           /* NULL if a size was given */
    uint64_t bytes;           /* 0 without calibration */
} target;

typedef struct arguments {
    word_list quants, tensor_types;
    const char *output, *imatrix, *lora;
    int format, mmproj_type;
    recipe recipe;
    mlx_options mlx;
    calibration_options calibration;
    uint64_t split_bytes;
    int split_tensors, threads;
    bool dry_run, json;
    target *targets;
    size_t target_count;
    bool usual_rungs;           /* the ladder's sizes were not given */
    projector tower;            /* of the source */
    projector_file *projectors; /* one for each output */
} arguments;

#define AT(field) offsetof(arguments, field)

static const option options[] = {
    {"-q --quant --outtype", "QUANT",
     "such as q4_k_m, or several with commas; by default q8_0 under 1B weights, else q4_k_m", OPTION_LIST,
     .offset = AT(quants)},
    {"-o --output --outfile", "OUT", "a file or a folder; {quant} stands for the quant's name", OPTION_TEXT,
     .offset = AT(output)},
    {.kind = OPTION_GROUP, .offset = AT(calibration), .group = calibration_option_group},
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
    {"--mmproj-type", "auto|none|f32|f16|bf16|q8_0",
     "of a vision tower's file (default: f16, unless -q is f32 or bf16)", OPTION_CHOICE,
     .offset = AT(mmproj_type)},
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
    MOST_QUANTS = 64, /* more than there are */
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

static const char placeholder[] = "{quant}";

/* Whether ingot makes up the file's name, rather than -o giving it. */
static bool name_is_default(const char *given) {
    return !given || (!strstr(given, placeholder) && (file_is_folder(given) || file_has_ending(given, "/")));
}

/* NULL when memory runs out. */
static const char *output_path(const char *given, const source *src, const char *label, bool several,
                               arena *mem) {
    const char *hole = given ? strstr(given, placeholder) : NULL;
    if (hole)
        return arena_printf(mem, "%.*s%s%s", (int)(hole - given), given, label, hole + strlen(placeholder));
    if (name_is_default(given)) {
        const char *slash = !given || file_has_ending(given, "/") ? "" : "/";
        return arena_printf(mem, "%s%s%s-%s.gguf", given ? given : "", slash, src->name, label);
    }
    size_t stem = strlen(given) - (file_has_ending(given, ".gguf") ? strlen(".gguf") : 0);
    return several ? arena_printf(mem, "%.*s-%s.gguf", (int)stem, given, label) : given;
}

/* A GGUF source is left to conversion_add(), which knows the names of split outputs. */
static bool check_not_an_input(const source *src, const arguments *args, const char *path, error *err) {
    for (size_t i = 0; i < args->calibration.corpora.count; i++)
        if (!output_check(path, args->calibration.corpora.items[i], err))
            return false;
    return (src->file || output_check(path, src->origin.path, err)) && output_check(path, args->lora, err) &&
           output_check(path, args->imatrix, err);
}

/* The path of one output, or NULL if writing there would lose an input or another model. */
static const char *choose_output(conversion *c, const arguments *args, const char *label, bool several,
                                 error *err) {
    const char *path = label ? output_path(args->output, c->src, label, several, &c->mem) : NULL;
    bool may_replace = args->dry_run || !name_is_default(args->output);
    bool ok = (path || fail_memory(err)) && check_not_an_input(c->src, args, path, err) &&
              (may_replace || provenance_check_replaces_own(&c->inputs, path, err));
    return ok ? path : NULL;
}

/* A vision tower's file may replace another model's only along with the model that -o names. */
static bool check_projector(conversion *c, const arguments *args, const char *path, const char *model_path,
                            error *err) {
    bool may_replace = args->dry_run || (!name_is_default(args->output) && file_exists(model_path));
    return check_not_an_input(c->src, args, path, err) &&
           (may_replace || provenance_check_replaces_own(&c->inputs, path, err));
}

static bool plan_projectors(conversion *c, arguments *args, error *err) {
    static const tensor_type types[] = {TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_Q8_0};
    args->projectors = ARENA_NEW(&c->mem, projector_file, c->outputs.count);
    if (!args->projectors)
        return fail_memory(err);
    for (size_t i = 0; args->tower.present && i < c->outputs.count; i++) {
        const conversion_output *out = &c->outputs.items[i];
        const char *model_path = gguf_writer_part_path(out->writer, 0);
        projector_file *file = &args->projectors[i];
        file->type =
            args->mmproj_type ? types[args->mmproj_type - MMPROJ_NONE - 1] : projector_type_for(out->mix);
        file->path = companion_path(model_path, args->targets[i].label, file->type, &c->mem);
        if (!(file->path || fail_memory(err)) || !check_projector(c, args, file->path, model_path, err))
            return false;
    }
    return true;
}

static bool write_projectors(conversion *c, const arguments *args, error *err) {
    projector_file *files = args->projectors;
    for (size_t i = 0; args->tower.present && i < c->outputs.count; i++) {
        projector_file *file = &files[i];
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcmp(files[earlier].path, file->path) == 0)
                *file = (projector_file){file->path, file->type, files[earlier].bytes, true};
        if (!file->repeated && !projector_write(&args->tower, &c->inputs, file->type, file->path,
                                                args->dry_run, &file->bytes, err))
            return false;
    }
    return true;
}

/* Writes the vision tower, and reports. `results` is NULL without calibration. */
static bool finish(conversion *c, const calibration_result *results, const arguments *args, error *err) {
    return write_projectors(c, args, err) &&
           convert_report(c, results, args->projectors, args->dry_run, args->json, err);
}

static gguf_split split_of(const arguments *args) {
    return (gguf_split){args->split_bytes, (size_t)args->split_tensors};
}

/* The size of a quant's file under these options. */
static bool size_of_quant(conversion *c, const arguments *args, const mix *quant, uint64_t *bytes,
                          error *err) {
    recipe r = args->recipe;
    r.mix = quant;
    r.calibration = "--calibrate";
    r.tentative = true;
    if (!conversion_add(c, &r, "{quant}.gguf", split_of(args), err))
        return false;
    *bytes = conversion_output_size(&c->outputs.items[c->outputs.count - 1]);
    conversion_drop_last(c);
    return true;
}

/* Where rows do not fit the small types, several quants have much the same size. The largest of them stays.
 */
static void drop_close_rungs(arguments *args) {
    target *end = args->targets + args->target_count, *kept = end - 1;
    for (target *t = kept; t-- > args->targets;)
        if ((double)t->bytes < CLOSE_RUNGS * (double)kept->bytes)
            *--kept = *t;
    args->targets = kept;
    args->target_count = (size_t)(end - kept);
}

/* One for each quant, or for each size, or the one that --bpw asks for. */
static bool list_targets(conversion *c, arguments *args, const mix_list *mixes, error *err) {
    const calibration_options *o = &args->calibration;
    args->target_count = o->bits > 0 ? 1 : o->sizes.count ? o->sizes.count : mixes->count;
    target *list = args->targets = ARENA_NEW(&c->mem, target, args->target_count);
    bool ok = list || fail_memory(err);
    for (size_t i = 0; ok && i < args->target_count; i++) {
        if (o->bits > 0) {
            list[i].label = arena_printf(&c->mem, "%gbpw", o->bits);
            list[i].bytes = (uint64_t)(o->bits * (double)source_parameter_count(c->src) / 8);
        } else if (o->sizes.count) {
            list[i].label = o->sizes.items[i];
            ok = parse_size(list[i].label, &list[i].bytes, err);
        } else {
            list[i] = (target){.label = mixes->items[i]->name, .mix = mixes->items[i]};
            ok = !calibration_wanted(o) || size_of_quant(c, args, list[i].mix, &list[i].bytes, err);
        }
    }
    if (ok && args->usual_rungs)
        drop_close_rungs(args);
    return ok;
}

/* All are checked before any work, because calibration writes only after a long measurement. */
static bool choose_outputs(conversion *c, const arguments *args, error *err) {
    bool needs_folder = args->output && name_is_default(args->output) && !args->dry_run;
    bool ok = !needs_folder || (file_make_folders(args->output, 0777, err) &&
                                (!args->calibration.ladder || ladder_card_check(args->output, &c->mem, err)));
    for (target *t = args->targets; ok && t < args->targets + args->target_count; t++) {
        t->path = choose_output(c, args, t->label, args->target_count > 1, err);
        ok = t->path &&
             (args->dry_run || !calibration_wanted(&args->calibration) || atomic_file_check(t->path, err));
    }
    return ok;
}

/* `cal` may be NULL. */
static bool plan_quants(conversion *c, calibration *cal, const arguments *args, error *err) {
    recipe r = args->recipe;
    bool ok = true;
    for (const target *t = args->targets; ok && t < args->targets + args->target_count; t++) {
        r.mix = t->mix;
        ok = cal ? calibration_add(cal, c, &r, 0, t->path, split_of(args), err)
                 : conversion_add(c, &r, t->path, split_of(args), err);
    }
    return ok;
}

static bool plan_budgets(conversion *c, calibration *cal, const arguments *args, error *err) {
    if (args->calibration.bits > 0)
        return calibration_add_bits(cal, c, &args->recipe, args->calibration.bits, args->targets[0].path,
                                    split_of(args), err);
    bool ok = true;
    for (const target *t = args->targets; ok && t < args->targets + args->target_count; t++)
        ok = calibration_add(cal, c, &args->recipe, t->bytes, t->path, split_of(args), err);
    return ok;
}

/* A size that cannot be met should not wait for the model to write its text, or for the measuring. */
static bool check_budgets(conversion *c, const arguments *args, error *err) {
    calibration *cal = calibration_open_for_checks(c->src, err);
    bool ok = cal && plan_budgets(c, cal, args, err);
    calibration_close(cal);
    return ok;
}

static bool write_card(conversion *c, const arguments *args, const calibration_result *results,
                       calibration_text text, error *err) {
    const char **labels = ARENA_NEW(&c->mem, const char *, args->target_count);
    for (size_t i = 0; labels && i < args->target_count; i++)
        labels[i] = args->targets[i].label;
    return (labels || fail_memory(err)) && ladder_card_write(args->output, c, labels, results, text, err);
}

static bool convert_calibrated(conversion *c, arguments *args, error *err) {
    if (calibration_by_budget(&args->calibration) && !check_budgets(c, args, err))
        return false;
    calibration_workload work = {.chooses_types = calibration_by_budget(&args->calibration),
                                 .files = args->dry_run ? 0 : args->target_count,
                                 .where = args->calibration.where};
    work.where.threads = args->threads;
    for (size_t i = 0; i < work.files; i++)
        work.bytes += args->targets[i].bytes;
    resume_store store = {0};
    calibration *cal = calibration_prepare(&work, &store, &args->calibration, c->src, &c->mem, err)
                           ? calibration_open(c->src, work.text, &store, &work.where, err)
                           : NULL;
    bool ok = cal && (work.chooses_types ? plan_budgets : plan_quants)(c, cal, args, err);
    calibration_result *results = ARENA_NEW(&c->mem, calibration_result, c->outputs.count);
    ok = ok && (results || fail_memory(err)) && plan_projectors(c, args, err);
    for (size_t i = 0; ok && i < c->outputs.count; i++)
        results[i].predicted_kl = calibration_predict(cal, &c->outputs.items[i]);
    if (ok && !args->dry_run)
        ok = calibration_run(cal, c, results, err) &&
             (!args->calibration.ladder || write_card(c, args, results, work.text, err));
    ok = ok && finish(c, results, args, err);
    calibration_close(cal);
    /* A dry run leaves its measurements for the real one. */
    resume_close(&store, ok && !args->dry_run);
    return ok;
}

static bool open_tower(const source *src, arguments *args, error *err) {
    if (src->file || args->mmproj_type == MMPROJ_NONE ||
        projector_open(&args->tower, src->origin.path, &src->checkpoint, err))
        return true;
    error why = *err;
    return fail_as(err, why.kind, "%s (--mmproj-type none converts the text model alone)", why.message);
}

static bool convert_to_gguf(const source *src, arguments *args, const mix_list *mixes, error *err) {
    conversion c;
    bool ok = conversion_open(&c, src, args->imatrix, err) && open_tower(src, args, err) &&
              list_targets(&c, args, mixes, err) && choose_outputs(&c, args, err);
    if (calibration_wanted(&args->calibration))
        ok = ok && convert_calibrated(&c, args, err);
    else
        ok = ok && plan_quants(&c, NULL, args, err) && plan_projectors(&c, args, err) &&
             (args->dry_run || conversion_run(&c, args->threads, err)) && finish(&c, NULL, args, err);
    projector_close(&args->tower);
    conversion_close(&c);
    return ok;
}

static bool convert_to_mlx(const source *src, const arguments *args, arena *mem, error *err) {
    affine_layout layout = args->mlx.layout;
    const char *folder =
        args->output ? args->output : arena_printf(mem, "%s-mlx-%dbit", src->name, layout.bits);
    mlx_result made;
    return (folder || fail_memory(err)) && mlx_convert(src, &args->mlx, folder, &made, err) &&
           convert_report_mlx(src, &args->mlx, folder, &made, args->json, err);
}

/* An option of the other format is refused, not ignored. */
static bool settle_format(arguments *args, error *err) {
    const recipe *r = &args->recipe;
    if (args->format == FORMAT_GGUF)
        return (!args->mlx.layout.bits && !args->mlx.layout.group_size) ||
               fail_as(err, ERROR_USAGE, "--bits and --group-size need --format mlx; for a GGUF, use -q");
    if (args->quants.count || args->imatrix || r->tensor_type_count || r->output_type || r->embedding_type ||
        r->pure || r->allow_requantize || args->split_tensors || args->mmproj_type)
        return fail_as(err, ERROR_USAGE,
                       "-q, --imatrix and the options for tensors are GGUF's; with --format mlx, use --bits "
                       "and --group-size");
    args->mlx.shard_bytes = args->split_bytes;
    args->mlx.threads = args->threads;
    args->mlx.dry_run = args->dry_run;
    return mlx_settle_options(&args->mlx, err);
}

static bool check_calibration(const arguments *args, error *err) {
    const calibration_options *o = &args->calibration;
    if (calibration_wanted(o) && (args->imatrix || args->format == FORMAT_MLX))
        return fail_as(err, ERROR_USAGE, "calibration writes GGUF and measures for itself; leave out %s",
                       args->imatrix ? "--imatrix" : "--format mlx");
    if (o->ladder && args->output &&
        (file_has_ending(args->output, ".gguf") || strstr(args->output, placeholder)))
        return fail_as(err, ERROR_USAGE, "--ladder names its files itself; give -o a folder");
    if ((o->sizes.count || o->bits > 0) && (args->quants.count || args->recipe.pure))
        return fail_as(
            err, ERROR_USAGE,
            "--size and --bpw choose the types; leave out -q and --pure, or use --calibrate instead");
    return calibration_check_options(o, err);
}

/* Gives -o the form of a folder, and chooses the rungs if the user did not. */
static bool settle_ladder(arguments *args, const source *src, mix_list *mixes, arena *mem, error *err) {
    const calibration_options *o = &args->calibration;
    if (!args->output || !file_has_ending(args->output, "/"))
        args->output =
            args->output ? arena_printf(mem, "%s/", args->output) : arena_printf(mem, "%s-GGUF/", src->name);
    args->usual_rungs = !mixes->count && !o->sizes.count && o->bits == 0;
    return (args->output || fail_memory(err)) &&
           (!args->usual_rungs ||
            parse_quants(mixes, (word_list){(const char *[]){USUAL_RUNGS}, 1}, mem, err));
}

static bool convert(arguments *args, const char *reference, arena *mem, error *err) {
    mix_list mixes = {0};
    model_source origin;
    args->recipe.tensor_types = args->tensor_types.items;
    args->recipe.tensor_type_count = args->tensor_types.count;
    if (args->output && !args->output[0])
        return fail_as(err, ERROR_USAGE, "-o needs a name");
    if (!settle_format(args, err) || !check_calibration(args, err) ||
        !parse_quants(&mixes, args->quants, mem, err) || !recipe_check(&args->recipe, err) ||
        (args->lora && !lora_check_folder(args->lora, err)) ||
        !source_locate(&origin, reference, NULL, mem, err))
        return false;
    if (args->format == FORMAT_MLX && origin.quant)
        return fail_as(err, ERROR_USAGE, "%s names a GGUF quant; with --format mlx, use --bits", reference);
    if (!mixes.count && origin.quant && !add_mix(&mixes, origin.quant, err))
        return false;
    if (args->format == FORMAT_GGUF)
        model_card_fetch(&origin);
    source *src = source_open(&origin, args->lora, err);
    if (!src)
        return false;
    bool ok = !args->calibration.ladder || settle_ladder(args, src, &mixes, mem, err);
    if (!mixes.count)
        mixes.items[mixes.count++] = plan_default_mix(&src->checkpoint, source_parameter_count(src));
    ok = ok && (args->format == FORMAT_MLX ? convert_to_mlx(src, args, mem, err)
                                           : convert_to_gguf(src, args, &mixes, err));
    source_close(src);
    return ok;
}

static int run(void *given, word_list operands, error *err) {
    calibration_fix_date();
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
