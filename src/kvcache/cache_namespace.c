#include "kvcache/cache_namespace.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"

static const tensor *find_input(const namespace_fields *fields, const char *name) {
    for (size_t i = 0; i < fields->input_count; i++)
        if (strcmp(fields->inputs[i].name, name) == 0)
            return &fields->inputs[i];
    return NULL;
}

static bool is_declared(const namespace_fields *fields, const char *name) {
    for (size_t i = 0; i < fields->declared_count; i++)
        if (strcmp(fields->declared_inputs[i], name) == 0)
            return true;
    return false;
}

static bool refuse_reuse(const char *name, const char *reason) {
    log_line(LOG_WARN, "the prefix cache is off for this request: its input '%s' %s", name, reason);
    return false;
}

static bool inputs_are_known(const namespace_fields *fields) {
    for (size_t i = 0; i < fields->input_count; i++) {
        const tensor *input = &fields->inputs[i];
        if (!is_declared(fields, input->name))
            return refuse_reuse(input->name, "is not one that the model declares");
        if (find_input(fields, input->name) != input)
            return refuse_reuse(input->name, "is given twice");
    }
    for (size_t i = 0; i < fields->declared_count; i++) {
        const tensor *input = find_input(fields, fields->declared_inputs[i]);
        if (!input || (input->size && !input->data))
            return refuse_reuse(fields->declared_inputs[i], "is missing");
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

bool cache_namespace_create(cache_namespace **out, const namespace_fields *fields, error *err) {
    *out = NULL;
    if (!inputs_are_known(fields))
        return true;
    cache_namespace *s = *out = calloc(1, sizeof *s);
    if (!s)
        return fail_memory(err);
    s->users = 1;
    append_field(&s->key, fields->salt, fields->salt ? strlen(fields->salt) : 0);
    append_field(&s->key, fields->prompt, fields->prompt_size * sizeof *fields->prompt);
    for (size_t i = 0; i < fields->declared_count; i++)
        append_input(&s->key, find_input(fields, fields->declared_inputs[i]));
    if (fields->adapter)
        append_field(&s->key, fields->adapter, sizeof *fields->adapter);
    return buffer_ok(&s->key, err);
}

cache_namespace *cache_namespace_intern(cache_namespace **list, cache_namespace *fresh) {
    for (cache_namespace *s = *list; s; s = s->next) {
        if (s->key.size == fresh->key.size && memcmp(s->key.data, fresh->key.data, s->key.size) == 0) {
            cache_namespace_release(fresh);
            return cache_namespace_hold(s);
        }
    }
    static _Atomic uint64_t numbered;
    fresh->number = ++numbered;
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
