#include "server/model_facts.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "convert/mix.h"
#include "session/infill.h"

enum {
    LONGEST_SHOWN_VALUE = 4096,
    MOST_SHOWN_KEYS = 256,
};

static const char *quant_name(const metadata *meta) {
    int64_t type = -1;
    meta_get_int(meta, "general.file_type", &type);
    for (size_t i = 0; mix_at(i); i++)
        if (mix_at(i)->file_type == type)
            return mix_at(i)->name;
    return "unknown";
}

bool model_facts_read(model_facts *out, const model *m, error *err) {
    const gguf *file = m->file;
    const char *architecture = meta_get_string(&file->meta, "general.architecture");
    struct stat status;
    *out = (model_facts){.modified =
                             file->part_count && fstat(file->parts->fd, &status) == 0 ? status.st_mtime : 0};
    snprintf(out->family, sizeof out->family, "%s", architecture ? architecture : "");
    snprintf(out->quant, sizeof out->quant, "%s", quant_name(&file->meta));
    for (char *c = out->quant; *c; c++)
        *c = (char)toupper((uint8_t)*c);
    for (size_t i = 0; i < file->tensor_count; i++)
        out->parameters += file->tensors[i].dims[0] * tensor_rows(&file->tensors[i]);
    for (size_t i = 0; i < file->part_count; i++)
        out->file_bytes += file->parts[i].size;
    buffer text = {0};
    buffer_printf(&text, "%s %llu %lld", file->path, (unsigned long long)out->file_bytes,
                  (long long)out->modified);
    bool ok = buffer_ok(&text, err) && sha256_bytes(text.data, text.size, &out->identity, err);
    buffer_free(&text);
    return ok;
}

/* NULL for an array, a long text or a number that JSON lacks. */
static json_t *scalar_value(const meta_entry *entry) {
    int64_t whole;
    double real;
    if (entry->is_array)
        return NULL;
    if (entry->type == META_STRING) {
        const meta_string *text = entry->values;
        return text->size <= LONGEST_SHOWN_VALUE ? json_text(text->data, text->size) : NULL;
    }
    if (entry->type == META_BOOL)
        return json_boolean(*(const uint8_t *)entry->values);
    return meta_int_at(entry, 0, &whole)   ? json_integer(whole)
           : meta_real_at(entry, 0, &real) ? json_real(real)
                                           : NULL;
}

static bool is_under(const char *key, const char *group) {
    return group && strncmp(key, group, strlen(group)) == 0 && key[strlen(group)] == '.';
}

/* Other groups of keys can name files of the machine that made the model. */
static json_t *info_object(const metadata *meta) {
    const char *architecture = meta_get_string(meta, "general.architecture");
    json_t *info = json_object();
    for (size_t i = 0; i < meta->entries.count && json_object_size(info) < MOST_SHOWN_KEYS; i++) {
        const meta_entry *entry = &meta->entries.items[i];
        json_t *value = is_under(entry->key, "general") || is_under(entry->key, architecture)
                            ? scalar_value(entry)
                            : NULL;
        if (value)
            json_put(&info, entry->key, value);
    }
    return info;
}

static json_t *add_if(json_t *list, bool holds, const char *word) {
    return holds ? json_appended(list, json_string(word)) : list;
}

/* Any model with a template can call tools, if only in the generic form. */
static json_t *capability_list(const session *run, const vision_options *vision) {
    const model *m = run->model;
    if (m->shape.pooling)
        return add_if(json_array(), m->shape.pooling != POOLING_RANK, "embedding");
    json_t *list = add_if(json_pack("[s]", "completion"), run->chat, "tools");
    list = add_if(list, infill_find_tokens(&(infill_tokens){0}, run->tok, &m->file->meta), "insert");
    list = add_if(list, tower_bytes(m, vision) > 0, "vision");
    return add_if(list, run->format->spelled_thinking && !run->format->thinking_guessed, "thinking");
}

json_t *model_card_read(const model *m, const session_options *options, error *err) {
    session run = {.model = (model *)m, .tok = tokenizer_load(&m->file->meta, err)};
    buffer source = {0};
    if (options->template_path &&
        file_read_text(&source, options->template_path, CHAT_TEMPLATE_SIZE_LIMIT, NULL))
        run.chat = chat_template_compile(buffer_text(&source), source.size, "the template", NULL);
    else
        run.chat = chat_template_load(&m->file->meta, &(error){0});
    run.format = run.tok ? chat_format_create(run.tok, run.chat, err) : NULL;
    json_t *card = NULL;
    if (run.format &&
        !(card = json_pack("{s:o, s:o, s:o}", "capabilities", capability_list(&run, &options->vision),
                           "template", json_text_of(run.chat ? chat_template_source(run.chat, false) : ""),
                           "model_info", info_object(&m->file->meta))))
        fail_memory(err);
    chat_format_free(run.format);
    chat_template_free(run.chat);
    tokenizer_free(run.tok);
    buffer_free(&source);
    return card;
}
