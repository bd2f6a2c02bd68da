/* What the environment says about the hub, read as huggingface_hub reads it. */
#pragma once

#include "base/arena.h"

enum {
    LONGEST_CACHE_PATH = 2048,
};

typedef struct hub_settings {
    const char *endpoint; /* without a final slash */
    const char *cache;
    const char *token; /* these four may be NULL */
    const char *ca_file, *ca_folder;
    const char *http_proxy;               /* only the spelling that libcurl does not read itself */
    long query_timeout, download_timeout; /* seconds of silence */
    bool offline;
} hub_settings;

bool hub_settings_read(hub_settings *out, arena *mem, error *err);
/* Only `cache`, for work that a wrong endpoint or token must not stop. */
const char *hub_download_cache(arena *mem, error *err);
