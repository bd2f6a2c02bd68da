#include "convert/patch.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/utf8.h"
#include "base/util.h"
#include "chat/chat_template.h"
#include "format/gguf_writer.h"

#define TYPE_HINT "u8 i8 u16 i16 u32 i32 u64 i64 f32 f64 bool string"

enum {
    KEY_LIMIT = 65535,
};

static bool check_key(const char *key, error *err) {
    if (gguf_is_split_key(key) || strcmp(key, "general.alignment") == 0)
        return fail_as(err, ERROR_USAGE, "%s says where the tensors lie, so it cannot be changed", key);
    return true;
}

static bool explain_absent(const metadata *meta, const char *key, const char *remedy, error *err) {
    suggestion near = {.typed = key};
    for (size_t i = 0; i < meta->entries.count; i++)
        suggestion_offer(&near, meta->entries.items[i].key);
    if (near.best)
        return fail_as(err, ERROR_USAGE, "there is no key %s (did you mean %s?); %s", key, near.best, remedy);
    return fail_as(err, ERROR_USAGE, "there is no key %s; %s", key, remedy);
}

static bool is_word(const char *text, size_t size, const char *word) {
    return size == strlen(word) && strncasecmp(text, word, size) == 0;
}

/* Returns what follows a leading "TYPE:", or NULL if there is none. */
static const char *take_type(meta_entry *entry, const char *text) {
    static const char *const llama_cpp_names[META_F64 + 1] = {
        [META_I32] = "int", [META_F32] = "float", [META_STRING] = "str"};
    const char *colon = strchr(text, ':');
    if (!colon)
        return NULL;
    bool is_array = colon - text > 2 && strncmp(colon - 2, "[]", 2) == 0;
    size_t size = (size_t)(colon - text) - (is_array ? 2 : 0);
    for (meta_type type = 0; type <= META_F64; type++) {
        if (type != META_ARRAY && (is_word(text, size, meta_type_name(type)) ||
                                   (llama_cpp_names[type] && is_word(text, size, llama_cpp_names[type])))) {
            entry->type = type;
            entry->is_array = is_array;
            return colon + 1;
        }
    }
    return NULL;
}

static bool is_integer(meta_type type) {
    return strchr("ui", meta_type_name(type)[0]);
}

static bool parse_integer(meta_type type, const char *text, void *out) {
    bool is_signed = meta_type_name(type)[0] == 'i', negative = text[0] == '-';
    const char *digits = text + (negative || text[0] == '+');
    char *end;
    errno = 0;
    uint64_t magnitude = strtoull(digits, &end, 10);
    uint64_t most = UINT64_MAX >> (64 - 8 * meta_type_size(type) + is_signed);
    if (!isdigit((unsigned char)digits[0]) || *end || errno || (negative && !is_signed) ||
        magnitude > most + negative)
        return false;
    uint64_t bits = negative ? -magnitude : magnitude;
    memcpy(out, &bits, meta_type_size(type));
    return true;
}

static bool parse_real(meta_type type, const char *text, void *out) {
    char *end;
    double value = type == META_F32 ? strtof(text, &end) : strtod(text, &end);
    if (type == META_F32)
        *(float *)out = (float)value;
    else
        *(double *)out = value;
    return end != text && !*end && isfinite(value);
}

/* A parsed string is not copied: it points into `text`. */
static bool parse_element(meta_type type, meta_string text, void *out, error *err) {
    bool ok;
    if (type == META_STRING) {
        *(meta_string *)out = text;
        ok = utf8_valid_prefix(text.data, text.size) == text.size;
    } else if (type == META_BOOL) {
        *(uint8_t *)out = strcasecmp(text.data, "true") == 0;
        ok = *(uint8_t *)out || strcasecmp(text.data, "false") == 0;
    } else {
        ok = (is_integer(type) ? parse_integer : parse_real)(type, text.data, out);
    }
    return ok || fail_as(err, ERROR_USAGE,
                         "'%.60s' is not a valid %s; correct it, or name another type, as in KEY=f32:0.5",
                         text.data, meta_type_name(type));
}

static bool parse_member(meta_type type, const json_t *member, void *out, error *err) {
    if (json_is_string(member))
        return parse_element(type, (meta_string){json_string_value(member), json_string_length(member)}, out,
                             err);
    if (type == META_STRING)
        return fail_as(err, ERROR_USAGE, "each string in the array needs double quotes");
    buffer text = {0};
    json_write(&text, member, 0);
    bool ok = buffer_ok(&text, err) && parse_element(type, (meta_string){text.data, text.size}, out, err);
    buffer_free(&text);
    return ok;
}

static bool set_array(metadata *meta, meta_entry entry, const char *text, arena *mem, error *err) {
    json_t *members = json_parse(text, strlen(text), "the value", NULL);
    size_t count = json_array_size(members), size = meta_type_size(entry.type);
    char *values = arena_alloc(mem, count + 1, size);
    bool ok = (json_is_array(members) || fail_as(err, ERROR_USAGE, "give an array as JSON, such as [1,2]")) &&
              (values || fail_memory(err));
    for (size_t i = 0; ok && i < count; i++)
        ok = parse_member(entry.type, json_array_get(members, i), values + i * size, err);
    if (ok)
        meta_set_array(meta, entry.key, entry.type, values, count);
    json_decref(members);
    return ok;
}

static bool set_scalar(metadata *meta, meta_entry entry, const char *text, arena *mem, error *err) {
    void *value = arena_alloc(mem, 1, meta_type_size(entry.type));
    if (!value)
        return fail_memory(err);
    if (!parse_element(entry.type, (meta_string){text, strlen(text)}, value, err))
        return false;
    meta_set_scalar(meta, entry.key, entry.type, value);
    return true;
}

static bool set_key(metadata *meta, const char *key, const char *text, arena *mem, error *err) {
    const meta_entry *old = meta_find(meta, key);
    meta_entry entry = old ? *old : (meta_entry){.key = key};
    const char *value = take_type(&entry, text);
    if (!value && !old)
        return explain_absent(meta, key, "to add it, write KEY=TYPE:VALUE with one of " TYPE_HINT, err);
    /* llama.cpp's `int` has no width, and its loader insists on the width that a key already has. */
    if (old && is_integer(old->type) && strncasecmp(text, "int", 3) == 0)
        entry.type = old->type;
    return (entry.is_array ? set_array : set_scalar)(meta, entry, value ? value : text, mem, err) ||
           fail_in(err, "%s", key);
}

bool patch_set(metadata *meta, const char *assignment, error *err) {
    size_t length = strcspn(assignment, "=");
    if (!assignment[length] || length == 0 || length > KEY_LIMIT)
        return fail_as(err, ERROR_USAGE, "'%.60s' is not KEY=VALUE or KEY=TYPE:VALUE", assignment);
    arena mem = {0};
    const char *key = arena_copy(&mem, assignment, length);
    bool ok = (key || fail_memory(err)) && check_key(key, err) &&
              set_key(meta, key, assignment + length + 1, &mem, err);
    arena_free(&mem);
    return ok && (!meta->failed || fail_memory(err));
}

bool patch_remove(metadata *meta, const char *key, error *err) {
    return check_key(key, err) && (meta_remove(meta, key) ||
                                   explain_absent(meta, key, "`ingot info --metadata` lists the keys", err));
}

static bool check_template(const buffer *source, const char *path, error *err) {
    if (source->size == 0)
        return fail(err, "%s: is empty; to drop the template, use --remove " CHAT_TEMPLATE_KEY, path);
    error why;
    chat_template *chat = chat_template_compile(source->data, source->size, path, &why);
    bool ok = chat || fail(err, "%s; correct the template, or store it as it is with --force", why.message);
    chat_template_free(chat);
    return ok;
}

bool patch_chat_template(metadata *meta, const char *path, bool force, error *err) {
    static const char for_tools[] = CHAT_TEMPLATE_KEY ".tool_use";
    buffer source = {0};
    bool ok = file_read_text(&source, path, CHAT_TEMPLATE_SIZE_LIMIT, err) &&
              file_reject_lfs_pointer(path, buffer_text(&source), source.size, err) &&
              (force || check_template(&source, file_label(path), err));
    if (ok)
        meta_set_scalar(meta, CHAT_TEMPLATE_KEY, META_STRING,
                        &(meta_string){buffer_text(&source), source.size});
    if (ok && meta_find(meta, for_tools))
        log_line(LOG_WARN, "requests with tools still use %s; --remove drops it", for_tools);
    buffer_free(&source);
    return ok && (!meta->failed || fail_memory(err));
}

/* A blob's name is the hash of its contents, and other snapshots may share it. */
static bool is_hub_blob(const char *path) {
    const char *name = file_base_name(path);
    return name - path >= 7 && strncmp(name - 7, "/blobs/", 7) == 0 &&
           !name[strspn(name, "0123456789abcdef")];
}

static bool replace_first_part(const gguf *file, error *err) {
    char target[PATH_MAX]; /* a link stays a link */
    if (!realpath(file->path, target))
        return fail_errno(err, "%s: cannot open", file->path);
    if (is_hub_blob(target))
        return fail(err, "%s: belongs to the Hugging Face cache; write a patched copy with -o", file->path);
    size_t count = 0;
    while (count < file->tensor_count && file->tensors[count].file == file->parts)
        count++;
    return gguf_save_part(target, &file->meta, file->tensors, count, err);
}

bool patch_save(const gguf *file, const char *output, error *err) {
    if (!output || file_is_same(output, file->path))
        return replace_first_part(file, err);
    for (size_t i = 1; i < file->part_count; i++)
        if (file_is_same(output, file->parts[i].path))
            return fail_as(err, ERROR_USAGE, "%s: is a part of this model; choose another name", output);
    return gguf_save(output, &file->meta, file->tensors, file->tensor_count, err);
}
