#include <string.h>

#include "hub/hub.h"
#include "hub/names.h"

static const char scheme[] = "hf://";

static bool malformed(const char *text, const char *problem, error *err) {
    return fail_as(err, ERROR_USAGE, "%s: %s; write it like hf://org/repo@main/model.gguf", text, problem);
}

/* Ends `text` at its first `separator` and returns what follows: an empty string if there is none. */
static char *cut(char *text, char separator) {
    char *found = strchr(text, separator);
    if (!found)
        return text + strlen(text);
    *found = 0;
    return found + 1;
}

static void trim_final_slashes(char *text) {
    for (size_t size = strlen(text); size && text[size - 1] == '/'; size--)
        text[size - 1] = 0;
}

static bool check_repo(const char *text, const char *repo, error *err) {
    return name_is_repo(repo) ||
           fail_as(err, ERROR_USAGE,
                   "%s: '%s' is not a repository name; write org/repo with letters, digits, '-', '_' and '.'",
                   text, repo);
}

/* Takes apart `copy`, a copy of `text` that the result then points into. */
static bool parse_url(hub_reference *out, const char *text, char *copy, error *err) {
    if (strncmp(copy, scheme, strlen(scheme)) != 0)
        return malformed(text, "the scheme is not hf://", err);
    char *repo = copy + strlen(scheme);
    char *revision = cut(repo, '@');
    char *path = cut(revision, '/');
    repo += strspn(repo, "/");
    trim_final_slashes(repo);
    path += strspn(path, "/");
    if (!*repo)
        return malformed(text, "the repository is missing", err);
    if (!*revision)
        return malformed(text, "the revision is missing", err);
    if (!name_is_inside(revision, strlen(revision)))
        return malformed(text, "the revision is not a branch, tag or commit", err);
    if (*path && !name_is_inside(path, strlen(path)))
        return malformed(text, "the path does not name a file inside the repository", err);
    out->repo = repo;
    out->revision = revision;
    out->path = *path ? path : NULL;
    return check_repo(text, repo, err);
}

bool hub_parse_full(hub_reference *out, const char *text, arena *mem, error *err) {
    *out = (hub_reference){0};
    char *copy = arena_copy(mem, text, strlen(text));
    if (!copy)
        return fail_memory(err);
    return parse_url(out, text, copy, err) && (out->path || malformed(text, "the path is missing", err));
}

bool hub_parse(hub_reference *out, const char *text, arena *mem, error *err) {
    char *copy = arena_copy(mem, text, strlen(text));
    if (!copy)
        return fail_memory(err);
    *out = (hub_reference){.repo = copy, .revision = "main"};
    const char *colon = name_find_quant(text);
    if (colon) {
        char *quant = cut(copy + (colon - text), ':');
        name_to_lower(quant);
        out->quant = quant;
    }
    if (!strstr(copy, "://"))
        return check_repo(text, copy, err);
    if (strchr(copy, '@'))
        trim_final_slashes(copy);
    return parse_url(out, text, copy, err);
}

char *hub_format(const hub_reference *ref, arena *mem) {
    return arena_printf(mem, "%s%s@%s%s%s", scheme, ref->repo, ref->revision, ref->path ? "/" : "",
                        ref->path ? ref->path : "");
}
