#include <dlfcn.h>
#include <string.h>

#include "base/system.h"
#include "cluster/mpi_module.h"

const mpi_module *mpi_module_load(error *err) {
    /* An MPI library's own plug-ins look for its symbols among the global ones. */
    void *library = system_open_library(MPI_MODULE_FILE, RTLD_NOW | RTLD_GLOBAL);
    const mpi_module *module = library ? dlsym(library, MPI_MODULE_SYMBOL) : NULL;
    if (!module)
        fail_as(err, ERROR_NOT_FOUND,
                "cannot load the MPI module (%s); install MPI with its headers (libopenmpi-dev), delete the "
                "build folder and build ingot again",
                dlerror());
    else if (strcmp(module->version, INGOT_VERSION) != 0)
        fail(err, MPI_MODULE_FILE " comes from another build of ingot; install both from the same one");
    else
        return module;
    return NULL;
}
