/* The options of `ingot serve`, which are also the keys of its settings file. */
#pragma once

#include "cli/reply_flags.h"
#include "cluster/cluster.h"
#include "server/server.h"

/* What each model may have of its own. */
typedef struct model_arguments {
    session_options session;
    request_defaults requests;
    reply_flags thinking;
    const char *quant;
    word_list adapters; /* each NAME=PATH */
    double idle_seconds;
} model_arguments;

typedef struct serve_arguments {
    server_options server;
    model_arguments model;
    cluster_options stages;
    word_list words; /* the whole command line */
    word_list aliases, keys, origins, hosts;
    const char *config, *models_dir;
    uint64_t memory_budget;
    bool jinja;
} serve_arguments;

extern const option served_model_options[]; /* fills a model_arguments */
extern const option serve_options[];        /* fills a serve_arguments, its model_arguments included */
extern const serve_arguments serve_defaults;
extern const command serve_command;
