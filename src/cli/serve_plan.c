#include "cli/serve_plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/spelling.h"
#include "cli/model_names.h"
#include "cli/serve_settings.h"
#include "cli/session_options.h"
#include "convert/projector_provider.h"
#include "convert/resolve.h"
#include "convert/served_adapter.h"

typedef struct planner {
    serve_plan *plan;
    word_list typed;
    const model_section *shared; /* NULL without a file */
    found_models found;
    error *err;
} planner;

static const model_section *find_section(const planner *self, const char *name) {
    const model_section *section = self->shared ? self->shared->next : NULL;
    while (section && strcmp(section->name, name) != 0)
        section = section->next;
    return section;
}

static bool is_planned(const serve_plan *plan, const char *name) {
    for (size_t i = 0; i < plan->models.count; i++)
        if (strcmp(plan->models.items[i]->listing.name, name) == 0)
            return true;
    return false;
}

static bool add_model(planner *self, const char *name, const char *source, bool is_optional) {
    serve_plan *plan = self->plan;
    if (plan->models.count == SERVE_MAX_MODELS)
        return fail_as(self->err, ERROR_USAGE, "a server may list at most %d models", SERVE_MAX_MODELS);
    planned_model *added = ARENA_NEW(&plan->mem, planned_model, 1);
    if (!name || !added || !array_push(&plan->models, added))
        return fail_memory(self->err);
    const model_section *own = find_section(self, name), *nearest = own ? own : self->shared;
    serve_arguments args = plan->args;
    if ((own && !serve_settings_merge(&args, self->shared, own, self->typed, &plan->mem, self->err)) ||
        !reply_flags_read(&args.model.thinking, &added->thinking, self->err))
        return false;
    added->source = source;
    added->line = !own ? 0 : source == own->source ? own->source_line : own->line;
    added->args = args.model;
    added->args.requests.thinking = added->thinking.options;
    added->args.requests.variables = added->thinking.variables;
    added->listing = (model_listing){.name = name,
                                     .aliases = own ? own->aliases : (name_list){0},
                                     .options = args.model.session,
                                     .defaults = &added->args.requests,
                                     .idle_seconds = args.model.idle_seconds,
                                     .is_optional = is_optional,
                                     .loads_at_start = nearest && nearest->loads_at_start};
    return true;
}

/* A section without a `model` is about an operand or one of the folder's, or is itself a reference or a path.
 */
static bool add_section(planner *self, const model_section *section) {
    serve_plan *plan = self->plan;
    if (is_planned(plan, section->name))
        return !section->source ||
               fail_as(self->err, ERROR_USAGE, "%s:%d: the command line has a model named '%s' too",
                       plan->args.config, section->source_line, section->name);
    const char *source = section->source;
    suggestion state = {.typed = section->name};
    for (size_t i = 0; !source && i < self->found.count; i++) {
        if (strcmp(self->found.items[i].name, section->name) == 0)
            source = self->found.items[i].path;
        suggestion_offer(&state, self->found.items[i].name);
    }
    if (source || strchr(section->name, '/')) {
        source = source ? source : serve_settings_expand_home(section->name, &plan->mem);
        return source ? add_model(self, section->name, source, false) : fail_memory(self->err);
    }
    for (size_t i = 0; i < plan->models.count; i++)
        suggestion_offer(&state, plan->models.items[i]->listing.name);
    return fail_as(self->err, ERROR_USAGE, "%s:%d: [%s] names no model; %s%s%s", plan->args.config,
                   section->line, section->name,
                   state.best ? "did you mean [" : "add a line `model = PATH` or `model = org/repo`",
                   state.best ? state.best : "", state.best ? "]?" : "");
}

static bool add_models(planner *self, word_list aliases, word_list operands) {
    serve_plan *plan = self->plan;
    bool ok = !plan->args.models_dir ||
              models_find_in_folder(&self->found, plan->args.models_dir, &plan->mem, self->err);
    for (size_t i = 0; ok && i < operands.count; i++)
        ok = add_model(self,
                       aliases.count ? aliases.items[i] : model_default_name(operands.items[i], &plan->mem),
                       operands.items[i], false);
    for (const model_section *section = self->shared ? self->shared->next : NULL; ok && section;
         section = section->next)
        ok = add_section(self, section);
    for (const found_model *at = self->found.items; ok && at && at < self->found.items + self->found.count;
         at++) {
        if (!is_planned(plan, at->name))
            ok = add_model(self, at->name, at->path, true);
        else if (!find_section(self, at->name))
            log_line(LOG_WARN, "not served: %s: another model is named '%s'", at->path, at->name);
    }
    return ok;
}

bool serve_plan_read(serve_plan *plan, const serve_arguments *typed, word_list operands, error *err) {
    if (typed->aliases.count && typed->aliases.count != operands.count)
        return fail_as(err, ERROR_USAGE, "give one --alias for each of the %zu models, or none",
                       operands.count);
    planner self = {.plan = plan, .typed = typed->words, .err = err};
    plan->args = *typed;
    bool ok = (!typed->config ||
               ((self.shared = serve_settings_read(typed->config, &plan->mem, err)) &&
                serve_settings_merge(&plan->args, self.shared, NULL, typed->words, &plan->mem, err))) &&
              add_models(&self, typed->aliases, operands);
    free(self.found.items);
    if (!ok || plan->models.count)
        return ok;
    if (plan->args.models_dir)
        return fail_as(err, ERROR_NOT_FOUND, "%s holds no GGUF and no model's folder", plan->args.models_dir);
    if (typed->config)
        return fail_as(err, ERROR_USAGE,
                       "%s names no model; add a section such as [chat], with `model = PATH`", typed->config);
    return fail_as(err, ERROR_USAGE, "serve needs MODEL..., --config or --models-dir; for example: %s",
                   serve_command.example);
}

static bool read_adapter(lora_adapter *out, const char *word, const char *model_path, arena *mem,
                         error *err) {
    size_t name_size = strcspn(word, "=");
    if (!name_size || !word[name_size] || !word[name_size + 1])
        return fail_as(err, ERROR_USAGE,
                       "--lora takes NAME=PATH, where a request gives NAME as its model; to use an adapter "
                       "always, merge it with `ingot convert --lora`");
    const char *path = serve_settings_expand_home(word + name_size + 1, mem);
    if (!(path || fail_memory(err)) || !served_adapter_read(out, path, model_path, mem, err))
        return false;
    out->name = arena_copy(mem, word, name_size);
    return out->name || fail_memory(err);
}

static bool read_adapters(planned_model *planned, arena *mem, error *err) {
    word_list words = planned->args.adapters;
    lora_adapter *adapters = ARENA_NEW(mem, lora_adapter, words.count);
    bool ok = adapters || fail_memory(err);
    for (size_t i = 0; ok && i < words.count; i++)
        ok = read_adapter(&adapters[i], words.items[i], planned->listing.path, mem, err);
    planned->listing.options.adapters = adapters;
    planned->listing.options.adapter_count = (int)words.count;
    return ok;
}

/* A listed model may be loaded at any later time, so no other process may remove its files. */
static bool resolve(planned_model *planned, arena *mem, error *err) {
    model_listing *listing = &planned->listing;
    session_options *options = &listing->options;
    char *path = resolve_model(planned->source, planned->args.quant, options->backend.threads, err);
    if (!path)
        return false;
    file_hold(path);
    projector_hold(path);
    listing->path = arena_printf(mem, "%s", path);
    free(path);
    if (!(listing->path || fail_memory(err)) || !session_options_resolve(options, err) ||
        !read_adapters(planned, mem, err))
        return false;
    if (options->vision.path)
        file_hold(options->vision.path);
    if (!options->draft_path)
        return true;
    file_hold(options->draft_path);
    options->draft_path = arena_printf(mem, "%s", options->draft_path);
    return options->draft_path || fail_memory(err);
}

model_listing *serve_plan_resolve(serve_plan *plan, error *err) {
    model_listing *listings = ARENA_NEW(&plan->mem, model_listing, plan->models.count);
    bool ok = listings || fail_memory(err);
    for (size_t i = 0; ok && i < plan->models.count;) {
        planned_model **at = &plan->models.items[i];
        if (resolve(*at, &plan->mem, err)) {
            listings[i++] = (*at)->listing;
        } else if ((*at)->listing.is_optional && plan->models.count > 1 && !report_cancelled()) {
            log_line(LOG_WARN, "not served: %s", err->message);
            *err = (error){0};
            reply_config_free(&(*at)->thinking);
            memmove(at, at + 1, (--plan->models.count - i) * sizeof(planned_model *));
        } else {
            ok = (*at)->line && fail_in(err, "%s:%d", plan->args.config, (*at)->line);
        }
    }
    return ok ? listings : NULL;
}

void serve_plan_free(serve_plan *plan) {
    for (size_t i = 0; i < plan->models.count; i++)
        reply_config_free(&plan->models.items[i]->thinking);
    free(plan->models.items);
    arena_free(&plan->mem);
}
