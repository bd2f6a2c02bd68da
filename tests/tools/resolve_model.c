/* resolve_model MODEL [QUANT]: prints the path of the GGUF that `ingot run` would load. */
#include <stdio.h>
#include <stdlib.h>

#include "base/report.h"
#include "convert/resolve.h"

static void print_log(log_level level, const char *line) {
    (void)level;
    fprintf(stderr, "%s\n", line);
}

int main(int argc, char **argv) {
    if (argc < 2)
        return 2;
    report_install((reporter){.log = print_log});
    error err;
    char *path = resolve_model(argv[1], argv[2], 0, &err);
    if (!path) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    fputs(path, stdout);
    free(path);
    return 0;
}
