#include "support.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arena.h"

static arena paths;
static char *folder;

void assert_message(bool failed, const error *err, const char *words, const char *file, int line) {
    if (failed && strstr(err->message, words))
        return;
    print_error("expected an error about \"%s\", got: %s\n", words, failed ? err->message : "success");
    _fail(file, line);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch(void) {
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    arena_free(&paths);
}

const char *scratch_path(const char *name) {
    if (!folder) {
        const char *root = getenv("TMPDIR");
        folder = arena_printf(&paths, "%s/ingot-test-XXXXXX", root ? root : "/tmp");
        require(folder && mkdtemp(folder));
        atexit(remove_scratch);
    }
    const char *path = arena_printf(&paths, "%s/%s", folder, name);
    require(path);
    return path;
}

const char *scratch_file(const char *name, const void *data, size_t size) {
    const char *path = scratch_path(name);
    FILE *file = fopen(path, "wb");
    require(file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    return path;
}
