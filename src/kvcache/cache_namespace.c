#include "kvcache/cache_namespace.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"

static const tensor *find_input(const engine_request *request, const char *name) {
    for (size_t i = 0; i < request->input_count; i++)
        if (strcmp(request->inputs[i].name, name) == 0)
            return &request->inputs[i];
    return NULL;
}

static bool is_declared(const engine_model *parts, const char *name) {
    for (size_t i = 0; i < parts->input_count; i++)
        if (strcmp(parts->input_names[i], name) == 0)
            return true;
    return false;
}

static bool refuse_reuse(const char *name, const char *reason) {
    log_line(LOG_WARN, "the prefix cache is off for this request: its input '%s' %s", name, reason);
    return false;
}

static bool inputs_are_known(const engine_model *parts, const engine_request *request) {
    for (size_t i = 0; i < request->input_count; i++) {
        const tensor *input = &request->inputs[i];
        if (!is_declared(parts, input->name))
            return refuse_reuse(input->name, "is not one that the model declares");
        if (find_input(request, input->name) != input)
            return refuse_reuse(input->name, "is given twice");
    }
    for (size_t i = 0; i < parts->input_count; i++) {
        const tensor *input = find_input(request, parts->input_names[i]);
        if (!input || (input->size && !input->data))
            return refuse_reuse(parts->input_names[i], "is missing");
    }
    return true;
}

/* With its size first, so that no two lists of fields give the same bytes. */
static void append_field(buffer *key, const void *data, uint64_t size) {
    buffer_append(key, &size, sizeof size);
    if (size)
        buffer_append(key, data, size);
}

static void append_input(buffer *key, const tensor *input) {
    uint32_t type = input->type;
    append_field(key, input->name, strlen(input->name));
    append_field(key, &type, sizeof type);
    append_field(key, input->dims, (size_t)input->dim_count * sizeof *input->dims);
    append_field(key, input->data, input->size);
}

bool cache_namespace_create(cache_namespace **out, const engine_model *parts, const engine_request *request,
                            error *err) {
    *out = NULL;
    if (!inputs_are_known(parts, request))
        return true;
    cache_namespace *s = *out = calloc(1, sizeof *s);
    if (!s)
        return fail_memory(err);
    s->users = 1;
    append_field(&s->key, request->salt, request->salt ? strlen(request->salt) : 0);
    append_field(&s->key, request->prompt,
                 parts->needs_whole_input ? request->prompt_size * sizeof *request->prompt : 0);
    for (size_t i = 0; i < parts->input_count; i++)
        append_input(&s->key, find_input(request, parts->input_names[i]));
    return buffer_ok(&s->key, err);
}

cache_namespace *cache_namespace_intern(cache_namespace **list, cache_namespace *fresh) {
    for (cache_namespace *s = *list; s; s = s->next) {
        if (s->key.size == fresh->key.size && memcmp(s->key.data, fresh->key.data, s->key.size) == 0) {
            cache_namespace_release(fresh);
            return cache_namespace_hold(s);
        }
    }
    fresh->next = *list;
    fresh->link = list;
    if (*list)
        (*list)->link = &fresh->next;
    return *list = fresh;
}

cache_namespace *cache_namespace_for_long(cache_namespace **list, cache_namespace *of_short) {
    static const char mark[] = "long rope";
    cache_namespace *twin = of_short ? calloc(1, sizeof *twin) : NULL;
    if (twin) {
        twin->users = 1;
        buffer_append(&twin->key, of_short->key.data, of_short->key.size);
        append_field(&twin->key, mark, strlen(mark));
    }
    cache_namespace_release(of_short);
    if (twin && !twin->key.failed)
        return cache_namespace_intern(list, twin);
    cache_namespace_release(twin);
    return NULL;
}

cache_namespace *cache_namespace_hold(cache_namespace *s) {
    s->users++;
    return s;
}

void cache_namespace_release(cache_namespace *s) {
    if (!s || --s->users)
        return;
    if (s->link)
        *s->link = s->next;
    if (s->next)
        s->next->link = s->link;
    buffer_free(&s->key);
    free(s);
}
