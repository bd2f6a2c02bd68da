#include "cli/runtime_options.h"

#include "engine/runtime.h"

#define BACKEND(field) .offset = offsetof(backend_options, field)
#define RUNTIME(field) .offset = offsetof(runtime_options, field)

const option backend_option_group[] = {
    {"-t --threads", "N", "CPU threads (default: one a physical core)", OPTION_INT, BACKEND(threads),
     .max = 1024},
    {"-c --context --ctx-size", "N", "the most tokens in a sequence (default: the model's own)", OPTION_INT,
     BACKEND(context), .max = MODEL_MAX_CONTEXT},
    {"--device -dev", DEVICE_NAMES, "where the model runs (default: auto)", OPTION_CHOICE, BACKEND(device)},
    {"--gpu-layers -ngl --n-gpu-layers", "N", "the layers to run on the GPU (default, or -1: as many as fit)",
     OPTION_AMOUNT, BACKEND(gpu_layers), .min = -1, .max = 1 << 20},
    {"--cpu-moe -cmoe", NULL, "keep routed experts on the CPU, and the rest on the GPU", OPTION_FLAG,
     BACKEND(cpu_moe)},
    {"--exact", NULL, "on a GPU too, give the same bits whatever the batch; slower", OPTION_FLAG,
     BACKEND(exact)},
    {"--kv-type -ctk -ctv --cache-type-k --cache-type-v", CACHE_TYPE_NAMES,
     "how keys and values are stored (default: f16)", OPTION_CHOICE, BACKEND(cache)},
    {"-b --batch-size -ub --ubatch-size", "N", "the most tokens in one step (default: what suits the device)",
     OPTION_INT, BACKEND(max_rows), .max = 1 << 16},
    {"--pool-tokens", "N", "cache positions for all sequences together (default: what fits in memory)",
     OPTION_LONG, BACKEND(cache_tokens), .max = 1 << 30},
    {0},
};

const option runtime_option_group[] = {
    {.kind = OPTION_GROUP, RUNTIME(backend), .group = backend_option_group},
    {"--chat-template-file", "FILE", "a Jinja template to use instead of the model's", OPTION_TEXT,
     RUNTIME(template_path)},
    {"--cache-dir", "DIR", "keep prompt states here, to reuse after a restart", OPTION_TEXT,
     RUNTIME(engine.cache_dir)},
    {"--cache-size", "SIZE", "the most that this folder may hold (default: 10G)", OPTION_SIZE,
     RUNTIME(engine.cache_size)},
    {"--no-prefix-cache --no-cache-prompt", NULL, "compute every prompt from its start", OPTION_FLAG,
     RUNTIME(engine.no_prefix_cache)},
    {0},
};
