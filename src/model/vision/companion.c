#include "model/vision/companion.h"

#include <ctype.h>
#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "model/vision/layout.h"

#define PART_PATTERN "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf"

/* The preferred types of a projector, as words of its name, with the best last. An unquantized type that the
 * model has too is better still. */
static const char *const types[] = {"-q8-0-", "-f32-", "-bf16-", "-f16-"};

/* In lower case, with a dash before, between and after the words. */
static void to_words(char out[NAME_MAX + 3], const char *name) {
    size_t size = 1;
    out[0] = '-';
    for (; *name && size <= NAME_MAX; name++) {
        if (!strchr("-_. ", *name))
            out[size++] = (char)tolower((uint8_t)*name);
        else if (out[size - 1] != '-')
            out[size++] = '-';
    }
    memcpy(out + size, "-", 2);
}

static bool drop_word(char *words, const char *word) {
    char *at = strstr(words, word);
    if (at)
        memmove(at, at + strlen(word) - 1, strlen(at) - strlen(word) + 2);
    return at != NULL;
}

static bool drop_ending(char *words, const char *word) {
    return file_has_ending(words, word) && drop_word(words + strlen(words) - strlen(word), word);
}

int companion_rank(const char *projector_name, const char *model_name) {
    char stem[NAME_MAX + 3], model_words[NAME_MAX + 3];
    to_words(stem, projector_name);
    to_words(model_words, model_name);
    if (!drop_ending(stem, "-gguf-") || !drop_word(stem, "-mmproj-"))
        return 0;
    int type = COUNT_OF(types);
    while (type > 0 && !drop_ending(stem, types[type - 1]))
        type--;
    if (type > 1 && strstr(model_words, types[type - 1]))
        type = COUNT_OF(types) + 1;
    if (strcmp(stem, "-model-") == 0 && strncmp(stem, model_words, strlen(stem)) != 0)
        stem[1] = 0;
    bool matches = strncmp(stem, model_words, strlen(stem)) == 0;
    return matches ? (int)(strlen(stem) * (COUNT_OF(types) + 2)) + type : 0;
}

static bool fits(const char *path, const model *m) {
    error why;
    vision_shape shape;
    gguf *file = gguf_open(path, &why);
    bool ok =
        file && ((vision_shape_from_file(&shape, file, &why) && vision_check_fit(&shape, &m->shape, &why)) ||
                 fail_in(&why, "%s", path));
    gguf_close(file);
    if (!ok)
        log_line(LOG_WARN, "not used for images: %s", why.message);
    return ok;
}

/* Of a model's name, without the ending and the number of a part. */
static size_t stem_size(const char *name) {
    if (fnmatch(PART_PATTERN, name, 0) == 0)
        return strlen(name) - strlen("-00001-of-00002.gguf");
    return strlen(name) - (file_has_ending(name, ".gguf") ? strlen(".gguf") : 0);
}

size_t companion_outer_folder(const char *model_path) {
    const char *name = file_base_name(model_path);
    size_t own = (size_t)(name - model_path), outer = own ? own - 1 : 0;
    while (outer > 0 && model_path[outer - 1] != '/')
        outer--;
    size_t size = own ? own - 1 - outer : 0, stem = stem_size(name);
    return size && size <= stem && strncasecmp(name + stem - size, model_path + outer, size) == 0 ? outer
                                                                                                  : own;
}

static const char *find_in(const model *m, size_t folder_size, arena *mem) {
    const char *path = m->file->path, *name = file_base_name(path), *best = NULL;
    const char *folder = arena_printf(mem, "%.*s", (int)folder_size, path);
    struct dirent **entries;
    int count = folder ? scandir(*folder ? folder : ".", &entries, NULL, alphasort) : -1, best_rank = 0;
    for (int i = 0; i < count; i++) {
        int rank = companion_rank(entries[i]->d_name, name);
        const char *found = rank > best_rank ? arena_printf(mem, "%s%s", folder, entries[i]->d_name) : NULL;
        if (found && fits(found, m)) {
            best = found;
            best_rank = rank;
        }
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
    return best;
}

const char *companion_find(const model *m, arena *mem) {
    const char *path = m->file->path;
    size_t own = (size_t)(file_base_name(path) - path), outer = companion_outer_folder(path);
    const char *found = find_in(m, own, mem);
    return found || outer == own ? found : find_in(m, outer, mem);
}

const char *companion_path(const char *model_path, const char *quant, tensor_type type, arena *mem) {
    const char *name = file_base_name(model_path);
    size_t size = stem_size(name), quant_size = strlen(quant);
    if (size > quant_size && strchr("-_.", name[size - quant_size - 1]) &&
        strncasecmp(name + size - quant_size, quant, quant_size) == 0)
        size -= quant_size + 1;
    return arena_printf(mem, "%.*smmproj-%.*s-%s.gguf", (int)(name - model_path), model_path, (int)size, name,
                        type_name(type));
}
