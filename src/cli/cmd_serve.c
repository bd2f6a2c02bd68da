#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/system.h"
#include "cli/console.h"
#include "cli/session_options.h"
#include "cluster/cluster.h"
#include "convert/projector_provider.h"
#include "convert/resolve.h"
#include "hub/hub.h"
#include "server/server.h"

typedef struct serve_arguments {
    server_options server;
    session_options session;
    cluster_options stages;
    word_list aliases, keys, origins, hosts;
    const char *quant;
    uint64_t memory_budget;
    bool jinja;
} serve_arguments;

#define FIELD(field) .offset = offsetof(serve_arguments, field)

static const option options[] = {
    {"--host", "HOST", "the address to listen on (default: 127.0.0.1)", OPTION_TEXT, FIELD(server.host)},
    {"--port", "PORT", "0 takes any free one (default: 8080)", OPTION_INT, FIELD(server.port), .max = 65535},
    {"-a --alias", "NAME", "a model's name in the API; one for each MODEL, in order", OPTION_LIST,
     FIELD(aliases)},
    {"-q --quant", "TYPE", "convert each model to this type, unless it has it", OPTION_TEXT, FIELD(quant)},
    {"--api-key", "KEY", "require this key (default: $INGOT_API_KEY); may be repeated", OPTION_LIST,
     FIELD(keys)},
    {"--cors-origin", "ORIGIN", "let web pages from there use the server; may be repeated", OPTION_LIST,
     FIELD(origins)},
    {"--allow-host", "NAME", "accept this name in the Host header; may be repeated", OPTION_LIST,
     FIELD(hosts)},
    {.kind = OPTION_GROUP, FIELD(session), .group = session_option_group},
    {"--memory-budget", "SIZE", "for all loaded models' weights and pools (default: 80% of what is free)",
     OPTION_SIZE, FIELD(memory_budget)},
    {"-np --parallel", "N", "the most sequences that run together (default: 64)", OPTION_INT,
     FIELD(session.engine.max_running), .min = 1, .max = 4096},
    {"--max-queue", "N", "further sequences that may wait (default: 1024)", OPTION_INT,
     FIELD(session.engine.max_waiting), .min = 1, .max = 1 << 20},
    {"--max-connections", "N", "the most open connections (default: 256)", OPTION_INT,
     FIELD(server.limits.connections), .min = 1, .max = 16384},
    {"--max-body", "SIZE", "the largest request body (default: 8M)", OPTION_SIZE,
     FIELD(server.limits.body_size)},
    {"--request-memory", "SIZE", "for all requests in flight (default: 1.2G, or 150 times --max-body)",
     OPTION_SIZE, FIELD(server.request_memory)},
    {"--idle-timeout -to --timeout", "SECONDS", "how long a client may stall (default: 60)", OPTION_REAL,
     FIELD(server.limits.idle_seconds), .min = 0.1, .max = 1e6},
    {"--drain-timeout", "SECONDS", "how long requests may go on after SIGTERM (default: 30)", OPTION_REAL,
     FIELD(server.drain_seconds), .max = 1e6},
    {"--split-id", "ID", "the split to serve, if MODEL has several or it was given a name", OPTION_TEXT,
     FIELD(stages.split_id)},
    {"--stage-timeout", "SECONDS", "how long a stage of a split may be silent (default: 15)", OPTION_REAL,
     FIELD(stages.timeout), .min = 0.5, .max = 1e6},
    {"--jinja", NULL, "accepted for llama.cpp's sake; templates are always Jinja", OPTION_FLAG, FIELD(jinja)},
    {0},
};

static const serve_arguments defaults = {
    .server = {.host = "127.0.0.1",
               .port = 8080,
               .limits = {.body_size = 8000000, .connections = 256, .idle_seconds = 60},
               .drain_seconds = 30},
    .stages = {.timeout = 15},
};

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

/* A hub reference as it was typed; of a path only the last part, which is all that clients should learn. */
static const char *default_name(const char *operand, arena *mem) {
    hub_reference reference;
    if (!file_exists(operand) && hub_parse(&reference, operand, mem, NULL))
        return operand;
    size_t end = strlen(operand);
    while (end > 1 && operand[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && operand[start - 1] != '/')
        start--;
    if (end - start > strlen(".gguf") &&
        strncmp(operand + end - strlen(".gguf"), ".gguf", strlen(".gguf")) == 0)
        end -= strlen(".gguf");
    return arena_copy(mem, operand + start, end - start);
}

static bool name_model(model_listing *listing, const serve_arguments *args, word_list operands, size_t index,
                       arena *mem, error *err) {
    listing->name =
        args->aliases.count ? args->aliases.items[index] : default_name(operands.items[index], mem);
    return listing->name || fail_memory(err);
}

static registry *open_models(const serve_arguments *args, word_list operands, arena *mem, error *err) {
    model_listing *models = ARENA_NEW(mem, model_listing, operands.count);
    bool ok = models || fail_memory(err);
    for (size_t i = 0; ok && i < operands.count; i++) {
        char *path = resolve_model(operands.items[i], args->quant, args->session.backend.threads, err);
        if (!path)
            return NULL;
        /* A listed model may be loaded at any later time, so no other process may remove it. */
        file_hold(path);
        projector_hold(path);
        models[i].path = arena_copy(mem, path, strlen(path));
        free(path);
        ok = (models[i].path || fail_memory(err)) && name_model(&models[i], args, operands, i, mem, err);
    }
    if (args->session.draft_path)
        file_hold(args->session.draft_path);
    if (args->session.vision.path)
        file_hold(args->session.vision.path);
    return ok ? registry_create(models, (int)operands.count, &args->session, args->memory_budget, err) : NULL;
}

static registry *open_split(const serve_arguments *args, word_list operands, cluster *job, arena *mem,
                            error *err) {
    model_listing listing = {0};
    model_provider *provider = ARENA_NEW(mem, model_provider, 1);
    session_options in_stages = args->session;
    in_stages.provider = provider;
    bool ok = (provider || fail_memory(err)) && name_model(&listing, args, operands, 0, mem, err) &&
              cluster_lead(job, provider, err);
    return ok ? registry_create(&listing, 1, &in_stages, 0, err) : NULL;
}

/* `job` is NULL for whole models. */
static bool serve(serve_arguments *args, word_list operands, cluster *job, error *err) {
    server *service = server_start(&args->server, err);
    if (!service)
        return false;
    arena mem = {0};
    registry *models = NULL;
    if (session_options_resolve(&args->session, err))
        models = job ? open_split(args, operands, job, &mem, err) : open_models(args, operands, &mem, err);
    /* A split's stages cancel each other when one fails, so there a cancelled load is a failure. */
    bool stopped = !models && !job && report_cancelled();
    if (stopped)
        log_line(LOG_NOTE, "shutting down before the models were loaded");
    bool ok = stopped || (models && server_run(service, models, err));
    server_stop(service);
    registry_destroy(models);
    arena_free(&mem);
    return ok;
}

static bool serve_split(serve_arguments *args, word_list operands, error *err) {
    if (operands.count > 1)
        return fail_as(err, ERROR_USAGE, "a split is served alone; give only one MODEL");
    if (args->quant || args->memory_budget)
        return fail_as(err, ERROR_USAGE, "%s",
                       args->quant
                           ? "a split has the quant that it was cut with; leave out -q"
                           : "--memory-budget is not for a split; limit its cache with --pool-tokens");
    cluster *job = cluster_join(&args->stages, err);
    if (!job)
        return false;
    bool ok = cluster_leads(job) ? serve(args, operands, job, err)
                                 : cluster_follow(job, &args->session.backend, err);
    return cluster_leave(job, ok ? NULL : err);
}

static int run(void *arguments, word_list operands, error *err) {
    serve_arguments *args = arguments;
    const char *key;
    if (args->aliases.count && args->aliases.count != operands.count) {
        fail(err, "give one --alias for each of the %zu models, or none", operands.count);
        return EXIT_USAGE;
    }
    if (!set_guard(args, &key, err))
        return EXIT_USAGE;
    system_keep_heaps_small();
    signal(SIGPIPE, SIG_IGN);
    console_catch_interrupts();
    args->stages.split = operands.items[0];
    bool ok = cluster_is_wanted(&args->stages) ? serve_split(args, operands, err)
                                               : serve(args, operands, NULL, err);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command serve_command = {
    .name = "serve",
    .operands = "MODEL...",
    .summary = "Serve models behind the OpenAI and Anthropic APIs, with a chat page at /",
    .example = "ingot serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080",
    .min_operands = 1,
    .max_operands = 1024,
    .options = options,
    .defaults = &defaults,
    .size = sizeof defaults,
    .run = run,
};
