/* hub_file fetch REFERENCE | sha256 PATH: the calls of hub.h that `ingot pull` does not make. */
#include <stdio.h>
#include <string.h>

#include "hub/hub.h"

static const char *fetch(const char *text, arena *mem, error *err) {
    hub_reference ref;
    return hub_parse_full(&ref, text, mem, err) ? hub_fetch_file(&ref, mem, err) : NULL;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    arena mem = {0};
    error err = {0};
    digest hash;
    char hex[DIGEST_HEX_SIZE];
    const char *result = NULL;
    if (strcmp(argv[1], "fetch") == 0)
        result = fetch(argv[2], &mem, &err);
    else if (hub_file_sha256(argv[2], &hash, &err))
        result = digest_hex(&hash, hex);
    fputs(result ? result : err.message, result ? stdout : stderr);
    arena_free(&mem);
    return result ? 0 : 1;
}
