#include "cli/session_options.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "convert/resolve.h"

#define BACKEND(field) .offset = offsetof(backend_options, field)
#define SESSION(field) .offset = offsetof(session_options, field)

const option backend_option_group[] = {
    {"-t --threads", "N", "CPU threads (default: one a physical core)", OPTION_INT, BACKEND(threads),
     .max = 1024},
    {"-c --context --ctx-size", "N", "the most tokens in a sequence (default: the model's own)", OPTION_INT,
     BACKEND(context), .max = MODEL_MAX_CONTEXT},
    {"--device -dev", DEVICE_NAMES, "where the model runs (default: auto)", OPTION_CHOICE, BACKEND(device)},
    {"--gpu-layers -ngl --n-gpu-layers", "N",
     "the layers to hold on the GPU (default, or -1: as many as fit)", OPTION_AMOUNT, BACKEND(gpu_layers),
     .min = -1, .max = 1 << 20},
    {"--gpu-memory", "SIZE", "the most GPU memory to take (default: what is free)", OPTION_SIZE,
     BACKEND(gpu_memory)},
    {"--cpu-moe -cmoe", NULL, "keep all routed experts in host memory (default: those that do not fit)",
     OPTION_FLAG, BACKEND(cpu_moe)},
    {"--n-cpu-moe -ncmoe", "N", "keep the routed experts of N layers in host memory", OPTION_INT,
     BACKEND(cpu_moe_layers), .max = 1 << 20},
    {"--exact", NULL, "on a GPU too, give the same bits whatever the batch; slower", OPTION_FLAG,
     BACKEND(exact)},
    {"--kv-type -ctk -ctv --cache-type-k --cache-type-v", CACHE_TYPE_NAMES,
     "how keys and values are stored (default: f16)", OPTION_CHOICE, BACKEND(cache)},
    {"-b --batch-size -ub --ubatch-size", "N", "the most tokens in one step (default: what suits the device)",
     OPTION_INT, BACKEND(max_rows), .max = 1 << 16},
    {"--pool-tokens", "N", "cache positions for all sequences together (default: what fits in memory)",
     OPTION_LONG, BACKEND(cache_tokens), .max = 1 << 30},
    {"--weight-memory", "SIZE", "read the weights past this from the file at each step (default: what fits)",
     OPTION_SIZE, BACKEND(weight_memory)},
    {0},
};

const option session_option_group[] = {
    {.kind = OPTION_GROUP, SESSION(backend), .group = backend_option_group},
    {"--chat-template-file", "FILE", "a Jinja template to use instead of the model's", OPTION_TEXT,
     SESSION(template_path)},
    {"--mmproj -mm", "FILE", "the vision tower, for images (default: the mmproj file beside the model)",
     OPTION_TEXT, SESSION(vision.path)},
    {"--no-mmproj", NULL, "take no images", OPTION_FLAG, SESSION(vision.off)},
    {"--image-min-tokens", "N", "enlarge an image to at least this (default: the model's)", OPTION_INT,
     SESSION(vision.min_tokens), .max = VISION_MOST_TOKENS},
    {"--image-max-tokens", "N", "shrink an image to at most this (default: 1024, or 4096 on a GPU)",
     OPTION_INT, SESSION(vision.max_tokens), .max = VISION_MOST_TOKENS},
    {"--cache-dir", "DIR", "keep prompt states here, to reuse after a restart", OPTION_TEXT,
     SESSION(engine.cache_dir)},
    {"--cache-size", "SIZE", "the most that this folder may hold (default: 10G)", OPTION_SIZE,
     SESSION(engine.cache_size)},
    {"--no-prefix-cache --no-cache-prompt", NULL, "compute every prompt from its start", OPTION_FLAG,
     SESSION(engine.no_prefix_cache)},
    {"--snapshot-memory", "SIZE",
     "for snapshots of recurrent and window state (default: a quarter of what is free)", OPTION_SIZE,
     SESSION(engine.snapshot_memory)},
    {"--draft -md --model-draft --spec-draft-model", "MODEL",
     "a smaller model with the same tokens, to draft replies", OPTION_TEXT, SESSION(draft_path)},
    {"--draft-max --draft-n --spec-draft-n-max", "N", "the most tokens in a draft (default: 16)", OPTION_INT,
     SESSION(engine.max_draft), .min = 1, .max = ENGINE_MAX_DRAFT},
    {"--draft-min --draft-n-min --spec-draft-n-min", "N",
     "draft this many tokens even where that is expected to cost time", OPTION_INT, SESSION(engine.min_draft),
     .max = ENGINE_MAX_DRAFT},
    {"--spec-type", DRAFT_SOURCE_NAMES, "take drafts from one source only (default: auto)", OPTION_CHOICE,
     SESSION(drafts)},
    {"--no-speculation", NULL, "draft no tokens, as --spec-type none", OPTION_FLAG, SESSION(no_speculation)},
    {0},
};

bool session_options_resolve(session_options *options, error *err) {
    static char resolved[PATH_MAX];
    if (!options->draft_path)
        return true;
    char *path = resolve_model(options->draft_path, NULL, options->backend.threads, err);
    if (!path)
        return fail_in(err, "--draft");
    snprintf(resolved, sizeof resolved, "%s", path);
    options->draft_path = resolved;
    free(path);
    return true;
}
