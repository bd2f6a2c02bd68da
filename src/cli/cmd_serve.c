#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/system.h"
#include "cli/console.h"
#include "cli/serve_plan.h"
#include "cli/session_options.h"

static name_list as_names(word_list words) {
    return (name_list){words.items, words.count};
}

/* *from_environment must outlive the guard. */
static bool set_guard(serve_arguments *args, const char **from_environment, error *err) {
    guard *access = &args->server.access;
    *access = (guard){as_names(args->keys), as_names(args->origins), as_names(args->hosts)};
    *from_environment = getenv("INGOT_API_KEY");
    if (!*from_environment)
        *from_environment = getenv("LLAMA_API_KEY");
    if (access->keys.count == 0 && *from_environment)
        access->keys = (name_list){from_environment, 1};
    /* An empty key is most likely a variable that was never set, and must not leave the server open. */
    for (size_t i = 0; i < access->keys.count; i++) {
        const char *key = access->keys.items[i];
        if (!*key)
            return fail_as(err, ERROR_USAGE, "the API key is empty; set one, or unset it to serve without");
        if (strpbrk(key, "\r\n") || *key == ' ' || file_has_ending(key, " "))
            return fail_as(
                err, ERROR_USAGE,
                "the API key has a line end or an outer space, which no client can send; remove it");
    }
    return true;
}

static registry *open_models(serve_plan *plan, error *err) {
    model_listing *models = serve_plan_resolve(plan, err);
    return models ? registry_create(models, (int)plan->models.count, plan->args.memory_budget, err) : NULL;
}

static registry *open_split(serve_plan *plan, cluster *job, error *err) {
    model_listing listing = plan->models.items[0]->listing;
    model_provider *provider = ARENA_NEW(&plan->mem, model_provider, 1);
    listing.options.provider = provider;
    bool ok = (provider || fail_memory(err)) && session_options_resolve(&listing.options, err) &&
              cluster_lead(job, provider, err);
    return ok ? registry_create(&listing, 1, 0, err) : NULL;
}

/* `job` is NULL for whole models. */
static bool serve(serve_plan *plan, cluster *job, error *err) {
    server *service = server_start(&plan->args.server, err);
    if (!service)
        return false;
    registry *models = job ? open_split(plan, job, err) : open_models(plan, err);
    /* A split's stages cancel each other when one fails, so there a cancelled load is a failure. */
    bool stopped = !models && !job && report_cancelled();
    if (stopped)
        log_line(LOG_NOTE, "shutting down before the models were loaded");
    bool ok = stopped || (models && server_run(service, models, err));
    server_stop(service);
    registry_destroy(models);
    return ok;
}

static bool serve_split(serve_plan *plan, error *err) {
    const model_arguments *own = &plan->models.items[0]->args;
    if (plan->models.count > 1)
        return fail_as(err, ERROR_USAGE, "a split is served alone; give only one MODEL");
    if (own->quant)
        return fail_as(err, ERROR_USAGE, "a split has the quant that it was cut with; leave out -q");
    if (own->adapters.count)
        return fail_as(err, ERROR_USAGE,
                       "a split takes no --lora; merge the adapter with `ingot convert --lora` first");
    if (plan->args.memory_budget)
        return fail_as(err, ERROR_USAGE,
                       "--memory-budget is not for a split; limit its cache with --pool-tokens");
    if (own->idle_seconds >= 0)
        return fail_as(err, ERROR_USAGE, "a split stays loaded; leave out --sleep-idle-seconds");
    cluster *job = cluster_join(&plan->args.stages, err);
    if (!job)
        return false;
    bool ok = cluster_leads(job) ? serve(plan, job, err) : cluster_follow(job, &own->session.backend, err);
    return cluster_leave(job, ok ? NULL : err);
}

static int run(void *arguments, word_list operands, error *err) {
    serve_plan plan = {0};
    const char *key;
    bool ok = serve_plan_read(&plan, arguments, operands, err) && set_guard(&plan.args, &key, err);
    if (ok) {
        system_keep_heaps_small();
        signal(SIGPIPE, SIG_IGN);
        console_catch_interrupts();
        plan.args.stages.split = plan.models.items[0]->source;
        ok = cluster_is_wanted(&plan.args.stages) ? serve_split(&plan, err) : serve(&plan, NULL, err);
    }
    serve_plan_free(&plan);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command serve_command = {
    .name = "serve",
    .operands = "MODEL...",
    .summary = "Serve models behind the OpenAI, Anthropic and Ollama APIs, with a chat page at /",
    .example = "ingot serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080",
    .max_operands = SERVE_MAX_MODELS,
    .options = serve_options,
    .defaults = &serve_defaults,
    .size = sizeof serve_defaults,
    .words_offset = offsetof(serve_arguments, words),
    .run = run,
};
