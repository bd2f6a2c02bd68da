#include "cli/serve_options.h"

#include "cli/sampling_flags.h"
#include "cli/session_options.h"

#define MODEL(field) .offset = offsetof(model_arguments, field)

const option served_model_options[] = {
    {"-q --quant", "TYPE", "convert each model to this type, unless it has it", OPTION_TEXT, MODEL(quant)},
    {.kind = OPTION_GROUP, MODEL(session), .group = session_option_group},
    {"--lora", "NAME=PATH", "a LoRA adapter, which a request chooses as its model; may be repeated",
     OPTION_LIST, MODEL(adapters)},
    {"-np --parallel", "N", "the most sequences that run together (default: 64; on a GPU 256)", OPTION_INT,
     MODEL(session.engine.max_running), .min = 1, .max = 4096},
    {"--max-queue", "N", "further sequences that may wait (default: 1024)", OPTION_INT,
     MODEL(session.engine.max_waiting), .min = 1, .max = 1 << 20},
    {"--sleep-idle-seconds", "SECONDS", "unload a model that was idle for this long (default: -1, never)",
     OPTION_REAL, MODEL(idle_seconds), .min = -1, .max = 1e9},
    {.kind = OPTION_GROUP, MODEL(requests), .group = sampling_flag_group},
    {.kind = OPTION_GROUP, MODEL(thinking), .group = thinking_flag_group},
    {0},
};

#define FIELD(field) .offset = offsetof(serve_arguments, field)

const option serve_options[] = {
    {"--config --models-preset", "FILE", "an INI file with these options: for the server, and for each model",
     OPTION_TEXT, FIELD(config)},
    {"--models-dir", "DIR", "serve every model in this folder too", OPTION_TEXT, FIELD(models_dir)},
    {"--host", "HOST", "the address to listen on (default: 127.0.0.1)", OPTION_TEXT, FIELD(server.host)},
    {"--port", "PORT", "0 takes any free one (default: 8080)", OPTION_INT, FIELD(server.port), .max = 65535},
    {"-a --alias", "NAME", "a model's name in the API; one for each MODEL, in order", OPTION_LIST,
     FIELD(aliases)},
    {"--api-key", "KEY", "require this key (default: $INGOT_API_KEY); may be repeated", OPTION_LIST,
     FIELD(keys)},
    {"--cors-origin", "ORIGIN", "let web pages from there use the server; may be repeated", OPTION_LIST,
     FIELD(origins)},
    {"--allow-host", "NAME", "accept this name in the Host header; may be repeated", OPTION_LIST,
     FIELD(hosts)},
    {"--ssl-cert-file", "FILE", "serve HTTPS, with this PEM certificate chain", OPTION_TEXT,
     FIELD(server.certificate_path)},
    {"--ssl-key-file", "FILE", "and this PEM private key", OPTION_TEXT, FIELD(server.key_path)},
    {.kind = OPTION_GROUP, FIELD(model), .group = served_model_options},
    {"--memory-budget", "SIZE", "for all loaded models' weights and pools (default: 80% of what is free)",
     OPTION_SIZE, FIELD(memory_budget)},
    {"--max-connections", "N", "the most open connections (default: 512)", OPTION_INT,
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

const serve_arguments serve_defaults = {
    .server = {.host = "127.0.0.1",
               .port = 8080,
               .limits = {.body_size = 8000000, .connections = 512, .idle_seconds = 60},
               .drain_seconds = 30},
    .stages = {.timeout = 15},
    .model = {.requests = REQUEST_DEFAULTS_UNSET, .thinking.thinking_budget = -1, .idle_seconds = -1},
};
