#include "convert/resolve.h"

#include <string.h>

#include "format/gguf.h"

char *resolve_model(const char *model, const char *quant, int threads, error *err) {
    (void)threads;
    if (quant || file_is_folder(model) || !file_exists(model)) {
        fail(err, "%s: only an existing GGUF can be used so far", model);
        return NULL;
    }
    char *path = strdup(model);
    if (!path)
        fail_memory(err);
    return path;
}
