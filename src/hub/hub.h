/* Resolves a MODEL argument to files on this machine. Downloads go to huggingface_hub's cache. */
#pragma once

#include "base/arena.h"
#include "base/sha256.h"

/* `hf://REPO@REVISION[/PATH]` or `org/repo[:quant]`, taken apart. */
typedef struct hub_reference {
    const char *repo;
    const char *revision; /* "main" for the short form */
    const char *path;     /* a file or folder in the repository, or NULL */
    const char *quant;    /* in lower case, or NULL */
} hub_reference;

/* Reads either form; the strings live in `mem`. Failures are ERROR_USAGE. */
bool hub_parse(hub_reference *out, const char *text, arena *mem, error *err);
/* Reads only `hf://REPO@REVISION/PATH` in full. */
bool hub_parse_full(hub_reference *out, const char *text, arena *mem, error *err);
/* The canonical `hf://REPO@REVISION[/PATH]`, or NULL when memory runs out. */
char *hub_format(const hub_reference *ref, arena *mem);

typedef enum source_kind {
    SOURCE_GGUF,   /* a file: the first part, if it is split */
    SOURCE_FOLDER, /* a Hugging Face folder */
} source_kind;

typedef struct model_source {
    source_kind kind;
    const char *path;
    const char *repo, *commit; /* NULL for a local path */
    const char *quant;         /* the `:quant` that was asked for, in lower case, or NULL */
} model_source;

typedef enum hub_need {
    HUB_WEIGHTS,
    HUB_NO_WEIGHTS, /* configuration, tokenizer and template; a GGUF holds those, so it comes whole */
} hub_need;

/* Finds MODEL, downloading what is missing. An existing path wins, and may carry a `:quant` if it is a
 * folder. Any local file counts as a GGUF: its reader says if it is not. The strings live in `mem`. */
bool hub_resolve(model_source *out, const char *model, hub_need need, arena *mem, error *err);

typedef struct hub_fetch_options {
    hub_need need;
    const char *quant; /* if not NULL, stands in for a repository's `:quant` */
    /* If not NULL, checks the config and tokenizer before the weights are downloaded, and may refuse them. */
    bool (*vet)(const model_source *folder, error *err);
} hub_fetch_options;

bool hub_resolve_with(model_source *out, const char *model, hub_fetch_options options, arena *mem,
                      error *err);

/* Downloads the one file ref->path unless it is cached, and returns where it is. NULL on failure, with
 * ERROR_NOT_FOUND if there is no such repository, revision or file. */
const char *hub_fetch_file(const hub_reference *ref, arena *mem, error *err);

/* A file's SHA-256. A blob of the hub cache that has not changed since it was verified is not read. */
bool hub_file_sha256(const char *path, digest *out, error *err);
/* The same, but false where the file would have to be read. */
bool hub_known_sha256(const char *path, digest *out);

/* ingot's own cache, which may not exist yet: INGOT_CACHE, XDG_CACHE_HOME/ingot or ~/.cache/ingot. */
const char *hub_ingot_cache(arena *mem, error *err);
