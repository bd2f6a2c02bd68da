#include "cluster/identity.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"

static uint64_t digest_parts(const char *const *parts) {
    uint64_t hash = FNV1A_START;
    for (; *parts; parts++)
        hash = fnv1a(fnv1a(hash, *parts, strlen(*parts)), "\xff", 1);
    return hash;
}

void identity_model_digest(const char *model, char out[MODEL_DIGEST_SIZE]) {
    const char *parts[] = {"model", model, NULL};
    snprintf(out, MODEL_DIGEST_SIZE, "%016" PRIx64, digest_parts(parts));
}

void identity_split_id(const char *model, char out[SPLIT_ID_SIZE]) {
    const char *parts[] = {"split", model, "gguf-layer-contiguous-v1", NULL};
    snprintf(out, SPLIT_ID_SIZE, "split-%016" PRIx64, digest_parts(parts));
}

bool identity_check_split_id(const char *id, error *err) {
    if (!*id)
        return fail_as(err, ERROR_USAGE, "the split id is empty");
    if (id[strspn(id, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_")])
        return fail_as(err, ERROR_USAGE, "the split id '%.200s' may use only letters, digits, - and _", id);
    return strlen(id) < SPLIT_ID_SIZE ||
           fail_as(err, ERROR_USAGE, "the split id is longer than %d characters", SPLIT_ID_SIZE - 1);
}
