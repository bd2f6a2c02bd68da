#include "search/ladder_card.h"

#include <ctype.h>
#include <string.h>

#include "base/atomic_file.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/util.h"
#include "convert/model_card.h"
#include "search/plot.h"

#define CARD_NAME "README.md"
#define PLOT_NAME "kl-by-size.svg"
#define SIGNATURE                                                                                            \
    "<!-- `ingot convert --ladder` replaces this file. Remove this line to keep your changes. -->"

static const char plot_style[] = "svg{background:#fff;font-family:sans-serif}.grid{stroke:#ddd}"
                                 ".mean circle{fill:#3573d9}.worst circle{fill:none;stroke:#cc5430}";

typedef struct ladder {
    const conversion *c;
    const char *const *labels;
    const calibration_result *results;
    buffer text;
} ladder;

static const char *path_in(const char *folder, const char *name, arena *mem, error *err) {
    const char *path = arena_printf(mem, "%s%s%s", folder, file_has_ending(folder, "/") ? "" : "/", name);
    if (!path)
        fail_memory(err);
    return path;
}

bool ladder_card_check(const char *folder, arena *mem, error *err) {
    const char *path = path_in(folder, CARD_NAME, mem, err);
    buffer text = {0};
    bool ok =
        path &&
        (!file_exists(path) ||
         (file_read_text(&text, path, JSON_FILE_LIMIT, err) &&
          (strstr(buffer_text(&text), SIGNATURE) ||
           fail(err, "%s: exists, and is not ingot's to replace; move it, or choose another -o", path))));
    buffer_free(&text);
    return ok && atomic_file_check(path, err);
}

/* Escapes whatever Markdown could read as markup. */
static void markdown_text(buffer *out, const char *text) {
    for (const unsigned char *start = (const unsigned char *)text, *at = start; *at; at++) {
        bool inside_word = *at == '_' && at > start && isalnum(at[-1]) && isalnum(at[1]);
        if (ispunct(*at) && !strchr("-./", *at) && !inside_word)
            buffer_putc(out, '\\');
        buffer_putc(out, (char)(iscntrl(*at) ? ' ' : *at));
    }
}

static void markdown_link(buffer *out, const char *file) {
    buffer_putc(out, '[');
    markdown_text(out, file);
    buffer_puts(out, "](");
    for (const unsigned char *at = (const unsigned char *)file; *at; at++)
        buffer_printf(out, isalnum(*at) || strchr("-._", *at) ? "%c" : "%%%02X", *at);
    buffer_putc(out, ')');
}

/* A JSON string is one of YAML too. */
static void put_yaml(buffer *out, const char *before, const char *value) {
    if (!value)
        return;
    buffer_puts(out, before);
    json_write_string(out, value, strlen(value), false);
    buffer_putc(out, '\n');
}

/* The Hub lists the files under their `base_model`. That is the source itself if the Hub has it. */
static void put_header(buffer *out, const conversion *c) {
    metadata keys = {0}, *meta = &keys;
    meta_set_all(meta, &c->src->meta);
    provenance_to_metadata(&c->inputs, meta);
    const char *repo = source_separate_adapter(c->src) ? NULL : c->src->origin.repo;
    buffer_puts(out, "---\n");
    put_yaml(out, "license: ", meta_get_string(meta, LICENSE_KEY));
    put_yaml(out, "license_name: ", meta_get_string(meta, LICENSE_NAME_KEY));
    put_yaml(out, "license_link: ", meta_get_string(meta, LICENSE_LINK_KEY));
    put_yaml(out, "base_model:\n- ", repo);
    size_t bases = 0;
    for (; !repo && model_card_base_model(meta, bases); bases++)
        put_yaml(out, bases ? "- " : "base_model:\n- ", model_card_base_model(meta, bases));
    if (repo || bases)
        buffer_printf(out, "base_model_relation: %s\n",
                      repo        ? "quantized"
                      : bases > 1 ? "merge"
                                  : "finetune");
    buffer_puts(out, "pipeline_tag: text-generation\ntags:\n- gguf\n- ingot\n---\n" SIGNATURE "\n\n# ");
    markdown_text(out, c->src->name);
    buffer_puts(out, " in GGUF\n\n");
    if (!meta_get_string(meta, LICENSE_KEY))
        log_line(LOG_WARN, "the files name no licence, since the model's own README.md gives none");
    out->failed |= meta->failed;
    meta_free(meta);
}

static void put_row(ladder *l, size_t index) {
    const conversion_output *out = &l->c->outputs.items[index];
    const calibration_result *result = &l->results[index];
    char size[16];
    buffer_puts(&l->text, "| ");
    markdown_link(&l->text, file_base_name(gguf_writer_part_path(out->writer, 0)));
    buffer_printf(&l->text, " | %s | %s |", format_size(conversion_output_size(out), size),
                  result->rejected_on ? "imatrix" : "calibrated");
    for (const kind_result *k = result->kinds; k < result->kinds + TEXT_KINDS; k++)
        if (k->tokens)
            buffer_printf(&l->text, " %.3g ± %.1g |", k->kl, k->kl_error);
    buffer_putc(&l->text, '\n');
}

/* Every file was measured on the same tokens. */
static void put_table(ladder *l) {
    const kind_result *kinds = l->results->kinds;
    buffer_puts(&l->text, "| file | size | rounding |");
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++)
        if (kinds[kind].tokens)
            buffer_printf(&l->text, " %s (%d) |", varied_kinds[kind].name, kinds[kind].tokens);
    buffer_puts(&l->text, "\n| --- | ---: | --- |");
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++)
        buffer_puts(&l->text, kinds[kind].tokens ? " ---: |" : "");
    buffer_putc(&l->text, '\n');
    for (size_t i = 0; i < l->c->outputs.count; i++)
        put_row(l, i);
}

/* False if nothing was measured. */
static bool put_plot(const ladder *l, buffer *out) {
    mark marks[PLOT_MOST_MARKS];
    size_t count = 0;
    for (size_t i = 0; i < l->c->outputs.count && count + 2 <= PLOT_MOST_MARKS; i++) {
        const kind_result *kinds = l->results[i].kinds;
        double sum = 0, measured = 0,
               megabytes = (double)conversion_output_size(&l->c->outputs.items[i]) / 1e6;
        text_kind worst = 0;
        for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
            sum += kinds[kind].kl;
            measured += kinds[kind].tokens > 0;
            worst = kinds[kind].kl > kinds[worst].kl ? kind : worst;
        }
        if (measured > 0)
            marks[count++] = (mark){megabytes, sum / measured, l->labels[i], "mean"};
        if (measured > 1)
            marks[count++] = (mark){megabytes, kinds[worst].kl, varied_kinds[worst].name, "worst"};
    }
    if (count)
        plot_svg(out, plot_style, (axis){.title = "file size (MB)"},
                 (axis){"KL from the source (nats)", true, 0}, marks, count);
    return count > 0;
}

static void put_body(ladder *l, calibration_text text, bool has_plot) {
    buffer_puts(&l->text,
                "These are plain GGUF files, for llama.cpp, ingot and whatever else reads the format. "
                "Take the largest that fits your memory.\n\n");
    put_table(l);
    buffer_puts(
        &l->text,
        "\nEach figure is the mean KL divergence from the unquantized model, in nats a token, with its "
        "standard error. Lower is better. It was measured on text that was held out of the calibration; "
        "the number of tokens is in brackets.\n\n");
    if (has_plot)
        buffer_puts(&l->text,
                    "![KL by file size](" PLOT_NAME ")\n\n"
                    "A full dot is the mean of the kinds of text, and a hollow one is the worst kind.\n\n");
    buffer_printf(
        &l->text,
        "ingot " INGOT_VERSION " calibrated the files on %d tokens. \"corpus\" is text like that which it "
        "was given or had the model write; any other kind is its own built-in text. A quant in a file's "
        "name gives the file's size, and `ingot info` shows the types of its tensors. Where calibration "
        "did not beat plain rounding with an importance matrix, the file has that (\"imatrix\").\n",
        calibration_tokens(text));
}

static bool save(const char *folder, const char *name, const buffer *text, error *err) {
    arena mem = {0};
    const char *path = path_in(folder, name, &mem, err);
    bool ok = path && buffer_ok(text, err) && atomic_file_save(path, text->data, text->size, 0666, err);
    if (ok)
        log_line(LOG_NOTE, "wrote %s", path);
    arena_free(&mem);
    return ok;
}

bool ladder_card_write(const char *folder, const conversion *c, const char *const *labels,
                       const calibration_result *results, calibration_text text, error *err) {
    ladder l = {.c = c, .labels = labels, .results = results};
    buffer plot = {0};
    bool has_plot = put_plot(&l, &plot);
    put_header(&l.text, c);
    put_body(&l, text, has_plot);
    bool ok = (!has_plot || save(folder, PLOT_NAME, &plot, err)) && save(folder, CARD_NAME, &l.text, err);
    buffer_free(&plot);
    buffer_free(&l.text);
    return ok;
}
